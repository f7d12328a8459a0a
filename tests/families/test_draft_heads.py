"""Multi-token-prediction heads. An answer is right whatever a head drafts, so its logits are checked directly."""

import json
import random
import shutil
from functools import cache, partial
from unittest.mock import Mock

import pytest
import torch
import transformers
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer

import nybble
from nybble import LLM, NybbleError
from nybble_model.checkpoint import Checkpoint
from nybble_model.planning.drafting import drafter_bytes, drafter_bytes_per_token
from nybble_model.text.tokenizer import Tokenizer
from nybble_server.config import LoraConfig
from nybble_server.engine.grammar_compiler import GrammarCompiler
from nybble_server.engine.messages import Request
from nybble_server.engine.sampling_params import SamplingParams
from nybble_server.worker.draft_runner import DraftRunner
from tests.adapters import save_adapter
from tests.company import drive, random_requests
from tests.drafting import drafting_engine, start
from tests.families.table import tiny_config
from tests.models import VOCAB, edit_json, random_ids, save_model, save_random

FAMILIES = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "glm4_moe", "glm4_moe_lite", "deepseek_v3"]
EXACT = {"activations": "float", "dtype": "float32"}
MTP = {"method": "mtp"}
# The published names of the parts of transformers' MtpLayer.
QWEN_NAMES = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc", "post_norm": "norm"}
DEEPSEEK_NAMES = {"enorm": "enorm", "hnorm": "hnorm", "eh_proj": "eh_proj", "post_norm": "shared_head.norm"}


def edit_tensors(folder, change):
    (path,) = folder.glob("*.safetensors")
    save_file(change(load_file(path)), path, metadata={"format": "pt"})


@pytest.fixture(scope="module")
def with_head(tmp_path_factory):
    @cache
    def build(family):
        """A folder with a head, and that head in transformers. Its layer comes from another random model."""
        folder, other = tmp_path_factory.mktemp(family), tmp_path_factory.mktemp("other")
        save_model(folder, family)
        config = tiny_config(family, vocab_size=VOCAB + 1)
        donor = save_random(other, transformers.AutoModelForCausalLM, config).model
        index = max(index for index, layer in enumerate(donor.layers) if hasattr(layer, "self_attn"))
        head = MtpLayer(donor.config, lambda *_: donor.layers[index], type(donor.norm), index).eval()

        is_qwen = family.startswith("qwen")
        prefix = "mtp" if is_qwen else f"model.layers.{config.num_hidden_layers}"
        layer = "mtp.layers.0" if is_qwen else prefix
        stored = {
            name.partition(f"layers.{index}.")[2]: x for name, x in load_file(other / "model.safetensors").items()
        }
        tensors = {f"{layer}.{name}": tensor for name, tensor in stored.items() if name}
        for own, published in (QWEN_NAMES if is_qwen else DEEPSEEK_NAMES).items():
            weight = getattr(head, own).weight.data
            tensors[f"{prefix}.{published}.weight"] = weight.add_(0.2 * torch.randn_like(weight))
        if not is_qwen:
            tensors[f"{prefix}.shared_head.head.weight"] = torch.ones(2)
        edit_tensors(folder, lambda own: own | tensors)
        return folder, head

    return build


@torch.no_grad()
def expected_logits(folder, head, tokens, num_drafted):
    """For the token after `tokens`, whose last `num_drafted` follow from the head's own outputs."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).model
    hidden = model(torch.tensor([tokens[: len(tokens) - num_drafted - 1]])).last_hidden_state
    for _ in range(num_drafted + 1):
        length = hidden.shape[1]
        embedded = model.embed_tokens(torch.tensor([tokens[1 : length + 1]]))
        positions = torch.arange(1, length + 1)[None]
        mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
        axes = positions.expand(3, 1, -1) if "qwen3_5" in model.config.model_type else positions
        output = head(embedded, hidden, model.rotary_emb(embedded, axes), mask, positions, None)
        hidden = torch.cat([hidden, output[:, -1:]], dim=1)
    checkpoint = Checkpoint(folder)
    return checkpoint.matrices[checkpoint.layout.head].read().values.float() @ output[0, -1]


def drafted_logits(folder, prompts, monkeypatch):
    """The engine's passes for each prompt in turn: the tokens so far, how many of them are drafted, and the logits."""
    workers = start(folder, MTP, EXACT).workers
    engine = drafting_engine(workers, grammars_of(folder), max_draft_tokens=3, is_head=True, looks_up=False)
    passes, drafted = [], []
    run = DraftRunner.logits

    def record(runner, plan):
        logits = run(runner, plan)
        (work,) = plan
        tokens = engine.scheduler._sequences[work.request_id].tokens
        drafted[:] = [*drafted, *work.token_ids] if work.end >= len(tokens) else []
        passes.append(([*tokens, *drafted], len(drafted), logits[0].clone()))
        return logits

    with monkeypatch.context() as patch:
        patch.setattr(DraftRunner, "logits", record)
        for prompt in prompts:
            drive(engine, [Request(id=0, prompt=prompt, params=SamplingParams(max_tokens=5, temperature=0))])
    return passes


