"""The CPU's kernels for the quantizer, from csrc/quantizing.h and csrc/trellis_search.h.

The quantizer's own torch code is their reference.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from nybble_kernels.cpu.native import address
from nybble_kernels.packing import ceil_div, packed_bytes
from nybble_kernels.trellis import TrellisCode
from nybble_kernels.weight_format import WeightFormat

_WEIGHTS_PER_THREAD = 1 << 18  # fewer are done before a thread has started
_SEARCH_COST = 32  # a trellis search takes at least this many times as long for a weight as the other kernels


class QuantizingKernels:
    """Works on [N, K] fp32 weights, on as many threads as torch has. The results do not depend on their number."""

    def __init__(self, native: ModuleType) -> None:
        self._native = native

    def search_grid(
        self, weight: Tensor, shares: Tensor, weight_format: WeightFormat, clips: list[float], *, signed_scales: bool
    ) -> tuple[Tensor, Tensor]:
        """The [N, G] scales and zeros of the best of the `clips`, for rows of whole groups.

        `shares` [K] is how much each input's error counts, and adds up to 1 in each group.
        """
        group_size = weight_format.group_size
        assert weight.shape[1] == len(shares) and len(shares) % group_size == 0
        weight = weight.contiguous()
        scales = weight.new_empty(len(weight), len(shares) // group_size)
        zeros = torch.empty_like(scales)
        self._native.search_grid(
            *self._job(weight),
            address(shares, torch.float32),
            group_size,
            weight_format.bits,
            weight_format.has_zeros,
            signed_scales,
            clips,
            self._rows(scales),
            self._rows(zeros),
        )
        return scales, zeros

    def round_and_pack(self, weight: Tensor, scales: Tensor, zeros: Tensor, weight_format: WeightFormat) -> Tensor:
        """The packed codes of the nearest levels, for [N, G] fp32 scales and zeros."""
        num_rows, num_inputs = weight.shape
        group_size = weight_format.group_size
        assert scales.shape == zeros.shape == (num_rows, ceil_div(num_inputs, group_size))
        weight = weight.contiguous()
        packed = weight.new_empty(num_rows, packed_bytes(num_inputs, weight_format.bits), dtype=torch.uint8)
        self._native.round_and_pack(
            *self._job(weight),
            self._rows(scales),
            self._rows(zeros),
            group_size,
            weight_format.bits,
            address(packed, torch.uint8),
            packed.shape[1],
        )
        return packed

    def scale_and_rotate(self, weight: Tensor, factors: Tensor | None, hadamard: int) -> Tensor:
        """The weights times [K] `factors`, with each run of `hadamard` columns rotated."""
        assert weight.shape[1] % hadamard == 0 and (factors is None or len(factors) == weight.shape[1])
        weight = weight.contiguous()
        out = torch.empty_like(weight)
        self._native.scale_and_rotate(*self._job(weight), address(factors, torch.float32), hadamard, self._rows(out))
        return out

    def search_trellis(
        self,
        weight: Tensor,
        scales: Tensor,
        group_size: int,
        variances: Tensor,
        lower: Tensor | None,
        code: TrellisCode,
        num_paths: int,
    ) -> Tensor:
        """The [N, K] uint8 symbols, for [N, G] fp32 scales. `variances` [K] and `lower` [K, K] go lane by lane."""
        num_rows, num_inputs = weight.shape
        assert scales.shape == (num_rows, ceil_div(num_inputs, group_size)) and variances.shape == (num_inputs,)
        assert lower is None or lower.shape == (num_inputs, num_inputs)
        assert num_paths.bit_count() == 1 and num_paths <= self._native.MOST_PATHS
        weight, scales, variances = weight.contiguous(), scales.contiguous(), variances.contiguous()
        symbols = torch.empty_like(weight, dtype=torch.uint8)
        self._native.search_trellis(
            *self._job(weight, _SEARCH_COST),
            self._rows(scales),
            group_size,
            address(variances, torch.float32),
            address(lower, torch.float32),
            code.bits,
            code.memory,
            address(code.subsets(), torch.int8),
            num_paths,
            address(symbols, torch.uint8),
        )
        return symbols

    def _job(self, weight: Tensor, cost: int = 1) -> tuple[Any, Any, int]:
        """Every kernel's first arguments. The pool ends with the call, so no idle thread competes with torch's."""
        num_threads = min(torch.get_num_threads(), 1 + cost * weight.numel() // _WEIGHTS_PER_THREAD)
        return self._native.Pool(num_threads), self._rows(weight), len(weight)

    def _rows(self, matrix: Tensor) -> Any:
        return self._native.Rows(address(matrix, torch.float32), matrix.shape[1], matrix.shape[1])
