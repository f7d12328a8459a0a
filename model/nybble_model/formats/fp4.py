"""Reads 4-bit floats (E2M1), which several tools store under names of their own.

codes    uint8 [N, K / 2]          the earlier weight in the low nibble: the bytes are already the kernels'
MXFP4    uint8 [N, K / 32]         a scale of 2 ** (byte - 127) for each 32 weights
NVFP4    float8_e4m3fn [N, K / 16] a scale for each 16 weights, and a float32 factor for the whole matrix
"""

import math
from typing import Literal

import torch
from torch import Tensor

from nybble_kernels.packing import ceil_div
from nybble_model.errors import damaged
from nybble_model.formats.fp8 import E8M0, scale_values
from nybble_model.formats.grouping import Grouping
from nybble_model.formats.reader import Shape
from nybble_model.formats.repack import Repacked, RowReader
from nybble_model.storage.tensor_store import StoredTensor, TensorStore

MXFP4_GROUP = 32
NVFP4_GROUP = 16

# Moved from the table to the scales, so that fp16 holds every power of two from 2 ** -30 to 2 ** 9.
_GAIN = 64
_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # of codes 0 to 7; bit 3 is the sign


def fp4_grouping(shape: Shape, group_size: int) -> Grouping:
    """The grouping of an FP4 matrix."""
    return Grouping(shape=shape, bits=4, group_size=group_size, is_codebook=True)


def fp4_matrix(module: str, grouping: Grouping, codes: RowReader, scales: RowReader, num_experts: int = 1) -> Repacked:
    """The matrix of those codes, and of scales that are read as fp32."""
    magnitudes = torch.tensor(_MAGNITUDES)
    return Repacked(
        module,
        grouping,
        codes=codes,
        scales=lambda rows: scales(rows) * _GAIN,
        table=torch.cat([magnitudes, -magnitudes])[:, None] / _GAIN,
        num_experts=num_experts,
    )


def find_mxfp4(store: TensorStore, module: str, shape: Shape) -> Repacked:
    """A module's MXFP4 matrix, under compressed-tensors' names."""
    codes = _find_codes(store, f"{module}.weight_packed", shape)
    exponents = store.find(f"{module}.weight_scale", (shape[0], ceil_div(shape[1], MXFP4_GROUP)), E8M0)
    grouping = fp4_grouping(shape, MXFP4_GROUP)
    return fp4_matrix(module, grouping, codes.read, lambda rows: scale_values(exponents.read(rows)))


def find_nvfp4(
    store: TensorStore, module: str, shape: Shape, tool: Literal["compressed-tensors", "modelopt"]
) -> Repacked:
    """A module's NVFP4 matrix. compressed-tensors divides by its global scale, and ModelOpt multiplies."""
    divides = tool == "compressed-tensors"
    codes_field, global_field = ("weight_packed", "weight_global_scale") if divides else ("weight", "weight_scale_2")
    codes = _find_codes(store, f"{module}.{codes_field}", shape)
    scales = store.find(f"{module}.weight_scale", (shape[0], ceil_div(shape[1], NVFP4_GROUP)), (torch.float8_e4m3fn,))
    global_name = f"{module}.{global_field}"
    global_scale = store.find(global_name, () if store.shape(global_name) == () else (1,))

    def read_scales(rows: slice) -> Tensor:
        factor = float(global_scale.read())
        if not math.isfinite(factor) or (divides and factor == 0):
            raise damaged(module, f"its {global_field} is {factor}")
        local = scales.read(rows).float()
        return local / factor if divides else local * factor

    return fp4_matrix(module, fp4_grouping(shape, NVFP4_GROUP), codes.read, read_scales)


def _find_codes(store: TensorStore, name: str, shape: Shape) -> StoredTensor:
    return store.find(name, (shape[0], ceil_div(shape[1], 2)), (torch.uint8,))