def grammars_of(folder):
    return GrammarCompiler(Tokenizer(folder).to_json(), VOCAB)


def head_tensors(folder):
    head = Checkpoint(folder).open_draft_head().dequantized()
    matrices = {
        module: head.matrices[module].read().values for module in (*head.layout.unquantized, *head.layout.matrices(0))
    }
    return matrices | {name: vector.read() for name, vector in head.vectors.items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_draft_logits_match_transformers(with_head, family, monkeypatch):
    folder, head = with_head(family)
    stem = random_ids(32)
    # The second prompt parts from the first where a block ends, and finds the blocks before in the prefix cache.
    passes = drafted_logits(folder, [[*stem, 5], [*stem, 6, 7]], monkeypatch)
    assert [num_drafted for _, num_drafted, _ in passes[:4]] == [0, 1, 2, 0]
    for tokens, num_drafted, logits in (passes[2], passes[3], passes[-1]):
        torch.testing.assert_close(logits, expected_logits(folder, head, tokens, num_drafted), atol=2e-3, rtol=0)


@pytest.mark.parametrize(("family", "sizes"), [("qwen3_5_text", {}), ("deepseek_v3", {"tensor_parallel_size": 2})])
def test_answers_keep_their_bits(with_head, family, sizes):
    folder, _ = with_head(family)
    # With so few likely tokens, even a random head is often right.
    options = {"max_tokens": 30, "logprobs": 1, "logit_bias": {20: 40, 21: 40}}
    requests = [
        Request(
            id=id_, prompt=random_ids(20 + 9 * id_), params=SamplingParams(temperature=id_ % 2, seed=id_, **options)
        )
        for id_ in range(4)
    ]
    workers = start(folder, MTP, **sizes).workers
    try:
        make_engine = partial(drafting_engine, workers, grammars_of(folder), is_head=True, looks_up=False)
        engine = make_engine()
        assert drive(engine, requests) == drive(make_engine(max_draft_tokens=0), requests)
    finally:
        workers.close()
    assert 0 < engine.scheduler.load.num_accepted_tokens < engine.scheduler.load.num_draft_tokens


def test_so_they_do_with_adapters_snapshots_and_preemptions(with_head, tmp_path):
    folder, _ = with_head("qwen3_5_text")
    modules = tuple(f"{name}={save_adapter(folder, tmp_path / name, seed=ord(name))}" for name in "ab")
    own = start(folder, MTP, lora=LoraConfig(enable_lora=True, lora_modules=modules), prefix_cache_snapshots=5)

    def make_engine(**options):
        engine = drafting_engine(own.workers, own.grammars, is_head=True, looks_up=False, **options)
        engine.adapters = own.adapters
        return engine

    rng = random.Random(0)
    requests = [
        replace(
            request,
            adapter=rng.choice([None, "a", "b"]),
            params=replace(request.params, logit_bias={20: 40, 21: 40}),
            message_starts=[20],
        )
        for request in random_requests(rng, 16)
    ]
    alone = {request.id: drive(make_engine(max_draft_tokens=0), [request])[request.id] for request in requests}
    pools = [replace(pool, num_blocks=8) for pool in own.workers.limits.pools]
    engine = make_engine(limits=replace(own.workers.limits, max_model_len=112, pools=pools, max_tokens_per_step=23))
    for _ in range(2):
        together = drive(engine, requests, rng)
        assert len(together) > 8 and together == {id_: alone[id_] for id_ in together}
    load = engine.scheduler.load
    assert load.num_preemptions and load.num_hit_tokens and 0 < load.num_accepted_tokens < load.num_draft_tokens
    assert engine.scheduler.caches.states.pool.num_used == 0


def test_a_head_changes_no_bit_and_takes_the_planned_memory(with_head):
    folder, _ = with_head("glm4_moe")
    request = Request(id=0, prompt=random_ids(20), params=SamplingParams(max_tokens=8, seed=1, logprobs=3))
    engine = start(folder, MTP)
    assert drive(engine, [request]) == drive(start(folder, None), [request])
    head = Checkpoint(folder).open_draft_head()
    planned = drafter_bytes(head, 4, on_gpu=False, is_only_rank=True) + 32 * drafter_bytes_per_token(head, 2)
    assert engine.workers.memory()[0].draft_bytes == pytest.approx(planned, rel=0.15)


@pytest.mark.parametrize("family", ["qwen3_5_text", "glm4_moe_lite"])
def test_quantizing_keeps_the_head_and_so_does_a_dense_export(with_head, family, tmp_path, monkeypatch):
    folder, _ = with_head(family)
    packed = nybble.quantize(folder, tmp_path / "packed", bits=6, samples=0, search_paths=0, progress=False)
    original, rounded = head_tensors(folder), head_tensors(packed)
    errors = {name: float((rounded[name] - tensor).norm() / tensor.norm()) for name, tensor in original.items()}
    assert all((0 < error < 0.04) == (name in Checkpoint(packed).manifest.layers) for name, error in errors.items())
    assert max(errors.values()) > 0
    assert "also hold a multi-token-prediction head of" in nybble.inspect(packed)["warnings"][-1]

    dense = nybble.export(packed, tmp_path / "dense", format="dense", progress=False)
    ours, exported = (drafted_logits(each, [random_ids(20)], monkeypatch)[0][2] for each in (packed, dense))
    torch.testing.assert_close(ours, exported, atol=5e-3, rtol=0)


def test_a_resumed_run_keeps_the_head_that_it_had_written(with_head, tmp_path, monkeypatch):
    quantize = partial(nybble.quantize, with_head("glm4_moe")[0], tmp_path / "packed", method="rtn", progress=False)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("nybble_quantize.job.pipeline.write_reports", Mock(side_effect=KeyboardInterrupt))
        quantize()
    monkeypatch.setattr("nybble_quantize.job.pipeline.quantize_draft_head", None)
    checkpoint = Checkpoint(quantize())
    checkpoint.verify_checksums()
    assert checkpoint.open_draft_head() is not None


def test_a_dense_head_in_a_compressed_tensors_checkpoint_loads_whole(with_head, tmp_path, monkeypatch):
    folder, head = with_head("qwen3_5_text")
    packed = nybble.quantize(
        folder, tmp_path / "packed", method="rtn", bits=8, target="compressed-tensors", progress=False
    )
    exported = nybble.export(packed, tmp_path / "out", format="compressed-tensors", dtype="float32", progress=False)
    settings = json.loads((exported / "config.json").read_text())["quantization_config"]
    assert settings["ignore"].pop() == r"re:mtp\..*"
    settings["ignore"] += [module for module in head_tensors(folder) if not module.endswith(".weight")]  # as others do
    edit_json(exported / "config.json", quantization_config=settings)

    dense = nybble.export(exported, tmp_path / "dense", format="dense", progress=False)
    tokens, num_drafted, logits = drafted_logits(exported, [random_ids(20)], monkeypatch)[1]
    torch.testing.assert_close(logits, expected_logits(dense, head, tokens, num_drafted), atol=5e-3, rtol=0)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda own: {name: x for name, x in own.items() if "mtp" not in name}, "lack the multi-token-prediction head"),
        (lambda own: {name: x for name, x in own.items() if name != "mtp.norm.weight"}, "mtp.norm.weight"),
        (lambda own: own | {"mtp.gain": torch.ones(2)}, "has no place for 'mtp.gain'"),
    ],
)
def test_a_head_that_is_not_whole_is_refused_only_as_a_drafter(with_head, tmp_path, change, words):
    folder = shutil.copytree(with_head("qwen3_5_text")[0], tmp_path / "model")
    edit_tensors(folder, change)
    nybble.inspect(folder)
    with pytest.raises(NybbleError, match=words):
        LLM(folder, speculative_config=MTP)
