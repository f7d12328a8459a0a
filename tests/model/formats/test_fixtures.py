"""Checkpoints that the real tools wrote, against the log-probabilities that those tools' own weights give."""

import contextlib
import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

from nybble import LLM
from nybble_model.checkpoint import Checkpoint
from nybble_model.outline import Outline
from tests.model.formats.samples import FIXTURES, logprobs, needs_fixtures

pytestmark = needs_fixtures
NAMES = sorted(path.parent.name for path in FIXTURES.glob("*/expected.json"))
ACT_ORDER = "gptq-4bit-g64-actorder-asym-llama"


def expected(name):
    return json.loads((FIXTURES / name / "expected.json").read_text())


def gap(name, scores):
    return (torch.as_tensor(scores) - torch.tensor(expected(name)["token_logprobs"][1:])).abs().mean()


@pytest.mark.parametrize("name", NAMES)
def test_a_fixture_gives_its_tools_answers_on_one_rank_and_two(name):
    checkpoint, ids = Checkpoint(FIXTURES / name), expected(name)["input_ids"]
    assert not checkpoint.notes and Outline(FIXTURES / name).nbytes == checkpoint.nbytes
    for tensor_size in (1, 2):
        exact, rounded = (logprobs(checkpoint, ids, tensor_size, int8=int8) for int8 in (False, True))
        assert exact.argmax(-1).tolist() == expected(name)["top1"]
        assert gap(name, exact[range(31), ids[1:]]) < 0.02
        assert gap(name, rounded[range(31), ids[1:]]) < 0.15


def test_a_fixture_is_served_by_two_processes():
    with contextlib.closing(LLM(FIXTURES / ACT_ORDER, device="cpu", tensor_parallel_size=2)) as llm:
        answer = llm.generate(expected(ACT_ORDER)["input_ids"], max_tokens=0, echo=True, logprobs=0)
    assert gap(ACT_ORDER, answer.logprobs[1:]) < 0.15


@pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")
def test_the_triton_back_end_gives_the_same_answers():
    """The interpreter is slow, so it gets only the two fixtures with an input transform."""
    names = NAMES if torch.cuda.is_available() else [ACT_ORDER, "higgs-4bit-p2-qwen2"]
    code = (
        "import json, sys, nybble\n"
        "for folder, ids in json.load(sys.stdin):\n"
        "    sizes = {'max_num_seqs': 1, 'max_model_len': 64}\n"
        "    llm = nybble.LLM(folder, backend='triton', dtype='float16', verify=False, **sizes)\n"
        "    print(llm.generate(ids, max_tokens=0, echo=True, logprobs=0).logprobs[1:])"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", code],
        input=json.dumps([(str(FIXTURES / name), expected(name)["input_ids"]) for name in names]),
        env=os.environ | {"TRITON_INTERPRET": str(int(not torch.cuda.is_available()))},
        text=True,
    )
    for name, line in zip(names, output.splitlines(), strict=True):
        assert gap(name, json.loads(line)) < 0.02
