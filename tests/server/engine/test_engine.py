"""The engine on the real CPU back end: the same bits in any company, drafts and grammars."""

import json
import random
import re
from statistics import fmean

import pytest
import tokenizers
import transformers
from llguidance import LLMatcher

from nybble import LLM, NybbleError
from nybble_kernels.batch import BatchSize
from nybble_model.compute import ComputeConfig
from nybble_model.text.tokenizer import Tokenizer
from nybble_server.config import EngineConfig
from nybble_server.engine.grammar_compiler import GrammarCompiler
from nybble_server.engine.messages import Request
from nybble_server.engine.sampling_params import SamplingParams
from nybble_server.worker.input_buffers import InputBuffers
from nybble_server.worker.startup.loader import start_engine
from tests.company import GRAMMARS, check_same_bits, drive
from tests.models import VOCAB, random_ids


def start(folder, compute=None, **settings):
    return start_engine(folder, EngineConfig(compute=ComputeConfig(device="cpu", **compute or {}), **settings))[0]


@pytest.fixture(scope="module")
def engine(packed):
    return start(packed, {"threads": 2})


@pytest.fixture(scope="module")
def grammars(packed):
    return GrammarCompiler(Tokenizer(packed).to_json(), VOCAB)


@pytest.fixture(scope="module")
def decode(packed):
    """By the tokenizers library, and not by our own code."""
    tokenizer = tokenizers.Tokenizer.from_file(str(packed / "tokenizer.json"))
    return lambda outputs: tokenizer.decode([output.token_id for output in outputs if output.token_id is not None])


def ask(id_=0, prompt=(5, 6, 7), **options):
    params = SamplingParams(**{"max_tokens": 200, "seed": id_, "stop_token_ids": [1]} | options)
    return Request(id=id_, prompt=list(prompt), params=params)


@pytest.mark.parametrize("seed", range(4))
def test_a_request_has_the_same_bits_in_any_company(engine, grammars, seed):
    check_same_bits(engine.workers, grammars, seed)


@pytest.mark.parametrize("compute", [{"threads": 3}, {"dtype": "bfloat16"}])
def test_so_it_has_with_dense_weights(grammars, tiny, compute):
    check_same_bits(start(tiny, compute).workers, grammars, seed=4)


def test_an_8_bit_cache_holds_more_in_the_same_bytes_scores_nearly_alike_and_keeps_its_bits(packed, grammars):
    wide, narrow = (start(packed, {"kv_cache_dtype": d}, kv_cache_memory_bytes=9 * 8192) for d in ("auto", "int8"))
    request = ask(prompt=random_ids(144), max_tokens=0, prompt_logprobs=0)
    scores = (drive(engine, [request])[0][0].prompt_scores for engine in (wide, narrow))
    assert 0 < fmean(abs(a.logprob - b.logprob) for a, b in zip(*scores, strict=True)) < 0.05
    # Two layers of two heads, padded to 32 channels, with a 4-byte scale.
    assert narrow.workers.limits.num_blocks == 16 and narrow.workers.memory()[0].kv_bytes % (16 * 2 * 2 * 2 * 36) == 0
    check_same_bits(narrow.workers, grammars, seed=6)
    with pytest.raises(NybbleError, match="both set the KV cache's type"):
        start(packed, {"kv_cache_dtype": "int8", "dtype": "float32"})


def test_drafts_laid_out_for_a_cuda_graph_keep_its_shape_and_the_answers(packed, grammars, monkeypatch):
    class Splitting(InputBuffers):
        def __init__(self, *arguments, split_drafts):
            super().__init__(*arguments, split_drafts=True)

        def write(self, plan):
            size = super().write(plan)
            if all(work.num_draft for work in plan):
                sizes.append(size)
            return size

    sizes = []
    monkeypatch.setattr("nybble_server.worker.model_runner.InputBuffers", Splitting)
    check_same_bits(start(packed, max_num_seqs=5).workers, grammars, seed=5)
    assert sizes and all(
        size == BatchSize(num_tokens=(n := size.num_tokens), num_seqs=n, num_logits=n) for size in sizes
    )


