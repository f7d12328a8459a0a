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
from nybble_model.storage.folder import list_files, weight_entry, weight_files
from nybble_model.storage.quantization_config import QuantizationSettings
from nybble_model.storage.tensor_store import COPY_AGAIN, StoredTensor, TensorFile
from nybble_model.textfiles import refuse_lfs_pointer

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
        try:
            with safe_open(path, "pt"), path.open("rb") as file:
                header_bytes = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(header_bytes))
                data_start = file.tell()
        except (SafetensorError, OSError, ValueError) as error:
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
        """Read the run of rows that the slice spans, and cut the slice from it."""
        assert isinstance(tensor.dtype, torch.dtype)
        shape = tensor.shape
        offset = self._offsets[tensor.key]
        if index:
            rows = range(shape[0])[index[0]]
            row_bytes = math.prod(shape[1:]) * tensor.dtype.itemsize
            offset += rows.start * row_bytes
            shape = (max(0, rows.stop - rows.start), *shape[1:])
            index = (slice(None, None, rows.step), *index[1:])
        run = torch.empty(shape, dtype=tensor.dtype)
        if run.numel():
            self._read_into(run, offset)
        part = run[index]
        return run if part.shape == shape else part.clone(memory_format=torch.contiguous_format)

    def _read_into(self, values: Tensor, offset: int) -> None:
        buffer = values.view(-1).view(torch.uint8).numpy().data
        try:
            with self.path.open("rb") as file:
                file.seek(offset)
                if file.readinto(buffer) != values.nbytes:
                    raise OSError("it has become shorter")
        except OSError as error:
            raise NybbleError(f"Cannot read {self.path}: {first_line(error)}.", COPY_AGAIN) from None


class PickleFile:
    """The `TensorFile` for what `torch.save` wrote. No code in it is run."""

    def __init__(self, path: Path, *, stays_mapped: bool) -> None:
        """Unless it `stays_mapped`, each read unpickles it again, which is slow with thousands of entries."""
        self.path = path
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
        entries = _unpickle(self.path) if self._entries is None else self._entries
        values: Tensor = entries[tensor.key]
        return values.detach()[index].clone(memory_format=torch.contiguous_format)


def _unpickle(path: Path) -> dict[str, Any]:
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
