"""A separate draft model on the real CPU back end."""

import json
import random
import shutil

import pytest
from msgspec.structs import replace

from nybble import LLM, NybbleError
from nybble_model.text.tokenizer import Tokenizer
from nybble_server.api.http.metrics import Metrics
from nybble_server.engine.grammar_compiler import GrammarCompiler
from nybble_server.engine.messages import Request, Update
from nybble_server.engine.sampling_params import SamplingParams
from tests.company import GRAMMARS, check_same_bits, drive
from tests.drafting import drafting_engine, eager_drafter, start
from tests.models import VOCAB, random_ids, save_model


@pytest.fixture(scope="module")
def grammars(packed):
    return GrammarCompiler(Tokenizer(packed).to_json(), VOCAB)


@pytest.fixture(scope="module")
def twins(tiny):
    """The workers of a model that is its own draft model, so that every draft should be right."""
    return start(tiny, {"model": tiny}).workers


def ask(id_, prompt, **options):
    return Request(id=id_, prompt=prompt, params=SamplingParams(**{"max_tokens": 40, "seed": id_} | options))


def test_answers_keep_their_bits_in_any_company(packed, tiny, grammars):
    check_same_bits(start(packed, {"model": tiny}).workers, grammars, 0, num_requests=16, make_drafter=eager_drafter)


def test_so_they_do_on_several_ranks_of_which_one_holds_the_draft_model(packed, tiny, grammars):
    workers = start(packed, {"model": tiny}, pipeline_parallel_size=2).workers
    try:
        assert [memory.draft_bytes > 0 for memory in workers.memory()] == [False, True]
        request = ask(0, random_ids(30), temperature=0, logprobs=1)
        engine = drafting_engine(workers, grammars)
        assert drive(engine, [request]) == drive(drafting_engine(workers, grammars, max_draft_tokens=0), [request])
        assert engine.scheduler.load.num_accepted_tokens > 0
    finally:
        workers.close()


def test_the_drafters_cache_stays_right_through_preemption_shared_prefixes_sampling_and_grammars(twins, grammars):
    """Any wrong entry in it would cost a draft token."""
    rng = random.Random(0)
    stem = random_ids(50)
    options = [{"temperature": 0}, {"temperature": 0.8, "top_k": 20}, {"temperature": 0, "grammar": GRAMMARS[1]}]
    requests = [ask(id_, stem[: rng.randint(20, 50)] + random_ids(3, id_), **options[id_ % 3]) for id_ in range(12)]
    limits = replace(
        twins.limits, max_model_len=112, max_num_seqs=4, pools=[replace(twins.limits.pools[0], num_blocks=9)]
    )
    engine = drafting_engine(twins, grammars, limits=limits, looks_up=False)
    drive(engine, requests, rng)
    load = engine.scheduler.load
    assert load.num_preemptions and load.num_hit_tokens
    assert load.num_accepted_tokens == load.num_draft_tokens > 200
    assert sum(load.num_accepted_by_position) == load.num_accepted_tokens and len(load.num_accepted_by_position) == 4


def test_a_cached_prefix_is_not_computed_again_for_the_draft_model(twins, grammars, monkeypatch):
    sizes = []
    run = twins.draft
    monkeypatch.setattr(twins, "draft", lambda plan: sizes.append(len(plan[0].token_ids)) or run(plan))
    engine = drafting_engine(twins, grammars, looks_up=False)
    for expected in (101, 5):
        sizes.clear()
        drive(engine, [ask(0, random_ids(100), temperature=0, max_tokens=5)])
        assert sizes[0] == expected


def test_a_draft_model_may_have_another_family_padding_and_context(tiny, tmp_path, grammars):
    other = save_model(tmp_path, "gemma3_text", vocab_size=VOCAB - 3, max_position_embeddings=48)
    engine = start(tiny, {"model": other})
    assert engine.scheduler._drafter._shape.max_length == 48
    request = ask(0, random_ids(30), logit_bias={VOCAB - 1: 3.0}, logprobs=1)
    drafting = drafting_engine(engine.workers, grammars, max_length=48, looks_up=False)
    assert drive(drafting, [request]) == drive(drafting_engine(engine.workers, grammars, max_draft_tokens=0), [request])
    assert drafting.scheduler.load.num_drafts > 0


