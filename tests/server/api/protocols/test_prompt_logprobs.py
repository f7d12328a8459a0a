"""`prompt_logprobs` through the OpenAI client and in LLM, against transformers."""

import dataclasses
import json

import openai
import pytest
import transformers

from nybble import LLM
from tests.models import random_ids, transformers_logprobs
from tests.processes import serving

HELLO = [{"role": "user", "content": "Hello, Zürich"}]


@pytest.fixture(scope="module")
def server(long):
    sizes = ["--max-num-batched-tokens", 100, "--max-num-seqs", 4, "--threads", 1]  # so prompts go in chunks
    with serving(long, "--served-model-name", "tiny", "--device", "cpu", "--dtype", "float32", *sizes) as server:
        yield server
        assert "Traceback" not in server.log


def complete(server, prompt, prompt_logprobs, **fields):
    extra = {"prompt_logprobs": prompt_logprobs, "ignore_eos": True}
    return server.client.completions.create(model="tiny", prompt=prompt, extra_body=extra, **{"max_tokens": 2} | fields)


def check_against_transformers(positions, model, ids, num_alternatives):
    expected = transformers_logprobs(model, ids)
    assert len(positions) == len(ids) and positions[0] is None
    for entries, id_, row in zip(positions[1:], ids[1:], expected, strict=False):
        assert int(next(iter(entries))) == id_
        own_rank = entries[str(id_)]["rank"]
        assert {entry["rank"] for entry in entries.values()} == {own_rank, *range(1, num_alternatives + 1)}
        assert len(entries) == num_alternatives + (own_rank > num_alternatives)
        in_order, row = row.sort(descending=True).values.tolist(), row.tolist()
        for key, entry in entries.items():
            assert abs(entry["logprob"] - row[int(key)]) < 1e-3
            assert abs(entry["logprob"] - in_order[entry["rank"] - 1]) < 1e-3


def test_each_choice_has_its_own_prompts_scores_though_the_prompt_is_cached_and_chunked(server, long):
    prompts = [random_ids(1100), [7], random_ids(40, seed=1)]  # the engine sends the first one's in two parts
    plain = complete(server, prompts, None, n=2, seed=1)
    assert not hasattr(plain.choices[0], "prompt_logprobs")
    scored = complete(server, prompts, 2, n=2, seed=1)
    assert [(choice.text, choice.logprobs) for choice in scored.choices] == [(c.text, None) for c in plain.choices]
    for prompt, first, second in zip(prompts, scored.choices[::2], scored.choices[1::2], strict=True):
        check_against_transformers(first.prompt_logprobs, long, prompt, 2)
        assert second.prompt_logprobs == first.prompt_logprobs


def test_later_samples_take_the_scored_prompt_from_the_prefix_cache(server):
    before = server.metric("nybble_prefix_cache_hits_total")
    complete(server, random_ids(200, seed=2), 0, n=4)
    assert server.metric("nybble_prefix_cache_hits_total") - before >= 3 * 100


@pytest.mark.parametrize(("logprobs", "prompt_logprobs"), [(None, 1), (0, 3), (3, 0)])
def test_it_leaves_echo_and_logprobs_as_they_are(server, logprobs, prompt_logprobs):
    prompt = random_ids(1100)
    fields = {"echo": True, "logprobs": logprobs, "n": 2, "seed": 1}
    alone = complete(server, prompt, prompt_logprobs, max_tokens=0).choices[0]
    assert alone.text == ""
    both = complete(server, prompt, prompt_logprobs, **fields)
    for choice, expected in zip(both.choices, complete(server, prompt, None, **fields).choices, strict=True):
        assert (choice.text, choice.logprobs) == (expected.text, expected.logprobs)
        assert choice.prompt_logprobs == alone.prompt_logprobs


def test_a_chat_has_them_beside_its_choices_and_llm_gives_the_same(server, long):
    reply = server.client.chat.completions.create(
        model="tiny", messages=HELLO, n=2, max_tokens=2, extra_body={"prompt_logprobs": 20, "return_token_ids": True}
    )
    ids = reply.prompt_token_ids
    check_against_transformers(reply.prompt_logprobs, long, ids, 20)
    tokenizer = transformers.AutoTokenizer.from_pretrained(long)
    for entries, id_ in zip(reply.prompt_logprobs[1:], ids[1:], strict=True):
        assert entries[str(id_)]["decoded_token"] == tokenizer.decode([id_])

    with LLM(long, device="cpu", dtype="float32", threads=1, max_model_len=128) as llm:
        assert llm.chat(HELLO, max_tokens=1).prompt_logprobs is None
        for answer in (
            llm.chat(HELLO, max_tokens=1, prompt_logprobs=20),
            llm.generate(ids, max_tokens=0, prompt_logprobs=20),
        ):
            assert json.loads(json.dumps(dataclasses.asdict(answer)))["prompt_logprobs"] == reply.prompt_logprobs


@pytest.mark.parametrize(
    ("value", "fields", "status"),
    [(21, {}, 400), (-1, {}, 400), (True, {}, 400), ("1", {}, 400), (0, {"stream": True}, 400), (20, {"n": 100}, 413)],
)
def test_what_cannot_be_answered_is_refused_by_name(server, value, fields, status):
    with pytest.raises(openai.APIStatusError) as caught:
        complete(server, [5] * 1000, value, **fields)
    assert (caught.value.status_code, caught.value.param) == (status, "prompt_logprobs")


def test_the_apis_that_have_no_place_for_it_refuse_it(server):
    with pytest.raises(openai.BadRequestError, match="prompt_logprobs"):
        server.client.responses.create(model="tiny", input="a", extra_body={"prompt_logprobs": 0})
