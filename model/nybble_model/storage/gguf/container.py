"""Parses the header of one GGUF file with the `gguf` package's reader, made safe for damaged files and fast.

As it comes, that reader makes two arrays for each token of a vocabulary, which takes many seconds, reads past the end
of a cut file, and fails on a block type that is newer than itself.
"""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGUFValueType

from nybble_model.errors import NybbleError, first_line
from nybble_model.storage.file_errors import reading
from nybble_model.storage.gguf.file_names import MAGIC
from nybble_model.textfiles import refuse_lfs_pointer

DOWNLOAD_AGAIN = "Download or copy it again."

_START = struct.Struct("<4sIQQ")  # the magic, the version, and the counts of tensors and of metadata entries
_LENGTH = struct.Struct("<Q")
# Far above any model's. A damaged count would take minutes or gigabytes.
_MOST_ENTRIES = 1 << 17
_MOST_ELEMENTS = 1 << 23  # of a list
_MOST_HEADER_BYTES = 1 << 27
_MOST_AXES = 4
# Types that the package may not know: newer ones of ggml, removed ones, and some of ik_llama.cpp's.
_OTHER_TYPES = {
    31: "Q4_0_4_4",
    32: "Q4_0_4_8",
    33: "Q4_0_8_8",
    42: "Q2_0",
    43: "F8_E4M3",
    153: "IQ2_KT",
    154: "IQ3_KT",
    155: "IQ4_KT",
}


@dataclass(frozen=True, slots=True)
class Strings:
    """An array of strings, such as a vocabulary, which is decoded only by those who need it."""

    data: bytes  # each string after its length

    def decode(self) -> list[str]:
        """Bytes that are not UTF-8 become escapes, so that different strings stay different."""
        data = self.data
        strings = []
        position = 0
        while position < len(data):
            start = position + _LENGTH.size
            position = start + _LENGTH.unpack_from(data, position)[0]
            strings.append(data[start:position].decode(errors="backslashreplace"))
        return strings

    def __repr__(self) -> str:
        return "a list of strings"


@dataclass(frozen=True, slots=True, kw_only=True)
class TensorEntry:
    """A tensor's place in a file."""

    path: Path
    name: str
    shape: tuple[int, ...]  # the slowest axis first
    type: str  # ggml's name for it
    start: int
    nbytes: int | None  # None for a type that the package does not know


@dataclass(frozen=True, slots=True)
class Header:
    """A file's metadata as plain values, and its tensors, which are checked to lie within it."""

    metadata: dict[str, Any]
    tensors: list[TensorEntry]


class _CutShort(Exception):
    """The header goes on past the bytes that are there."""


def read_header(path: Path) -> Header:
    """The header of a file."""
    refuse_lfs_pointer(path)
    with reading(path):
        header = parse_header(path, path, path.stat().st_size)
    assert header is not None
    return header


def parse_header(beginning: Path, path: Path, file_size: int) -> Header | None:
    """The header of the file `path`, from a file that holds its first bytes. None if that needs more of them."""
    try:
        with beginning.open("rb") as file:
            _check_start(path, file.read(_START.size))
        reader = _Reader(beginning)
        metadata = {name: _value(field) for name, field in reader.fields.items() if not name.startswith("GGUF.")}
        tensors = [_entry(path, field, int(reader.data_offset)) for field in reader.tensor_fields]
        _check_extents(path, tensors, file_size)
    except _CutShort:
        if beginning != path and beginning.stat().st_size < file_size:
            return None
        raise NybbleError(f"{path} is cut short or damaged: it ends within its header.", DOWNLOAD_AGAIN) from None
    except (ValueError, KeyError) as error:
        raise NybbleError(f"{path} is damaged ({first_line(error)[:200]}).", DOWNLOAD_AGAIN) from None
    return Header(metadata, tensors)


def _check_start(path: Path, start: bytes) -> None:
    if not MAGIC.startswith(start[: len(MAGIC)]):
        raise NybbleError(f"{path} is not a GGUF file: it does not begin with GGUF.", DOWNLOAD_AGAIN)
    if len(start) < _START.size:
        raise _CutShort
    _, version, *counts = _START.unpack(start)
    if version in (2 << 24, 3 << 24):
        raise NybbleError(f"{path} was made for a big-endian machine.", "Use the usual, little-endian file.")
    if version not in (2, 3):
        raise NybbleError(f"{path} is in version {version} of GGUF.", "Use a file of version 2 or 3.")
    if max(counts) > _MOST_ENTRIES:
        raise ValueError(f"its header lists {max(counts)} entries")


