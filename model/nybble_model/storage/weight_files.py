"""One file of weights: safetensors, or a pickle.

Tensors are copied out of their files, so resident memory follows what the caller keeps and not the size of the model.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nybble_kernels.packing import row_chunks
from nybble_model.errors import NybbleError, first_line

_DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}
COPY_AGAIN = "Download or copy the model again."


@dataclass(frozen=True, slots=True, kw_only=True)
class StoredTensor:
    file: "SafetensorsFile | PickleFile"
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype | str  # a string for the types that no format uses

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def nbytes(self) -> int:
        assert isinstance(self.dtype, torch.dtype)
        return math.prod(self.shape) * self.dtype.itemsize

    def chunks(self) -> Iterator[Tensor]:
        return map(self.read, row_chunks((self.shape[0], math.prod(self.shape[1:])), 1 << 23))

    def read(self, *index: slice) -> Tensor:
        return self.file.read(self, index)


class SafetensorsFile:
    """The library checks the file. Asking it for a tensor would parse the whole header again each time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with safe_open(path, "pt"), path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                start = file.tell()
        except (SafetensorError, OSError, ValueError) as error:
            raise NybbleError(f"{path} is truncated or damaged ({first_line(error)}).", COPY_AGAIN) from None
        self.metadata: dict[str, str] = header.pop("__metadata__", None) or {}
        self._offsets = {key: start + entry["data_offsets"][0] for key, entry in header.items()}
        self.tensors = [
            StoredTensor(file=self, key=key, shape=tuple(e["shape"]), dtype=_DTYPES.get(e["dtype"], e["dtype"]))
            for key, e in header.items()
        ]

    def read(self, tensor: StoredTensor, index: tuple[slice, ...]) -> Tensor:
        assert isinstance(tensor.dtype, torch.dtype)
        shape, offset = tensor.shape, self._offsets[tensor.key]
        if index:
            rows = range(shape[0])[index[0]]
            shape, index = (max(0, rows.stop - rows.start), *shape[1:]), (slice(None, None, rows.step), *index[1:])
            offset += rows.start * math.prod(shape[1:]) * tensor.dtype.itemsize
        values = torch.empty(shape, dtype=tensor.dtype)
        try:
            with self.path.open("rb") as file:
                file.seek(offset)
                if values.nbytes and file.readinto(values.view(-1).view(torch.uint8).numpy().data) != values.nbytes:
                    raise OSError("it has become shorter")
        except OSError as error:
            raise NybbleError(f"Cannot read {self.path}: {first_line(error)}.", COPY_AGAIN) from None
        part = values[index]
        return values if part.shape == shape else part.clone(memory_format=torch.contiguous_format)


class PickleFile:
    def __init__(self, path: Path, *, stays_mapped: bool) -> None:
        """Unless it `stays_mapped`, each read unpickles it again, which is slow with thousands of entries."""
        self.path, entries = path, _unpickle(path)
        self._entries = entries if stays_mapped else None
        self.values = {key: value for key, value in entries.items() if not isinstance(value, Tensor)}
        self.tensors = [
            StoredTensor(file=self, key=key, shape=tuple(value.shape), dtype=value.dtype)
            for key, value in entries.items()
            if isinstance(value, Tensor) and value.is_cpu and value.layout == torch.strided and not value.is_nested
        ]

    def read(self, tensor: StoredTensor, index: tuple[slice, ...]) -> Tensor:
        values: Tensor = (self._entries or _unpickle(self.path))[tensor.key]
        return values.detach()[index].clone(memory_format=torch.contiguous_format)


def _unpickle(path: Path) -> dict[str, Any]:
    try:
        return dict(_flatten(torch.load(path, map_location="cpu", weights_only=True, mmap=True)))
    except Exception:  # torch.load raises many kinds, and its advice is to run the file's code
        cause = f"{path} is truncated, in torch's legacy format, or holds more than tensors."
        raise NybbleError(cause, "Download it again, or convert it to safetensors.") from None


def _flatten(entries: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Nested dictionaries, as the hqq library pickles them, under dotted names."""
    pending, count = [("", entries)], 0
    while pending:
        prefix, level = pending.pop()
        count += len(level)
        if count > 1_000_000 or len(prefix) > 1000:  # a pickle can nest one dictionary in itself
            raise ValueError("too many entries")
        for key, value in level.items():
            if isinstance(value, dict):
                pending.append((prefix + key + ".", value))
            else:
                yield prefix + key, value
