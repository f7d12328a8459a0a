"""Rounds a codebook's table to integers, which dot instructions can multiply with 8-bit activations."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

_MAX_RANGE = 16  # of the largest entry over the median one, beyond which the small entries would be lost


class RoundedTable(NamedTuple):
    """A table on a grid of equal steps: an entry is (integer + offset) * step."""

    integers: Tensor  # int8, of the table's shape
    step: float
    offset: float

    def values(self) -> Tensor:
        """The entries, as floats."""
        return (self.integers + self.offset) * self.step


def round_table(table: Tensor) -> RoundedTable | None:
    """The nearest grid of equal steps. None for a table such as FP8's, most of whose entries would vanish on one.

    Up to 16 entries get 7 bits, which AVX2 multiplies faster. With so few, the choice of grid nearly makes up the bit.
    """
    entries = tuple(tuple(entry) for entry in table.tolist())  # hashable, since many layers share a table
    return _round_entries(entries)


@lru_cache(maxsize=16)
def _round_entries(entries: tuple[tuple[float, ...], ...]) -> RoundedTable | None:
    table = torch.tensor(entries, dtype=torch.float64, device="cpu")
    largest = table.abs().max().item()
    if not 0 < largest <= _MAX_RANGE * table.abs().median().item():
        return None

    # The candidates: steps up to a quarter longer than the shortest that spans the table, each at 8 offsets.
    limit = 63 if len(table) <= 16 else 127
    stretches = 1 + torch.arange(256, dtype=torch.float64, device="cpu") / 1024
    eighths = torch.arange(8, dtype=torch.float64, device="cpu") / 8
    grids = torch.cartesian_prod(largest / limit * stretches, eighths)
    grids = grids.float().double()  # the kernels get them in fp32
    steps, offsets = grids.T[:, :, None, None]

    integers = (table / steps - offsets).round().clamp(-limit, limit)  # [grids, entries, weights_per_code]
    errors = (integers + offsets) * steps - table
    best = errors.square().sum((1, 2)).argmin()
    step, offset = grids[best].tolist()
    return RoundedTable(integers[best].to(torch.int8).contiguous(), step, offset)
