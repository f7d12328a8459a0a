"""Reads FP8 weights: float8_e4m3fn [N, K], times a scale for each tile, row or matrix.

The bytes stay as they are, as the codes of a 256-entry codebook.
"""

from functools import cache

import torch
from torch import Tensor

from nybble_kernels.packing import ceil_div
from nybble_model.architecture.expert_storage import Fused
from nybble_model.architecture.experts import Stack
from nybble_model.errors import damaged
from nybble_model.formats.grouping import Grouping
from nybble_model.formats.packed_stacks import fused_rows
from nybble_model.formats.reader import FormatReader, Shape
from nybble_model.formats.repack import Repacked, RowReader, by_tiles
from nybble_model.storage.tensor_store import FLOATS, StoredTensor, TensorStore

WEIGHT_ONLY = "The checkpoint also quantizes {}. nybble uses only its weights, so its outputs differ a little."
# The scales with which other servers quantize activations, attention and the KV cache.
ACTIVATION_SCALES = (
    "*.input_scale",
    "*.output_scale",
    "*.[qkv]_scale",
    "*.kv_scale",
    "*.prob_scale",
    "*[._]activation_scale",
)
E8M0 = (torch.float8_e8m0fnu, torch.uint8)  # the types of scales that are stored as exponents

_GAIN = 256  # moved from the table, which reaches 448, to the scales, which would be too small for fp16
_SCALE_TYPES = (*FLOATS, *E8M0)
_NAN = 0x7F  # with either sign bit


class Fp8Reader(FormatReader):
    """The reader for `quant_method: fp8`. compressed-tensors has FP8 weights too."""

    packed_fields = ("weight_scale_inv", "weight_scale")  # despite its name, the first is multiplied too
    skippable = ACTIVATION_SCALES

    def expect(self, module: str, shape: Shape) -> Grouping | None:
        skipped = self.settings.strings("modules_to_not_convert") + self.settings.strings("ignored_layers")
        if not self.is_converted(module, skipped):
            return None
        return fp8_grouping(shape, self._tile(shape))

    def find(self, store: TensorStore, module: str, shape: Shape) -> Repacked | None:
        scale_name = f"{module}.weight_scale_inv"
        if scale_name not in store and f"{module}.weight_scale" in store:
            scale_name = f"{module}.weight_scale"
        if scale_name not in store and store.dtype(f"{module}.weight") != torch.float8_e4m3fn:
            return None
        self.note(WEIGHT_ONLY.format("activations"))
        tile = self._tile(shape)
        return find_fp8(store, module, shape, tile, find_per_tile(store, scale_name, shape, tile, _SCALE_TYPES))

    def find_fused(self, store: TensorStore, stack: Stack, place: Fused) -> Repacked:
        """The scales are tiles of each expert's part of the fused tensor, and are transposed if that is."""
        self.note(WEIGHT_ONLY.format("activations"))
        num_experts, *part = place.shape(stack.num_experts, stack.expert_shape)
        values = store.find(place.tensor, (num_experts, *part), (torch.float8_e4m3fn,))
        tile = self._tile((part[0], part[1]))
        num_tiles = map(ceil_div, part, tile)
        scales = store.find(f"{place.tensor}_scale_inv", (num_experts, *num_tiles), _SCALE_TYPES)
        if place.transposed:
            tile = tile[::-1]

        def as_rows(stored: Tensor) -> Tensor:
            return stored.T if place.transposed else stored

        return _fp8_matrix(
            stack.module,
            fp8_grouping(stack.shape, tile),
            fused_rows(stack, place, values, decode=lambda stored: as_rows(stored.view(torch.uint8))),
            fused_rows(stack, place, scales, decode=lambda stored: as_rows(scale_values(stored)), tile_rows=tile[0]),
            num_experts,
        )

    def _tile(self, shape: Shape) -> Shape:
        """The rows and columns that share a scale."""
        if self.settings.fields.get("weight_block_size"):
            return self.settings.pair("weight_block_size")
        return shape


def fp8_grouping(shape: Shape, tile: Shape) -> Grouping:
    """The grouping of an FP8 matrix that has a scale for each tile."""
    return Grouping(shape=shape, bits=8, group_size=tile[1], is_codebook=True)


def scale_values(stored: Tensor) -> Tensor:
    """Scales as fp32. Plain bytes are E8M0 exponents, each of which stands for 2 ** (byte - 127)."""
    if stored.dtype == torch.uint8:
        stored = stored.view(torch.float8_e8m0fnu)
    return stored.float()


def find_per_tile(
    store: TensorStore, name: str, shape: Shape, tile: Shape, dtypes: tuple[torch.dtype, ...] = FLOATS
) -> StoredTensor:
    """A tensor with a value for each tile of the matrix. A single value may have any number of axes."""
    num_tiles = ceil_div(shape[0], tile[0]), ceil_div(shape[1], tile[1])
    stored_shape = store.shape(name)
    if num_tiles == (1, 1) and stored_shape is not None and len(stored_shape) < 2:
        return store.find(name, num_tiles[: len(stored_shape)], dtypes)
    return store.find(name, num_tiles, dtypes)


def find_fp8(store: TensorStore, module: str, shape: Shape, tile: Shape, scales: StoredTensor) -> Repacked:
    """A module's FP8 matrix, given its scales."""
    values = store.find(f"{module}.weight", shape, (torch.float8_e4m3fn,))
    read_scales = by_tiles(lambda: scale_values(scales.read()), shape[0], tile[0])
    return _fp8_matrix(module, fp8_grouping(shape, tile), values.read, read_scales)


def _fp8_matrix(
    module: str, grouping: Grouping, values: RowReader, scales: RowReader, num_experts: int = 1
) -> Repacked:
    def read_codes(rows: slice) -> Tensor:
        codes = values(rows).view(torch.uint8)
        if codes.numel() and int((codes & _NAN).max()) == _NAN:
            raise damaged(module, "its weights hold NaN")
        return codes

    return Repacked(
        module,
        grouping,
        codes=read_codes,
        scales=lambda rows: scales(rows) * _GAIN,
        table=_table(),
        num_experts=num_experts,
    )


@cache
def _table() -> Tensor:
    entries = torch.arange(256, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).float().nan_to_num(0)
    return entries[:, None] / _GAIN
