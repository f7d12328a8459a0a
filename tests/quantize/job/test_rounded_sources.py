"""A model that was published in FP8 or FP4 is quantized as its dense copy would be."""

import json
from functools import partial

import pytest
import torch

import nybble
from nybble import NybbleError
from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import format_bytes
from nybble_model.storage.hub import resolve_model
from nybble_quantize.job.pipeline import quantize_model
from nybble_quantize.job.recipe import Recipe
from tests.model.formats import samples as s
from tests.model.formats.cases import MODELOPT
from tests.model.formats.mixtures import save_mixture, tensors_of, write_gpt_oss, write_twins
from tests.models import edit_json, save_model

DENSE = "model.layers.0.self_attn.k_proj"


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    return write_gpt_oss(tmp_path_factory.mktemp("gpt_oss"))


@pytest.fixture(scope="module")
def fp8(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fp8")
    source = save_model(folder / "source", dtype=torch.bfloat16, num_hidden_layers=1)
    settings = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    return write_twins(source, folder, settings, partial(s.fp8, block=(32, 32), name="weight_scale_inv"))[0]


@pytest.fixture(scope="module")
def nvfp4(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nvfp4")
    packed, _ = write_twins(save_mixture(folder / "source"), folder, MODELOPT, partial(s.nvfp4, modelopt=True))
    edit_json(packed / "config.json", dtype=...)
    return packed


@pytest.mark.parametrize(
    ("name", "format", "dtype", "settings"),
    [
        ("fp8", "FP8", "bfloat16", {"samples": 2, "seq_len": 32}),
        ("gpt_oss", "MXFP4", "float32", {"samples": 0}),
        ("nvfp4", "NVFP4", "bfloat16", {"method": "rtn"}),
    ],
)
def test_the_checkpoint_is_that_of_the_dense_copy_with_a_note(name, format, dtype, settings, request, tmp_path, caplog):
    source = request.getfixturevalue(name)
    recipe = Recipe(measures_loss=False, overrides=[f"{DENSE}=dense"], allocation="uniform", **settings)
    manifest = quantize_model(resolve_model(source), tmp_path / "direct", recipe, quiet=True)
    assert f"already rounded to {format}" in caplog.text
    assert any(f"already rounded to {format}" in note for note in manifest.cost.notes)

    dense = nybble.export(source, tmp_path / "dense", dtype=dtype)
    if name == "nvfp4":  # the export rounds its other tensors too
        assert tensors_of(tmp_path / "direct")[f"{DENSE}.weight"].equal(tensors_of(dense)[f"{DENSE}.weight"])
    else:
        quantize_model(resolve_model(dense), tmp_path / "indirect", recipe, quiet=True)
        torch.testing.assert_close(tensors_of(tmp_path / "direct"), tensors_of(tmp_path / "indirect"), rtol=0, atol=0)

    config = json.loads((tmp_path / "direct" / "config.json").read_text())
    assert config["quantization_config"] == {"quant_method": "nybble", "format_version": 2}
    sizes = {
        "weights_bytes": Checkpoint(tmp_path / "direct").nbytes,
        "original_weights_bytes": Checkpoint(source).nbytes,
    }
    assert (
        f"(original {format_bytes(sizes['original_weights_bytes'])})" in (tmp_path / "direct/report.html").read_text()
    )
    assert "already rounded" in (tmp_path / "direct" / "README.md").read_text()
    for config_only in (False,) if name == "nvfp4" else (False, True):
        summary = nybble.inspect(
            source, bits=4, overrides=recipe.overrides, allocation="uniform", config_only=config_only, **settings
        )
        assert summary["memory"]["weights_bytes"] == pytest.approx(sizes["weights_bytes"], rel=0.001)
        assert summary["memory"]["original_weights_bytes"] == sizes["original_weights_bytes"]
        assert summary["layers"][DENSE]["type"] == "dense" and "already rounded" in summary["warnings"][1]


def test_it_is_served_with_fewer_bits(gpt_oss, caplog):
    with nybble.LLM(gpt_oss, bits=3, device="cpu", max_num_seqs=1) as llm:
        assert len(llm.generate([5, 6, 7], max_tokens=2, ignore_eos=True).token_ids) == 2
    assert "already rounded to MXFP4" in caplog.text


def test_its_sensitivities_are_those_of_the_dense_copy(fp8, tmp_path, caplog):
    measure = partial(nybble.sensitivity, samples=1, seq_len=32, progress=False)
    assert list(measure(fp8)) == list(measure(nybble.export(fp8, tmp_path / "dense", dtype="bfloat16")))
    assert "already rounded to FP8" in caplog.text


def test_a_model_with_some_integer_layers_is_no_source(tmp_path):
    groups = {"a": s.ct_group(["re:.*mlp"]), "b": s.ct_group(type="float", num_bits=8, symmetric=True)}
    s.write_config(tmp_path, s.ct_settings() | {"config_groups": groups})
    with pytest.raises(NybbleError, match="already quantized"):
        nybble.inspect(tmp_path, bits=4)