def test_by_default_a_repeated_prompt_is_cached_and_a_repeating_answer_is_guessed(packed, engine):
    request = ask(prompt=random_ids(100), max_tokens=150, temperature=0, logit_bias={20: 50, 21: 50}, logprobs=1)
    plain = start(packed, enable_prefix_caching=False, num_speculative_tokens=0)
    before = engine.scheduler.load
    assert drive(engine, [request]) == drive(engine, [request]) == drive(plain, [request]) == drive(plain, [request])
    after = engine.scheduler.load
    assert after.num_hit_tokens - before.num_hit_tokens == 96 and after.num_accepted_tokens > before.num_accepted_tokens
    assert plain.scheduler.load.num_queried_tokens == plain.scheduler.load.num_drafts == 0


def test_a_random_model_writes_only_what_the_schema_allows(engine, decode):
    for outputs in drive(engine, [ask(id_, grammar=GRAMMARS[0]) for id_ in range(20)]).values():
        value = json.loads(decode(outputs))
        assert list(value) == ["name", "sizes"] and len(value["name"]) <= 12 and set(value["sizes"]) <= {1, 20}
        assert (outputs[-1].token_id, outputs[-1].finish_reason) == (None, "stop")


@pytest.mark.parametrize(
    ("lark", "options", "pattern", "reason"),
    [
        ("start: /[0-9]{3,}/", {"logit_bias": {1: 100}}, "[0-9]{3}", "stop"),
        ("start: /[0-9]{3,}/", {"logit_bias": {1: 100}, "min_tokens": 6}, "[0-9]{6,}", "stop"),
        ("start: /[0-9]{3,}/", {"logit_bias": {1: 100}, "stop_token_ids": [], "max_tokens": 9}, "[0-9]{9,}", "length"),
        ('start: "7"', {"min_tokens": 5, "stop_token_ids": []}, "7", "stop"),
        ('start: "7"', {"max_tokens": 1}, "7", "stop"),
        ('start: "7" <|end|>', {"min_tokens": 5}, "7", "stop"),
        ("start: /[0-9]*/", {"logit_bias": {1: 100}}, "", "stop"),
        ('start: ""', {}, "", "stop"),
    ],
)
def test_an_answer_ends_only_where_its_grammar_may(engine, decode, lark, options, pattern, reason):
    outputs = drive(engine, [ask(grammar=lark, **options)])[0]
    assert re.fullmatch(pattern, decode(outputs)) and outputs[-1].finish_reason == reason


CHAIN = {f"a{i}": {"allOf": [{"$ref": f"#/$defs/a{i + 1}"}, {"type": "object"}]} for i in range(5000)} | {"a5000": {}}


@pytest.mark.parametrize(
    ("grammar", "cause", "starts"),
    [
        ("start: nothing", "unknown name", False),
        ("start: \ud800", "cannot be compiled", False),
        (LLMatcher.grammar_from_json_schema({"type": "integer", "minimum": 2, "maximum": 1}), "nsatisfiable", False),
        (LLMatcher.grammar_from_json_schema({"$ref": "#/$defs/a0", "$defs": CHAIN}), "nests too deeply", False),
        ('start: "1" "2" x\nx: ' + " | ".join(f'"3" "{i}" x' for i in range(2500)), "cannot be enforced", True),
    ],
    ids=["malformed", "not text", "unsatisfiable", "overflows the stack", "explodes midway"],
)
def test_a_bad_grammar_fails_its_own_request_only(engine, grammar, cause, starts):
    others = [ask(1, max_tokens=30), ask(2, grammar=GRAMMARS[0])]
    expected, told = drive(engine, others), drive(engine, [ask(0, grammar=grammar), *others])
    *tokens, last = told.pop(0)
    assert last.failure.kind == "grammar" and cause in last.failure.cause and bool(tokens) == starts
    assert told == expected


def test_grammars_follow_a_tokenizer_from_elsewhere(tiny, tmp_path):
    pieces = ["<unk>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "\u2581", "y", "e", "s", "ye", "yes"]
    model = tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, [("y", "e"), ("ye", "s")], byte_fallback=True)
    other, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    other.decoder = decoders.Sequence([decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()])
    transformers.PreTrainedTokenizerFast(tokenizer_object=other, eos_token="</s>").save_pretrained(tmp_path)
    requests = [ask(id_, grammar="start: /yes[é-ë]{3}/") for id_ in random.Random(0).sample(range(99), 5)]
    for outputs in drive(LLM(tiny, tokenizer=tmp_path)._engine, requests).values():
        assert re.fullmatch("yes[é-ë]{3}", other.decode([output.token_id for output in outputs[:-1]]))
