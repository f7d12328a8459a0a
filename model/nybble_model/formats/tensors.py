"""The named tensors in a folder's weight files.

A file is mapped only while a tensor is being copied out of it, so resident memory follows what the
caller keeps and not the size of the model.
"""

import math
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nybble_model.errors import NybbleError, first_line
from nybble_model.folder import list_files, weight_entry, weight_files

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "U8": torch.uint8, "I32": torch.int32}
_COPY_AGAIN = "Download or copy the model again."


@dataclass(frozen=True, slots=True, kw_only=True)
class StoredTensor:
    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype | str  # a string for the types that no format of ours uses

    @property
    def nbytes(self) -> int:
        assert isinstance(self.dtype, torch.dtype)
        return math.prod(self.shape) * self.dtype.itemsize

    def chunks(self) -> Iterator[Tensor]:
        step = max(1, (1 << 23) // math.prod(self.shape[1:]))
        return (self.read(slice(row, row + step)) for row in range(0, self.shape[0], step))

    def read(self, *index: slice) -> Tensor:
        if self.path.suffix == ".bin":
            return _unpickle(self.path)[self.key][index].clone(memory_format=torch.contiguous_format)
        with safe_open(self.path, "pt") as file:
            tensor: Tensor = file.get_tensor(self.key)
            return tensor[index].clone(memory_format=torch.contiguous_format)


class TensorStore:
    def __init__(self, folder: Path, prefix: str) -> None:
        """Names are also looked up without `prefix`."""
        self.folder = folder
        self._prefix = prefix
        files = weight_files(folder, weight_entry(list_files(folder), folder))
        self._tensors = {tensor.key: tensor for name in files for tensor in _list_tensors(folder / name)}

    def find(self, name: str, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...] = FLOATS) -> StoredTensor:
        tensor = self._tensors.get(name) or self._tensors.get(name.removeprefix(self._prefix))
        if tensor is None:
            raise NybbleError(f"The weights in {self.folder} lack the tensor {name}.", _COPY_AGAIN)
        if tensor.shape != shape or tensor.dtype not in dtypes:
            raise NybbleError(
                f"The tensor {name} in {tensor.path} is {tensor.dtype} {list(tensor.shape)}, but the model's "
                f"settings call for {' or '.join(map(str, dtypes))} {list(shape)}.",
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


def checksum(chunks: Iterable[Tensor]) -> str:
    """Of a tensor given as runs of rows."""
    crc = 0
    for chunk in chunks:
        crc = zlib.crc32(chunk.contiguous().view(torch.uint8).numpy().data, crc)
    return f"crc32:{crc:08x}"


def _unpickle(path: Path) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    return tensors


def _list_tensors(path: Path) -> list[StoredTensor]:
    if not path.is_file():
        raise NybbleError(f"The weight file {path} is missing.", _COPY_AGAIN)
    with path.open("rb") as start:
        if start.read(23) == b"version https://git-lfs":
            raise NybbleError(f"{path} is a Git LFS pointer and not the weights.", "Run `git lfs pull` in its folder.")
    if path.suffix == ".bin":
        try:
            return [
                StoredTensor(path=path, key=k, shape=tuple(t.shape), dtype=t.dtype) for k, t in _unpickle(path).items()
            ]
        except Exception:  # torch.load raises many kinds, and its advice is to run the file's code
            cause = f"{path} is truncated, in torch's legacy format, or holds more than tensors."
            raise NybbleError(cause, "Download it again, or convert it to safetensors.") from None
    try:
        with safe_open(path, "pt") as file:
            slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (not a mapping)
            return [
                StoredTensor(
                    path=path, key=k, shape=tuple(s.get_shape()), dtype=_DTYPES.get(s.get_dtype(), s.get_dtype())
                )
                for k, s in slices.items()
            ]
    except SafetensorError as error:
        raise NybbleError(f"{path} is truncated or damaged ({first_line(error)}).", _COPY_AGAIN) from None
