"""The tile table and the cache folder. Run by test_kernels.py."""

import json

import pytest
import torch
import triton

from nybble_kernels.doctor.tuning import tune
from nybble_kernels.triton import tiles
from nybble_kernels.triton.backend import TritonBackend
from nybble_kernels.triton.tiles import Tiling
from nybble_kernels.weights import DenseWeight
from tests.builders import randn, random_affine, random_codebook

AFFINE, CODEBOOK = random_affine(8, 512, 4, 128), random_codebook(8, 512, 4, 128)
BEST = Tiling(short="16x64", tall="64x64", splits=3)


@pytest.fixture
def start(device, tmp_path, monkeypatch):
    monkeypatch.setenv("NYBBLE_CACHE_DIR", str(tmp_path))
    return lambda: TritonBackend(device, dtype=torch.float16)


def preferring(best):
    def timer(backend, layer, num_tokens):
        return sum(
            ours != theirs
            for ours, theirs in zip(layer.tiling.for_tokens(num_tokens), best.for_tokens(num_tokens), strict=True)
        )

    return timer


def test_later_runs_use_the_fastest_tiles(start):
    lines = []
    path = tune(start(), [AFFINE, DenseWeight(randn(8, 8)), AFFINE], lines.append, preferring(BEST))
    assert path == tiles.local_table() and len(lines) == 1 and "K=512 N=8" in lines[0]
    assert start().load(AFFINE).tiling == BEST
    untuned = start().load(CODEBOOK)
    assert untuned.tiling == tiles.by_rule(untuned.weight)


def test_tuning_keeps_other_shapes_and_cards(start):
    other = Tiling(short="16x128", tall="64x64", splits=2)
    tiles.save("another card", {"a weight": other})
    tune(start(), [AFFINE], print, preferring(BEST))
    tune(start(), [CODEBOOK], print, preferring(other))
    assert [start().load(weight).tiling for weight in (AFFINE, CODEBOOK)] == [BEST, other]
    assert tiles.tuned("another card") == {"a weight": other}


def test_the_local_table_overrides_the_shipped_one(start, tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "SHIPPED_TABLE", tune(start(), [AFFINE], print, preferring(BEST)).rename(tmp_path / "s"))
    assert start().load(AFFINE).tiling == BEST
    local = Tiling(short="16x128", tall="64x128", splits=2)
    tune(start(), [AFFINE], print, preferring(local))
    assert start().load(AFFINE).tiling == local


def test_the_real_timer_runs(start):
    assert tune(start(), [random_affine(8, 32, 4, 32)], print).exists()


def test_the_shipped_table_is_valid():
    for entries in json.loads(tiles.SHIPPED_TABLE.read_text()).values():
        assert all(Tiling(**entry) for entry in entries.values())


@pytest.mark.parametrize("text", ["{", "[]", '{"card": {"w": {"short": "1x1", "tall": "64x64", "splits": 1}}}'])
def test_a_damaged_table_is_reported_and_ignored(start, caplog, text):
    tiles.local_table().write_text(text)
    layer = start().load(AFFINE)
    assert layer.tiling == tiles.by_rule(layer.weight) and "Ignoring the tile table" in caplog.text


def test_binaries_are_cached_with_nybble_unless_the_user_chose_a_folder(start, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "chosen"))
    start()
    assert triton.knobs.cache.dir == str(tmp_path / "chosen")
    monkeypatch.delenv("TRITON_CACHE_DIR")
    start()
    assert triton.knobs.cache.dir == str(tmp_path / "triton")
