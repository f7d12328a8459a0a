"""AWQ, as AutoAWQ writes it. Codes have 4 bits.

          gemm                              gemv
qweight   int32 [K, N / 8], interleaved     int32 [N, K / 8], a bit stream along K
qzeros    int32 [G, N / 8], interleaved     int32 [N, Z], a bit stream over the groups, padded
scales    [G, N]                            [N, 8 * Z]
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from nybble_kernels.packing import ceil_div
from nybble_kernels.transform import InputTransform
from nybble_kernels.weights import ALL
from nybble_model.errors import damaged
from nybble_model.formats.dense import find_dense
from nybble_model.formats.grouping import Grouping
from nybble_model.formats.lazy import LazyWeight
from nybble_model.formats.reader import FormatReader, Shape
from nybble_model.formats.repack import Repacked, RowReader, as_bytes, transposed, unpack
from nybble_model.storage.tensor_store import StoredTensor, TensorStore


class AwqReader(FormatReader):
    packed_fields = ("qweight",)

    def expect(self, module: str, shape: Shape) -> Grouping | None:
        is_packed = self.is_converted(module, self.settings.strings("modules_to_not_convert"))
        return self._grouping(shape) if is_packed else None

    def find(self, store: TensorStore, module: str, shape: Shape) -> LazyWeight | None:
        input_scale = self._input_scale(store, module, shape[1])
        if f"{module}.qweight" not in store:
            if input_scale is None:
                return None
            return replace(find_dense(store, self.layout, module, shape), transform=InputTransform(scale=input_scale))
        grouping, (n, k) = self._grouping(shape), shape
        num_groups = ceil_div(k, grouping.group_size)

        def words(field: str, *shape: int | None) -> StoredTensor:
            return store.find(f"{module}.{field}", shape, (torch.int32,))

        parts: dict[str, RowReader]
        if self.settings.get("checkpoint_format", str, "gemm") == "gemm":
            codes, zeros = words("qweight", k, ceil_div(n, 8)), words("qzeros", num_groups, ceil_div(n, 8))
            scales = store.find(f"{module}.scales", (num_groups, n))
            parts = {
                "codes": lambda rows: _transpose(codes, range(n)[rows]),
                "zeros": lambda rows: unpack(_transpose(zeros, range(n)[rows]), 4, num_groups),
                "scales": transposed(scales),
            }
        else:
            step = max(1, 128 // grouping.group_size)
            num_words = ceil_div(ceil_div(num_groups, 8), step) * step
            codes, zeros = words("qweight", n, ceil_div(k, 8)), words("qzeros", n, num_words)
            scales = store.find(f"{module}.scales", (n, 8 * num_words))
            parts = {
                "codes": lambda rows: as_bytes(codes.read(rows)),
                "zeros": lambda rows: unpack(as_bytes(zeros.read(rows)), 4, num_groups),
                "scales": lambda rows: scales.read(rows, slice(num_groups)),
            }
        return Repacked(
            module,
            grouping,
            codes=parts["codes"],
            scales=parts["scales"],
            zeros=parts["zeros"],
            input_scale=input_scale,
            has_fp16_scales=scales.dtype == torch.float16,
        )

    def _grouping(self, shape: Shape) -> Grouping:
        bits, group_size = self.settings.size("bits"), self.settings.group_size("group_size", shape[1])
        return Grouping(shape=shape, bits=bits, group_size=group_size, has_zeros=True)

    def _input_scale(self, store: TensorStore, module: str, width: int) -> Tensor | None:
        """AWQ folds its channel scales into the layer before. Behind a plain activation it cannot, and stores them."""
        name = f"{module.rpartition('.')[0]}.act.scales"
        if not module.endswith(self.layout.names.linears["down"]) or name not in store:
            return None
        scale = store.find(name, (width,)).read().float().reciprocal()
        if not scale.isfinite().all():
            raise damaged(module, f"{name} holds zero or NaN")
        return None if (scale == 1).all() else scale


def _transpose(stored: StoredTensor, outputs: range) -> Tensor:
    """[R, N / 8] words, whose nibbles from the lowest hold outputs 0, 2, 4, 6, 1, 3, 5, 7 -> each output's stream.

    Eight words down R are a square of nibbles. Swapping ever smaller corners of it transposes it.
    """
    first = outputs.start // 8
    words = stored.read(ALL, slice(first, ceil_div(outputs.stop, 8)))
    words = pad(words, (0, 0, 0, -len(words) % 8))
    for size, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        upper, lower = words.unflatten(0, (-1, 2, size)).unbind(1)
        difference = (upper >> 4 * size).bitwise_xor_(lower).bitwise_and_(mask)
        lower ^= difference
        upper ^= difference << 4 * size
    by_output = words.unflatten(0, (-1, 2, 4)).permute(0, 3, 2, 1).flatten(1)
    return as_bytes(by_output.T[outputs.start - 8 * first : outputs.stop - 8 * first])
