"""The tile table and the cache folder. Run by test_kernels.py."""

import json

import pytest
import torch
import triton

from nybble_kernels.doctor import tuning
from nybble_kernels.doctor.tuning import tune
from nybble_kernels.triton import tiles
from nybble_kernels.triton.backend import TritonBackend
from nybble_kernels.triton.tiles import Plan, Tiling
from nybble_kernels.weights import DenseWeight
from tests.builders import randn, random_affine, random_codebook

AFFINE, CODEBOOK = random_affine(16, 512, 4, 128), random_codebook(16, 512, 4, 128)
BEST = Tiling((Plan("16x64", 3), Plan("64x128", 3), Plan("128x128", 2)))
OTHER = Tiling((Plan("16x128", 2), Plan("64x128", 2)))


@pytest.fixture
def start(device, tmp_path, monkeypatch):
    monkeypatch.setenv("NYBBLE_CACHE_DIR", str(tmp_path))
    return lambda: TritonBackend(device, dtype=torch.float16)


def preferring(best):
    def timer(backend, layer, num_tokens):
        return layer.tiling.for_tokens(num_tokens, float32=False) != best.for_tokens(num_tokens, float32=False)

    return timer


def test_later_runs_use_the_fastest_tiles(start):
    lines = []
    path = tune(start(), [AFFINE, DenseWeight(randn(8, 8)), AFFINE], lines.append, preferring(BEST))
    assert path == tiles.local_table() and len(lines) == 1 and "K=512 N=16" in lines[0]
    assert start().load(AFFINE).tiling == BEST
    untuned = start().load(CODEBOOK)
    assert untuned.tiling == tiles.by_rule(untuned.weight, start().card)


def test_tuning_keeps_other_shapes_and_cards(start):
    tiles.save("another card", {"a weight": OTHER})
    tune(start(), [AFFINE], print, preferring(BEST))
    tune(start(), [CODEBOOK], print, preferring(OTHER))
    assert [start().load(weight).tiling for weight in (AFFINE, CODEBOOK)] == [BEST, OTHER]
    assert tiles.tuned("another card") == {"a weight": OTHER}


def test_the_local_table_overrides_the_shipped_one(start, tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "SHIPPED_TABLE", tune(start(), [AFFINE], print, preferring(BEST)).rename(tmp_path / "s"))
    assert start().load(AFFINE).tiling == BEST
    tune(start(), [AFFINE], print, preferring(OTHER))
    assert start().load(AFFINE).tiling == OTHER


def test_the_real_timer_runs(start, monkeypatch):
    monkeypatch.setattr(tuning, "STEP_SIZES", tiles.STEP_SIZES[:3])
    assert tune(start(), [random_affine(8, 32, 4, 32)], print).exists()


def test_the_shipped_table_is_valid(start):
    start()
    for card, entries in json.loads(tiles.SHIPPED_TABLE.read_text()).items():
        assert tiles.tuned(card).keys() == entries.keys()


def test_only_hopper_gets_tall_tiles_and_long_prompts_go_to_cublas(start):
    weight = start().load(AFFINE).weight
    for card in (tiles.H100, tiles.Card(num_sms=108, is_hopper=False)):
        tiling = tiles.by_rule(weight, card)
        assert all(tiles.TILES[plan.tile].fits(card, weight) for plan in tiling.plans)
        assert tiling.for_tokens(2048, float32=False) is None
        assert tiling.for_tokens(2048, float32=True) == tiling.plans[-1]


@pytest.mark.parametrize(
    "text",
    ["{", "[]", '{"card": {"w": [["1x1", 1], ["1x1", 1]]}}', '{"card": {"w": [["16x64", 1], ["64x128", 2]]}}'],
)
def test_a_damaged_table_is_reported_and_ignored(start, caplog, text):
    tiles.local_table().write_text(text)
    layer = start().load(AFFINE)
    assert layer.tiling == tiles.by_rule(layer.weight, start().card) and "Ignoring the tile table" in caplog.text


def test_binaries_are_cached_with_nybble_unless_the_user_chose_a_folder(start, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "chosen"))
    start()
    assert triton.knobs.cache.dir == str(tmp_path / "chosen")
    monkeypatch.delenv("TRITON_CACHE_DIR")
    start()
    assert triton.knobs.cache.dir == str(tmp_path / "triton")
