"""What a codebook's table becomes where activations have 8 bits: integers, so that dot instructions can take it."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor


class RoundedTable(NamedTuple):
    integers: Tensor  # int8, of the table's shape
    step: float
    offset: float

    def values(self) -> Tensor:
        return (self.integers + self.offset) * self.step


def round_table(table: Tensor) -> RoundedTable | None:
    """The nearest grid of equal steps. None for a table such as FP8's, most of whose entries would vanish on one.

    Up to 16 entries get 7 bits, which AVX2 multiplies faster. With so few, the choice of grid nearly makes up the bit.
    """
    return _round_entries(tuple(map(tuple, table.tolist())))


@lru_cache(maxsize=16)
def _round_entries(entries: tuple[tuple[float, ...], ...]) -> RoundedTable | None:
    table = torch.tensor(entries, dtype=torch.float64, device="cpu")
    largest, limit = table.abs().max().item(), 63 if len(table) <= 16 else 127
    if not 0 < largest <= 16 * table.abs().median().item():
        return None
    stretches, offsets = (torch.tensor(x, dtype=torch.float64, device="cpu") for x in (range(256), range(8)))
    grids = torch.cartesian_prod(largest / limit * (1 + stretches / 1024), offsets / 8).float().double()
    steps, offsets = grids.T[:, :, None, None]
    integers = (table / steps - offsets).round().clamp(-limit, limit)
    best = ((integers + offsets) * steps - table).square().sum((1, 2)).argmin()
    return RoundedTable(integers[best].to(torch.int8).contiguous(), *grids[best].tolist())