def test_a_draft_model_with_recurrent_state_forgets_its_drafts_and_frees_its_slots(tmp_path, grammars):
    hybrid = save_model(tmp_path, "qwen3_5_text")
    workers = start(hybrid, {"model": hybrid}).workers
    requests = [ask(id_, random_ids(20 + id_, id_), temperature=id_ % 2, logprobs=0) for id_ in range(7)]
    engine = drafting_engine(workers, grammars, num_state_slots=4, looks_up=False)
    assert drive(engine, requests) == drive(drafting_engine(workers, grammars, max_draft_tokens=0), requests)
    load = engine.scheduler.load
    assert load.num_accepted_tokens == load.num_draft_tokens > 100
    assert sorted(engine.scheduler._drafter._cache._free_slots) == [0, 2]


def test_its_memory_is_planned_and_reported(packed, tiny):
    alone, both = (start(packed, config, kv_cache_memory_bytes=1 << 17) for config in (None, {"model": tiny}))
    assert both.workers.limits.num_blocks == alone.workers.limits.num_blocks // 2  # the two have one shape
    drive(both, [ask(0, random_ids(30))])
    (memory,) = both.workers.memory()
    (dense,) = start(tiny, None).workers.memory()
    assert memory.draft_bytes == dense.weights_bytes + memory.kv_bytes


def test_the_metrics_show_its_memory_and_the_accepted_tokens_by_position(twins, grammars):
    engine = drafting_engine(twins, grammars, max_draft_tokens=2, looks_up=False)
    drive(engine, [ask(0, random_ids(10), max_tokens=9)])  # one token from the prompt, and then 3 + 3 + 2
    metrics = Metrics("model")
    metrics.record_step(Update(outputs=[], load=engine.scheduler.load, memory=twins.memory()))
    samples = [sample for family in metrics.collect() for sample in family.samples]
    by_position = {each.labels["position"]: each.value for each in samples if "accepted_tokens_per_pos" in each.name}
    assert by_position == {"0": 3, "1": 2}
    assert [each.value for each in samples if each.labels.get("use") == "draft"] == [twins.memory()[0].draft_bytes]


def test_llm_quantizes_a_dense_draft_model_with_the_model(tiny):
    config = {"method": "draft_model", "model": tiny, "num_speculative_tokens": 3}
    with LLM(tiny, bits=4, speculative_config=config) as llm, LLM(tiny, bits=4, num_speculative_tokens=0) as plain:
        (memory,) = llm._engine.workers.memory()
        assert memory.draft_bytes == memory.weights_bytes + memory.kv_bytes
        assert llm.generate("Once", max_tokens=20, seed=1).text == plain.generate("Once", max_tokens=20, seed=1).text


def test_two_counts_of_draft_tokens_are_refused(tiny):
    with pytest.raises(NybbleError, match="--num-speculative-tokens is 0, but --speculative-config asks for 3"):
        LLM(tiny, num_speculative_tokens=0, speculative_config={"method": "ngram", "num_speculative_tokens": 3})


def test_another_vocabulary_is_refused(tiny, tmp_path):
    other = shutil.copytree(tiny, tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(
        NybbleError, match=r"has another vocabulary: its token \d+ is 'b', and the served model's is 'a'"
    ):
        LLM(tiny, speculative_config={"model": other})


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({}, "has no method"),
        ({"method": "eagle3", "model": "a/b"}, "the method 'eagle3' is not supported"),
        ({"method": "draft_model"}, "names no draft model"),
        ({"method": "mtp", "model": "a/b"}, "takes no model"),
        ({"method": "mtp"}, "llama model has no multi-token-prediction head"),
        ({"method": "mtp", "num_speculative_tokens": 0}, "no use with 0"),
        ({"method": "mtp", "num_speculative_tokens": "2"}, "num_speculative_tokens cannot be '2'"),
        ({"method": ["mtp"]}, "method cannot be"),
        ({"model": "a/b", "draft_tensor_parallel_size": 2}, "draft_tensor_parallel_size"),
        ({"model": "a/b", "quantization": "fp8"}, "with 'quantization' is not supported"),
        ({"model": "./absent"}, "The draft model cannot be used"),
        ("[", "not valid JSON"),
    ],
)
def test_a_config_that_cannot_work_is_refused(tiny, config, words):
    with pytest.raises(NybbleError, match=words):
        LLM(tiny, speculative_config=config)
