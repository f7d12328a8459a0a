"""LoRA adapters in the engine: their slots, their bits in any company, the prefix cache, and `LLM`."""

import random
import shutil
from collections import Counter
from functools import partial

import pytest
import torch
from msgspec.structs import replace

import nybble
from nybble_model.compute import ComputeConfig
from nybble_model.errors import NybbleError
from nybble_model.storage.origin import has_folded_scales
from nybble_server.config import EngineConfig, LoraConfig
from nybble_server.engine.core import Engine
from nybble_server.engine.drafts import PromptLookup
from nybble_server.engine.messages import Request
from nybble_server.engine.sampling_params import SamplingParams
from nybble_server.engine.scheduler import Scheduler
from nybble_server.worker.startup.loader import start_engine
from tests.adapters import chosen, peft_logprobs, save_adapter, scored
from tests.company import Oracle, drive, policy, random_requests
from tests.mock_hub import MockHub
from tests.model.export.gguf_models import save_family
from tests.models import edit_json, random_ids, save_model, save_tokenizer, transformers_logprobs
from tests.server.engine.test_scheduler import Rig

IDS = random_ids(40)
EXACT = {"dtype": "float32", "threads": 1, "progress": False}


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    options = {"a": {}, "b": {"r": 19, "target_modules": ["q_proj", "v_proj"]}, "c": {"r": 1}}
    return {
        name: save_adapter(tiny, tmp_path_factory.mktemp(name), seed=seed, **own)
        for seed, (name, own) in enumerate(options.items())
    }


def add(rig, key, max_tokens):
    request = Request(id=rig.num_added, prompt=[1, 2, 3], params=SamplingParams(max_tokens=max_tokens))
    rig.scheduler.add(request, 0, None, key)
    rig.num_added += 1


def test_a_request_that_waits_for_a_slot_holds_up_nobody_and_is_not_starved():
    rig = Rig(max_loras=1)
    for key, max_tokens in [("a", 4), ("b", 2), (None, 2), ("a", 4)]:
        add(rig, key, max_tokens)
    assert set(rig.step()) == {0, 2, 3} and rig.scheduler.load.num_waiting == 1
    add(rig, "a", 2)
    add(rig, None, 1)
    steps = [set(rig.step()) for _ in range(7)]
    assert steps == [{0, 2, 3, 5}, {0, 3}, {0, 3}, {1}, {1}, {4}, {4}] and rig.scheduler.is_idle


@pytest.mark.parametrize("seed", range(5))
def test_a_slot_holds_one_adapter_for_as_long_as_its_requests_last(seed):
    rng, rig = random.Random(seed), Rig(max_loras=2, num_blocks=6)
    keys, slots = {}, {}
    for _ in range(1000):
        if rig.num_added < 60 and rng.random() < 0.5:
            keys[rig.num_added] = rng.choice([None, "a", "a", "b", "c", "d"])
            add(rig, keys[rig.num_added], rng.randint(1, 12))
        if rng.random() < 0.05:
            rig.scheduler.remove(rng.randrange(60))
        plan = rig.scheduler.plan(0)
        for work in plan:
            assert work.adapter_key == keys[work.request_id] and work.adapter_slot <= 2
            assert slots.setdefault(work.request_id, work.adapter_slot) == work.adapter_slot
        pairs = {(work.adapter_slot, work.adapter_key) for work in plan} | {(0, None)}
        assert max(Counter(part for pair in pairs for part in pair).values()) == 1
        rig.update(plan, rig.run(plan))
    assert rig.scheduler.is_idle and len(slots) > 30


def start(model, adapters=None, **settings):
    lora = LoraConfig()
    if adapters:
        modules = tuple(f"{name}={folder}" for name, folder in adapters.items())
        lora = LoraConfig(enable_lora=True, lora_modules=modules, max_loras=2, max_lora_rank=32)
    config = EngineConfig(lora=lora, compute=ComputeConfig(threads=1), max_model_len=128, max_num_seqs=8, **settings)
    return start_engine(model, config)[0]


def with_scheduler(engine, scheduler):
    other = Engine(engine.workers, scheduler, engine.grammars)
    other.adapters = engine.adapters
    return other


