"""A mixture is exported with modules for each expert, or refused before it is quantized."""

import pytest
import torch
import transformers

import nybble
from nybble import NybbleError
from nybble_model.checkpoint import Checkpoint
from nybble_model.storage.hub import resolve_model
from nybble_quantize.job.pipeline import quantize_model
from nybble_quantize.job.recipe import Recipe
from tests.model.export.test_export import check_round_trip
from tests.model.formats import samples as s
from tests.model.formats.mixtures import EXPERTS, changed_copy, save_mixture, tensors_of, write_twins
from tests.models import random_ids

CT = "compressed-tensors"
IDS = random_ids(24)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """Its experts are in one 3-D tensor, which no loader of a packed format reads."""
    folder = tmp_path_factory.mktemp("qwen")
    source = save_mixture(folder / "source")
    fused = transformers.AutoModelForCausalLM.from_pretrained(source).state_dict()
    return changed_copy(source, folder / "fused", dict.fromkeys(tensors_of(source)) | fused)


def quantized(source, folder, target, **settings):
    recipe = Recipe(target=target, measures_loss=False, **{"method": "rtn"} | settings)
    quantize_model(resolve_model(source), folder / "packed", recipe, quiet=True)
    return folder / "packed"


def exported(packed, format):
    """The export, once it is known to answer as the checkpoint does."""
    output = nybble.export(packed, packed.parent / "out", format=format, dtype="float32")
    checkpoint = Checkpoint(output)
    assert not checkpoint.notes
    assert (s.logprobs(checkpoint, IDS) - s.logprobs(Checkpoint(packed), IDS)).abs().mean() < 2e-3
    return output


@pytest.mark.parametrize(("format", "field"), [(CT, "weight_packed"), ("gptq", "qweight"), ("awq", "qweight")])
def test_each_expert_gets_modules_of_its_own(qwen, format, field, tmp_path, caplog):
    settings = {"method": "awq", "samples": 2, "seq_len": 32} if format == "awq" else {}  # its scales are folded
    names = tensors_of(exported(quantized(qwen, tmp_path, format, **settings), format)).keys()
    modules = {name.removesuffix(f".{field}") for name in names if name.endswith(field) and EXPERTS in name}
    assert modules == {f"{EXPERTS}.{index}.{name}_proj" for index in range(4) for name in ("gate", "up", "down")}
    assert "model.layers.0.mlp.gate.weight" in names
    assert "cannot load" not in caplog.text and "widths differ" not in caplog.text


@pytest.mark.parametrize("family", ["fused", "mixtral", "olmoe", "glm4_moe"])
def test_transformers_opens_the_export_with_no_key_missing_or_unused(qwen, family, tmp_path):
    pytest.importorskip("compressed_tensors")
    sizes = {"num_hidden_layers": 2, "num_local_experts": 6, "moe_intermediate_size": 32, "head_dim": 16}
    source = qwen if family == "fused" else save_mixture(tmp_path / "source", family, **sizes)
    packed = quantized(source, tmp_path, CT, overrides=["self_attn.*=8"])
    model, info = transformers.AutoModelForCausalLM.from_pretrained(exported(packed, CT), output_loading_info=True)
    assert not any(info.values()), info
    with torch.no_grad():
        theirs = model(torch.tensor([IDS])).logits[0].log_softmax(-1)
    assert (theirs - s.logprobs(Checkpoint(packed), IDS)).abs().mean() < 5e-3  # its weights are rounded to fp16


@pytest.mark.parametrize(
    ("family", "name"),
    [("gpt_oss", "mlp.experts.3.up_proj.bias"), ("granitemoe", "block_sparse_moe.experts.3.w3.weight_packed")],
)
def test_an_export_that_transformers_would_fill_at_random_stops_it(family, name, tmp_path, caplog):
    output = exported(quantized(save_mixture(tmp_path / "source", family), tmp_path, CT), CT)
    assert f"model.layers.0.{name}" in tensors_of(output)
    assert "transformers cannot load this export" in caplog.text
    config = transformers.AutoConfig.from_pretrained(output)
    del config.quantization_config  # or it would first ask for the compressed-tensors package
    with pytest.raises(ValueError, match="cannot read this family's packed experts"):
        transformers.AutoModelForCausalLM.from_pretrained(output, config=config)
    transformers.AutoModelForCausalLM.from_pretrained(nybble.export(output, tmp_path / "dense"))
    with pytest.raises(NybbleError, match="publishes its experts fused"):
        quantized(tmp_path / "source", tmp_path / "again", "gptq")


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"bits": 3.5}, "needs one width for all experts"),
        ({"overrides": ["experts.down_proj=8"]}, "down_proj has 8 bits and .*gate_proj has 4"),
        ({"overrides": ["experts.*=dense"]}, "gate_proj is dense"),
    ],
)
def test_a_recipe_whose_experts_no_loader_takes_is_refused_at_once(qwen, settings, reason, tmp_path):
    with pytest.raises(NybbleError, match=reason):
        quantized(qwen, tmp_path, CT, **settings)
    assert not list(tmp_path.iterdir())
    with pytest.raises(NybbleError, match=reason):
        nybble.inspect(qwen, target=CT, **{"bits": 4} | settings)


def test_another_tools_experts_are_converted_if_the_format_holds_them(tmp_path):
    source = save_mixture(tmp_path / "source")
    packed, _ = write_twins(source, tmp_path, s.awq_settings(32), lambda n, k: s.awq(n, k, group=32))
    check_round_trip(packed, tmp_path / "gptq", "gptq")
    with pytest.raises(NybbleError, match=r"experts\.gate_proj has zero points"):
        nybble.export(packed, tmp_path / "out", format=CT)
