"""Where a family's arithmetic ends: LongRoPE's switch, and the range of fp16."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import nybble
from nybble import LLM, NybbleError
from nybble_kernels.reference.backend import ReferenceBackend
from nybble_model.backends import pick_dtype
from nybble_model.checkpoint import Checkpoint
from nybble_model.source import FolderSource
from tests.builders import relative_error
from tests.families.table import ROWS
from tests.models import edit_json, logprob_gap, random_ids, save_model, transformers_logprobs
from tests.ranks import logits_in_steps, logits_on_threads

LONGROPE = ROWS["phi3"]["rope_parameters"]


@pytest.fixture
def phi(tmp_path):
    """With the spellings of the published files, and a switch after 40 tokens."""
    folder = save_model(tmp_path / "phi", "phi3")
    edit_json(
        folder / "config.json",
        rope_parameters=...,
        rope_scaling={"type": "su", "short_factor": LONGROPE["short_factor"], "long_factor": LONGROPE["long_factor"]},
        partial_rotary_factor=0.4,
        original_max_position_embeddings=40,
        auto_map={"AutoModelForCausalLM": "microsoft/Phi-3-mini-128k-instruct--modeling_phi3.Phi3ForCausalLM"},
    )
    return folder


def error_at(length, source):
    ids = random_ids(length)
    logits = logits_in_steps(ReferenceBackend(kv_dtype=torch.float32), Checkpoint(source), ids, [range(length)])
    return relative_error(logits.log_softmax(-1), transformers_logprobs(source.path, ids))


def test_phis_context_ends_exactly_where_longrope_switches(phi):
    assert Checkpoint(phi).spec.max_position_embeddings == 40
    assert error_at(40, FolderSource(phi)) < 1e-4 < error_at(41, FolderSource(phi))
    with pytest.raises(NybbleError, match="Use 40 or less"):
        LLM(phi, device="cpu", max_model_len=41)


def test_with_the_long_factors_throughout_phi_has_its_whole_context(phi):
    source = FolderSource(phi, {"rope_scaling": LONGROPE | {"short_factor": LONGROPE["long_factor"]}})
    assert Checkpoint(source).spec.max_position_embeddings == 1024
    assert error_at(41, source) < 1e-4


@pytest.mark.parametrize(("stated", "window"), [(39, 39), (40, None), (262144, None)])
def test_a_window_that_phis_context_cannot_fill_is_no_window(phi, stated, window):
    source = FolderSource(phi, {"sliding_window": stated})
    assert [group.window for group in Checkpoint(source).spec.cache_groups] == [window]


def test_an_export_of_phi_does_not_point_to_code_that_it_lacks(phi, tmp_path):
    assert "auto_map" not in json.loads((nybble.export(phi, tmp_path / "dense") / "config.json").read_text())


@pytest.mark.parametrize("family", ["gemma2", "gemma3_text"])
def test_a_gemma_whose_residual_passes_fp16_is_right_on_a_cpu_and_refuses_fp16_activations(tmp_path, family):
    path = save_model(tmp_path, family) / "model.safetensors"
    tensors = {name: (x + 1) * 1e5 if ".post_" in name else x.clone() for name, x in load_file(path).items()}
    save_file(tensors, path, metadata={"format": "pt"})
    ids, checkpoint = random_ids(30), Checkpoint(tmp_path)
    assert not logits_in_steps(ReferenceBackend(dtype=torch.float16), checkpoint, ids, [range(30)]).isfinite().all()

    assert logprob_gap(LLM(tmp_path, device="cpu", dtype="half"), tmp_path, ids) < 0.01
    on_two_stages = logits_on_threads(checkpoint, 1, [0, 1, 2], ids)
    assert relative_error(on_two_stages.log_softmax(-1), transformers_logprobs(tmp_path, ids)) < 1e-3
    assert pick_dtype("auto", checkpoint, sixteen_bit=True) == torch.bfloat16
    with pytest.raises(NybbleError, match=f"{family} models overflow --dtype float16"):
        pick_dtype("float16", checkpoint, sixteen_bit=True)
