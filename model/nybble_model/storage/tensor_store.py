"""A model's named lazy tensors, looked up by name and checked against the shape that the caller expects."""

import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from nybble_kernels.packing import row_chunks
from nybble_model.errors import NybbleError
from nybble_model.progress import tracked

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INTEGERS = (torch.int32, torch.int64)
COPY_AGAIN = "Download or copy the model again."
CHECK_SAME_MODEL = "Check that config.json and the weights come from the same model."

_CHUNK_ELEMENTS = 1 << 23


@dataclass(frozen=True, slots=True, kw_only=True)
class StoredTensor:
    """A lazy tensor: its name, shape and type are known, and its values are still in its file."""

    file: "TensorFile"
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype | str  # a string for the types that no format uses

    @property
    def path(self) -> Path:
        """The file that holds it."""
        return self.file.path

    @property
    def nbytes(self) -> int:
        """The size of its values."""
        assert isinstance(self.dtype, torch.dtype)
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, *index: slice) -> Tensor:
        """A copy of the tensor, or of a slice of its leading axes."""
        return self.file.read(self, index)

    def chunks(self) -> Iterator[Tensor]:
        """The whole tensor in runs of rows, so that a large one needs little memory."""
        as_matrix = self.shape[0], math.prod(self.shape[1:])
        return map(self.read, row_chunks(as_matrix, _CHUNK_ELEMENTS))


class TensorFile(Protocol):
    """One file of weights, in any container format."""

    path: Path
    tensors: list[StoredTensor]
    metadata: dict[str, str]  # of the file as a whole
    values: dict[str, object]  # named entries that are not tensors

    def read(self, tensor: StoredTensor, index: tuple[slice, ...]) -> Tensor:
        """A contiguous copy of a slice of one of its tensors."""


class TensorStore:
    """The tensors of all of a model's files. A name is also looked up without the base model's `prefix`.

    It remembers which tensors were found, so that none is left out of the model without a word.
    """

    def __init__(self, path: Path, files: Iterable[TensorFile], prefix: str) -> None:
        self.path = path
        self.metadata: dict[str, str] = {}
        self.values: dict[str, object] = {}
        self._prefix = prefix
        self._tensors: dict[str, StoredTensor] = {}
        self._found: set[str] = set()
        for file in files:
            self.metadata |= file.metadata
            self.values |= file.values
            for tensor in file.tensors:
                if tensor.key in self._tensors:
                    cause = f"{tensor.key} is in both {self._tensors[tensor.key].path} and {file.path}."
                    raise NybbleError(cause, COPY_AGAIN)
                self._tensors[tensor.key] = tensor

    def __contains__(self, name: str) -> bool:
        return self._get(name) is not None

    def shape(self, name: str) -> tuple[int, ...] | None:
        """The tensor's shape, or None if there is no such tensor."""
        tensor = self._get(name)
        return None if tensor is None else tensor.shape

    def dtype(self, name: str) -> torch.dtype | str | None:
        """The tensor's type, or None if there is no such tensor."""
        tensor = self._get(name)
        return None if tensor is None else tensor.dtype

    def find(self, name: str, shape: Sequence[int | None], dtypes: tuple[torch.dtype, ...] = FLOATS) -> StoredTensor:
        """The tensor of that name, which must have that shape and one of those types. A size of None may be any."""
        tensor = self._get(name)
        if tensor is None:
            self._refuse_wrapped(name, shape)
            raise self._missing(name)
        if not _has_shape(tensor, shape) or tensor.dtype not in dtypes:
            sizes = ", ".join("any" if size is None else str(size) for size in shape)
            raise NybbleError(
                f"The tensor {name} in {tensor.path} is {tensor.dtype} {list(tensor.shape)}, but the model's "
                f"settings call for {' or '.join(map(str, dtypes))} [{sizes}].",
                CHECK_SAME_MODEL,
            )
        self._found.add(tensor.key)
        return tensor

    def unused(self, skippable: Sequence[str]) -> list[str]:
        """The tensors that `find` was never asked for, and that match none of these fnmatch patterns."""
        unused = []
        for key in self._tensors:
            if key in self._found:
                continue
            full_name = self._prefix + key
            if not any(fnmatchcase(key, pattern) or fnmatchcase(full_name, pattern) for pattern in skippable):
                unused.append(key)
        return unused

    def sample_checksum(self) -> str:
        """A checksum of the start of each tensor that was found, which tells two models of one shape apart."""
        tensors = (self._tensors[key] for key in sorted(self._found))
        return checksum(tensor.read(slice(0, 1)) for tensor in tensors if tensor.shape and all(tensor.shape))

    def verify(self, checksums: Mapping[str, str]) -> None:
        """Read the named tensors, and raise an error unless each has its checksum."""
        for name, expected in tracked("Verifying checksums", checksums.items()):
            tensor = self._tensors.get(name)
            if tensor is None:
                raise self._missing(name)
            if checksum(tensor.chunks()) != expected:
                raise NybbleError(f"{tensor.path} is damaged: the checksum of {name} does not match.", COPY_AGAIN)

    def _get(self, name: str) -> StoredTensor | None:
        if name in self._tensors:
            return self._tensors[name]
        return self._tensors.get(name.removeprefix(self._prefix))

    def _refuse_wrapped(self, name: str, shape: Sequence[int | None]) -> None:
        """Explain a missing tensor that is there under another prefix, as in a model with a vision tower."""
        ending = "." + name.removeprefix(self._prefix)
        for key, tensor in self._tensors.items():
            if key.endswith(ending) and _has_shape(tensor, shape):
                raise NybbleError(
                    f"The weights in {self.path} lack the tensor {name}, but hold {key[:200]!r}.",
                    f"{CHECK_SAME_MODEL} If a larger model wraps the language model, save that part on its own.",
                )

    def _missing(self, name: str) -> NybbleError:
        return NybbleError(f"The weights in {self.path} lack the tensor {name}.", COPY_AGAIN)


def checksum(chunks: Iterable[Tensor]) -> str:
    """The CRC-32 of a tensor that is given as runs of rows, as the manifest spells it."""
    crc = 0
    for chunk in chunks:
        raw_bytes = chunk.contiguous().view(-1).view(torch.uint8)
        crc = zlib.crc32(raw_bytes.numpy().data, crc)
    return f"crc32:{crc:08x}"


def _has_shape(tensor: StoredTensor, shape: Sequence[int | None]) -> bool:
    if len(shape) != len(tensor.shape):
        return False
    return all(wanted in (None, actual) for wanted, actual in zip(shape, tensor.shape, strict=True))
