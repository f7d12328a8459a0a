"""The named tensors in a folder's weight files.

Tensors are copied out of their files, so resident memory follows what the caller keeps and not the size of the model.
"""

import json
import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nybble_model.errors import NybbleError, first_line
from nybble_model.folder import list_files, weight_entry, weight_files
from nybble_model.formats.settings import Settings
from nybble_model.textfiles import refuse_lfs_pointer

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INTEGERS = (torch.int32, torch.int64)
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
_COPY_AGAIN = "Download or copy the model again."


@dataclass(frozen=True, slots=True, kw_only=True)
class StoredTensor:
    file: "_Safetensors | _Pickle"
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
        step = max(1, (1 << 23) // math.prod(self.shape[1:]))
        return (self.read(slice(row, row + step)) for row in range(0, self.shape[0], step))

    def read(self, *index: slice) -> Tensor:
        return self.file.read(self, index)


class _Safetensors:
    """The library checks the file. Asking it for a tensor would parse the whole header again each time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with safe_open(path, "pt"), path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                start = file.tell()
        except (SafetensorError, OSError, ValueError) as error:
            raise NybbleError(f"{path} is truncated or damaged ({first_line(error)}).", _COPY_AGAIN) from None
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
            raise NybbleError(f"Cannot read {self.path}: {first_line(error)}.", _COPY_AGAIN) from None
        part = values[index]
        return values if part.shape == shape else part.clone(memory_format=torch.contiguous_format)


class _Pickle:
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


class TensorStore:
    def __init__(self, folder: Path, prefix: str, settings: Settings) -> None:
        """Names are also looked up without `prefix`."""
        self.folder = folder
        self.values: dict[str, object] = {}  # what pickles hold besides tensors
        self.metadata: dict[str, str] = {}  # from the headers of safetensors files
        self._prefix = prefix
        self._tensors: dict[str, StoredTensor] = {}
        available = list_files(folder)
        names = weight_files(folder, weight_entry(available, folder, settings))
        if missing := [name for name in names if name not in available or not (folder / name).is_file()]:
            others = f", as are {len(missing) - 1} more" if missing[1:] else ""
            raise NybbleError(f"The weight file {folder / missing[0]} is missing{others}.", _COPY_AGAIN)
        for path in (folder / name for name in names):
            refuse_lfs_pointer(path)
            file: _Safetensors | _Pickle
            if path.suffix in (".bin", ".pt"):
                file = _Pickle(path, stays_mapped=settings.method != "dense")
                self.values |= file.values
            else:
                file = _Safetensors(path)
                self.metadata |= file.metadata
            for tensor in file.tensors:
                if (first := self._tensors.setdefault(tensor.key, tensor)) is not tensor:
                    raise NybbleError(f"{tensor.key} is in both {first.path} and {path}.", _COPY_AGAIN)

    def __contains__(self, name: str) -> bool:
        return self._get(name) is not None

    def shape(self, name: str) -> tuple[int, ...] | None:
        return tensor.shape if (tensor := self._get(name)) else None

    def dtype(self, name: str) -> torch.dtype | str | None:
        return tensor.dtype if (tensor := self._get(name)) else None

    def find(self, name: str, shape: Sequence[int | None], dtypes: tuple[torch.dtype, ...] = FLOATS) -> StoredTensor:
        """A size of None may be any."""
        tensor = self._get(name)
        if tensor is None:
            raise NybbleError(f"The weights in {self.folder} lack the tensor {name}.", _COPY_AGAIN)
        fits = len(shape) == len(tensor.shape) and all(a in (None, b) for a, b in zip(shape, tensor.shape, strict=True))
        if not fits or tensor.dtype not in dtypes:
            sizes = ", ".join("any" if size is None else str(size) for size in shape)
            raise NybbleError(
                f"The tensor {name} in {tensor.path} is {tensor.dtype} {list(tensor.shape)}, but the model's "
                f"settings call for {' or '.join(map(str, dtypes))} [{sizes}].",
                "Check that config.json and the weights come from the same model.",
            )
        return tensor

    def verify(self, checksums: dict[str, str]) -> None:
        for name, expected in checksums.items():
            if name not in self._tensors:
                raise NybbleError(f"The weights in {self.folder} lack the tensor {name}.", _COPY_AGAIN)
            if checksum(self._tensors[name].chunks()) != expected:
                cause = f"{self._tensors[name].path} is damaged: the checksum of {name} does not match."
                raise NybbleError(cause, _COPY_AGAIN)

    def _get(self, name: str) -> StoredTensor | None:
        return self._tensors.get(name) or self._tensors.get(name.removeprefix(self._prefix))


def checksum(chunks: Iterable[Tensor]) -> str:
    """Of a tensor given as runs of rows."""
    crc = 0
    for chunk in chunks:
        crc = zlib.crc32(chunk.contiguous().view(-1).view(torch.uint8).numpy().data, crc)
    return f"crc32:{crc:08x}"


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
