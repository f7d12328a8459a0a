"""Reads AWQ checkpoints, as AutoAWQ writes them. Codes have 4 bits.

          gemm                              gemv
qweight   int32 [K, N / 8], interleaved     int32 [N, K / 8], a bit stream along K
qzeros    int32 [G, N / 8], interleaved     int32 [N, Z], a bit stream over the groups, padded
scales    [G, N]                            [N, 8 * Z]
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from nybble_kernels.packing import ceil_div, round_up
from nybble_kernels.transform import InputTransform
from nybble_kernels.weights import ALL
from nybble_model.architecture.config import Config
from nybble_model.architecture.layout import Layout
from nybble_model.errors import damaged
from nybble_model.formats.dense import find_dense
from nybble_model.formats.grouping import Grouping
from nybble_model.formats.lazy import LazyWeight
from nybble_model.formats.reader import FormatReader, Shape
from nybble_model.formats.repack import Repacked, as_bytes, transposed, unpack
from nybble_model.storage.tensor_store import StoredTensor, TensorStore

_WORDS = (torch.int32,)


class AwqReader(FormatReader):
    """The reader for `quant_method: awq`."""

    packed_fields = ("qweight",)

    def __init__(self, settings: Config, layout: Layout) -> None:
        super().__init__(settings, layout)
        # A layout lists matrices in the order in which they run, so an MLP's last is the one behind its activation.
        self._last_matrix: dict[str, str] = {}  # by parent module
        for layer in range(layout.spec.num_layers):
            for module in layout.matrices(layer):
                self._last_matrix[_parent(module)] = module

    def expect(self, module: str, shape: Shape) -> Grouping | None:
        if not self.is_converted(module, self.settings.strings("modules_to_not_convert")):
            return None
        return self._grouping(shape)

    def find(self, store: TensorStore, module: str, shape: Shape) -> LazyWeight | None:
        input_scale = self._input_scale(store, module, shape[1])
        if f"{module}.qweight" in store:
            is_gemm = self.settings.get("checkpoint_format", str, "gemm") == "gemm"
            find_packed = _find_gemm if is_gemm else _find_gemv
            return find_packed(store, module, self._grouping(shape), input_scale)
        if input_scale is not None:
            return replace(find_dense(store, self.layout, module, shape), transform=InputTransform(scale=input_scale))
        return None

    def _grouping(self, shape: Shape) -> Grouping:
        bits = self.settings.size("bits")
        group_size = self.settings.group_size("group_size", shape[1])
        return Grouping(shape=shape, bits=bits, group_size=group_size, has_zeros=True)

    def _input_scale(self, store: TensorStore, module: str, width: int) -> Tensor | None:
        """AWQ folds its channel scales into the layer before. Behind a plain activation it cannot, and stores them."""
        name = f"{_parent(module)}.act.scales"
        if self._last_matrix.get(_parent(module)) != module or name not in store:
            return None
        scale = store.find(name, (width,)).read().float().reciprocal()
        if not scale.isfinite().all():
            raise damaged(module, f"{name} holds zero or NaN")
        return None if (scale == 1).all() else scale


def _parent(module: str) -> str:
    return module.rpartition(".")[0]


def _find_gemm(store: TensorStore, module: str, grouping: Grouping, input_scale: Tensor | None) -> Repacked:
    num_outputs, num_inputs = grouping.shape
    num_groups = ceil_div(num_inputs, grouping.group_size)
    num_words = ceil_div(num_outputs, 8)
    codes = store.find(f"{module}.qweight", (num_inputs, num_words), _WORDS)
    zeros = store.find(f"{module}.qzeros", (num_groups, num_words), _WORDS)
    scales = store.find(f"{module}.scales", (num_groups, num_outputs))
    outputs = range(num_outputs)
    return Repacked(
        module,
        grouping,
        codes=lambda rows: _transpose_nibbles(codes, outputs[rows]),
        scales=transposed(scales),
        zeros=lambda rows: unpack(_transpose_nibbles(zeros, outputs[rows]), 4, num_groups),
        input_scale=input_scale,
        has_fp16_scales=scales.dtype == torch.float16,
    )


def _find_gemv(store: TensorStore, module: str, grouping: Grouping, input_scale: Tensor | None) -> Repacked:
    num_outputs, num_inputs = grouping.shape
    num_groups = ceil_div(num_inputs, grouping.group_size)
    word_step = max(1, 128 // grouping.group_size)  # AutoAWQ pads the zeros of small groups to 2 or 4 words
    num_zero_words = round_up(ceil_div(num_groups, 8), word_step)
    codes = store.find(f"{module}.qweight", (num_outputs, ceil_div(num_inputs, 8)), _WORDS)
    zeros = store.find(f"{module}.qzeros", (num_outputs, num_zero_words), _WORDS)
    scales = store.find(f"{module}.scales", (num_outputs, 8 * num_zero_words))
    return Repacked(
        module,
        grouping,
        codes=lambda rows: as_bytes(codes.read(rows)),
        scales=lambda rows: scales.read(rows, slice(num_groups)),
        zeros=lambda rows: unpack(as_bytes(zeros.read(rows)), 4, num_groups),
        input_scale=input_scale,
        has_fp16_scales=scales.dtype == torch.float16,
    )


def _transpose_nibbles(stored: StoredTensor, outputs: range) -> Tensor:
    """Each output's bit stream, from [R, N / 8] words whose nibbles from the lowest are outputs 0, 2, 4, 6, 1, 3, 5, 7.

    Eight words down R are a square of nibbles. Swapping ever smaller corners of it transposes it.
    """
    first_word = outputs.start // 8
    words = stored.read(ALL, slice(first_word, ceil_div(outputs.stop, 8)))
    words = pad(words, (0, 0, 0, -len(words) % 8))
    for size, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        upper, lower = words.unflatten(0, (-1, 2, size)).unbind(1)  # views, which are changed in place
        difference = (upper >> 4 * size).bitwise_xor_(lower).bitwise_and_(mask)
        lower ^= difference
        upper ^= difference << 4 * size
    by_output = words.unflatten(0, (-1, 2, 4)).permute(0, 3, 2, 1).flatten(1)  # [R / 8, outputs], interleaving undone
    first_output = 8 * first_word
    return as_bytes(by_output.T[outputs.start - first_output : outputs.stop - first_output : outputs.step])
