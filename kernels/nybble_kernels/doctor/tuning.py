"""Times the candidate tiles on the local card, for `nybble doctor --tune`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

import torch

from nybble_kernels.doctor.timing import num_copies, time_calls
from nybble_kernels.triton import tiles
from nybble_kernels.triton.backend import PackedLayer, TritonBackend
from nybble_kernels.weights import Weight

Timer = Callable[[TritonBackend, PackedLayer, int], float]  # seconds to multiply that many tokens

_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_SHORT_TOKENS = (1, tiles.MAX_SHORT)
_TALL_TOKENS = (tiles.MAX_SMALL_BATCH, 512)
_MAX_COPIES = 256


def measure(backend: TritonBackend, layer: PackedLayer, num_tokens: int) -> float:
    """The seconds of one matmul. It cycles through copies of the layer, since the L2 cache would hold one."""
    weight, device = layer.weight, backend.device
    x = torch.randn(num_tokens, weight.num_inputs, dtype=backend.dtype, device=device)
    count = min(_MAX_COPIES, num_copies(device, weight.nbytes)) if device.type == "cuda" else 1
    copies = [replace(layer, weight=weight.clone()) for _ in range(count)]
    return time_calls(device, [partial(backend.linear, x, copy) for copy in copies])


def tune(
    backend: TritonBackend, weights: Iterable[Weight], report: Callable[[str], None], timer: Timer = measure
) -> Path:
    """Merge the fastest tiling of each packed shape into the local table, which later loads prefer."""
    found: dict[str, tiles.Tiling] = {}
    for weight in weights:
        layer = backend.load(weight)
        if not isinstance(layer, PackedLayer):
            continue
        key = tiles.key(layer.weight, backend.dtype)
        if key in found:
            continue
        # Decoding chooses the short tile and the splits. Then only the tall tile is left to choose.
        best, short_s = _fastest(timer, backend, layer, _short_candidates(layer), _SHORT_TOKENS)
        tall_candidates = [replace(best, tall=tile) for tile in tiles.TALL_TILES]
        best, _ = _fastest(timer, backend, layer, tall_candidates, _TALL_TOKENS)
        found[key] = best
        report(f"{key}: {best.short} in {best.splits} splits, {short_s * 1e6:.1f} us; {best.tall} for prefill")
    backend.tuned |= found
    return tiles.save(backend.detail, found)


def _short_candidates(layer: PackedLayer) -> list[tiles.Tiling]:
    rule = tiles.by_rule(layer.weight)
    possible = {count for count in _SPLITS if count <= layer.weight.num_tiles}
    splits = sorted(possible | {rule.splits})
    return [replace(rule, short=tile, splits=count) for tile in tiles.SHORT_TILES for count in splits]


def _fastest(
    timer: Timer, backend: TritonBackend, layer: PackedLayer, candidates: list[tiles.Tiling], sizes: Sequence[int]
) -> tuple[tiles.Tiling, float]:
    """The best candidate, and its mean time over batches of `sizes`."""
    seconds = {}
    for tiling in candidates:
        candidate = replace(layer, tiling=tiling)
        seconds[tiling] = fmean(timer(backend, candidate, size) for size in sizes)
    return min(seconds.items(), key=lambda item: item[1])
