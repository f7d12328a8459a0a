"""Exports hold the same weights, in the words that the other tools' packers give."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import nybble
from nybble import NybbleError
from nybble_model.checkpoint import Checkpoint
from nybble_model.export.dense import dense_matrix
from tests.model.formats import samples as s
from tests.model.formats.cases import write_case
from tests.model.formats.samples import DOWN, FIXTURES, Q, needs_fixtures, write_sample

BOTH = ["gptq-v2", "gptq-2-borrowed-zeros", "gptq-rows-symmetric", "gptq-short-last-group", "awq-gemm", "ct-8"]
BOTH += ["gptq-16"]


def check_round_trip(source, output, format):
    before, after = Checkpoint(source), Checkpoint(nybble.export(source, output, format=format))
    assert after.format == format and not after.notes
    for module, matrix in before.matrices.items():
        assert torch.equal(dense_matrix(after.matrices[module], torch.float32), dense_matrix(matrix, torch.float32))
    assert all(torch.equal(after.vectors[name].read(), vector.read()) for name, vector in before.vectors.items())
    return after.config["quantization_config"]


@pytest.mark.parametrize(
    ("format", "name"),
    [
        *(("gptq", name) for name in [*BOTH, "gptq-3-act-order", "ct-act-order"]),
        *(("compressed-tensors", name) for name in [*BOTH, "ct-5", "awq-gemm-rows"]),
    ],
)
def test_an_export_holds_the_same_weights(format, name, tmp_path):
    write_case(tmp_path / "source", name)
    settings = check_round_trip(tmp_path / "source", tmp_path / "out", format)
    if format == "gptq":
        assert settings["checkpoint_format"] == ("gptq" if "symmetric" in name else "gptq_v2")
        assert "dynamic" not in settings and settings["group_size"] != 128
        assert settings == json.loads((tmp_path / "out" / "quantize_config.json").read_text())


@pytest.mark.parametrize("format", ["gptq", "compressed-tensors"])
def test_mixed_layers_are_exported(format, tmp_path):
    own = {DOWN: {"bits": 8, "group_size": -1}, Q: {"bits": 2, "group_size": 32, "sym": True}}
    special = {DOWN: partial(s.gptq, bits=8, group=-1), Q: partial(s.gptq, bits=2, group=32, sym=True)}
    write_sample(tmp_path / "source", s.gptq_settings(dynamic=own), s.gptq, special | {Q.replace("q_", "v_"): None})
    check_round_trip(tmp_path / "source", tmp_path / "out", format)


@needs_fixtures
@pytest.mark.parametrize(
    ("format", "name"), [("gptq", "gptq-3bit-g64-llama"), ("compressed-tensors", "ct-w4a16-g128-qwen3")]
)
def test_an_export_gives_back_the_real_tools_tensors(format, name, tmp_path):
    output = nybble.export(FIXTURES / name, tmp_path / "out", format=format)
    ours = {key: tensor for path in output.glob("*.safetensors") for key, tensor in load_file(path).items()}
    theirs = load_file(FIXTURES / name / "model.safetensors")
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[key].double(), tensor.double()) for key, tensor in theirs.items())


@pytest.mark.parametrize(
    ("format", "name", "reason"),
    [
        ("gptq", "hqq-4", "zero points that are fractional"),
        ("gptq", "bnb-fp4-unnamed", "has a codebook"),
        ("gptq", "ct-5", "has 5 bits"),
        ("gptq", "awq-gemm-rows", "multiples of 32"),
        ("gptq", "gptq-40", "padded groups"),
        ("compressed-tensors", "gptq-4-act-order", "act-order"),
        ("compressed-tensors", "hqq-axis-0", "not quantized"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(format, name, reason, tmp_path):
    write_case(tmp_path / "source", name)
    with pytest.raises(NybbleError, match=f"cannot be expressed as {format}: .*{reason}.*--target {format}"):
        nybble.export(tmp_path / "source", tmp_path / "out", format=format)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_transposed_matrices_go_to_gptq_but_not_to_compressed_tensors(tmp_path):
    write_sample(tmp_path / "source", s.gptq_settings(), s.gptq, None, "gpt2", **s.GPT2_SIZES)
    check_round_trip(tmp_path / "source", tmp_path / "gptq", "gptq")
    with pytest.raises(NybbleError, match="c_attn is a Conv1D"):
        nybble.export(tmp_path / "source", tmp_path / "out", format="compressed-tensors")
