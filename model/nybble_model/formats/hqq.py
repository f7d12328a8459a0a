"""HQQ, as transformers saves it and as the hqq library pickles it. Each module holds its own settings.

The matrix is flattened and cut into rows: [N * K / g, g] on axis 1, [g, N * K / g] on axis 0. A scale and a
fractional zero belong to each run along that axis. W_q holds slabs of those rows, the first in its highest field.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from nybble_kernels.packing import ceil_div
from nybble_kernels.weights import ALL, DenseWeight, WeightFormat
from nybble_model.architecture.config import Config
from nybble_model.errors import NybbleError, damaged
from nybble_model.formats.grouping import Grouping
from nybble_model.formats.lazy import LazyWeight
from nybble_model.formats.reader import FormatReader, Shape
from nybble_model.formats.repack import Repacked, flat_groups, pack
from nybble_model.planning.sizes import SizedMatrix, matrix_size
from nybble_model.storage.tensor_store import FLOATS, TensorStore

_PACKINGS = {  # the bits of a field, the fields in an element, and its type
    "8bit_u8": (8, 1, torch.uint8),
    "4bit_u8": (4, 2, torch.uint8),
    "3bit_32": (3, 10, torch.int32),
    "2bit_u8": (2, 4, torch.uint8),
    "1bit_u8": (1, 8, torch.uint8),
}
_EXPANDED = WeightFormat(type="dense", bits=16)
_NBITS = (1, 1.58, 2, 3, 4, 5, 6, 8)
_SETTINGS = ("nbits", "group_size", "axis", "shape", "packing", "view_as_float", "channel_wise")
_UNUSED_SETTINGS = (  # they say how the codes were chosen or are kept in memory, or repeat what the tensors show
    "compute_dtype",
    "encoded_state_dict",
    "offload_meta",
    "optimize",
    "quant_scale",
    "quant_zero",
    "round_zero",
    "stores_quant_config",
    "unpack_view_dtype",
)


class HqqReader(FormatReader):
    packed_fields = ("W_q",)
    skippable = tuple(f"*.{name}" for name in _UNUSED_SETTINGS)

    def expect(self, module: str, shape: Shape) -> SizedMatrix | None:
        if not self.is_converted(module, self.settings.strings("skip_modules")):
            return None
        if not self.settings.fields:
            raise NybbleError("The hqq library keeps its settings in qmodel.pt, with the weights.", "Download them.")
        scheme = self.settings.child("quant_config")
        if not scheme.fields:
            self.settings.reject("quant_config", "it must give the bits and the group size")
        if "weight_quant_params" not in scheme.fields:  # a scheme for each tag, such as self_attn.q_proj
            scheme = scheme.child(next((tag for tag in scheme.fields if f".{module}".endswith(f".{tag}")), ""))
        own = scheme.child("weight_quant_params")
        if not own.fields:
            return None
        if own.choice("axis", (0, 1), 1) == 0:
            return matrix_size(shape, _EXPANDED)
        return _grouping(shape, math.ceil(own.choice("nbits", _NBITS)), own.size("group_size", shape[1]))

    def find(self, store: TensorStore, module: str, shape: Shape) -> LazyWeight | None:
        if f"{module}.W_q" not in store:
            return None
        meta = f"{module}.meta" if f"{module}.meta.nbits" in store.values else module  # older pickles nest them
        coded = _HqqTensor(store, f"{module}.W_q", meta, shape)
        if coded.run is None:
            self.note("HQQ's groups on axis 0 fit no kernel, so those layers are expanded to 16 bits as they load.")
            return _ExpandedWeight(coded, shape)
        return Repacked(
            module,
            _grouping(shape, coded.bits, coded.run),
            codes=lambda rows: pack(module, coded.codes().view(shape)[rows], coded.bits),
            scales=flat_groups(coded.scales, shape, coded.run),
            zeros=flat_groups(coded.zeros, shape, coded.run),
            has_fp16_scales=store.dtype(f"{meta}.scale") == torch.float16,
        )


def _grouping(shape: Shape, bits: int, run: int) -> Grouping:
    return Grouping(shape=shape, bits=bits, group_size=math.gcd(shape[1], run), has_zeros=True)


class _HqqTensor:
    """One quantized tensor: a matrix, or in old pickles also its scales or its zeros."""

    def __init__(self, store: TensorStore, name: str, meta: str, shape: tuple[int, ...]) -> None:
        self._store, self._meta, self._shape = store, meta, shape
        own = Config({key: _setting(store, f"{meta}.{key}") for key in _SETTINGS}, f"The layer {meta}")
        if own.fields["shape"] != list(shape):
            own.reject("shape", f"the model's settings call for {list(shape)}")
        if f"{meta}.zero_scale" in store:
            Config({"offload_meta": True}, own.source).unsupported("offload_meta")
        self.bits: int = math.ceil(own.choice("nbits", _NBITS))
        self._width, self._num_fields, self._dtype = _PACKINGS[own.choice("packing", tuple(_PACKINGS))]
        if self._width != (self.bits if self.bits <= 4 else 8):
            own.reject("packing", f"its codes have {self.bits} bits")

        count, axis = math.prod(shape), own.choice("axis", (0, 1))
        is_whole = own.fields["channel_wise"] == 0 or store.shape(f"{meta}.scale") == ()  # one scale for it all
        self._num_rows, num_columns = shape
        if not is_whole and own.fields["group_size"] is not None:
            size = own.size("group_size")
            if count % size:
                own.reject("group_size", f"that does not divide its {count} weights")
            self._num_rows, num_columns = (count // size, size) if axis else (size, count // size)
        # How many neighbours in the flattened matrix share a scale. On axis 0, none do.
        self.run = count if is_whole else num_columns if axis else None

        dtype = store.dtype(name) if own.fields["view_as_float"] else self._dtype
        dtype = dtype if isinstance(dtype, torch.dtype) and dtype in FLOATS else self._dtype
        if num_columns * self._dtype.itemsize % dtype.itemsize:
            own.reject("view_as_float", "its rows are no whole number of floats")
        stored = (ceil_div(self._num_rows, self._num_fields), num_columns * self._dtype.itemsize // dtype.itemsize)
        self._packed = store.find(name, stored, (dtype,))
        per_run = () if is_whole else (self._num_rows, 1) if axis else (1, num_columns)
        self.scales, self.zeros = (self._statistic(field, per_run) for field in ("scale", "zero"))

    def codes(self) -> Tensor:
        """uint8, in the rows that the matrix was cut into."""
        packed, width = self._packed.read().view(self._dtype), self._width
        shifts = reversed(range(0, width * self._num_fields, width))
        return torch.cat([(packed >> shift & 2**width - 1).to(torch.uint8) for shift in shifts])[: self._num_rows]

    def dequantize(self) -> Tensor:
        values = ((self.codes() - self.zeros().float()) * self.scales().float()).view(self._shape)
        if not values.isfinite().all():
            raise damaged(self._meta, "its scales or zeros hold NaN or a value out of range")
        return values

    def _statistic(self, field: str, shape: tuple[int, ...]) -> Callable[[], Tensor]:
        name = f"{self._meta}.{field}"
        if shape and f"{name}_q" in self._store:
            return _HqqTensor(self._store, f"{name}_q", f"{self._meta}.meta_{field}", shape).dequantize
        return self._store.find(name, shape).read


@dataclass(frozen=True, slots=True)
class _ExpandedWeight:
    coded: _HqqTensor
    shape: Shape
    column_step: int = 1
    transform: None = None

    @property
    def nbytes(self) -> int:
        return _EXPANDED.nbytes(self.shape)

    def read(self, rows: slice = ALL, columns: slice = ALL) -> DenseWeight:
        return DenseWeight(self.coded.dequantize()[rows, columns].half().contiguous())


def _setting(store: TensorStore, name: str) -> object:
    """Pickles hold plain values. safetensors holds numbers as scalars, and text as bytes."""
    if name not in store:
        value = store.values.get(name)
        return list(value) if isinstance(value, tuple) else value
    shape = store.shape(name) or ()
    if len(shape) > 1 or math.prod(shape) > 64:
        raise damaged(name, f"it is a setting, but has the shape {list(shape)}")
    tensor = store.find(name, shape, (torch.uint8, torch.int32, torch.int64, torch.float32)).read()
    if not shape:
        return round(tensor.item(), 2)
    return bytes(tensor.tolist()).decode("latin-1") if tensor.dtype == torch.uint8 else tensor.tolist()
