"""--hadamard-size. The checks in tests/kernels/triton cover the same blocks on that back end."""

import pytest

import nybble
from nybble import NybbleError
from nybble_kernels.cpu.backend import CpuBackend
from nybble_kernels.reference.backend import ReferenceBackend
from nybble_model.checkpoint import Checkpoint
from tests.builders import relative_error
from tests.models import random_ids, save_model, transformers_logprobs
from tests.ranks import logits_in_steps


def test_higgs_rotates_in_blocks_of_512_and_the_back_ends_run_it(tmp_path, monkeypatch):
    monkeypatch.setattr("nybble_quantize.quality.evidence.MAX_TOKENS", 256)
    source = save_model(tmp_path / "source", hidden_size=64, intermediate_size=1024, num_hidden_layers=1)
    settings = {"method": "higgs", "group_size": 256, "hadamard_size": 512, "progress": False}
    packed = nybble.quantize(source, tmp_path / "packed", **settings)
    summary = nybble.inspect(packed)
    blocks = {layer["shape"][1]: layer["transform"]["hadamard"] for layer in summary["layers"].values()}
    assert blocks == {64: 64, 1024: 512} and summary["recipe"]["hadamard_size"] == 512
    assert summary["cost"]["notes"] == ["Inputs of width 64 are rotated in blocks of 64, as 512 does not divide them."]
    assert summary["layers"]["model.layers.0.mlp.down_proj"]["error"] < 0.1  # published HIGGS leaves 0.088

    ids = random_ids(20)
    expected = transformers_logprobs(nybble.export(packed, tmp_path / "dense", progress=False), ids)
    for ops, tolerance in ((ReferenceBackend(), 1e-4), (CpuBackend(num_threads=1), 0.05)):  # it rounds its inputs
        logits = logits_in_steps(ops, Checkpoint(packed), ids, [range(19), range(19, 20)])
        assert relative_error(logits.log_softmax(-1), expected) < tolerance


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hadamard_size": 500}, "cannot be 500"),
        ({"hadamard_size": 512, "method": "rtn"}, "--method rtn has no Hadamard rotation"),
        ({"hadamard_size": 512, "target": "gptq"}, "--target gptq has no Hadamard rotation"),
    ],
)
def test_a_size_that_cannot_apply_is_refused(tiny, tmp_path, settings, message):
    with pytest.raises(NybbleError, match=message):
        nybble.quantize(tiny, tmp_path / "packed", **settings)
