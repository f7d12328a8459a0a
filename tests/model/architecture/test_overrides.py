"""--hf-overrides: the result is the model that transformers makes of a config.json with the same change."""

import json
import logging
import shutil

import pytest

import nybble
from nybble import LLM, NybbleError
from nybble_model.architecture.families import read_layout
from nybble_model.architecture.overrides import apply_overrides
from tests.families.table import tiny_config
from tests.models import edit_json, logprob_gap, random_ids
from tests.processes import run_cli

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
NEW = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}}
OLD = {"rope_parameters": None, "rope_scaling": {"type": "linear", "factor": 2.0}, "rope_theta": 500.0}
THETA = {"rope_theta": 50.0}


def layout(family, changes, overrides=None):
    return read_layout(apply_overrides(tiny_config(family).to_dict() | changes, overrides))


@pytest.mark.parametrize("stated", [NEW, OLD, OLD | {"original_max_position_embeddings": 16}])
@pytest.mark.parametrize(
    ("overrides", "meant"),
    [
        (THETA, NEW["rope_parameters"] | THETA),
        ({"rope_scaling": YARN}, YARN | {"rope_theta": 500.0}),
        ({"rope_parameters": YARN}, YARN | {"rope_theta": 500.0}),
        ({"rope_parameters": YARN | THETA}, YARN | THETA),
        ({"rope_scaling": None}, {"rope_theta": 500.0}),
    ],
)
def test_rope_may_be_overridden_in_either_spelling_whichever_the_file_has(stated, overrides, meant):
    assert layout("qwen2", stated, overrides) == layout("qwen2", {"rope_parameters": meant})


def test_other_families_spellings_of_rope_are_overridden_too():
    meant = {"rope_theta": 50.0, "partial_rotary_factor": 0.5}
    overridden = layout("gpt_neox", {}, {"rotary_emb_base": 50.0, "rotary_pct": 0.5})
    assert overridden == layout("gpt_neox", {"rope_parameters": meant})
    meant = {"full_attention": YARN, "sliding_attention": THETA}
    overridden = layout("gemma3_text", {}, {"rope_scaling": YARN, "rope_local_base_freq": 50.0})
    assert overridden == layout("gemma3_text", {"rope_parameters": meant})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"rope_thetta": 5}, "no effect.*Did you mean rope_theta"),
        ({"sliding_window": 8}, "no effect"),
        ({"quantization_config": {}}, "describes the weight files"),
        ({"eos_token_id": 7}, "stop_token_ids"),
        ({"is_causal": False}, "is_causal"),
        ({"rope_scaling": 3}, "--hf-overrides sets rope_scaling to 3"),
        ("{'a': 1}", "not valid JSON"),
        ("[]", "Give a JSON object"),
        (print, "not valid JSON"),
    ],
)
def test_an_override_that_cannot_act_is_refused(packed, overrides, message):
    with pytest.raises(NybbleError, match=message):
        LLM(packed, hf_overrides=overrides)


@pytest.fixture
def edited(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "edited")
    edit_json(folder / "config.json", rope_parameters=THETA)
    return folder


@pytest.mark.parametrize("ranks", [{}, {"tensor_parallel_size": 2}])
def test_overrides_reach_every_rank_and_can_lift_a_refusal(tiny_copy, edited, ranks):
    edit_json(tiny_copy / "config.json", sliding_window=8)
    llm = LLM(tiny_copy, dtype="float32", hf_overrides=THETA | {"sliding_window": None}, **ranks)
    assert logprob_gap(llm, edited, random_ids(60)) < 1e-4
    llm.close()


def test_eval_takes_overrides(tiny, edited):
    done = run_cli("eval", tiny, "--hf-overrides", json.dumps(THETA), "--windows", 1, "--json")
    expected = nybble.evaluate(edited, windows=1, progress=False)
    assert json.loads(done.stdout)["perplexity"] == pytest.approx(expected["perplexity"])


def test_the_probe_is_replayed_unless_an_override_changes_the_arithmetic(packed, edited, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    LLM(packed, hf_overrides={"max_position_embeddings": 512})
    assert "the probe is within" in caplog.text
    llm = LLM(packed, hf_overrides=THETA, activations="float", dtype="float32")
    assert "probe is not replayed" in caplog.text
    dense = nybble.export(packed, tmp_path / "dense", format="dense")
    shutil.copy(edited / "config.json", dense)
    assert logprob_gap(llm, dense, random_ids(60)) < 1e-4
