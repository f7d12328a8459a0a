"""generation_config.json's suppress_tokens, bad_words_ids and stop_strings, against transformers' own generation."""

import shutil

import msgspec
import pytest
import torch
import transformers

import nybble
from nybble_model.errors import NybbleError
from nybble_model.text.tokenizer import Tokenizer
from nybble_server.config import GenerationConfig
from nybble_server.engine.bad_words import BadWords
from nybble_server.text import model_rules
from nybble_server.text.generation_defaults import read_defaults
from nybble_server.text.model_rules import ModelRules
from tests.models import edit_json, random_ids

PROMPT = random_ids(8)
GREEDY = {"max_tokens": 24, "temperature": 0, "ignore_eos": True}
STOP = "the end"


@pytest.fixture(scope="module")
def reference(tiny):
    """transformers' greedy answer to a prompt, under some rules."""
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)

    def answer(prompt, **settings):
        ids = model.generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False, eos_token_id=None, **settings)
        return ids[0, len(prompt) :].tolist()

    return answer


@pytest.fixture(scope="module")
def rules(reference):
    """Each rule changes the answer that the rules before it leave."""
    rules = {"suppress_tokens": [reference(PROMPT)[0]]}
    words = [[PROMPT[-1], reference(PROMPT, **rules)[0]]]  # it begins in the prompt
    for start, end in ((2, 3), (4, 6), (8, 11)):
        words.append(reference(PROMPT, **rules, bad_words_ids=words)[start:end])
    return rules | {"bad_words_ids": words}


@pytest.fixture(scope="module")
def llm(tiny, tmp_path_factory, rules):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("rules") / "model")
    edit_json(folder / "generation_config.json", **rules, stop_strings=[STOP, "<|start|>"])
    with nybble.LLM(folder, device="cpu", activations="float", progress=False) as llm:
        yield llm


@pytest.mark.parametrize("penalty", [1.0, 1.3])
def test_banned_tokens_and_words_give_the_answer_of_transformers(llm, reference, rules, penalty):
    expected = reference(PROMPT, **rules, repetition_penalty=penalty)
    assert expected != reference(PROMPT, repetition_penalty=penalty)
    assert llm.generate(PROMPT, **GREEDY, repetition_penalty=penalty).token_ids == expected


def test_draft_tokens_cannot_complete_a_bad_word(llm, rules):
    """The prompt repeats the word, so that it is drafted. The biases and the penalty would then spell it in turn."""
    word = rules["bad_words_ids"][-1]
    biases = dict.fromkeys(word, 100)
    for seed in range(5):
        ids = llm.generate(word * 6, max_tokens=60, seed=seed, logit_bias=biases, temperature=2).token_ids
        assert all(ids[start : start + 3] != word for start in range(len(ids)))


def test_a_bias_does_not_lift_a_ban_but_a_grammar_that_leaves_no_other_token_does(tiny):
    bang = Tokenizer(tiny).encode("!")
    with nybble.LLM(tiny, device="cpu", override_generation_config={"suppress_tokens": bang}, progress=False) as llm:
        assert bang[0] not in llm.generate("a", max_tokens=5, logit_bias={bang[0]: 100}).token_ids
        assert llm.generate("a", max_tokens=5, grammar='start: "!"').text == "!"


def test_stop_strings_end_an_answer_beside_the_requests_own(llm):
    text = f"One, two, {STOP} and more"
    forced = {"max_tokens": 40, "grammar": f'start: "{text}"'}
    assert llm.generate("a", **forced).text == "One, two, "
    assert llm.generate("a", **forced, stop=[f"unseen {number}" for number in range(64)]).text == "One, two, "
    assert llm.generate("a", **forced, stop="two").text == "One, "
    assert llm.generate("a", **forced, ignore_eos=True).text == text


def test_a_stop_string_that_is_a_special_token_ends_an_answer_too(llm):
    completion = llm.generate("a", max_tokens=5, logit_bias={llm.tokenizer.added_ids["<|start|>"]: 100})
    assert (completion.text, completion.finish_reason) == ("", "stop")


def test_a_word_is_found_across_the_sequence_and_its_draft():
    words = BadWords([[1, 2, 3], [2, 4], [9, 9, 9, 9, 9]])
    assert words.banned_after([7, 1, 2]) == words.banned_after([7, 1], [2]) == words.banned_after([7], [1, 2]) == {3, 4}
    assert words.banned_after([2]) == {4}
    assert words.banned_after([1, 2], [7]) == words.banned_after([9, 9, 9]) == set()


def test_the_end_token_is_no_bad_word_and_unapplied_settings_are_named(tiny, monkeypatch):
    warnings = []
    monkeypatch.setattr(model_rules.log, "warning", lambda text, names: warnings.append(names))
    fields = {"bad_words_ids": [[1], [5], [5, 10_000]], "stop_strings": "x", "suppress_tokens": None}
    rules = ModelRules.of(fields | {"num_beams": 1, "no_repeat_ngram_size": 3}, Tokenizer(tiny), 100, eos_ids={1})
    assert (rules.banned_ids, rules.bad_words_ids, rules.stop_strings) == ({5}, [], ("x",))
    assert warnings == ["no_repeat_ngram_size"]


@pytest.mark.parametrize("fields", [{"bad_words_ids": [1, 2]}, {"suppress_tokens": [-1]}, {"stop_strings": [""]}])
def test_a_malformed_rule_is_named(tmp_path, fields):
    (tmp_path / "generation_config.json").write_bytes(msgspec.json.encode(fields))
    with pytest.raises(NybbleError, match=f"generation_config.json has a bad setting: .*{next(iter(fields))}"):
        read_defaults(tmp_path, GenerationConfig())
