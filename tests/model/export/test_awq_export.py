"""`--target awq` and `export --format awq`, and the folding of channel scales that the awq method needs."""

import subprocess
import sys
from importlib.util import module_from_spec, spec_from_file_location

import pytest
import torch
import transformers
from safetensors.torch import load_file

import nybble
from nybble import NybbleError
from nybble_kernels.weight_format import WeightFormat
from nybble_model.checkpoint import Checkpoint
from nybble_model.export.dense import dense_matrix
from nybble_quantize.methods.grid import fit_grid
from tests.builders import randn
from tests.model.formats.samples import FIXTURES, needs_fixtures
from tests.models import random_ids, save_model, transformers_logprobs

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4}
FEW = {"samples": 2, "seq_len": 32, "progress": False}


@pytest.fixture(autouse=True)
def _little_evidence(monkeypatch):
    monkeypatch.setattr("nybble_quantize.quality.evidence.MAX_TOKENS", 256)


def tensors_in(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def logprobs(folder, tmp_path):
    """transformers' log-probabilities for the weights that we read from a folder."""
    return transformers_logprobs(
        nybble.export(folder, tmp_path / f"{folder.name}-dense", progress=False), random_ids(40)
    )


@needs_fixtures
def test_an_export_gives_back_autoawqs_own_tensors(tmp_path):
    theirs = FIXTURES / "awq-4bit-g128-qwen2"
    ours = nybble.export(theirs, tmp_path / "out", format="awq", progress=False)
    torch.testing.assert_close(tensors_in(ours), tensors_in(theirs), rtol=0, atol=0)
    settings = transformers.AwqConfig.from_dict(Checkpoint(ours).config["quantization_config"])
    assert (settings.bits, settings.group_size, settings.zero_point, settings.format) == (4, 128, True, "gemm")
    assert "Its loss was not measured" in (ours / "README.md").read_text()


@pytest.mark.parametrize(
    ("family", "format", "settings"),
    [
        ("llama", "awq", {"method": "gptq"}),
        ("llama", "awq", {"overrides": ["k_proj=dense", "up_proj=dense"]}),
        ("gemma3_text", "awq", {}),  # its norms' weights have an offset
        ("gpt_neox", "awq", {}),  # its norms have biases, and its MLP no gate
        ("granite", "gptq", {}),
    ],
)
def test_an_export_computes_what_its_checkpoint_does(family, format, settings, tmp_path):
    source = save_model(tmp_path / "source", family, **SIZES | ({"mlp_bias": True} if family == "granite" else {}))
    packed = nybble.quantize(source, tmp_path / "packed", target=format, **{"method": "awq"} | settings | FEW)
    exported = nybble.export(packed, tmp_path / "out", format=format, progress=False)
    transforms = [matrix.transform for matrix in Checkpoint(packed).matrices.values() if matrix.transform]
    assert any(transform.scale.std() > 0 for transform in transforms) == (settings.get("method") != "gptq")
    assert (logprobs(exported, tmp_path) - logprobs(packed, tmp_path)).abs().max() < 0.01
    assert any(name.endswith("mlp.act.scales") for name in tensors_in(exported)) == (family == "gpt_neox")
    assert f"{nybble.inspect(packed)['evidence']['kl']:.4f}" in (exported / "README.md").read_text()


@pytest.mark.index
def test_autoawq_decodes_an_export_to_the_checkpoints_weights(tmp_path):
    command = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--target",
        tmp_path / "site",
        "autoawq==0.2.9",
    ]
    subprocess.run(command, check=True)
    # By its file, because the package as a whole needs an older transformers.
    spec = spec_from_file_location("packing_utils", tmp_path / "site" / "awq" / "utils" / "packing_utils.py")
    autoawq = module_from_spec(spec)
    spec.loader.exec_module(autoawq)

    source = save_model(tmp_path / "source", **SIZES)
    packed = nybble.quantize(source, tmp_path / "packed", target="awq", method="rtn", progress=False)
    tensors = tensors_in(nybble.export(packed, tmp_path / "out", format="awq", progress=False))
    checkpoint = Checkpoint(packed)
    assert len(checkpoint.manifest.layers) == 7
    for module in checkpoint.manifest.layers:
        codes, zeros, scales = (tensors[f"{module}.{name}"] for name in ("qweight", "qzeros", "scales"))
        theirs = autoawq.dequantize_gemm(codes, zeros, scales.float(), 4, 32).T
        assert torch.equal(theirs, dense_matrix(checkpoint.matrices[module], torch.float32))


def test_whole_zero_points_lose_less_than_none():
    weight = randn(64, 256) + 0.5 * randn(64, 1, seed=1)
    weight[0], weight[1], weight[2] = 0, weight[1].abs(), -weight[2].abs()
    errors = []
    for has_zeros in (True, False):
        weight_format = WeightFormat(bits=4, group_size=64, has_zeros=has_zeros)
        grid = fit_grid(weight, weight_format, torch.ones(256), portable_grid=True)
        assert torch.equal(grid.zeros, grid.zeros.round().clamp(0, 15)) and (grid.scales > 0).all()
        errors.append((grid.pack(grid.nearest_codes(weight)).dequantize() - weight).square().mean())
    assert errors[0] < 0.9 * errors[1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bits": 3}, "only 4-bit"),
        ({"bits": 4.5}, "only 4-bit"),
        ({"fit": "8GB"}, "only 4-bit"),
        ({"overrides": ["q_proj=8"]}, "no 8-bit weights"),
        ({"method": "higgs"}, "rotation"),
        ({}, "multiples of 32"),
    ],
)
def test_what_awq_cannot_hold_is_refused_before_quantizing(tiny, tmp_path, settings, message):
    with pytest.raises(NybbleError, match=message):
        nybble.quantize(tiny, tmp_path / "packed", target="awq", progress=False, **settings)
