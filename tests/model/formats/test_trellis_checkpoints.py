"""A checkpoint of trellis weights, through everything that reads one."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import nybble
import nybble.hf
from nybble.cli.summary import print_summary
from nybble_kernels.doctor.inputs import random_trellis
from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import NybbleError
from tests.builders import relative_error
from tests.models import random_ids, save_model, transformers_logprobs
from tests.ranks import logits_on_threads, with_every_weight_type

SPECIFICATION = (Path(__file__).parents[3] / "docs/format.md").read_text()
# In this order, a layer's seven matrices and the five transforms meet in ever other ways.
KINDS = [
    (random_trellis, bits, group_size, {}) for bits, group_size in zip((2, 3, 4, 5, 6, 4), (256, 128) * 3, strict=True)
]


@pytest.fixture(scope="module")
def folder(packed, tmp_path_factory):
    """Its MLP is wide enough that tensor ranks cut rows, and within groups."""
    work = tmp_path_factory.mktemp("trellis")
    source = save_model(work / "dense", intermediate_size=544)
    return with_every_weight_type(source, work / "packed", Checkpoint(packed).manifest, KINDS)


@pytest.fixture(scope="module")
def expected(folder, tmp_path_factory):
    """What transformers computes from the dense export."""
    return transformers_logprobs(nybble.export(folder, tmp_path_factory.mktemp("export") / "dense"), random_ids(30))


def values_as_specified(codes, bits):
    """A row's values, from nothing but the table in docs/format.md."""
    row = re.search(
        rf"^\| {bits} \| `(.+?)` \| `(.+?)` \| (\d+) \| `(.+?)` \| `(.+?)` \|$", SPECIFICATION, re.MULTILINE
    )
    i, j, center, first, second = row.groups()
    first, second = ([int(entry) for entry in table.split()] for table in (first, second))
    values = []
    for k in range(len(codes)):
        names = {f"s{age}": codes[k - 8 * age] if k >= 8 * age else 0 for age in range(4)}
        names["u"] = names["s0"] ^ names["s2"]
        values.append(first[eval(i, names)] + second[eval(j, names)] - int(center))
    return values


def test_a_stranger_can_decode_it_from_the_specification(folder):
    tensors = {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
    layers = json.loads((folder / "nybble.json").read_text())["layers"]
    assert {(layer["type"], layer["bits"]) for layer in layers.values()} == {("trellis", bits) for bits in range(2, 7)}
    matrices = Checkpoint(folder).matrices
    for module, layer in layers.items():
        bits, ours = layer["bits"], matrices[module].read().dequantize()
        for row in (0, -1):
            stream = int.from_bytes(bytes(tensors[f"{module}.codes"][row].tolist()), "little")
            values = values_as_specified([stream >> k * bits & 2**bits - 1 for k in range(ours.shape[1])], bits)
            scales = tensors[f"{module}.scales"][row].tolist()
            assert [scales[k // layer["group_size"]] * value for k, value in enumerate(values)] == ours[row].tolist()


def test_the_specifications_example_is_right():
    values = values_as_specified([9] * 8 + [3] * 8 + [6], 4)[::8]
    assert "has the values {}, {} and {} there".format(*values) in SPECIFICATION


@pytest.mark.parametrize("tensor_size", [1, 2, 3, 4])
def test_tensor_ranks_compute_what_the_dense_export_does(folder, expected, tensor_size):
    checkpoint = Checkpoint(folder)
    logits = logits_on_threads(checkpoint, tensor_size, [0, checkpoint.spec.num_layers], random_ids(30))
    assert relative_error(logits.log_softmax(-1), expected) < 1e-4


def test_transformers_runs_it_packed_and_saves_the_same_codes(folder, expected, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert relative_error(model(torch.tensor([random_ids(30)])).logits[0].log_softmax(-1), expected) < 1e-4
    model.save_pretrained(tmp_path)  # now only the kernels hold the codes
    saved = load_file(tmp_path / "model.safetensors")
    stored = {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
    for module in Checkpoint(folder).manifest.layers:
        assert torch.equal(saved[f"{module}.weight.codes"], stored[f"{module}.codes"]), module


def test_inspect_names_the_type(folder, capsys):
    print_summary(nybble.inspect(folder))
    assert "x 5-bit trellis in groups of 128" in capsys.readouterr().out


@pytest.mark.parametrize("format", ["gptq", "awq", "compressed-tensors"])
def test_an_integer_export_refuses_it_by_name(folder, format, tmp_path):
    with pytest.raises(NybbleError, match=f"has a trellis code.*--target {format}.*--format dense"):
        nybble.export(folder, tmp_path / "out", format=format)


def test_a_manifest_with_groups_that_no_kernel_takes_is_refused(folder, tmp_path):
    damaged = shutil.copytree(folder, tmp_path / "damaged")
    manifest = json.loads((damaged / "nybble.json").read_text())
    manifest["layers"]["model.layers.0.mlp.up_proj"]["group_size"] = 64
    (damaged / "nybble.json").write_text(json.dumps(manifest))
    with pytest.raises(NybbleError, match=r"up_proj.*multiple of 128"):
        Checkpoint(damaged)
