"""Reads HQQ checkpoints, as transformers saves them and as the hqq library pickles them.

Each module holds its own settings. The matrix is flattened and cut into rows: [N * K / g, g] on axis 1,
[g, N * K / g] on axis 0. A scale and a fractional zero belong to each run along that axis. W_q holds slabs of
those rows, the first in its highest field.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from nybble_kernels.packing import ceil_div
from nybble_kernels.weight_format import WeightFormat
from nybble_kernels.weights import ALL, DenseWeight
from nybble_model.architecture.config import Config
from nybble_model.errors import NybbleError, damaged
from nybble_model.formats.grouping import Grouping
from nybble_model.formats.lazy import LazyWeight
from nybble_model.formats.reader import FormatReader, Shape
from nybble_model.formats.repack import Repacked, flat_groups, pack
from nybble_model.planning.sizes import SizedMatrix, matrix_size
from nybble_model.storage.tensor_store import FLOATS, StoredTensor, TensorStore


class _Packing(NamedTuple):
    field_bits: int
    num_fields: int  # in an element
    dtype: torch.dtype


_PACKINGS = {
    "8bit_u8": _Packing(8, 1, torch.uint8),
    "4bit_u8": _Packing(4, 2, torch.uint8),
    "3bit_32": _Packing(3, 10, torch.int32),
    "2bit_u8": _Packing(2, 4, torch.uint8),
    "1bit_u8": _Packing(1, 8, torch.uint8),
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
_MAX_SETTING_LENGTH = 64


class HqqReader(FormatReader):
    """The reader for `quant_method: hqq`, and for the hqq library's qmodel.pt."""

    packed_fields = ("W_q",)
    skippable = tuple(f"*.{name}" for name in _UNUSED_SETTINGS)

    def expect(self, module: str, shape: Shape) -> SizedMatrix | None:
        if not self.is_converted(module, self.settings.strings("skip_modules")):
            return None
        scheme = self._scheme_of(module)
        if not scheme.fields:
            return None
        if scheme.choice("axis", (0, 1), 1) == 0:
            return matrix_size(shape, _EXPANDED)
        bits = math.ceil(scheme.choice("nbits", _NBITS))
        return _grouping(shape, bits, scheme.size("group_size", shape[1]))

    def find(self, store: TensorStore, module: str, shape: Shape) -> LazyWeight | None:
        if f"{module}.W_q" not in store:
            return None
        meta = f"{module}.meta" if f"{module}.meta.nbits" in store.values else module  # older pickles nest them
        tensor = _HqqTensor(store, f"{module}.W_q", meta, shape)
        if tensor.run_length is None:
            self.note("HQQ's groups on axis 0 fit no kernel, so those layers are expanded to 16 bits as they load.")
            return _ExpandedWeight(tensor, shape)
        return Repacked(
            module,
            _grouping(shape, tensor.bits, tensor.run_length),
            codes=lambda rows: pack(module, tensor.codes().view(shape)[rows], tensor.bits),
            scales=flat_groups(tensor.scales, shape, tensor.run_length),
            zeros=flat_groups(tensor.zeros, shape, tensor.run_length),
            has_fp16_scales=store.dtype(f"{meta}.scale") == torch.float16,
        )

    def _scheme_of(self, module: str) -> Config:
        """What config.json says of a module's weights. It is empty if they stay dense."""
        if not self.settings.fields:
            raise NybbleError("The hqq library keeps its settings in qmodel.pt, with the weights.", "Download them.")
        config = self.settings.child("quant_config")
        if not config.fields:
            self.settings.reject("quant_config", "it must give the bits and the group size")
        if "weight_quant_params" in config.fields:
            return config.child("weight_quant_params")
        for tag in config.fields:  # such as self_attn.q_proj
            if f".{module}".endswith(f".{tag}"):
                return config.child(tag).child("weight_quant_params")
        return Config({})


def _grouping(shape: Shape, bits: int, run_length: int) -> Grouping:
    return Grouping(shape=shape, bits=bits, group_size=math.gcd(shape[1], run_length), has_zeros=True)


