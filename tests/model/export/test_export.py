"""Exports hold the same weights, in the words that the other tools' packers give."""

import json
import re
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
from tests.models import save_model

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
        *(("awq", name) for name in ["gptq-v2", "gptq-short-last-group", "awq-gemv", "ct-16"]),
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
        ("awq", "ct-8", "has 8 bits"),
        ("awq", "gptq-4-act-order", "act-order"),
        ("compressed-tensors", "gptq-4-act-order", "act-order"),
        ("compressed-tensors", "hqq-axis-0", "not quantized"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(format, name, reason, tmp_path):
    write_case(tmp_path / "source", name)
    with pytest.raises(NybbleError, match=f"cannot be expressed as {format}: .*{reason}.*--target {format}"):
        nybble.export(tmp_path / "source", tmp_path / "out", format=format)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_transposed_matrices_go_only_to_gptq(tmp_path):
    write_sample(tmp_path / "source", s.gptq_settings(), s.gptq, None, "gpt2", **s.GPT2_SIZES)
    check_round_trip(tmp_path / "source", tmp_path / "gptq", "gptq")
    for format in ("awq", "compressed-tensors"):
        with pytest.raises(NybbleError, match="c_attn is a Conv1D"):
            nybble.export(tmp_path / "source", tmp_path / "out", format=format)


@pytest.fixture(autouse=True)
def _little_evidence(monkeypatch):
    monkeypatch.setattr("nybble_quantize.quality.evidence.MAX_TOKENS", 256)


def targeted(tmp_path, format, **settings):
    """The settings of an export of a checkpoint that was made for it."""
    source = save_model(tmp_path / "source", hidden_size=64, intermediate_size=128, num_hidden_layers=3)
    packed = nybble.quantize(source, tmp_path / "packed", method="rtn", target=format, progress=False, **settings)
    return Checkpoint(nybble.export(packed, tmp_path / "out", format=format)).config["quantization_config"]


def bits_by_name(settings, name):
    """The width that a loader finds for one of its modules, by its name alone. None if that is dense."""
    if settings["quant_method"] == "gptq":
        rule = next((rule for rule in settings["dynamic"] if re.match(rule[2:], name)), "+:")
        return None if rule.startswith("-") else settings["dynamic"].get(rule, settings)["bits"]
    groups = {target: group for group in settings["config_groups"].values() for target in group["targets"]}
    return groups.get(name, groups["Linear"])["weights"]["num_bits"]


@pytest.mark.parametrize("format", ["gptq", "compressed-tensors"])
def test_the_settings_name_a_layer_as_vllm_fuses_it_too(format, tmp_path, caplog):
    settings = targeted(tmp_path, format, overrides=["layers.1.self_attn.*=8", "layers.2.mlp.*=dense"])
    for name in ("q_proj", "v_proj", "o_proj", "qkv_proj"):
        assert [bits_by_name(settings, f"model.layers.{index}.self_attn.{name}") for index in range(3)] == [4, 8, 4]
    if format == "gptq":
        assert [bits_by_name(settings, f"model.layers.{index}.mlp.gate_up_proj") for index in range(3)] == [4, 4, None]
    assert "vLLM" not in caplog.text


@pytest.mark.parametrize("format", ["gptq", "compressed-tensors"])
@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"bits": 3}, "q_proj has 3 bits"),
        ({"overrides": ["1.self_attn.k_proj=8"]}, "layers.1.self_attn.qkv_proj, and they are not quantized alike"),
        ({"overrides": ["2.mlp.gate_proj=dense"]}, "layers.2.mlp.gate_up_proj"),
    ],
)
def test_an_export_that_vllm_cannot_load_says_so(format, settings, reason, tmp_path, caplog):
    targeted(tmp_path, format, **settings)
    assert re.search(f"vLLM cannot load this export: .*{reason}", caplog.text)


def test_a_gptq_export_with_zero_points_is_not_for_vllm(tmp_path, caplog):
    write_case(tmp_path / "source", "awq-gemm")
    nybble.export(tmp_path / "source", tmp_path / "out", format="gptq")
    assert "vLLM cannot load this export: the weights have zero points" in caplog.text
