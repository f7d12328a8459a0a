"""FP8 weights: float8_e4m3fn [N, K], times a scale for each block, row or matrix.

The bytes stay as they are, as the codes of a 256-entry codebook.
"""

import torch
from torch import Tensor

from nybble_kernels.packing import ceil_div
from nybble_model.errors import damaged
from nybble_model.formats.grouping import Grouping
from nybble_model.formats.reader import FormatReader, Shape
from nybble_model.formats.repack import Repacked, by_blocks
from nybble_model.storage.tensor_store import StoredTensor, TensorStore

WEIGHT_ONLY = "The checkpoint also quantizes {}. nybble uses only its weights, so its outputs differ a little."
# The scales with which other servers quantize activations, attention and the KV cache.
ACTIVATION_SCALES = ("*.input_scale", "*.output_scale", "*.[qkv]_scale", "*.kv_scale", "*.prob_scale")
_GAIN = 256  # moved from the table, which reaches 448, to the scales, which would be too small for fp16


class Fp8Reader(FormatReader):
    """`quant_method: fp8`. compressed-tensors has FP8 weights too."""

    packed_fields = ("weight_scale_inv", "weight_scale")
    skippable = ACTIVATION_SCALES

    def expect(self, module: str, shape: Shape) -> Grouping | None:
        skipped = self.settings.strings("modules_to_not_convert") + self.settings.strings("ignored_layers")
        return fp8_grouping(shape, self._block(shape)) if self.is_converted(module, skipped) else None

    def find(self, store: TensorStore, module: str, shape: Shape) -> Repacked | None:
        # Despite its name, the first is multiplied too.
        names = [name for name in (f"{module}.weight_scale_inv", f"{module}.weight_scale") if name in store]
        if not names and store.dtype(f"{module}.weight") != torch.float8_e4m3fn:
            return None
        self.note(WEIGHT_ONLY.format("activations"))
        block = self._block(shape)
        scales = find_blocks(store, (*names, f"{module}.weight_scale_inv")[0], shape, block)
        return find_fp8(store, module, shape, block, scales)

    def _block(self, shape: Shape) -> Shape:
        return self.settings.pair("weight_block_size") if self.settings.fields.get("weight_block_size") else shape


def fp8_grouping(shape: Shape, block: Shape) -> Grouping:
    return Grouping(shape=shape, bits=8, group_size=block[1], is_codebook=True)


def find_blocks(store: TensorStore, name: str, shape: Shape, block: Shape, *dtypes: torch.dtype) -> StoredTensor:
    """A tensor with a value for each block of the matrix. A single value may have any number of axes."""
    counts: tuple[int, ...] = ceil_div(shape[0], block[0]), ceil_div(shape[1], block[1])
    if counts == (1, 1) and store.shape(name) in ((), (1,)):
        counts = store.shape(name) or ()
    return store.find(name, counts, dtypes) if dtypes else store.find(name, counts)


def find_fp8(store: TensorStore, module: str, shape: Shape, block: Shape, scales: StoredTensor) -> Repacked:
    values = store.find(f"{module}.weight", shape, (torch.float8_e4m3fn,))

    def codes(rows: slice) -> Tensor:
        octets = values.read(rows).view(torch.uint8)
        if octets.numel() and int((octets & 0x7F).max()) == 0x7F:
            raise damaged(module, "its weights hold NaN")
        return octets

    table = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num(0)
    return Repacked(
        module,
        fp8_grouping(shape, block),
        codes=codes,
        scales=by_blocks(lambda: scales.read().float() * _GAIN, shape[0], block[0]),
        table=table[:, None] / _GAIN,
    )
