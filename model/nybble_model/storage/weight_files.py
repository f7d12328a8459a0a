"""The weight files of a Hugging Face folder: safetensors files, or pickles.

Tensors are copied out of their files, so resident memory follows what the caller keeps and not the size of the model.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nybble_model.errors import NybbleError, first_line
from nybble_model.storage.digests import FileStamp
from nybble_model.storage.file_errors import changed_while_read, reading
from nybble_model.storage.folder import list_files, weight_entry, weight_files
from nybble_model.storage.quantization_config import QuantizationSettings
from nybble_model.storage.tensor_store import COPY_AGAIN, StoredTensor, TensorFile
from nybble_model.textfiles import refuse_lfs_pointer

_DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}
# A pickle can nest a dictionary in itself, so flattening one needs bounds.
_MAX_PICKLE_ENTRIES = 1_000_000
_MAX_NAME_LENGTH = 1000


def open_weight_files(folder: Path, config: Mapping[str, Any], quantization: QuantizationSettings) -> list[TensorFile]:
    """Open the one set of weight files that a folder's model is loaded from."""
    available = list_files(folder)
    names = weight_files(folder, weight_entry(available, folder, config, quantization))
    missing = [name for name in names if name not in available or not (folder / name).is_file()]
    if missing:
        others = f", as are {len(missing) - 1} more" if len(missing) > 1 else ""
        raise NybbleError(f"The weight file {folder / missing[0]} is missing{others}.", COPY_AGAIN)

    files: list[TensorFile] = []
    for name in names:
        path = folder / name
        refuse_lfs_pointer(path)
        if path.suffix in (".bin", ".pt"):
            files.append(PickleFile(path, stays_mapped=quantization.method != "dense"))
        else:
            files.append(SafetensorsFile(path))
    return files


class SafetensorsFile:
    """The `TensorFile` for safetensors. The library checks the file, and we read rows at the header's offsets.

    The library's own readers do not suit a model that is streamed (safetensors 0.8): the default one maps the file,
    which then counts as resident, and `pread` reads a whole tensor for each slice of it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._stamp = FileStamp.of(path)
        try:
            with reading(path), path.open("rb") as file, safe_open(path, "pt"):
                header_bytes = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(header_bytes))
                data_start = file.tell()
        except (SafetensorError, ValueError) as error:
            raise NybbleError(f"{path} is truncated or damaged ({first_line(error)}).", COPY_AGAIN) from None
        self.metadata: dict[str, str] = header.pop("__metadata__", None) or {}
        self.values: dict[str, object] = {}
        self.tensors: list[StoredTensor] = []
        self._offsets: dict[str, int] = {}
        for key, entry in header.items():
            dtype = _DTYPES.get(entry["dtype"], entry["dtype"])
            self.tensors.append(StoredTensor(file=self, key=key, shape=tuple(entry["shape"]), dtype=dtype))
            self._offsets[key] = data_start + entry["data_offsets"][0]

    def read(self, tensor: StoredTensor, index: tuple[slice, ...]) -> Tensor:
        """Read the rows that the slice takes, and no others, and cut its columns from them."""
        assert isinstance(tensor.dtype, torch.dtype)
        offset = self._offsets[tensor.key]
        if not index:
            return self._read_runs(torch.empty(tensor.shape, dtype=tensor.dtype), [offset])
        rows = range(tensor.shape[0])[index[0]]
        row_bytes = math.prod(tensor.shape[1:]) * tensor.dtype.itemsize
        first_rows = rows[:1] if rows.step == 1 else rows
        values = torch.empty((len(rows), *tensor.shape[1:]), dtype=tensor.dtype)
        self._read_runs(values, [offset + row * row_bytes for row in first_rows])
        part = values[(slice(None), *index[1:])]
        return values if part.shape == values.shape else part.clone(memory_format=torch.contiguous_format)

    def _read_runs(self, values: Tensor, offsets: list[int]) -> Tensor:
        """Fill `values` with runs of bytes of one length, which start at those offsets, and return it."""
        if not values.numel():
            return values
        runs = values.view(-1).view(torch.uint8).numpy().reshape(len(offsets), -1)
        with reading(self.path), self.path.open("rb") as file:
            for offset, run in zip(offsets, runs, strict=True):
                file.seek(offset)
                if file.readinto(run.data) != run.nbytes:
                    raise changed_while_read(self.path)
        check_unchanged(self.path, self._stamp)
        return values


class PickleFile:
    """The `TensorFile` for what `torch.save` wrote. No code in it is run."""

    def __init__(self, path: Path, *, stays_mapped: bool) -> None:
        """Unless it `stays_mapped`, each read unpickles it again, which is slow with thousands of entries."""
        self.path = path
        self._stamp = FileStamp.of(path)
        entries = _unpickle(path)
        self._entries = entries if stays_mapped else None
        self.metadata: dict[str, str] = {}
        self.values: dict[str, object] = {}
        self.tensors: list[StoredTensor] = []
        for key, value in entries.items():
            if not isinstance(value, Tensor):
                self.values[key] = value
            elif value.is_cpu and value.layout == torch.strided and not value.is_nested:
                self.tensors.append(StoredTensor(file=self, key=key, shape=tuple(value.shape), dtype=value.dtype))

    def read(self, tensor: StoredTensor, index: tuple[slice, ...]) -> Tensor:
        """Copy a slice out of the mapped file."""
        check_unchanged(self.path, self._stamp)  # another file may lack the tensor
        entries = _unpickle(self.path) if self._entries is None else self._entries
        values: Tensor = entries[tensor.key]
        part = values.detach()[index].clone(memory_format=torch.contiguous_format)
        check_unchanged(self.path, self._stamp)
        return part


def check_unchanged(path: Path, earlier: FileStamp) -> None:
    """Raise NybbleError if a file has changed since it had that stamp.

    The ctime does not count: Kubernetes changes it on a shared volume whenever it mounts that for a pod.
    """
    if FileStamp.of(path)._replace(ctime_ns=earlier.ctime_ns) != earlier:
        raise changed_while_read(path)


def _unpickle(path: Path) -> dict[str, Any]:
    with reading(path), path.open("rb") as file:  # torch.load's errors do not tell an unreadable file from a bad one
        file.read(1)
    try:
        return _flatten(torch.load(path, map_location="cpu", weights_only=True, mmap=True))
    except Exception:  # torch.load raises many kinds, and its advice is to run the file's code
        cause = f"{path} is truncated, in torch's legacy format, or holds more than tensors."
        raise NybbleError(cause, "Download it again, or convert it to safetensors.") from None


def _flatten(entries: dict[str, Any]) -> dict[str, Any]:
    """The entries of nested dictionaries, as the hqq library pickles them, under dotted names."""
    flat = {}
    pending = [("", entries)]
    num_entries = 0
    while pending:
        prefix, level = pending.pop()
        num_entries += len(level)
        if num_entries > _MAX_PICKLE_ENTRIES or len(prefix) > _MAX_NAME_LENGTH:
            raise ValueError("too many entries")
        for key, value in level.items():
            if isinstance(value, dict):
                pending.append((prefix + key + ".", value))
            else:
                flat[prefix + key] = value
    return flat
