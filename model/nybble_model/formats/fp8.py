"""Reads FP8 weights: float8_e4m3fn [N, K], times a scale for each tile, row or matrix.

The bytes stay as they are, as the codes of a 256-entry codebook.
"""

import torch
from torch import Tensor

from nybble_kernels.packing import ceil_div
from nybble_model.errors import damaged
from nybble_model.formats.grouping import Grouping
from nybble_model.formats.reader import FormatReader, Shape
from nybble_model.formats.repack import Repacked, by_tiles
from nybble_model.storage.tensor_store import FLOATS, StoredTensor, TensorStore

WEIGHT_ONLY = "The checkpoint also quantizes {}. nybble uses only its weights, so its outputs differ a little."
# The scales with which other servers quantize activations, attention and the KV cache.
ACTIVATION_SCALES = (
    "*.input_scale",
    "*.output_scale",
    "*.[qkv]_scale",
    "*.kv_scale",
    "*.prob_scale",
    "*.activation_scale",
)

_GAIN = 256  # moved from the table, which reaches 448, to the scales, which would be too small for fp16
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
        return find_fp8(store, module, shape, tile, find_per_tile(store, scale_name, shape, tile))

    def _tile(self, shape: Shape) -> Shape:
        """The rows and columns that share a scale."""
        if self.settings.fields.get("weight_block_size"):
            return self.settings.pair("weight_block_size")
        return shape


def fp8_grouping(shape: Shape, tile: Shape) -> Grouping:
    """The grouping of an FP8 matrix that has a scale for each tile."""
    return Grouping(shape=shape, bits=8, group_size=tile[1], is_codebook=True)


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

    def read_codes(rows: slice) -> Tensor:
        codes = values.read(rows).view(torch.uint8)
        if codes.numel() and int((codes & _NAN).max()) == _NAN:
            raise damaged(module, "its weights hold NaN")
        return codes

    table = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num(0)
    return Repacked(
        module,
        fp8_grouping(shape, tile),
        codes=read_codes,
        scales=by_tiles(lambda: scales.read().float() * _GAIN, shape[0], tile[0]),
        table=table[:, None] / _GAIN,
    )