def test_bits_depend_on_no_neighbour_and_the_base_keeps_those_of_a_plain_server(packed, adapters):
    rng, engine, plain = random.Random(0), start(packed, adapters), start(packed)
    requests = [replace(each, adapter=rng.choice([None, *adapters])) for each in random_requests(rng, 20)]
    alone = {}
    for request in requests:
        own = engine if request.adapter else plain
        scheduler = Scheduler(own.workers.limits, policy(prefix_caching=False), PromptLookup())
        alone |= drive(with_scheduler(own, scheduler), [request])

    wholes = {r.id: r.prompt + [o.token_id for o in alone[r.id] if o.token_id is not None] for r in requests}
    limits = engine.workers.limits
    pools = [replace(pool, num_blocks=12) for pool in limits.pools]
    tight = replace(limits, max_model_len=112, pools=pools, max_tokens_per_step=23, max_logits_per_step=12)
    scheduler = Scheduler(tight, policy(max_draft_tokens=5), Oracle(wholes, rng))
    for _ in range(2):
        together = drive(with_scheduler(engine, scheduler), requests, rng)
        assert len(together) > 10 and together == {id_: alone[id_] for id_ in together}
    assert scheduler.load.num_hit_tokens and scheduler.load.num_accepted_tokens


def test_a_request_keeps_its_adapter_when_that_is_unloaded(tiny, adapters):
    engine = start(tiny, adapters)
    params = SamplingParams(max_tokens=9, temperature=0)
    first, second, late = (Request(id=id_, prompt=IDS[:5], params=params, adapter="a") for id_ in range(3))
    expected = [output.token_id for output in drive(engine, [first])[0]]
    (before,) = engine.workers.memory()
    engine.receive(second)
    engine.adapters.remove("a")
    told = drive(engine, [late])
    assert [output.token_id for output in told[1]] == expected and told[2][0].failure.kind == "model_not_found"
    assert engine.workers.memory()[0].adapter_bytes < before.adapter_bytes


def test_adapters_match_peft_over_tensor_and_pipeline_ranks(tiny, adapters):
    ranks = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    with nybble.LLM(tiny, enable_lora=True, lora_modules={"a": adapters["a"]}, **ranks, **EXACT) as llm:
        llm.load_lora_adapter("c", adapters["c"])
        for name in "aca":
            expected = chosen(peft_logprobs(tiny, adapters[name], IDS), IDS)
            torch.testing.assert_close(scored(llm, IDS, model=name), expected, atol=1e-3, rtol=0)
        llm.unload_lora_adapter("c")
        torch.testing.assert_close(scored(llm, IDS), chosen(transformers_logprobs(tiny, IDS), IDS), atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_the_prefix_cache_goes_by_an_adapters_content(family, tmp_path):
    base, folder = save_model(tmp_path / "base", family), tmp_path / "adapter"
    first, second = (save_adapter(base, tmp_path / str(seed), seed=seed) for seed in range(2))
    shutil.copytree(first, folder)
    with nybble.LLM(base, enable_lora=True, lora_modules={"x": folder, "twin": first}, **EXACT) as llm:

        def ask(name):
            hits_before = llm._engine.scheduler.load.num_hit_tokens
            answer = llm.generate(IDS, max_tokens=3, temperature=0, logprobs=0, ignore_eos=True, model=name)
            return answer.logprobs, llm._engine.scheduler.load.num_hit_tokens - hits_before

        answers, num_cached = zip(*map(ask, [None, "x", "x", "twin", None]), strict=True)
        assert num_cached == (0, 0, 32, 32, 32) and answers[1] == answers[2] == answers[3] != answers[0] == answers[4]
        shutil.copytree(second, folder, dirs_exist_ok=True)
        with pytest.raises(NybbleError, match="already loaded.*load_inplace"):
            llm.load_lora_adapter("x", folder)
        llm.load_lora_adapter("x", folder, load_inplace=True)
        logprobs, num_cached = ask("x")
        assert num_cached == 0 and abs(logprobs[0] - peft_logprobs(base, second, IDS)[-1].max()) < 1e-3
        llm.unload_lora_adapter("x")
        with pytest.raises(NybbleError, match="no adapter of that name is loaded. Use one of: twin"):
            ask("x")


def test_an_adapter_as_the_model_finds_its_base(tiny, tiny_copy, adapters, tmp_path, monkeypatch):
    expected = chosen(peft_logprobs(tiny, adapters["b"], IDS), IDS)
    published = shutil.copytree(adapters["b"], tmp_path / "published")
    edit_json(published / "adapter_config.json", base_model_name_or_path="org/base")
    save_tokenizer(published, "Its own: {{ messages[0].content }}")
    shutil.copytree(published, tiny_copy, dirs_exist_ok=True)  # a base and its adapter in one folder
    with MockHub() as hub:
        hub.use_in_this_process(monkeypatch, tmp_path / "home")
        hub.add_repo("org/tuned", published)
        with pytest.raises(NybbleError, match="whose base model cannot be loaded. org/base .*--lora-modules"):
            nybble.LLM("org/tuned", **EXACT)
        hub.add_repo("org/base", tiny)
        hub.add_repo("org/both", tiny_copy)
        for model in ("org/tuned", "org/both", tiny_copy):
            with nybble.LLM(model, **EXACT) as llm:
                torch.testing.assert_close(scored(llm, IDS), expected, atol=1e-3, rtol=0)
                assert llm.tokenizer.template.source().startswith("Its own")


def test_bits_applies_to_the_base_of_an_adapter(tiny, adapters):
    with nybble.LLM(adapters["a"], bits=4, progress=False) as llm:
        as_model = scored(llm, IDS)
    with nybble.LLM(tiny, bits=4, enable_lora=True, lora_modules={"a": adapters["a"]}, progress=False) as llm:
        assert torch.equal(scored(llm, IDS, model="a"), as_model) and not torch.equal(scored(llm, IDS), as_model)


@pytest.fixture
def narrow(tmp_path, monkeypatch):
    """A model that every format can hold, and that is quantized quickly."""
    monkeypatch.setattr("nybble_quantize.quality.evidence.MAX_TOKENS", 512)
    return save_family(tmp_path / "base", "qwen3", num_hidden_layers=1)


@pytest.mark.parametrize(("target", "name"), [("gguf", "out.gguf"), ("gptq", "out")])
def test_an_export_with_folded_scales_takes_only_the_adapters_that_name_it(narrow, target, name, tmp_path):
    adapter = save_adapter(narrow, tmp_path / "adapter")
    recipe = {"method": "awq", "samples": 2, "seq_len": 32, "target": target}
    packed = nybble.quantize(narrow, tmp_path / "packed", **recipe, progress=False)
    exported = nybble.export(packed, tmp_path / name, format=target, progress=False)
    assert not has_folded_scales(nybble.export(packed, tmp_path / "dense", format="dense", progress=False), "dense")
    with nybble.LLM(exported, enable_lora=True, **EXACT) as llm:
        with pytest.raises(NybbleError, match=f"trained on {narrow}, .* scales are folded .* to {exported}"):
            llm.load_lora_adapter("a", adapter)
        edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(exported))
        llm.load_lora_adapter("a", adapter)


