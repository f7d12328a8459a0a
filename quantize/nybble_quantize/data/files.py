"""Parses the records of a data file, compressed or not, or of a folder of them. `rows` says what they mean."""

import io
import json
import logging
import lzma
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from nybble_model.errors import NybbleError, first_line
from nybble_model.textfiles import refuse_lfs_pointer
from nybble_quantize.data.rows import FORMS, is_read
from nybble_quantize.data.tables import table_records

log = logging.getLogger(__name__)

Record = tuple[str, object]  # a place, such as "a.jsonl, line 3", and what is there

_MAX_WHOLE_CHARACTERS = 1_000_000_000  # of a table or a JSON document, which is parsed at once
_JSON = (".jsonl", ".ndjson", ".json")
_TABLES = (".csv", ".tsv")
_COLUMNAR = (".parquet", ".arrow")
_PROSE = (".txt", ".text", ".md", ".rst", ".raw")
_ARCHIVES = (".zip", ".tar", ".tgz", ".7z", ".xlsx", ".xls", ".ods")
_NOT_DATA = re.compile(r"(readme|licen[cs]e|notice|dataset_infos?|dataset_dict|state)\.\w+|cache-\w+\.arrow", re.I)
_NOT_BLANK = re.compile(r"\S")
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4", ".xz": "xz"}


def has_records(path: Path) -> bool:
    """Whether a file has rows of its own, going by its name. Any other is plain text."""
    return _kind_of(path) in (*_JSON, *_TABLES, *_COLUMNAR)


def file_records(path: Path, column: str | None, max_characters: int) -> Iterator[Record]:
    """The records of a file. Plain text is one, of which no more than `max_characters` are read."""
    kind = _kind_of(path)
    if kind in _ARCHIVES:
        raise NybbleError(f"{path} is an archive or a workbook.", "Give the folder that it unpacks to, or a CSV file.")
    if path.is_file():  # looking into a pipe would use up its start
        refuse_lfs_pointer(path)
    if kind in _COLUMNAR:
        yield from _columnar_records(path, column)
        return
    with _open_text(path) as file:
        if kind in _JSON:
            yield from _json_records(file, path)
        elif kind in _TABLES:
            yield from table_records(_read_rest(file, path), path, column)
        else:
            yield str(path), _without_zeros(file.read(max_characters), path)


def data_files(folder: Path) -> list[Path]:
    """The data files in a folder and below it, in the order of their names. Of a DatasetDict, its train split's."""
    if (folder / "dataset_dict.json").is_file() and (folder / "train").is_dir():
        log.info("Reading the train split of %s.", folder)  # calibrating on the test split would flatter its scores
        folder = folder / "train"
    found = []
    others = []
    for path in sorted(folder.rglob("*")):
        is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if is_hidden or path.is_dir() or _NOT_DATA.fullmatch(path.name):
            continue
        if has_records(path) or _kind_of(path) in _PROSE:
            found.append(path)
        else:
            others.append(path)
    if not found:
        endings = ", ".join((*_JSON, *_TABLES, *_COLUMNAR, *_PROSE))
        raise NybbleError(f"{folder} holds no data files.", f"Their names must end in one of {endings}.")
    if others:
        log.warning("Leaving out %d files in %s that are not data, such as %r.", len(others), folder, others[0].name)
    return found


def _kind_of(path: Path) -> str:
    """A file's suffix, before that of any compression."""
    if path.suffix.lower() in _CODECS:
        path = path.with_suffix("")
    return path.suffix.lower()


@contextmanager
def _open_text(path: Path) -> Iterator[TextIO]:
    """A file's text in UTF-8, UTF-16 or UTF-32, with plain newlines and no byte order mark."""
    try:
        with path.open("rb") as stored, _decompressed(stored, _CODECS.get(path.suffix.lower())) as file:
            yield io.TextIOWrapper(file, encoding=json.detect_encoding(file.peek(4)[:4]))
    except UnicodeError:
        raise NybbleError(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from None
    except (OSError, EOFError, lzma.LZMAError) as error:
        raise _unreadable(path, error) from None


def _decompressed(file: BinaryIO, codec: str | None) -> Any:
    if codec is None:
        return file
    if codec == "xz":  # the one that Arrow lacks
        return lzma.open(file)
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(file, codec))


def _read_rest(file: TextIO, path: Path) -> str:
    text = file.read(_MAX_WHOLE_CHARACTERS)
    if file.read(1):
        cause = f"{path} has more than {_MAX_WHOLE_CHARACTERS:,} characters to parse at once."
        raise NybbleError(cause, "Give a part of it, or save it as JSON lines or Parquet.")
    return _without_zeros(text, path)


def _without_zeros(text: str, path: Path) -> str:
    if "\0" in text:
        raise NybbleError(f"{path} is not UTF-8 text (it holds zero bytes).", "Save it as UTF-8.")
    return text


def _json_records(file: TextIO, path: Path) -> Iterator[Record]:
    """Each JSON value in a file. JSON lines are read as they are needed, and anything else at once."""
    for line_number, line in enumerate(iter(lambda: file.readline(_MAX_WHOLE_CHARACTERS), ""), 1):
        if line.isspace():
            continue
        try:
            value = json.loads(line)
        except (ValueError, RecursionError):
            yield from _json_values(line + _read_rest(file, path), line_number, path)
            return
        yield f"{path}, line {line_number}", value


def _json_values(text: str, line_number: int, path: Path) -> Iterator[Record]:
    """The JSON values in a text that starts on that line. Each may span several lines."""
    decoder = json.JSONDecoder()
    start = 0
    found = _NOT_BLANK.search(text)
    while found:
        line_number += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            reason = first_line(error)
            if isinstance(error, json.JSONDecodeError):  # whose own line number counts from the start of `text`
                fault_line = line_number + text.count("\n", start, error.pos)
                reason = f"{error.msg}: line {fault_line}, column {error.colno}"
            cause = f"In {path}, what begins on line {line_number} is not valid JSON ({reason})."
            raise NybbleError(cause, FORMS) from None
        yield f"{path}, line {line_number}", value
        found = _NOT_BLANK.search(text, end)


def _columnar_records(path: Path, column: str | None) -> Iterator[Record]:
    """Each row of a Parquet file, or of an Arrow file as `Dataset.save_to_disk` writes them, as a dict."""
    from pyarrow import ArrowException, ipc, parquet

    try:
        with path.open("rb") as file:
            if _kind_of(path) == ".parquet":
                batches = parquet.ParquetFile(file).iter_batches(batch_size=256)
            else:
                batches = ipc.open_stream(file)
            number = 0
            for batch in batches:
                wanted = [name for name in batch.schema.names if is_read(name, column)]
                unread = dict.fromkeys(batch.schema.names)  # an error lists them
                for fields in batch.select(wanted or batch.schema.names[:1]).to_pylist():
                    number += 1
                    yield f"{path}, row {number}", unread | fields
    except (OSError, ArrowException) as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: Exception) -> NybbleError:
    reason = getattr(error, "strerror", None) or first_line(error)
    return NybbleError(f"Cannot read {path}: {reason}.", "Check the path and its permissions, or get the file again.")
