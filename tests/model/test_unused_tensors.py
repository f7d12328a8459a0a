"""A tensor that nothing reads is refused by name, unless the family or the format knows it to be harmless."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import nybble
from nybble import NybbleError
from nybble_model.checkpoint import Checkpoint
from nybble_model.storage.weight_files import SafetensorsFile
from tests.model.formats import samples as s
from tests.model.formats.cases import CASES, FP8, write_case
from tests.model.formats.samples import Q, edit_tensors, write_sample
from tests.models import edit_json


def add_tensors(folder, *names):
    edit_tensors(folder, lambda _: {name: torch.ones(1) for name in names})


@pytest.mark.parametrize("name", ["gptq-v2", "awq-gemm", "ct-4", "fp8", "hqq-4", "bnb-int8", "higgs-padded-bf16"])
def test_every_format_refuses_a_tensor_that_it_does_not_read(name, tmp_path):
    write_case(tmp_path, name)
    add_tensors(tmp_path, f"{Q}.lora_A.weight")
    with pytest.raises(NybbleError, match=r"q_proj.lora_A.weight', which the llama model.*save it without them"):
        Checkpoint(tmp_path)


@pytest.mark.parametrize("model", ["tiny_copy", "packed_copy"])
def test_a_layer_that_the_config_lacks_is_refused_without_reading_it(model, request, monkeypatch):
    folder = request.getfixturevalue(model)
    edit_json(folder / "config.json", num_hidden_layers=1)
    monkeypatch.delattr(SafetensorsFile, "read")
    with pytest.raises(NybbleError, match=r"the tensor 'model.layers.1.\S+' and \d+ more.*the same model"):
        Checkpoint(folder)


@pytest.mark.parametrize("has_prefix", [True, False])
@pytest.mark.parametrize(
    ("family", "sizes", "buffers"),
    [
        ("llama", {}, ["model.layers.0.self_attn.rotary_emb.inv_freq", "model.rotary_emb.inv_freq"]),
        ("gpt_neox", {}, ["gpt_neox.layers.0.attention.bias", "gpt_neox.layers.0.attention.masked_bias"]),
        ("gpt2", s.GPT2_SIZES, ["transformer.h.0.attn.bias", "transformer.h.0.attn.masked_bias"]),
    ],
)
def test_a_familys_old_buffers_are_skipped(family, sizes, buffers, has_prefix, tmp_path):
    write_sample(tmp_path, s.gptq_settings(), s.gptq, None, family, **sizes)
    nbytes = Checkpoint(tmp_path).nbytes
    add_tensors(tmp_path, *buffers)
    prefix = "" if has_prefix else buffers[0].split(".")[0] + "."
    path = tmp_path / "model.safetensors"
    save_file({name.removeprefix(prefix): tensor.clone() for name, tensor in load_file(path).items()}, path)
    assert Checkpoint(tmp_path).nbytes == nbytes


def test_activation_scales_are_skipped_only_with_a_warning(tmp_path):
    scales = [f"{Q}.input_scale", "model.layers.0.self_attn.k_scale"]
    settings, make, _ = CASES["ct-fp8-rows"]
    write_sample(tmp_path, settings, make)
    add_tensors(tmp_path, *scales)
    with pytest.raises(NybbleError, match="_scale' and 1 more"):
        Checkpoint(tmp_path)

    group = s.ct_group(**FP8, strategy="channel") | {"input_activations": {"num_bits": 8}}
    edit_json(tmp_path / "config.json", quantization_config=settings | {"config_groups": {"a": group}})
    assert "also quantizes activations" in Checkpoint(tmp_path).notes[0]

    write_case(tmp_path, "fp8")
    add_tensors(tmp_path, *scales, f"{Q}.activation_scale")  # as Ministral 3 is published
    assert "also quantizes activations" in Checkpoint(tmp_path).notes[0]


def test_fp8_weights_may_store_zero_points_only_of_zero(tmp_path):
    write_case(tmp_path, "ct-fp8-rows")
    name = f"{Q}.weight_zero_point"
    edit_tensors(tmp_path, lambda _: {name: torch.zeros(128, 1).to(torch.float8_e4m3fn)})
    assert not Checkpoint(tmp_path).notes
    edit_tensors(tmp_path, lambda _: {name: torch.ones(128, 1).to(torch.float8_e4m3fn)})
    with pytest.raises(NybbleError, match="symmetric, but it has zero points"):
        Checkpoint(tmp_path)


def test_our_gptq_export_of_neox_opens_with_its_head_under_two_names(tmp_path):
    write_sample(tmp_path / "source", s.gptq_settings(), s.gptq, None, "gpt_neox")
    exported = nybble.export(tmp_path / "source", tmp_path / "out", format="gptq")
    assert "lm_head.weight" in (exported / "model.safetensors.index.json").read_text()
    assert Checkpoint(exported).nbytes == Checkpoint(tmp_path / "source").nbytes