class _Reader(gguf.GGUFReader):
    """Keeps each array in one piece, and leaves the tensors' data alone."""

    tensor_fields: list[gguf.ReaderField]

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        end = offset + int(count) * np.dtype(dtype).itemsize
        self._check_reach(end)
        return np.frombuffer(self.data.data[offset:end], dtype)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        item_type = GGUFValueType(int(self._get(orig_offs, np.uint32)[0]))
        count = int(self._get(orig_offs + 4, np.uint64)[0])
        start = orig_offs + 12
        if item_type == GGUFValueType.ARRAY:
            raise ValueError("it has an array of arrays, which llama.cpp does not read either")
        if count > _MOST_ELEMENTS:
            raise ValueError(f"its header has a list of {count} values")
        if item_type == GGUFValueType.STRING:
            items = np.frombuffer(self.data.data[start : self._end_of_strings(start, count)], np.uint8)
        else:
            items = self._get(start, self.gguf_scalar_to_np[item_type], count)
        return start - orig_offs + items.nbytes, [items], [0], [GGUFValueType.ARRAY, item_type]

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        self.tensor_fields = fields

    def _end_of_strings(self, position: int, count: int) -> int:
        data = self.data.data
        try:
            for _ in range(count):
                position += _LENGTH.size + _LENGTH.unpack_from(data, position)[0]
        except (struct.error, OverflowError):
            position += _LENGTH.size  # the end of the length that could not be read
        self._check_reach(position)
        return position

    def _check_reach(self, end: int) -> None:
        if end > _MOST_HEADER_BYTES:
            raise ValueError(f"its header claims to be over {_MOST_HEADER_BYTES >> 20} MiB long")
        if end > len(self.data):
            raise _CutShort


def _value(field: gguf.ReaderField) -> Any:
    data = field.parts[-1]
    if field.types == [GGUFValueType.ARRAY, GGUFValueType.STRING]:
        return Strings(data.tobytes())
    if field.types[0] == GGUFValueType.ARRAY:
        return data.tolist()
    if field.types[0] == GGUFValueType.STRING:
        return data.tobytes().decode(errors="replace")
    if field.types[0] == GGUFValueType.FLOAT32:
        return float(str(data[0]))  # the shortest decimal that rounds to it, so 1e-5 is 1e-5 again
    return data[0].item()


def _entry(path: Path, field: gguf.ReaderField, data_start: int) -> TensorEntry:
    *_, sizes, type_ids, offsets = field.parts
    shape = tuple(reversed(sizes.tolist()))
    if not 1 <= len(shape) <= _MOST_AXES or 0 in shape:
        raise ValueError(f"the tensor {field.name[:80]!r} has the shape {list(shape[:8])}")
    type_id = int(type_ids[0])
    type_name = _OTHER_TYPES.get(type_id, f"number {type_id}")
    nbytes = None
    if type_id in gguf.GGML_QUANT_SIZES:
        known = gguf.GGMLQuantizationType(type_id)
        type_name = known.name
        block_size, nbytes = gguf.GGML_QUANT_SIZES[known]
        if shape[-1] % block_size:
            raise ValueError(f"the rows of {field.name[:80]!r} are not whole blocks of {type_name}")
        for size in (*shape[:-1], shape[-1] // block_size):
            nbytes *= size
    start = data_start + int(offsets[0])
    return TensorEntry(path=path, name=field.name, shape=shape, type=type_name, start=start, nbytes=nbytes)


def _check_extents(path: Path, tensors: list[TensorEntry], file_size: int) -> None:
    end = 0
    for tensor in sorted(tensors, key=lambda tensor: tensor.start):
        if tensor.start < end:
            raise ValueError(f"the tensor {tensor.name[:80]!r} overlaps the one before it")
        end = tensor.start + (tensor.nbytes or 0)
    if end > file_size:
        cause = f"{path} is cut short or damaged: it has {file_size:,} bytes, and its header calls for {end:,}."
        raise NybbleError(cause, DOWNLOAD_AGAIN)
