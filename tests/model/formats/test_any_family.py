"""Readers and exports know no family. Those with norms and multipliers of their own answer as in transformers."""

import json

import pytest
import torch
import transformers

import nybble
from nybble import NybbleError
from nybble_model.checkpoint import Checkpoint
from nybble_model.outline import Outline
from tests.families.table import tiny_config
from tests.model.formats import samples as s
from tests.model.formats.cases import CASES
from tests.models import edit_json, random_ids, save_model, transformers_logprobs

FAMILIES = ["gemma3_text", "granite"]
ONE_OF_EACH_FORMAT = ["gptq-4-act-order", "awq-gemm", "ct-4", "fp8", "hqq-4", "bnb-fp4-unnamed", "higgs-padded-bf16"]
IDS = random_ids(24)  # longer than Gemma's window
TOLERANCE = 2e-3  # bitsandbytes' fp32 scales round to fp16


def write_packed(folder, family, case):
    """Save a transformers model with its linear layers packed at random, and return its log-probabilities.

    Every name and shape comes from transformers, and none from our layout.
    """
    settings, pack, sizes = CASES[case]
    save_model(folder, family, **s.SIZES | {"head_dim": 32} | sizes)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    modules = model.model.named_modules(prefix="model")
    linears = {name: module for name, module in modules if isinstance(module, torch.nn.Linear)}
    changes = {}
    for name, linear in linears.items():
        fields, weight = pack(*linear.weight.shape)
        linear.weight = torch.nn.Parameter(weight, requires_grad=False)
        changes[f"{name}.weight"] = None
        changes |= {f"{name}.{field}": tensor for field, tensor in fields.items()}
    s.edit_tensors(folder, lambda _: changes)
    if "tune_metadata" in settings:
        settings = settings | {"tune_metadata": dict.fromkeys(linears, settings["tune_metadata"])}
    edit_json(folder / "config.json", quantization_config=settings)
    return model(torch.tensor([IDS])).logits[0].log_softmax(-1)


@pytest.mark.parametrize("case", ONE_OF_EACH_FORMAT)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_packed_model_is_read_and_exported_dense(family, case, tmp_path):
    expected = write_packed(tmp_path / "packed", family, case)
    checkpoint = Checkpoint(tmp_path / "packed")
    for tensor_size in (1, 2):
        assert (s.logprobs(checkpoint, IDS, tensor_size) - expected).abs().mean() < TOLERANCE
    dense = nybble.export(tmp_path / "packed", tmp_path / "dense")
    assert (transformers_logprobs(dense, IDS) - expected).abs().mean() < TOLERANCE


@pytest.mark.parametrize("format", ["gptq", "compressed-tensors"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_packed_export_gives_the_same_answers(family, format, tmp_path):
    expected = write_packed(tmp_path / "packed", family, "awq-gemm")
    exported = Checkpoint(nybble.export(tmp_path / "packed", tmp_path / "out", format=format))
    assert exported.format == format and not exported.notes
    assert (s.logprobs(exported, IDS) - expected).abs().mean() < TOLERANCE


@pytest.fixture
def gemma_with_vision(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=tiny_config("gemma3_text"),
        vision_config=vision | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path / "wrapper")
    return tmp_path / "wrapper"


@pytest.mark.parametrize("open_model", [Checkpoint, Outline, nybble.LLM])
def test_gemma_with_a_vision_tower_is_refused_by_name(gemma_with_vision, open_model):
    with pytest.raises(NybbleError, match="Gemma3ForConditionalGeneration: a vision wrapper"):
        open_model(gemma_with_vision)


def test_its_weights_are_refused_under_a_text_config_too(gemma_with_vision):
    path = gemma_with_vision / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text())["text_config"]))
    with pytest.raises(NybbleError, match=r"lack the tensor model\.layers\.0.*but hold .*language_model"):
        Checkpoint(gemma_with_vision)
