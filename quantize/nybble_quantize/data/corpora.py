"""Reads calibration and evaluation data, from files, from the Hub or from Python objects, as rows."""

import logging
import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from nybble_model.errors import NybbleError, check_path, first_line
from nybble_quantize.data.files import Record, data_files, file_records, has_records
from nybble_quantize.data.objects import object_records
from nybble_quantize.data.rows import FORMS, Row, is_blank, rows_of

__all__ = [
    "BUILT_IN",
    "CALIBRATION",
    "HELD_OUT",
    "HELD_OUT_NAME",
    "SELF",
    "Row",
    "Text",
    "calibration_name",
    "is_plain_text",
    "read_calibration",
    "read_rows",
    "short_name",
]

log = logging.getLogger(__name__)

CALIBRATION = Path(__file__).parent / "corpus" / "calibration.jsonl"
HELD_OUT = Path(__file__).parent / "corpus" / "heldout.jsonl"
HELD_OUT_NAME = "built-in held-out text"
DATASET = "dataset:"  # then NAME[:CONFIG[:SPLIT]]
# What --calibration takes beside a source. A file of such a name is given as ./self.
BUILT_IN = "built-in"  # the built-in corpus alone
SELF = "self"  # only text that the model writes

Text = str | os.PathLike[str] | Iterable[Any]  # a path or a `dataset:` name, or else the rows themselves

# A source may be terabytes, or endless. Sizes are in characters, of which a token is taken to have this many:
_TOKEN_CHARACTERS = 8
_MAX_CHARACTERS = 100_000_000  # of files, unless the job needs more
_STREAM_ROWS = 10_000  # of a data set or an iterator, likewise
_STREAM_CHARACTERS = 16_000_000  # for one whose rows are long
_MAX_BLANK_ROWS = 100_000  # in a run


def read_rows(
    source: Text, column: str | None = None, *, argument: str = "text", num_tokens: int | None = None
) -> list[Row]:
    """The texts, conversations and token ids of a source, without the blank ones. A file of plain text is one row.

    `column` is the field that holds them. A job that needs only `num_tokens` gets the start of a large source, and
    otherwise one that is too large is refused. Errors call Python objects `argument`.
    """
    is_named = isinstance(source, str | os.PathLike)
    name = check_path(argument, source) if is_named else argument
    needed = _TOKEN_CHARACTERS * (num_tokens or 0)
    limit = max(_MAX_CHARACTERS, needed)
    if not is_named:
        records = object_records(source, argument, _STREAM_CHARACTERS // _TOKEN_CHARACTERS)
    elif name.startswith(DATASET):
        records = _dataset_records(*name.removeprefix(DATASET).split(":", 2))
    else:
        records = _path_records(name, column, limit, argument)
    is_stream = name.startswith(DATASET) if is_named else not isinstance(source, list | tuple | Mapping)

    rows = []
    size = 0
    for row in _filled_rows(records, column, name):
        rows.append(row)
        size += _size_of(row)
        if num_tokens is None and size >= limit:
            raise NybbleError(f"{name} has {limit:,} characters or more, too many to use whole.", "Give a part of it.")
        is_ample = size >= limit or (is_stream and (len(rows) >= _STREAM_ROWS or size >= _STREAM_CHARACTERS))
        if num_tokens is not None and size >= needed and is_ample:
            log.info("Reading only the start of %s: %d rows.", name, len(rows))
            break
    if not rows:
        raise NybbleError(f"{name} holds no text.", FORMS if is_named else "If it is an iterator, make a new one.")
    return rows


def read_calibration(source: Text | None, column: str | None, *, num_tokens: int) -> list[Row]:
    """The rows that --calibration gives, before the model has written any. None is the built-in corpus."""
    keyword = source if isinstance(source, str) else None
    if keyword == SELF:
        return []
    if source is None or keyword == BUILT_IN:
        source = CALIBRATION
    return read_rows(source, column, argument="calibration", num_tokens=num_tokens)


def calibration_name(source: Text | None) -> str | None:
    """What a recipe calls the value of --calibration. A file's name is never taken for `SELF` or `BUILT_IN`."""
    if source is None or (isinstance(source, str) and source in (SELF, BUILT_IN)):
        return source
    name = short_name(source)
    return f"./{name}" if name in (SELF, BUILT_IN) else name


def is_plain_text(source: str | Path) -> bool:
    """Whether a source is a file with no rows of its own, going by its name."""
    path = Path(source).expanduser()
    return not (str(source).startswith(DATASET) or has_records(path) or path.is_dir())


def short_name(source: Text) -> str:
    """A source's name without the folders of this machine, for records that are published."""
    if not isinstance(source, str | os.PathLike):
        return f"a Python {type(source).__name__}"
    source = os.fsdecode(source)
    if not source.startswith(DATASET):
        return Path(os.path.abspath(source)).name  # noqa: PTH100 (resolve() would follow links)
    name, colon, config_and_split = source.removeprefix(DATASET).partition(":")
    if Path(name).expanduser().exists():  # the datasets library takes a folder too
        name = Path(name).expanduser().resolve().name
    return f"{DATASET}{name}{colon}{config_and_split}"


def _filled_rows(records: Iterable[Record], column: str | None, name: str) -> Iterator[Row]:
    num_blank = 0
    for where, record in records:
        num_blank += 1
        try:
            for row in rows_of(record, column, where):
                if not is_blank(row):
                    num_blank = 0
                    yield row
        except RecursionError:
            raise NybbleError(f"{where} is nested too deeply.", FORMS) from None
        if num_blank >= _MAX_BLANK_ROWS:
            raise NybbleError(f"{name} has {num_blank:,} blank rows in a run.", "Filter them out.")


def _size_of(row: Row) -> int:
    if isinstance(row, str):
        return len(row)
    if isinstance(row, tuple):
        return _TOKEN_CHARACTERS * len(row)
    return sum(len(message["content"]) + 1 for message in row)


def _path_records(name: str, column: str | None, max_characters: int, argument: str) -> Iterator[Record]:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises for a text that starts with ~)
    if not os.path.lexists(path):
        shown = name if len(name) < 300 and "\n" not in name else reprlib.repr(name)
        remedy = f"Check the path. A Hub data set is {DATASET}NAME, and in Python the texts themselves go in a list."
        raise NybbleError(f"Cannot read {shown}, given as {argument}: there is no such file or folder.", remedy)
    if not path.is_dir():
        yield from file_records(path, column, max_characters)
        return
    for file in data_files(path):
        yield from file_records(file, column, max_characters)


def _dataset_records(name: str, config: str = "", split: str = "") -> Iterator[Record]:
    try:
        from datasets import load_dataset
    except ImportError:
        raise NybbleError("Hub data sets need the datasets library.", "Install nybble's `datasets` extra.") from None
    try:
        dataset = load_dataset(name, config or None, split=split or "train", streaming=True)
        for number, record in enumerate(dataset, 1):
            yield f"{DATASET}{name}, row {number}", record
    except Exception as error:  # it raises its HTTP and file libraries' errors as well as its own
        remedy = "Write it as dataset:NAME[:CONFIG[:SPLIT]], and log in with `hf auth login` if it is gated."
        raise NybbleError(f"Cannot read the data set {name}: {first_line(error)}.", remedy) from None
