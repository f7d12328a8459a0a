"""Reads and writes the packed matrices of nybble's own format, which docs/format.md specifies."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, fields
from typing import Any

import torch
from torch import Tensor

from nybble_kernels.transform import InputTransform
from nybble_kernels.weight_format import WeightFormat
from nybble_kernels.weight_parts import read_part
from nybble_kernels.weights import ALL, Weight, build_weight
from nybble_model.errors import damaged
from nybble_model.formats.grouping import some_order
from nybble_model.formats.in_memory import InMemoryWeight
from nybble_model.planning.sizes import PaperMatrix, matrix_size
from nybble_model.storage.manifest import MatrixRecord, TransformRecord
from nybble_model.storage.tensor_store import TensorStore

MAX_INPUTS = 1 << 20  # far above any model; a damaged width would exhaust memory


class LazyPacked:
    """A packed matrix of a nybble checkpoint, whose codes stay on disk until they are read."""

    def __init__(self, store: TensorStore, record: MatrixRecord, module: str, shape: tuple[int, int]) -> None:
        def read_vector(name: str, length: int, dtype: torch.dtype) -> Tensor:
            return store.find(f"{module}.{name}", (length,), (dtype,)).read()

        try:
            self._format = _recorded_format(record)
            self.transform = _load_transform(record.transform, shape[1], read_vector)
        except ValueError as error:
            raise damaged(module, str(error)) from None
        size = matrix_size(shape, self._format, self.transform)
        self.shape = shape
        self.nbytes = size.nbytes
        self.column_step = size.column_step
        self.is_trellis = size.is_trellis
        self._stored_shape = shape[0], _stored_width(record.transform, shape[1])
        self._tensors = {
            name: store.find(f"{module}.{name}", spec.shape, (spec.dtype,))
            for name, spec in self._format.tensor_specs(self._stored_shape).items()
        }

    def read(self, rows: slice = ALL, columns: slice = ALL) -> Weight:
        """Read some output channels and stored columns."""
        return read_part(self._format, self._read_tensor, self._stored_shape, rows, columns)

    def _read_tensor(self, name: str, rows: slice, columns: slice) -> Tensor:
        return self._tensors[name].read(rows, columns)


def store_packed(
    module: str, weight: Weight, transform: InputTransform | None = None
) -> tuple[MatrixRecord, dict[str, Tensor]]:
    """The manifest's record of a packed matrix, and its tensors under their names in a checkpoint."""
    tensors = weight.tensors()
    transform_record = None
    if transform is not None:
        gathered_width = None
        if transform.gather is not None:
            tensors["gather"] = transform.gather
            gathered_width = len(transform.gather)
        if transform.scale is not None:
            tensors["input_scale"] = transform.scale
        transform_record = TransformRecord(
            gathered_width=gathered_width, has_scale=transform.scale is not None, hadamard=transform.hadamard
        )
    record = MatrixRecord(**asdict(weight.format), transform=transform_record)
    return record, {f"{module}.{name}": tensor for name, tensor in tensors.items()}


def restore_packed(module: str, record: MatrixRecord, tensors: Mapping[str, Tensor], num_inputs: int) -> InMemoryWeight:
    """The inverse of `store_packed`. Raises KeyError or ValueError if the tensors do not fit the record."""

    def read_vector(name: str, length: int, dtype: torch.dtype) -> Tensor:
        vector = tensors[f"{module}.{name}"]
        if vector.shape != (length,) or vector.dtype != dtype:
            raise ValueError(f"{module}.{name} is not {dtype} [{length}]")
        return vector

    weight_format = _recorded_format(record)
    width = _stored_width(record.transform, num_inputs)
    own_tensors = {name: tensors[f"{module}.{name}"] for name in weight_format.tensor_specs((1, width))}
    weight = build_weight(weight_format, own_tensors, width)
    return InMemoryWeight(weight, _load_transform(record.transform, num_inputs, read_vector))


def recorded_size(module: str, record: MatrixRecord, shape: tuple[int, int]) -> PaperMatrix:
    """The size of a packed matrix, from the manifest alone."""
    num_inputs = shape[1]

    def stand_in(name: str, length: int, dtype: torch.dtype) -> Tensor:
        if name == "input_scale":
            return torch.ones(length, dtype=dtype)
        # A gather that pads is taken to keep the order, and any other to shuffle it.
        gather = some_order(length) if length == num_inputs else torch.arange(length)
        return gather.where(gather < num_inputs, -1).to(dtype)

    try:
        return matrix_size(shape, _recorded_format(record), _load_transform(record.transform, num_inputs, stand_in))
    except ValueError as error:
        raise damaged(module, str(error)) from None


def _recorded_format(record: MatrixRecord) -> WeightFormat:
    if record.type == "dense":
        raise ValueError("it is listed as packed, but its type is dense")
    settings: dict[str, Any] = {field.name: getattr(record, field.name) for field in fields(WeightFormat)}
    return WeightFormat(**settings)


def _stored_width(record: TransformRecord | None, num_inputs: int) -> int:
    if record is None or not record.gathered_width:
        return num_inputs
    return record.gathered_width


def _load_transform(
    record: TransformRecord | None, num_inputs: int, read_vector: Callable[[str, int, torch.dtype], Tensor]
) -> InputTransform | None:
    """Raises ValueError for a transform that would lose an input, or that no kernel takes."""
    if record is None:
        return None
    width = _stored_width(record, num_inputs)
    if not num_inputs <= width <= MAX_INPUTS:
        raise ValueError(f"it gathers {num_inputs} inputs into {width} columns")
    gather = None
    if record.gathered_width:
        gather = read_vector("gather", width, torch.int32)
        taken = gather[gather != -1].sort().values
        if not torch.equal(taken, torch.arange(num_inputs, dtype=torch.int32)):
            raise ValueError("its gather does not take each input once")
    scale = read_vector("input_scale", width, torch.float32) if record.has_scale else None
    transform = InputTransform(gather=gather, scale=scale, hadamard=record.hadamard)
    if width % transform.hadamard:
        raise ValueError("its width is no whole number of Hadamard rotations")
    return transform
