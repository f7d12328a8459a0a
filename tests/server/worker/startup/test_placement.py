"""Splitting and fitting, from metadata alone."""

import logging
import random
from itertools import combinations_with_replacement, pairwise
from types import SimpleNamespace

import pytest

import nybble
from nybble import NybbleError
from nybble_model.architecture.families import read_layout
from nybble_model.checkpoint import Checkpoint
from nybble_model.planning.sharding import make_shard
from nybble_model.planning.stages import WeightSizes, balance_stages
from nybble_model.storage.folder import read_config
from nybble_server.config import EngineConfig, Torchrun
from nybble_server.worker.startup import gpu_choice
from nybble_server.worker.startup.gpu_survey import Survey
from nybble_server.worker.startup.placement import choose_gpus, place
from tests.families.table import tiny_config
from tests.models import edit_json, save_model

GB = 10**9
GPU = gpu_choice._ANY_GPU


def on_paper(folder, bits=4.25, **sizes):
    """A checkpoint of any size, with no weights behind it."""
    edit_json(folder / "config.json", head_dim=..., **sizes)
    layout = read_layout(read_config(folder))
    matrices = {
        name: SimpleNamespace(shape=(n, k), nbytes=int(n * k * bits / 8), column_step=128, transform=None)
        for part in layout.parts()
        for name, (n, k) in layout.matrices(part).items()
    }
    source = SimpleNamespace(quantization=SimpleNamespace(can_be_source=False))
    return SimpleNamespace(layout=layout, spec=layout.spec, matrices=matrices, format="nybble", source=source)


@pytest.fixture
def llama_70b(tiny_copy):
    shape = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    return on_paper(tiny_copy, num_hidden_layers=80, vocab_size=128256, max_position_embeddings=131072, **shape)


