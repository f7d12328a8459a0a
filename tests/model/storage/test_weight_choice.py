"""Which weights are taken from a folder that holds several sets."""

import itertools
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import nybble
from nybble import NybbleError
from nybble_model.checkpoint import Checkpoint
from tests.models import edit_json

NORM = "model.norm.weight"
ENTRIES = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "pytorch_model.safetensors",
    "model.bin",
]


def write_weights(folder, tensors, entry):
    """A whole set of weights, which its final norm tells from the others."""
    tensors = tensors | {NORM: torch.full_like(tensors[NORM], ENTRIES.index(entry))}
    name = entry
    if entry.endswith(".index.json"):
        name = entry.removesuffix(".index.json").replace(".", "-00001-of-00001.")
        (folder / entry).write_text(json.dumps({"metadata": {}, "weight_map": dict.fromkeys(tensors, name)}))
    if name.endswith(".safetensors"):
        save_file(tensors, folder / name, metadata={"format": "pt"})
    else:
        torch.save(tensors, folder / name)


def check_same_choice(folder):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()[NORM]
    assert torch.equal(Checkpoint(folder).vectors[NORM].read(), theirs)


@pytest.mark.parametrize("pair", list(itertools.combinations(ENTRIES, 2))[:-1], ids="+".join)
def test_of_two_sets_of_weights_we_take_the_one_that_transformers_takes(tiny, tiny_copy, pair):
    (tiny_copy / "model.safetensors").unlink()
    for entry in pair:
        write_weights(tiny_copy, load_file(tiny / "model.safetensors"), entry)
    check_same_choice(tiny_copy)


def test_the_config_may_name_the_weights(tiny, tiny_copy):
    edit_json(tiny_copy / "config.json", transformers_weights="pytorch_model.safetensors")
    with pytest.raises(NybbleError, match="transformers_weights"):
        Checkpoint(tiny_copy)
    write_weights(tiny_copy, load_file(tiny / "model.safetensors"), "pytorch_model.safetensors")
    check_same_choice(tiny_copy)


def test_ranks_can_tell_two_commits_of_a_model_apart(tiny, tiny_copy):
    assert Checkpoint(tiny_copy).fingerprint == Checkpoint(tiny).fingerprint
    tensors = load_file(tiny / "model.safetensors")
    tuned = "model.layers.1.self_attn.v_proj.weight"
    save_file(tensors | {tuned: tensors[tuned] + 0.01}, tiny_copy / "model.safetensors")
    assert Checkpoint(tiny_copy).fingerprint != Checkpoint(tiny).fingerprint


@pytest.mark.parametrize("has_base", [True, False])
def test_an_adapter_that_cannot_be_applied_is_refused_and_not_ignored(tiny_copy, tmp_path, has_base):
    (tiny_copy / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    if not has_base:
        (tiny_copy / "config.json").unlink()
    with pytest.raises(NybbleError, match=r"PEFT adapter.*merge_and_unload"):
        nybble.evaluate(tiny_copy)
    for load in (nybble.LLM, lambda folder: nybble.quantize(folder, tmp_path / "out")):
        with pytest.raises(NybbleError, match="no adapter_model.safetensors" if has_base else "names none"):
            load(tiny_copy)
