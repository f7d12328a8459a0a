"""The named tensors in a folder's weight files."""

import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from nybble_model.errors import NybbleError
from nybble_model.storage.folder import list_files, weight_entry, weight_files
from nybble_model.storage.quantization_config import Settings
from nybble_model.storage.weight_files import COPY_AGAIN, PickleFile, SafetensorsFile, StoredTensor
from nybble_model.textfiles import refuse_lfs_pointer

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INTEGERS = (torch.int32, torch.int64)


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
            raise NybbleError(f"The weight file {folder / missing[0]} is missing{others}.", COPY_AGAIN)
        for path in (folder / name for name in names):
            refuse_lfs_pointer(path)
            file: SafetensorsFile | PickleFile
            if path.suffix in (".bin", ".pt"):
                file = PickleFile(path, stays_mapped=settings.method != "dense")
                self.values |= file.values
            else:
                file = SafetensorsFile(path)
                self.metadata |= file.metadata
            for tensor in file.tensors:
                if (first := self._tensors.setdefault(tensor.key, tensor)) is not tensor:
                    raise NybbleError(f"{tensor.key} is in both {first.path} and {path}.", COPY_AGAIN)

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
            raise NybbleError(f"The weights in {self.folder} lack the tensor {name}.", COPY_AGAIN)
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
                raise NybbleError(f"The weights in {self.folder} lack the tensor {name}.", COPY_AGAIN)
            if checksum(self._tensors[name].chunks()) != expected:
                cause = f"{self._tensors[name].path} is damaged: the checksum of {name} does not match."
                raise NybbleError(cause, COPY_AGAIN)

    def _get(self, name: str) -> StoredTensor | None:
        return self._tensors.get(name) or self._tensors.get(name.removeprefix(self._prefix))


def checksum(chunks: Iterable[Tensor]) -> str:
    """Of a tensor given as runs of rows."""
    crc = 0
    for chunk in chunks:
        crc = zlib.crc32(chunk.contiguous().view(-1).view(torch.uint8).numpy().data, crc)
    return f"crc32:{crc:08x}"
