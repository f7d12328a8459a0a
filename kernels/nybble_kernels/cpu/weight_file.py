"""A file of weights in the CPU's layout, which is mapped and not read. It suits one build and one instruction set.

    layer: panels, bias | layer | ... | index | the index's length, 8 bytes | the index's SHA-256

The index has a checksum for each block of a layer. In a stack of experts, a block is one expert.
"""

import contextlib
import hashlib
import mmap
import os
import warnings
import weakref
from pathlib import Path
from typing import BinaryIO

import msgspec
import torch
from torch import Tensor

from nybble_kernels.cpu.backend import CpuBackend
from nybble_kernels.weight_format import WeightFormat
from nybble_kernels.weights import Weight, build_weight

_LENGTH_BYTES = 8
_FOOTER_BYTES = _LENGTH_BYTES + hashlib.sha256().digest_size


class DamagedFileError(Exception):
    """A file does not hold what was written to it. The message is a clause that says how."""


class Span(msgspec.Struct, frozen=True, kw_only=True):
    """A run of a file's bytes."""

    offset: int
    nbytes: int
    block_bytes: int
    checksums: list[int]


class EmptyWeight(msgspec.Struct, frozen=True, kw_only=True):
    """A weight without its rows: all that the kernels need to know of it beside its panels."""

    format: WeightFormat
    num_inputs: int
    tensors: dict[str, tuple[str, list[int], list[float]]]  # the type, shape and values of each. Only a table has any.

    @staticmethod
    def of(weight: Weight) -> "EmptyWeight":
        """That of a weight."""
        tensors = {
            name: (str(tensor.dtype).removeprefix("torch."), list(tensor.shape), tensor.flatten().tolist())
            for name, tensor in weight.rows(slice(0, 0)).tensors().items()
        }
        return EmptyWeight(format=weight.format, num_inputs=weight.shape[1], tensors=tensors)

    def build(self) -> Weight:
        """A weight of no rows."""
        tensors = {
            name: torch.tensor(values, dtype=getattr(torch, dtype)).view(shape)
            for name, (dtype, shape, values) in self.tensors.items()
        }
        return build_weight(self.format, tensors, self.num_inputs)


class StoredLayer(msgspec.Struct, frozen=True, kw_only=True):
    """A layer's entry in the index."""

    weight: EmptyWeight
    num_rows: int  # with those that pad each expert
    panels: Span
    bias: Span | None  # it follows the panels
    expert_rows: int | None = None  # the outputs of one expert, in a stack of them
    is_routed: bool = False  # whether its panels are left on disk until a token chooses an expert

    @property
    def nbytes(self) -> int:
        return self.panels.nbytes + (0 if self.bias is None else self.bias.nbytes)


class Index(msgspec.Struct, frozen=True, kw_only=True):
    """What a file holds."""

    key: str  # names all that its bytes depend on
    data_bytes: int  # that lie before the index
    layers: dict[str, list[StoredLayer]]  # by the names under which they were loaded


def sealed(data: bytes) -> bytes:
    """The bytes, followed by their length and their hash."""
    return data + len(data).to_bytes(_LENGTH_BYTES, "little") + hashlib.sha256(data).digest()


def read_sealed(file: BinaryIO) -> bytes:
    """What was `sealed` at the end of a file. Raises DamagedFileError if it has changed."""
    end = file.seek(0, os.SEEK_END) - _FOOTER_BYTES
    if end >= 0:
        file.seek(end)
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        digest = file.read()
        if length <= min(end, 1 << 28):  # a damaged length must not exhaust the memory
            file.seek(end - length)
            data = file.read(length)
            if hashlib.sha256(data).digest() == digest:
                return data
    raise DamagedFileError("it is cut short, or its index does not match its hash")


def checksums_of(ops: CpuBackend, data: Tensor, block_bytes: int) -> list[int]:
    """The checksum of each block of some bytes."""
    checksums: list[int] = ops.native.block_checksums(ops.pool, data.data_ptr(), len(data), block_bytes)
    return checksums


class WeightFile:
    """A mapped file. It stays open, with any lock on it, as long as this object or a tensor of its bytes lives."""

    def __init__(self, file: BinaryIO, key: str, *, huge_pages: bool) -> None:
        """Raises DamagedFileError unless the index is whole and has that key. The caller closes `file`."""
        self.path = Path(file.name)
        encoded = read_sealed(file)
        try:
            self.index = msgspec.msgpack.decode(encoded, type=Index)
        except msgspec.DecodeError:
            raise DamagedFileError("it ends in something other than an index") from None
        if self.index.key != key:
            raise DamagedFileError("it holds other weights than its name says")
        self._status = os.fstat(file.fileno())
        if self._status.st_size != self.index.data_bytes + len(encoded) + _FOOTER_BYTES:
            raise DamagedFileError("its size is not the one in its index")

        self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if huge_pages:
            with contextlib.suppress(AttributeError, OSError):  # a hint that not every OS takes
                self._mapping.madvise(mmap.MADV_HUGEPAGE)
        with warnings.catch_warnings(action="ignore"):  # that torch has no read-only tensors
            self.data = torch.frombuffer(self._mapping, dtype=torch.uint8)
        self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)

    def check(self, ops: CpuBackend) -> None:
        """Read all but the routed experts into memory. Raises DamagedFileError unless they match their checksums."""
        for name, layers in self.index.layers.items():
            for layer in layers:
                for span in (None if layer.is_routed else layer.panels, layer.bias):
                    if span is None:
                        continue
                    data = self.data[span.offset : span.offset + span.nbytes]
                    if checksums_of(ops, data, span.block_bytes) != span.checksums:
                        raise DamagedFileError(f"{name} does not match its checksum")

    def recheck_if_written(self, ops: CpuBackend) -> bool:
        """Whether the file was written to since the last call. If so, it has passed `check` again."""
        status = os.fstat(self._descriptor)
        if status.st_size != self._status.st_size:
            raise DamagedFileError("its size has changed")
        if status.st_mtime_ns == self._status.st_mtime_ns:
            return False
        self.check(ops)
        self._status = status
        return True

    def restore(self, offset: int, data: Tensor) -> None:
        """Write the right bytes over damaged ones, for every process that maps the file."""
        with self.path.open("r+b") as file:
            if not os.path.samestat(os.fstat(file.fileno()), self._status):
                raise FileNotFoundError("another file has taken its place")
            file.seek(offset)
            file.write(data.numpy().data)
            file.flush()
            os.fsync(file.fileno())
