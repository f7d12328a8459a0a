"""Readers and exports know no family. Those with norms and multipliers of their own answer as in transformers."""

import pytest
import torch
import transformers

import nybble
from nybble_model.checkpoint import Checkpoint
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