@pytest.mark.parametrize(("num_heads", "num_kv_heads"), [(9, 3), (8, 8), (14, 2), (5, 1)])
def test_tensor_ranks_cover_everything_once_and_keep_heads_with_their_kv_head(tiny_copy, num_heads, num_kv_heads):
    sizes = {"num_attention_heads": num_heads, "num_key_value_heads": num_kv_heads, "intermediate_size": 1500}
    checkpoint = on_paper(tiny_copy, hidden_size=16 * num_heads, **sizes)
    heads, channels = (site.input_split for site in checkpoint.spec.layers[0].sites if site.writes_residual)
    for size in range(1, num_heads + 1):
        head_shares = [heads.heads(size, rank) for rank in range(size)]
        shares_by_count = {
            num_heads: [query_heads for query_heads, _ in head_shares],
            1500: [channels.cut(size, rank, step=128) for rank in range(size)],
            400: [make_shard(checkpoint.spec, size, [0, 2], rank).vocab for rank in range(size)],
        }
        for count, shares in shares_by_count.items():
            assert [item for share in shares for item in share] == list(range(count)) and all(shares)
        for query_heads, kv_heads in head_shares:
            local = [kv_heads[i * len(kv_heads) // len(query_heads)] for i in range(len(query_heads))]
            assert local == [head * num_kv_heads // num_heads for head in query_heads]


@pytest.mark.parametrize("seed", range(20))
def test_stages_are_as_even_as_an_exhaustive_search_finds(seed):
    rng = random.Random(seed)
    totals = [0, *sorted(rng.sample(range(1, 200), 7))]
    sizes = WeightSizes(layers=totals, embedding=rng.randrange(80), head=rng.randrange(80), shared=0)
    free = [rng.randrange(50, 300) for _ in range(rng.randint(1, 4))]

    def fullest(boundaries):
        stages = enumerate(pairwise(boundaries))
        return max(sizes.of(*ends, has_embedding=s == 0, has_head=s == len(free) - 1) / free[s] for s, ends in stages)

    cuts = (c for c in combinations_with_replacement(range(8), len(free) - 1) if len(set(c)) == len(c))
    assert fullest(balance_stages([sizes], free)) == min(fullest([0, *cut, 7]) for cut in cuts)


def test_a_card_with_less_free_memory_gets_fewer_layers(llama_70b):
    assert place(llama_70b, EngineConfig(), GPU, 1, [22 * GB] * 2).boundaries == [0, 40, 80]
    assert place(llama_70b, EngineConfig(), GPU, 1, [16 * GB, 48 * GB]).boundaries == [0, 19, 80]


@pytest.mark.parametrize(
    ("free", "fast_link", "settings", "expected"),
    [
        ([10, 72, 70], True, {"max_num_seqs": 32}, ([1], 1)),
        ([10, 72, 70], True, {}, ([1, 2], 2)),
        ([22] * 8, True, {"max_num_seqs": 1}, ([0, 1], 2)),
        ([23] * 8, False, {"max_num_seqs": 1}, ([0, 1], 1)),
        ([22] * 8, False, {"max_num_seqs": 1}, ([0, 1, 2], 1)),  # and not two tensor ranks, which would just fit
        ([22] * 8, True, {}, ([0, 1, 2, 3], 4)),
        ([22] * 8, True, {"max_model_len": 512, "max_num_seqs": 16}, ([0, 1], 2)),
        ([23] * 8, False, {"max_model_len": 131072, "max_num_seqs": 1}, ([0, 1, 2, 3], 1)),
        ([16, 1, 17, 18], False, {"max_num_seqs": 1}, ([3, 2, 0], 1)),
        ([22, 22, 22, 0], False, {}, ([0, 1, 2], 1)),
    ],
)
def test_the_fewest_cards_that_hold_a_context_and_a_batch_are_chosen(llama_70b, free, fast_link, settings, expected):
    assert (
        choose_gpus(llama_70b, EngineConfig(**settings), GPU, [n * GB for n in free], fast_link=fast_link) == expected
    )


def test_with_no_flags_the_gpus_are_surveyed_and_the_choice_is_logged(llama_70b, monkeypatch, caplog):
    monkeypatch.setattr(gpu_choice, "count_gpus", lambda _: 4)
    monkeypatch.setattr(gpu_choice, "survey_gpus", lambda _: Survey([22 * GB] * 4, 12e9))
    with caplog.at_level(logging.INFO):
        assert gpu_choice.choose_devices(llama_70b, EngineConfig()) == ([0, 1, 2, 3], 1)
    assert "tensor size 1 by pipeline size 4. Their link is slow (12 GB/s)" in caplog.text
    with pytest.raises(NybbleError, match="8 ranks.*it has 4"):
        gpu_choice.choose_devices(llama_70b, EngineConfig(tensor_parallel_size=8))


def test_a_torchrun_job_defaults_to_a_stage_for_each_node(llama_70b):
    def choose(**sizes):
        job = Torchrun(rank=0, world_size=8, local_rank=0, local_world_size=4, master_addr="localhost")
        return gpu_choice.choose_devices(llama_70b, EngineConfig(torchrun=job, **sizes))[1]

    assert (choose(), choose(pipeline_parallel_size=8), choose(tensor_parallel_size=2)) == (4, 1, 2)
    with pytest.raises(NybbleError, match="torchrun started 8 ranks"):
        choose(tensor_parallel_size=3)


def test_a_cap_on_the_kv_cache_shortens_the_context_or_refuses_the_one_asked_for(llama_70b):
    def limits(**settings):
        return place(llama_70b, EngineConfig(**settings), GPU, 1, [80 * GB]).limits

    token_bytes = 2 * 80 * 8 * 128 * 2
    capped = limits(kv_cache_memory_bytes=260 * token_bytes)
    assert (capped.num_blocks, capped.max_model_len) == (16, 256)
    with pytest.raises(NybbleError, match=f"holds 256 tokens.*Raise it to {1024 * token_bytes}.*--max-model-len 256"):
        limits(kv_cache_memory_bytes=260 * token_bytes, max_model_len=1024)
    with pytest.raises(NybbleError, match="holds 0 tokens"):
        limits(kv_cache_memory_bytes=1)


@pytest.fixture
def gemma_27b(tmp_path):
    shape = {"hidden_size": 5376, "intermediate_size": 21504, "num_attention_heads": 32, "num_key_value_heads": 16}
    lengths = {"max_position_embeddings": 131072, "sliding_window": 1024, "sliding_window_pattern": 6}
    tiny_config("gemma3_text", num_hidden_layers=60, **shape, **lengths).save_pretrained(tmp_path)
    return on_paper(tmp_path)


@pytest.mark.parametrize("max_num_seqs", [1, 4, 64])
def test_a_windowed_pool_has_room_for_the_prefix_cache_and_all_pools_fit(gemma_27b, max_num_seqs):
    config = EngineConfig(max_num_seqs=max_num_seqs, kv_cache_memory_bytes=60 * GB)
    limits = place(gemma_27b, config, GPU, 1, [100 * GB]).limits
    full_tokens, windowed_tokens = (pool.num_blocks * 16 for pool in limits.pools)
    token_bytes = 2 * 16 * 256 * 2  # in one layer
    assert limits.max_model_len == 131072 and full_tokens >= 131072 and windowed_tokens >= 16384
    assert 59.9 * GB < (10 * full_tokens + 50 * windowed_tokens) * token_bytes <= 60 * GB


def test_windows_let_a_context_fit_in_the_bytes_that_inspect_gives(tmp_path):
    model = save_model(tmp_path, "gemma3_text", max_position_embeddings=50_000)
    memory = nybble.inspect(model)["memory"]
    assert memory["kv_bytes_per_context"] < 0.55 * 50_000 * memory["kv_bytes_per_token"]
    config = EngineConfig(kv_cache_memory_bytes=memory["kv_bytes_per_context"])
    assert place(Checkpoint(model), config, GPU, 1, [GB]).limits.max_model_len == 50_000


def test_a_refusal_gives_settings_that_fit(llama_70b):
    with pytest.raises(NybbleError, match="does not fit.*2 such GPUs with .*--pipeline-parallel-size 2"):
        place(llama_70b, EngineConfig(), GPU, 1, [22 * GB])
    longest = place(llama_70b, EngineConfig(), GPU, 2, [22 * GB] * 2).limits.max_model_len
    assert 8192 < longest < 131072
    with pytest.raises(NybbleError, match=f"--max-model-len {longest} or less.*4 such GPUs"):
        place(llama_70b, EngineConfig(max_model_len=131072), GPU, 2, [22 * GB] * 2)


@pytest.mark.parametrize(
    ("tensor_size", "num_ranks", "message"),
    [(5, 5, "4 attention heads. Use 4 or less"), (1, 3, "2 layers. Use 2 or less")],
)
def test_an_impossible_split_is_refused(tiny, tensor_size, num_ranks, message):
    with pytest.raises(NybbleError, match=message):
        place(Checkpoint(tiny), EngineConfig(), GPU, tensor_size, [GB] * num_ranks)
