"""The named tensors in a folder's weight files.

Once a store is closed, a file is mapped only while a tensor is being copied out of it, so resident memory follows
what the caller keeps and not the size of the model.
"""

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


class _File:
    def __init__(self, path: Path) -> None:
        self.path, self.is_pickle = path, path.suffix in (".bin", ".pt")
        refuse_lfs_pointer(path)
        self.contents: Any = self._open()  # None once closed

    def tensor(self, key: str, *, afresh: bool = False) -> Tensor:
        """A view of the mapped file. What is read `afresh` does not stay resident, even while the file is open."""
        contents = self._open() if afresh or self.contents is None else self.contents
        tensor: Tensor = contents[key] if self.is_pickle else contents.get_tensor(key)
        return tensor.detach()

    def _open(self) -> Any:
        if self.is_pickle:
            try:
                return dict(_flatten(torch.load(self.path, map_location="cpu", weights_only=True, mmap=True)))
            except Exception:  # torch.load raises many kinds, and its advice is to run the file's code
                cause = f"{self.path} is truncated, in torch's legacy format, or holds more than tensors."
                raise NybbleError(cause, "Download it again, or convert it to safetensors.") from None
        try:
            return safe_open(self.path, "pt")
        except (SafetensorError, OSError) as error:
            raise NybbleError(f"{self.path} is truncated or damaged ({first_line(error)}).", _COPY_AGAIN) from None


@dataclass(frozen=True, slots=True, kw_only=True)
class StoredTensor:
    file: _File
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
        return (self.file.tensor(self.key, afresh=True)[row : row + step] for row in range(0, self.shape[0], step))

    def read(self, *index: slice) -> Tensor:
        return self.file.tensor(self.key)[index].clone(memory_format=torch.contiguous_format)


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
        self._files = [_File(folder / name) for name in names]
        for file in self._files:
            self._add(file)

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

    def close(self, *, keep_pickles: bool = False) -> None:
        """Each read now opens its file again. That is slow for a pickle of thousands of tensors."""
        for file in self._files:
            if not (keep_pickles and file.is_pickle):
                file.contents = None

    def _get(self, name: str) -> StoredTensor | None:
        return self._tensors.get(name) or self._tensors.get(name.removeprefix(self._prefix))

    def _add(self, file: _File) -> None:
        if not file.is_pickle:
            self.metadata |= file.contents.metadata() or {}
        for key in file.contents.keys():  # noqa: SIM118 (safetensors' is not a mapping)
            if not file.is_pickle:
                view = file.contents.get_slice(key)
                shape, dtype = view.get_shape(), _DTYPES.get(view.get_dtype(), view.get_dtype())
            elif isinstance(value := file.contents[key], Tensor) and value.is_cpu and value.layout == torch.strided:
                shape, dtype = value.shape, value.dtype
            else:
                self.values[key] = value
                continue
            if key in self._tensors:
                raise NybbleError(f"{key} is in both {self._tensors[key].path} and {file.path}.", _COPY_AGAIN)
            self._tensors[key] = StoredTensor(file=file, key=key, shape=tuple(shape), dtype=dtype)


def checksum(chunks: Iterable[Tensor]) -> str:
    """Of a tensor given as runs of rows."""
    crc = 0
    for chunk in chunks:
        crc = zlib.crc32(chunk.contiguous().view(torch.uint8).numpy().data, crc)
    return f"crc32:{crc:08x}"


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
