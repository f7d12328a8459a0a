"""Sampling and batching, through the Python API."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from nybble import LLM, NybbleError
from nybble_kernels.reference.backend import ReferenceBackend
from nybble_server.engine.messages import MAX_PROMPT_SCORES
from tests.models import edit_json, random_ids, transformers_logprobs

PROMPT = random_ids(12)


@pytest.fixture(scope="module", params=["cpu", "reference"])
def llm(request, tiny):
    return LLM(tiny, backend=request.param, device="cpu", dtype="float32")


@pytest.mark.parametrize("penalty", [1.0, 1.7])
def test_greedy_decoding_matches_transformers(llm, tiny, penalty):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=60, do_sample=False, repetition_penalty=penalty)
    actual = llm.generate(PROMPT, max_tokens=60, temperature=0, repetition_penalty=penalty)
    assert actual.token_ids == expected[0, len(PROMPT) :].tolist()


@pytest.mark.parametrize(
    ("options", "warper"),
    [
        ({"top_k": 4}, transformers.TopKLogitsWarper(4)),
        ({"top_p": 0.6}, transformers.TopPLogitsWarper(0.6)),
        ({"min_p": 0.3}, transformers.MinPLogitsWarper(0.3)),
    ],
)
def test_draws_follow_the_distribution_of_transformers_filters(llm, tiny, options, warper):
    expected = warper(None, transformers_logprobs(tiny, PROMPT[:2])[-1:] / 0.6)[0].softmax(-1)
    counts = Counter(
        llm.generate(PROMPT[:2], max_tokens=1, temperature=0.6, seed=s, **options).token_ids[0] for s in range(500)
    )
    assert all(expected[token] > 0 for token in counts)
    assert max(abs(counts[token] / 500 - share) for token, share in enumerate(expected.tolist())) < 0.06


def test_penalties_and_bias_shift_the_logits_but_not_the_reported_logprobs(llm, tiny):
    bias = {5: 6.0, 9: 5.0}
    options = {"presence_penalty": 0.5, "frequency_penalty": 0.7, "logit_bias": bias, "ignore_eos": True}
    actual = llm.generate(PROMPT, max_tokens=25, temperature=0, logprobs=0, **options)
    rows = transformers_logprobs(tiny, PROMPT + actual.token_ids)[len(PROMPT) - 1 : -1]
    assert actual.logprobs == pytest.approx(rows[range(25), actual.token_ids].tolist(), abs=1e-3)
    for step, row in enumerate(rows):
        row[list(bias)] += torch.tensor(list(bias.values()))
        for token, count in Counter(actual.token_ids[:step]).items():
            row[token] -= 0.5 + 0.7 * count
        assert row.argmax() == actual.token_ids[step]


def test_every_end_id_stops_unless_ignored_or_too_early(tiny_copy):
    edit_json(tiny_copy / "generation_config.json", eos_token_id=[1, 77])
    llm = LLM(tiny_copy)

    def ending(**options):
        completion = llm.generate(PROMPT, max_tokens=40, temperature=0, logit_bias={77: 100}, **options)
        return len(completion.token_ids), completion.finish_reason

    assert ending() == (1, "stop")
    assert ending(ignore_eos=True) == (40, "length")
    assert ending(ignore_eos=True, stop_token_ids=[77]) == (1, "stop")
    assert ending(min_tokens=5) == (6, "stop")


def test_generation_config_gives_defaults_that_a_request_overrides(tiny_copy):
    edit_json(tiny_copy / "generation_config.json", top_k=1, max_new_tokens=9)
    llm = LLM(tiny_copy)
    greedy = llm.generate(PROMPT, temperature=0).token_ids
    assert len(greedy) == 9 and llm.generate(PROMPT, seed=1).token_ids == greedy
    assert llm.generate(PROMPT, seed=1, top_k=0).token_ids != greedy


def test_a_request_has_the_same_bits_alone_batched_chunked_and_preempted(packed):
    prompts = [random_ids(length, seed=length) for length in (1, 9, 40, 77, 16, 33)]
    options = {"max_tokens": 50, "seed": 3, "logprobs": 2, "echo": True, "ignore_eos": True}
    roomy = LLM(packed, device="cpu", threads=1)
    alone = [roomy.generate(prompt, **options) for prompt in prompts]
    sizes = {"max_num_seqs": 5, "max_num_batched_tokens": 29, "kv_cache_memory_bytes": 10 * 8192}  # 10 blocks
    tight = LLM(packed, device="cpu", threads=3, **sizes)
    assert tight.generate(prompts, **options) == alone
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda prompt: tight.generate(prompt, **options), prompts)) == alone


def test_a_stream_equals_the_whole_and_may_be_abandoned(llm):
    options = {"max_tokens": 30, "seed": 1, "ignore_eos": True}
    abandoned = llm.stream_chat("first", **options)
    next(abandoned)
    assert "".join(llm.stream_chat("hello", **options)) == llm.chat("hello", **options).text != ""


def test_non_finite_logits_fail_their_own_request_only(tiny_copy):
    tensors = {key: tensor.clone() for key, tensor in load_file(tiny_copy / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][399] = torch.nan
    save_file(tensors, tiny_copy / "model.safetensors")
    llm = LLM(tiny_copy)
    before = llm.generate([5, 6], max_tokens=3, temperature=0)
    with pytest.raises(NybbleError, match="not finite"):
        llm.generate([5] * 9 + [399], max_tokens=3)
    assert llm.generate([5, 6], max_tokens=3, temperature=0) == before  # in the block that the other left NaN in


def test_running_out_of_memory_in_a_step_is_reported_as_that(tiny, monkeypatch):
    llm = LLM(tiny, backend="reference", num_speculative_tokens=0)
    expected, bystander = llm.chat("a", seed=0, max_tokens=20).text, llm.stream_chat("a", seed=0, max_tokens=20)
    first_piece = next(bystander)
    add = ReferenceBackend.add

    def add_only_one_token(self, x, *others):
        return add(self, x, *others) if len(x) == 1 else torch.empty(1 << 60, dtype=torch.uint8)

    monkeypatch.setattr(ReferenceBackend, "add", add_only_one_token)
    with pytest.raises(NybbleError, match="out of memory on cpu in a step of 1[23] tokens.*--max-num-batched-tokens"):
        llm.generate(PROMPT)
    assert first_piece + "".join(bystander) == expected


def test_a_prompt_whose_scores_come_in_pieces_is_echoed_whole(long):
    llm, text = LLM(long, device="cpu", dtype="float32"), "漢字 and é, " * 200
    ids = llm.tokenizer.encode(text)[:-4]
    scored, plain = (llm.generate(ids, max_tokens=3, echo=True, seed=0, logprobs=count) for count in (0, None))
    assert len(ids) > 2 * MAX_PROMPT_SCORES and scored.token_ids == plain.token_ids
    assert scored.text == plain.text == llm.tokenizer.decode(plain.token_ids)
    expected = transformers_logprobs(long, scored.token_ids)[range(len(ids) + 2), scored.token_ids[1:]]
    assert scored.logprobs[1:] == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_prefix_cache_larger_than_the_kv_cache_is_logged(tiny, caplog):
    LLM(tiny, max_model_len=32, max_num_seqs=2, prefix_cache_tokens=64)
    assert "--prefix-cache-tokens" not in caplog.text
    LLM(tiny, max_model_len=32, max_num_seqs=2, prefix_cache_tokens=65)
    assert "--prefix-cache-tokens is 65, but the KV cache has room for 64 tokens" in caplog.text
