"""Repacks weights into the panel layout that csrc/panels.h draws."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from nybble_kernels.cpu.memory import Arena
from nybble_kernels.cpu.native import address, element_format, padded_width
from nybble_kernels.packing import BLOCK, round_up
from nybble_kernels.tables import round_table
from nybble_kernels.weights import DenseWeight, SuperblockWeight, TrellisWeight, Weight


@dataclass(frozen=True, slots=True, kw_only=True)
class PanelLayer:
    """A weight and its bias in the CPU's layout."""

    panels: Any  # the native description, which points into `storage`
    storage: Tensor
    shape: tuple[int, int]
    rounds_inputs: bool  # to 8 bits
    pages: Any = None  # csrc/paging.h's `ExpertPages`, for experts that must be fetched before they are used

    @property
    def nbytes(self) -> int:
        return self.storage.nbytes

    @property
    def panel_bytes(self) -> Tensor:
        """The part of `storage` that holds the weight."""
        return self.storage[: self.panels.nbytes]

    @property
    def bias_bytes(self) -> Tensor:
        """The rest of it, which holds any bias."""
        return self.storage[self.panels.nbytes :]

    def trellis_symbols(self, rows: slice) -> Tensor:
        """Some consecutive rows of a trellis weight's symbols, as [rows, K] uint8."""
        first, stop, _ = rows.indices(self.shape[0])
        symbols = self.storage.new_empty(stop - first, round_up(self.shape[1], BLOCK))
        self.panels.read_codes(first, len(symbols), address(symbols, torch.uint8))
        return symbols[:, : self.shape[1]]


def repack(
    native: ModuleType, pool: Any, arena: Arena, weight: Weight, bias: Tensor | None, *, int8_activations: bool
) -> PanelLayer:
    """Copy a weight and its bias into memory from `arena`, on the threads of `pool`."""
    num_outputs = weight.shape[0]
    panels = describe(native, weight, num_outputs)
    bias_bytes = 0 if bias is None else 4 * padded_width(native, num_outputs)
    storage = arena.take(panels.nbytes + bias_bytes)
    if bias is not None:
        bias = storage[panels.nbytes :].view(torch.float32)[:num_outputs].copy_(bias)
    panels.place(storage.data_ptr(), address(bias, torch.float32))

    tensors = {name: tensor.cpu().contiguous() for name, tensor in weight.tensors().items()}
    values = tensors["values" if isinstance(weight, DenseWeight) else "codes"].data_ptr()
    scales = address(tensors.get("scales"), torch.float16)
    if isinstance(weight, SuperblockWeight):
        multipliers = address(tensors["multipliers"], torch.int8)
        min_scales = address(tensors.get("min_scales"), torch.float16)
        min_multipliers = address(tensors.get("min_multipliers"), torch.int8)
        panels.repack_superblocks(pool, values, scales, multipliers, min_scales, min_multipliers)
    else:
        zeros = address(tensors.get("zeros"), torch.float16)
        panels.repack(pool, values, scales, zeros, address(tensors.get("history"), torch.uint8))
    rounds_inputs = int8_activations and panels.takes_int8
    return PanelLayer(panels=panels, storage=storage, shape=weight.shape, rounds_inputs=rounds_inputs)


def describe(native: ModuleType, weight: Weight, num_outputs: int) -> Any:
    """The native description of so many rows of that weight's kind, which has yet to be given its memory."""
    stored = weight.format
    if isinstance(weight, DenseWeight):
        kind = element_format(native, weight.values.dtype)
    else:
        kind = native.Format[stored.type]
    shape = num_outputs, weight.shape[1]
    panels = native.Panels(kind, *shape, stored.bits, stored.group_size, stored.has_zeros, stored.weights_per_code)
    if isinstance(weight, TrellisWeight):
        _set_trellis(panels, weight)
    table = weight.tensors().get("table")
    if table is not None:
        _set_table(panels, table.cpu().contiguous())
    return panels


def _set_trellis(panels: Any, weight: TrellisWeight) -> None:
    code = weight.code
    assert code.value_bits == max(5, code.bits + 1)  # the tiles are compiled for this, so that no sum overflows
    first, second = torch.tensor([code.first, code.second], dtype=torch.uint8, device="cpu")
    panels.set_trellis(address(first, torch.uint8), address(second, torch.uint8), weight.history is not None)


def _set_table(panels: Any, table: Tensor) -> None:
    values = address(table, torch.float32)
    rounded = round_table(table)
    if rounded is None:
        panels.set_table(values, 0, 0.0, 0.0)
    else:
        panels.set_table(values, address(rounded.integers, torch.int8), rounded.step, rounded.offset)
