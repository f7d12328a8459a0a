"""Times the candidate tiles on the local card, for `nybble doctor --tune`."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from nybble_kernels.doctor.timing import num_copies, time_calls
from nybble_kernels.packing import ceil_div
from nybble_kernels.triton import tiles
from nybble_kernels.triton.backend import TritonBackend
from nybble_kernels.triton.layers import PackedLayer
from nybble_kernels.triton.tiles import MAX_SMALL_BATCH, STEP_SIZES, TILES, Plan, Tiling
from nybble_kernels.weights import Weight

Timer = Callable[[TritonBackend, PackedLayer, int], float]  # seconds to multiply that many tokens

_SPLITS = (1, 2, 3, 4, 6, 8)
_MAX_PROGRAMS_PER_SM = 8  # beyond which more splits only add work
_MAX_COPIES = 32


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
    found: dict[str, Tiling] = {}
    for weight in weights:
        layer = backend.load(weight)
        if not isinstance(layer, PackedLayer):
            continue
        key = tiles.key(layer.weight)
        if key not in found:
            found[key] = _fastest_tiling(timer, backend, layer)
            report(f"{key}: " + ", ".join(f"{plan.tile} in {plan.splits}" for plan in found[key].plans))
    backend.tuned |= found
    return tiles.save(backend.detail, found)


def _fastest_tiling(timer: Timer, backend: TritonBackend, layer: PackedLayer) -> Tiling:
    """The smallest steps choose the splits of all small batches. The plans end where cuBLAS first wins."""
    plans: list[Plan] = []
    for num_tokens in STEP_SIZES:
        candidates = _candidates(backend.card, layer, num_tokens)
        if plans and num_tokens <= MAX_SMALL_BATCH:
            candidates = sorted({plan._replace(splits=plans[0].splits) for plan in candidates})
        seconds = {}
        for plan in candidates:
            always = Tiling((plan,) * len(STEP_SIZES))
            seconds[plan] = timer(backend, replace(layer, tiling=always), num_tokens)
        best = min(seconds, key=seconds.__getitem__)
        if num_tokens > MAX_SMALL_BATCH:
            by_cublas = replace(layer, tiling=Tiling(tuple(plans)))
            if timer(backend, by_cublas, num_tokens) < seconds[best]:
                break
        plans.append(best)
    return Tiling(tuple(plans))


def _candidates(card: tiles.Card, layer: PackedLayer, num_tokens: int) -> list[Plan]:
    """The two tallest heights of tile that the step fills, with every useful number of splits."""
    fitting = {name: tile for name, tile in TILES.items() if tile.fits(card, layer.weight)}
    fitting = {name: tile for name, tile in fitting.items() if tile.tokens <= num_tokens}
    heights = sorted({tile.tokens for tile in fitting.values()})[-2:]
    plans = []
    for name, tile in fitting.items():
        num_programs = ceil_div(layer.weight.num_outputs, tile.outputs) * ceil_div(num_tokens, tile.tokens)
        most_splits = min(layer.weight.num_tiles, max(1, _MAX_PROGRAMS_PER_SM * card.num_sms // num_programs))
        if tile.tokens in heights:
            plans += [Plan(name, splits) for splits in _SPLITS if splits <= most_splits]
    return plans
