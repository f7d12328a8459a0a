"""Damaged folders."""

import json
import os
import pickle

import pytest
import torch

from nybble import LLM, NybbleError
from nybble_kernels.reference.backend import ReferenceBackend
from nybble_model.checkpoint import Checkpoint
from nybble_model.outline import Outline
from tests.models import edit_json

SHARD = "model-00002-of-00004.safetensors"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: os.truncate(f / SHARD, 9000), f"{SHARD} is truncated or damaged.*again"),
        (lambda f: os.truncate(f / SHARD, 0), f"{SHARD} is truncated"),
        (lambda f: (f / SHARD).unlink(), f"{SHARD} is missing"),
        (lambda f: (f / SHARD).write_text("version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        (lambda f: (f / "nybble.safetensors.index.json").unlink(), "has no weights"),
        (lambda f: edit_json(f / "nybble.safetensors.index.json", weight_map={"a": "../x"}), "in its own folder"),
        (lambda f: (f / "nybble.json").unlink(), "incomplete"),
        (lambda f: edit_json(f / "nybble.json", format_version=3), "version 3.*Upgrade"),
        (lambda f: edit_json(f / "nybble.json", layers=3), "nybble.json is damaged"),
        (lambda f: (f / "config.json").write_text("{"), "config.json is not valid JSON"),
        (lambda f: edit_json(f / "config.json", intermediate_size=64), r"gate_proj.codes.*\[168, 48\].*\[64, 48\]"),
        (lambda f: edit_json(f / "config.json", num_hidden_layers=3), "lack the tensor model.layers.2"),
        (lambda f: edit_json(f / "config.json", quantization_config={"quant_method": "quip"}), "'quip'"),
        (lambda f: (f / "tokenizer.json").unlink(), "no tokenizer.json.*--tokenizer"),
        (lambda f: (f / "tokenizer.json").write_text("{}"), "Cannot load the tokenizer"),
        (lambda f: edit_json(f / "generation_config.json", temperature="warm"), "generation_config.json.*temperature"),
    ],
)
def test_damage_is_named_with_a_remedy(packed_copy, damage, message):
    damage(packed_copy)
    with pytest.raises(NybbleError, match=message):
        LLM(packed_copy, verify=False)


@pytest.mark.parametrize("open_model", [Checkpoint, Outline])
@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"type": "lattice"}, "type is 'lattice'"),
        ({"type": "dense", "bits": 16}, "its type is dense"),
        ({"bits": 7}, "bits is 7"),
        ({"group_size": 0}, "group_size is 0"),
        ({"transform": {"gathered_width": 8, "has_scale": False, "hadamard": 1}}, "168 inputs into 8 columns"),
        ({"transform": {"gathered_width": None, "has_scale": False, "hadamard": 0}}, "hadamard is 0"),
        ({"transform": {"gathered_width": None, "has_scale": False, "hadamard": 64}}, "no whole number"),
    ],
)
def test_a_damaged_record_of_a_matrix_is_named(packed_copy, open_model, changes, reason):
    layers = json.loads((packed_copy / "nybble.json").read_text())["layers"]
    layers["model.layers.1.mlp.down_proj"] |= changes
    edit_json(packed_copy / "nybble.json", layers=layers)
    with pytest.raises(NybbleError, match=f"layers.1.mlp.down_proj is damaged: .*{reason}"):
        open_model(packed_copy)


def test_a_flipped_byte_fails_its_checksum(packed_copy):
    data = bytearray((packed_copy / SHARD).read_bytes())
    data[-100] ^= 1
    (packed_copy / SHARD).write_bytes(data)
    with pytest.raises(NybbleError, match=f"{SHARD} is damaged: the checksum"):
        LLM(packed_copy)
    assert LLM(packed_copy, verify=False).generate("a", max_tokens=1).token_ids


def test_a_wrong_kernel_fails_the_probe(packed, monkeypatch):
    monkeypatch.setattr(ReferenceBackend, "rotate", lambda self, x, angles, head_dim: x)
    with pytest.raises(NybbleError, match="probe failed"):
        LLM(packed, backend="reference", activations="float")


def test_a_pickle_cannot_run_code(tiny_copy, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tiny_copy / "model.safetensors").unlink()
    torch.save({"weight": Payload()}, tiny_copy / "pytorch_model.bin", pickle_module=pickle)
    with pytest.raises(NybbleError, match="more than tensors"):
        Checkpoint(tiny_copy)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("model", ["tiny", "packed"])
def test_lazy_weights_slice_by_rows_and_columns(model, request):
    matrix = Checkpoint(request.getfixturevalue(model)).matrices["model.layers.1.mlp.down_proj"]
    whole = matrix.read().dequantize()
    for rows, columns in [(slice(3, 41), slice(64, 168)), (slice(0, 80), slice(0, 128))]:
        assert torch.equal(matrix.read(rows, columns).dequantize(), whole[rows, columns])
