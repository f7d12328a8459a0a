"""LoRA adapters as the kernels hold them: in slots, whose buffers never move.

An adapter adds B @ (A @ x) to the output of a projection. Each of its rank components, which is a row of A and the
matching column of B, is stored with its largest magnitudes divided out. So any range of values fits a narrow type.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nybble_kernels.packing import ceil_div, round_up

NO_ADAPTER = 0  # the slot of a token that has none. The others count from 1.
PANEL = 64  # outputs that lie side by side in B, and the step to which A's inputs are padded
RANK_STEP = 16  # to which ranks are padded: the shortest side of a GPU's matrix product

Zeros = Callable[[tuple[int, ...], torch.dtype], Tensor]


class LoraShape(NamedTuple):
    """The room for adapters of the projections that read one input."""

    num_slots: int
    max_rank: int
    num_inputs: int
    widths: tuple[int, ...]  # each projection's number of outputs

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Those of `LoraSlots`, by field."""
        rank = round_up(self.max_rank, RANK_STEP)
        num_panels = sum(ceil_div(width, PANEL) for width in self.widths)
        return {
            "a": (self.num_slots, len(self.widths), rank, round_up(self.num_inputs, PANEL)),
            "b": (self.num_slots, num_panels, rank, PANEL),
            "scales": (self.num_slots, len(self.widths), rank),
        }


class PackedLora(NamedTuple):
    """One projection's adapter on the host, ready to be copied into a slot."""

    a: Tensor  # [rank, padded K]
    b: Tensor  # [panels, rank, PANEL]
    scales: Tensor  # [rank] fp32

    @property
    def nbytes(self) -> int:
        return self.a.nbytes + self.b.nbytes + self.scales.nbytes


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class LoraSlots:
    """The adapters of P projections that read one input. Slot s is at index s - 1 of each tensor.

    Every projection starts a new panel of B. Padding is zero, and so are the components from an adapter's rank up to
    the next multiple of RANK_STEP. Later ones may be left from another adapter.
    """

    shape: LoraShape
    a: Tensor  # [slots, P, R, padded K]: int8 or a float type
    b: Tensor  # [slots, panels, R, PANEL], of the same type
    scales: Tensor  # [slots, P, R] fp32
    ranks: Tensor  # [slots, P] int32; 0 where an adapter leaves a projection alone
    starts: Tensor  # [P + 1, 2] int32: the outputs, and the panels, before each projection

    @staticmethod
    def empty(shape: LoraShape, dtype: torch.dtype, zeros: Zeros) -> "LoraSlots":
        """Slots that change no output yet, in memory from `zeros`."""
        shapes = shape.tensor_shapes()
        first_outputs = [0, *accumulate(shape.widths)]
        first_panels = [0, *accumulate(ceil_div(width, PANEL) for width in shape.widths)]
        starts = torch.tensor([first_outputs, first_panels], dtype=torch.int32, device="cpu").T
        return LoraSlots(
            shape=shape,
            ranks=zeros((shape.num_slots, len(shape.widths)), torch.int32),
            starts=zeros(tuple(starts.shape), torch.int32).copy_(starts),
            scales=zeros(shapes["scales"], torch.float32),
            a=zeros(shapes["a"], dtype),
            b=zeros(shapes["b"], dtype),
        )

    @property
    def nbytes(self) -> int:
        return self.a.nbytes + self.b.nbytes + self.scales.nbytes

    def panels(self, index: int) -> slice:
        """The panels of B that belong to one projection."""
        counts = [ceil_div(width, PANEL) for width in self.shape.widths[: index + 1]]
        return slice(sum(counts[:-1]), sum(counts))

    def pack(self, a: Tensor, b: Tensor) -> PackedLora:
        """An adapter's fp32 A, [rank, K], and B, [N, rank], in the type and the layout of these slots."""
        assert len(a) == b.shape[1] <= self.shape.max_rank and a.shape[1] == self.shape.num_inputs
        a_rows, a_scales = _normalized(a, self.a.dtype)
        b_rows, b_scales = _normalized(b.T, self.b.dtype)
        panels = b_rows.view(len(a), -1, PANEL).transpose(0, 1).contiguous()
        return PackedLora(a_rows, panels, a_scales * b_scales)

    def write(self, slot: int, adapters: Sequence[PackedLora | None]) -> None:
        """Overwrite a slot in place with an adapter, or None, for each projection."""
        assert 1 <= slot <= self.shape.num_slots and len(adapters) == len(self.shape.widths)
        ranks = [0 if adapter is None else len(adapter.a) for adapter in adapters]
        self.ranks[slot - 1].copy_(torch.tensor(ranks, dtype=torch.int32, device="cpu"))
        for index, adapter in enumerate(adapters):
            if adapter is not None:
                _fill_components(self.a[slot - 1, index], adapter.a, axis=0)
                _fill_components(self.b[slot - 1, self.panels(index)], adapter.b, axis=1)
                _fill_components(self.scales[slot - 1, index], adapter.scales, axis=0)


def _normalized(rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Rows in that type, padded to whole panels, and the fp32 factor that restores each."""
    scales = rows.abs().amax(1).clamp_min(1e-30)
    if dtype == torch.int8:
        scales = scales / 127
    values = F.pad(rows / scales[:, None], (0, -rows.shape[1] % PANEL))
    if dtype == torch.int8:
        values = values.round()
    return values.to(dtype).contiguous(), scales


def _fill_components(room: Tensor, components: Tensor, *, axis: int) -> None:
    rank = components.shape[axis]
    room.narrow(axis, 0, rank).copy_(components)
    if rank % RANK_STEP:
        room.narrow(axis, rank, -rank % RANK_STEP).zero_()
