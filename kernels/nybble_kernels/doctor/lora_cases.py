"""The cases of LoRA adapters."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch

from nybble_kernels.doctor import inputs
from nybble_kernels.doctor.case import PREFILL_TOKENS, Call, Case, Ops, activations
from nybble_kernels.lora import LoraShape, LoraSlots

_MIXED_RANKS = ((16, 16, 16), (3, 0, 24))  # by slot and projection


def lora_cases(width: int) -> Iterator[Case]:
    """One adapter beside packed weights, and a batch that mixes two with tokens that have none."""
    usual = LoraShape(num_slots=1, max_rank=16, num_inputs=width, widths=(width, width // 4, width // 4))
    ragged = LoraShape(num_slots=2, max_rank=24, num_inputs=width - 20, widths=(width - 5, 24, width // 4))
    yield Case("lora", 1, partial(_add_lora, usual, _MIXED_RANKS[:1], True))
    yield Case("lora, mixed, ragged", PREFILL_TOKENS, partial(_add_lora, ragged, _MIXED_RANKS, True))
    yield Case("lora, beside dense", 16, partial(_add_lora, ragged, _MIXED_RANKS, False))


def write_random(lora: LoraSlots, slot: int, ranks: Sequence[int], seed: int = 0) -> None:
    """Fill a slot with an adapter of those ranks, by projection, whose outputs are about as large as its inputs."""
    num_inputs = lora.shape.num_inputs
    adapters = []
    for index, (rank, width) in enumerate(zip(ranks, lora.shape.widths, strict=True)):
        a = inputs.randn(rank, num_inputs, seed=100 * seed + 2 * index) / num_inputs**0.5
        b = inputs.randn(width, rank, seed=100 * seed + 2 * index + 1) / max(1, rank) ** 0.5
        adapters.append(lora.pack(a, b) if rank else None)
    lora.write(slot, adapters)


def _add_lora(shape: LoraShape, ranks: Sequence[Sequence[int]], is_packed: bool, ops: Ops, num_tokens: int) -> Call:
    lora = ops.new_lora(shape, beside_packed=is_packed)
    for slot, own_ranks in enumerate(ranks, start=1):
        write_random(lora, slot, own_ranks, seed=slot)
    token_slots = (torch.arange(num_tokens) // 2 + 1) % (shape.num_slots + 1)
    x = activations(ops, num_tokens, shape.num_inputs, seed=1)
    ys = activations(ops, num_tokens, sum(shape.widths), seed=2).split(list(shape.widths), dim=1)
    return Call(partial(ops.add_lora, x, ys, lora, token_slots.to(ops.device, torch.int32)))