class _HqqTensor:
    """One quantized tensor: a matrix, or in old pickles also its scales or its zeros. `meta` names its settings."""

    def __init__(self, store: TensorStore, name: str, meta: str, shape: tuple[int, ...]) -> None:
        self._store, self._meta, self._shape = store, meta, shape
        settings = Config({key: _read_setting(store, f"{meta}.{key}") for key in _SETTINGS}, f"The layer {meta}")
        if settings.fields["shape"] != list(shape):
            settings.reject("shape", f"the model's settings call for {list(shape)}")
        if f"{meta}.zero_scale" in store:
            Config({"offload_meta": True}, settings.source).unsupported("offload_meta")
        self.bits: int = math.ceil(settings.choice("nbits", _NBITS))
        self._packing = _PACKINGS[settings.choice("packing", tuple(_PACKINGS))]
        field_bits = self.bits if self.bits <= 4 else 8
        if self._packing.field_bits != field_bits:
            settings.reject("packing", f"its codes have {self.bits} bits")

        axis = settings.choice("axis", (0, 1))
        self.run_length: int | None  # how many neighbours in the flattened matrix share a scale; on axis 0, none do
        scales_shape: tuple[int, ...]
        if settings.fields["channel_wise"] == 0 or store.shape(f"{meta}.scale") == ():  # one scale for it all
            self._num_rows, num_columns = shape
            self.run_length = math.prod(shape)
            scales_shape = ()
        elif axis == 1:
            self._num_rows, num_columns = _cut_shape(settings, shape, axis)
            self.run_length = num_columns
            scales_shape = (self._num_rows, 1)
        else:
            self._num_rows, num_columns = _cut_shape(settings, shape, axis)
            self.run_length = None
            scales_shape = (1, num_columns)
        self._packed = self._find_packed(name, settings, num_columns)
        self.scales = self._find_statistic("scale", scales_shape)
        self.zeros = self._find_statistic("zero", scales_shape)

    def codes(self) -> Tensor:
        """The codes as uint8, in the rows that the matrix was cut into."""
        field_bits, num_fields, dtype = self._packing
        packed = self._packed.read().view(dtype)
        mask = 2**field_bits - 1
        slabs = [((packed >> place * field_bits) & mask).to(torch.uint8) for place in reversed(range(num_fields))]
        return torch.cat(slabs)[: self._num_rows]

    def dequantize(self) -> Tensor:
        """The values as fp32, in their own shape."""
        values = (self.codes() - self.zeros().float()) * self.scales().float()
        if not values.isfinite().all():
            raise damaged(self._meta, "its scales or zeros hold NaN or a value out of range")
        return values.view(self._shape)

    def _find_packed(self, name: str, settings: Config, num_columns: int) -> StoredTensor:
        dtype = self._packing.dtype
        row_bytes = num_columns * dtype.itemsize
        labelled_as = self._store.dtype(name)
        if settings.fields["view_as_float"] and isinstance(labelled_as, torch.dtype) and labelled_as in FLOATS:
            dtype = labelled_as
        if row_bytes % dtype.itemsize:
            settings.reject("view_as_float", "its rows are no whole number of floats")
        stored_shape = ceil_div(self._num_rows, self._packing.num_fields), row_bytes // dtype.itemsize
        return self._store.find(name, stored_shape, (dtype,))

    def _find_statistic(self, field: str, shape: tuple[int, ...]) -> Callable[[], Tensor]:
        """A function that reads the scales or the zeros, which may be quantized themselves."""
        name = f"{self._meta}.{field}"
        if shape and f"{name}_q" in self._store:
            return _HqqTensor(self._store, f"{name}_q", f"{self._meta}.meta_{field}", shape).dequantize
        return self._store.find(name, shape).read


@dataclass(frozen=True, slots=True)
class _ExpandedWeight:
    """A lazy matrix whose groups fit no kernel, so that it is dequantized as it is read."""

    tensor: _HqqTensor
    shape: Shape
    column_step: int = 1
    is_trellis: bool = False
    transform: None = None

    @property
    def nbytes(self) -> int:
        return _EXPANDED.nbytes(self.shape)

    def read(self, rows: slice = ALL, columns: slice = ALL) -> DenseWeight:
        return DenseWeight(self.tensor.dequantize()[rows, columns].half().contiguous())


def _cut_shape(settings: Config, shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    """The rows and columns that the flattened tensor was cut into, so that its groups lie along `axis`."""
    if settings.fields["group_size"] is None:
        return shape
    count = math.prod(shape)
    group_size = settings.size("group_size")
    if count % group_size:
        settings.reject("group_size", f"that does not divide its {count} weights")
    num_groups = count // group_size
    return (num_groups, group_size) if axis == 1 else (group_size, num_groups)


def _read_setting(store: TensorStore, name: str) -> object:
    """Pickles hold plain values. safetensors holds numbers as scalars, and text as bytes."""
    shape = store.shape(name)
    if shape is None:
        value = store.values.get(name)
        return list(value) if isinstance(value, tuple) else value
    if len(shape) > 1 or math.prod(shape) > _MAX_SETTING_LENGTH:
        raise damaged(name, f"it is a setting, but has the shape {list(shape)}")
    tensor = store.find(name, shape, (torch.uint8, torch.int32, torch.int64, torch.float32)).read()
    if not shape:
        return round(tensor.item(), 2)  # 1.58 bits is not exact in fp32
    if tensor.dtype == torch.uint8:
        return bytes(tensor.tolist()).decode("latin-1")
    return tensor.tolist()
