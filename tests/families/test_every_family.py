"""What is checked for every row of the table: its config keys and its logits, against transformers."""

import dataclasses
import inspect
import re
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import transformers

from nybble import LLM
from nybble_kernels.reference.backend import ReferenceBackend
from nybble_model.architecture.families import ALIASES, FAMILIES, read_layout
from nybble_model.architecture.family import HARMLESS_EVERYWHERE, REQUIRED_EVERYWHERE
from nybble_model.architecture.wrappers import WRAPPERS
from nybble_model.checkpoint import Checkpoint
from tests.builders import relative_error
from tests.families.table import ROWS, tiny_config
from tests.models import random_ids, save_model, transformers_logprobs
from tests.ranks import logits_in_steps

# The positions at which steps begin and end.
STEPS = {"whole": [0, 70], "in chunks": [0, 1, 17, 32, 65, 70], "decoded": [0, *range(50, 71)]}


@pytest.fixture(scope="module", params=ROWS)
def model(request, tmp_path_factory):
    return save_model(tmp_path_factory.mktemp(request.param), request.param)


def test_every_family_has_a_row():
    assert ROWS.keys() == FAMILIES.keys()


def test_the_manuals_table_has_every_family_and_wrapper():
    manual = (Path(__file__).parents[2] / "docs" / "models.md").read_text(encoding="utf-8")
    table = manual.partition("\n\\*")[0].rpartition("| --- |")[2]
    assert set(re.findall(r"`(\w+)`", table)) == {*FAMILIES, *WRAPPERS, *ALIASES}


def test_logits_match_transformers_whole_in_chunks_and_decoded(model):
    ids = random_ids(70)
    expected = transformers_logprobs(model, ids)
    for name, edges in STEPS.items():
        steps = [range(start, stop) for start, stop in pairwise(edges)]
        logits = logits_in_steps(ReferenceBackend(kv_dtype=torch.float32), Checkpoint(model), ids, steps)
        assert relative_error(logits.log_softmax(-1), expected) < 1e-4, name


def test_the_engine_on_the_native_kernels_scores_and_decodes_as_transformers_does(model):
    llm = LLM(model, device="cpu", dtype="float32", max_num_seqs=1, max_num_batched_tokens=37)
    prompt = random_ids(90)
    answer = llm.generate(prompt, max_tokens=60, ignore_eos=True, seed=0, echo=True, logprobs=0)
    ids = prompt + answer.token_ids[-60:]
    expected = transformers_logprobs(model, ids)[range(len(ids) - 1), ids[1:]]
    assert answer.logprobs[1:] == pytest.approx(expected.tolist(), abs=1e-3)


def keys_that_transformers_acts_on(model_type):
    """The fields of its config class, and whatever else that class and its model take from the config by name."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config_class]
    config_source = inspect.getsource(config_class)
    model_source = inspect.getsource(inspect.getmodule(model_class))
    by_name = re.findall(r'kwargs\.(?:get|pop)\("(\w+)"', config_source)
    by_name += re.findall(r'(?:get|has)attr\((?:self\.)?config, "(\w+)"', model_source)
    own_fields = {field.name for field in dataclasses.fields(config_class)}
    common_fields = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    return (own_fields - common_fields) | set(by_name) | config_class.attribute_map.keys()


@pytest.mark.parametrize("model_type", ROWS)
def test_a_family_reads_refuses_or_calls_harmless_every_key_that_transformers_acts_on(model_type):
    family = FAMILIES[model_type]
    known = {*family.reads, *family.harmless, *family.requires, *HARMLESS_EVERYWHERE, *REQUIRED_EVERYWHERE}
    theirs = keys_that_transformers_acts_on(model_type)
    assert "vocab_size" in theirs
    assert theirs - known == set()


@pytest.mark.parametrize("model_type", ROWS)
def test_a_familys_defaults_are_those_of_transformers(model_type):
    family, config_class = FAMILIES[model_type], transformers.CONFIG_MAPPING[model_type]
    theirs = {field.name: field.default for field in dataclasses.fields(config_class)}
    ours = {key: value for key, value in family.reads.items() if value is not None} | dict(family.requires)
    shared = ours.keys() & theirs.keys()
    assert shared and {key: ours[key] for key in shared} == {key: theirs[key] for key in shared}


@pytest.mark.parametrize("model_type", ROWS)
def test_a_config_without_rope_parameters_gets_those_that_transformers_fills_in(model_type):
    filled_in = tiny_config(model_type, rope_parameters=None).to_dict()
    bare = ROWS[model_type] | filled_in | {"rope_parameters": None}
    assert read_layout(bare) == read_layout(filled_in)