def test_so_does_another_tools_copy_that_was_made_with_awq(narrow, tmp_path, monkeypatch):
    packed = nybble.quantize(narrow, tmp_path / "packed", method="rtn", target="awq", progress=False)
    awq, compressed = (
        nybble.export(packed, tmp_path / name, format=name, progress=False) for name in ("awq", "compressed-tensors")
    )
    assert not has_folded_scales(awq, "awq")  # by its own record
    for folder in (awq, compressed):
        (folder / "nybble_origin.json").unlink()
    assert has_folded_scales(awq, "awq") and not has_folded_scales(compressed, "compressed-tensors")
    assert has_folded_scales(nybble.export(awq, tmp_path / "dense", format="dense", progress=False), "dense")

    (compressed / "recipe.yaml").write_text("default_stage:\n  default_modifiers:\n    AWQModifier: {}\n")
    adapter = save_adapter(narrow, tmp_path / "adapter")
    with MockHub() as hub:
        hub.use_in_this_process(monkeypatch, tmp_path / "home")
        hub.add_repo("org/small-AWQ", compressed)
        load = partial(nybble.LLM, "org/small-AWQ", enable_lora=True, lora_modules={"a": adapter}, **EXACT)
        with pytest.raises(NybbleError, match="scales are folded .* to org/small-AWQ"):
            load()
        edit_json(adapter / "adapter_config.json", base_model_name_or_path="org/small-AWQ")
        load().close()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "rank of 19, which is more than --max-lora-rank 16"),
        ({"enable_lora": False}, "applies only with"),
        ({"max_loras": 3, "max_cpu_loras": 2}, "Raise it to 3"),
        ({"lora_modules": ["a=x", '{"name": "a", "path": "y"}']}, "two adapters named 'a'"),
        ({"lora_modules": ["a,b=x"]}, "no comma"),
        ({"lora_modules": ['{"name": "a", "path": "y", "rank": 2}']}, "cannot hold"),
        ({"max_loras": 1024, "max_lora_rank": 512, "gpu_memory_utilization": 0.05}, "slots for LoRA adapters take"),
    ],
)
def test_settings_that_cannot_work_are_refused(tiny, adapters, keywords, message):
    with pytest.raises(NybbleError, match=message):
        nybble.LLM(tiny, progress=False, **{"enable_lora": True, "lora_modules": {"b": adapters["b"]}} | keywords)
