"""One model on several CPU ranks over gloo: the same code that runs on GPUs."""

import contextlib
import importlib.util
import os
import re
import shutil
import signal
import socket
import subprocess
import sys

import openai
import psutil
import pytest
import torch

import nybble
from nybble import LLM
from nybble.locate import locate_model
from nybble_kernels.cpu.backend import CpuBackend
from nybble_model.checkpoint import Checkpoint
from nybble_model.compute import ComputeConfig
from nybble_model.nn.decoder import Decoder
from nybble_model.planning.sharding import make_shard
from nybble_model.planning.stages import weight_sizes
from nybble_server.config import ModelConfig
from nybble_server.engine.grammar_compiler import GrammarCompiler
from tests.company import check_same_bits
from tests.models import SMOL, VOCAB, held_out_prose, random_ids, save_model
from tests.processes import Server, has_ended, open_stream, run_cli, serving, wait_for
from tests.ranks import logits_on_threads, with_every_weight_type

EXACT = {"device": "cpu", "activations": "float", "dtype": "float32"}


def test_the_planned_bytes_are_what_a_rank_loads_and_near_its_share(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 1792, "num_attention_heads": 8, "num_key_value_heads": 4}
    source = save_model(tmp_path / "dense", vocab_size=512, **sizes)
    checkpoint = Checkpoint(nybble.quantize(source, tmp_path / "packed", method="rtn", group_size=128, progress=False))
    for rank in range(4):
        shard = make_shard(checkpoint.spec, 4, [0, 2], rank)
        loaded = Decoder(CpuBackend(num_threads=1), checkpoint, shard).nbytes
        planned = weight_sizes(checkpoint, shard, 4).of(0, 2, has_embedding=True, has_head=True)
        assert loaded == pytest.approx(planned, rel=0.02) and loaded < 1.25 * checkpoint.nbytes / 4


def test_processes_give_one_ranks_answers_with_the_same_bits_in_any_company(tiny, packed, tmp_path):
    mixed = with_every_weight_type(tiny, tmp_path / "mixed", Checkpoint(packed).manifest)
    prompts = [random_ids(length, seed=length) for length in (1, 90, 7, 33, 18)]
    options = {"max_tokens": 8, "seed": 1, "logprobs": 1, "echo": True, "repetition_penalty": 1.2}
    expected = LLM(mixed, verify=False, **EXACT).generate(prompts, **options)
    sizes = {"tensor_parallel_size": 3, "pipeline_parallel_size": 2, "max_num_seqs": 5, "max_num_batched_tokens": 25}
    with contextlib.closing(LLM(mixed, verify=False, **sizes, **EXACT)) as llm:
        together = llm.generate(prompts, **options)
        # Without log-probabilities, the ranks send only their best logits.
        from_best, from_all = (llm.generate(prompts, max_tokens=4, temperature=0, logprobs=n) for n in (None, 0))
        assert [answer.token_ids for answer in from_best] == [answer.token_ids for answer in from_all]
        check_same_bits(llm._engine.workers, GrammarCompiler(llm.tokenizer.to_json(), VOCAB), seed=2, num_requests=7)
    for ours, theirs in zip(together, expected, strict=True):
        assert ours.token_ids == theirs.token_ids and ours.logprobs[1:] == pytest.approx(theirs.logprobs[1:], abs=1e-3)
    assert not [
        child
        for child in psutil.Process().children()
        if "nybble_server.worker.distributed.rank_process" in child.cmdline()
    ]


@pytest.mark.hub
def test_smollm2_agrees_with_one_rank():
    folder = locate_model(SMOL, ModelConfig(bits=4), ComputeConfig(device="cpu"))
    with contextlib.closing(LLM(folder, tensor_parallel_size=2, **EXACT)) as llm:
        ids = llm.tokenizer.encode(held_out_prose())[:60]
        on_processes = torch.tensor(llm.generate(ids, max_tokens=0, echo=True, logprobs=0).logprobs[1:])

    def scores(tensor_size, boundaries):
        logits = logits_on_threads(Checkpoint(folder), tensor_size, boundaries, ids)
        return logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]]

    expected = scores(1, [0, 30])
    for actual in (on_processes, scores(3, [0, 30]), scores(1, [0, 4, 15, 26, 30]), scores(3, [0, 15, 30])):
        assert (actual - expected).abs().mean() < 0.01


@pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")
def test_the_triton_back_end_runs_on_ranks_in_the_interpreter(packed, monkeypatch):
    options = {"max_tokens": 4, "temperature": 0, "logprobs": 0, "logit_bias": {9: 100}}
    expected = LLM(packed, **EXACT).generate([5] + [9] * 8, **options)
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # for the ranks' processes
    sizes = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    with contextlib.closing(LLM(packed, backend="triton", device="cpu", verify=False, **sizes)) as llm:
        actual = llm.generate([5] + [9] * 8, **options)
        assert llm._engine.scheduler.load.num_accepted_tokens > 0
    assert actual.token_ids == expected.token_ids and actual.logprobs == pytest.approx(expected.logprobs, abs=0.03)


def ranks_of(server):
    """Its ranks' processes in the order in which they started, and all its processes."""
    family = psutil.Process(server.process.pid).children(recursive=True)
    ranks = [each for each in family if "nybble_server.worker.distributed.rank_process" in each.cmdline()]
    ranks.sort(key=lambda rank: (rank.pid < server.process.pid, rank.pid))  # process ids wrap around
    return ranks, family


@pytest.mark.parametrize(
    ("flag", "fault", "message"),
    [("-tp", signal.SIGKILL, "Rank 1 died"), ("-pp", signal.SIGSTOP, "Rank 1 hangs")],
)
def test_a_dead_or_hung_rank_fails_open_requests_and_ends_every_process(long, flag, fault, message):
    with serving(long, flag, 2, "--device", "cpu") as server:
        assert all(server.metric("nybble_memory_bytes", rank=rank, use="weights") > 0 for rank in "01")
        (ranks, family), stream = ranks_of(server), open_stream(server, 50_000)
        ranks[1].send_signal(fault)
        with pytest.raises(openai.APIError, match=message):
            list(stream)
        assert server.process.wait(60) == 1
        wait_for(lambda: all(map(has_ended, family)))
        assert re.search(f"Error: .*{message}", server.log) and "Traceback" not in server.log


def test_a_fault_found_by_one_rank_while_loading_is_one_message(packed, tmp_path):
    shard = shutil.copytree(packed, tmp_path / "damaged") / "model-00003-of-00004.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    result = run_cli("serve", shard.parent, "-tp", 2, "--device", "cpu", "--port", 0)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "checksum" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("ending", ["sigterm", "rank dies"])
def test_two_torchrun_nodes_serve_one_model_and_end_together(packed, tmp_path, ending):
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    nodes = []
    try:
        for node in range(2):
            launch = ["--nnodes=2", f"--node-rank={node}", "--master-addr=127.0.0.1", f"--master-port={port}"]
            serve = ["-m", "nybble", "serve", packed, "--port", "0", "--device", "cpu"]
            with (tmp_path / f"{node}.log").open("w") as log:
                command = [sys.executable, "-m", "torch.distributed.run", *launch, "--local-addr=127.0.0.1", *serve]
                nodes.append(
                    subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
                )
        server = Server(nodes[0], tmp_path / "0.log")
        options = {"prompt": "Hello", "max_tokens": 12, "temperature": 0}
        answer = server.client.completions.create(model=server.name, **options).choices[0].text
        assert answer == LLM(packed, device="cpu").generate(**options).text and "pipeline size 2" in server.log

        front, remote = (psutil.Process(node.pid).children()[0] for node in nodes)
        front.terminate() if ending == "sigterm" else remote.kill()
        assert [node.wait(90) == 0 for node in nodes] == [ending == "sigterm"] * 2
    finally:
        for node in nodes:
            node.terminate()
