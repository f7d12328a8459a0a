"""Finds the records in a Python object: a list, an iterator, a data set, a table or a tensor."""

import os
import reprlib
from collections.abc import Iterator, Mapping, Sized
from itertools import chain, islice
from typing import Any

from nybble_model.errors import NybbleError
from nybble_quantize.data.conversations import is_message
from nybble_quantize.data.files import Record


def object_records(source: Any, argument: str, max_tokens: int) -> Iterator[Record]:
    """The items of an iterable, unless it is itself one record: a dict of columns, a conversation or token ids.

    Of an iterator that is one record, and may be endless, no more than `max_tokens` items are read.
    """
    if isinstance(source, Mapping):
        if source and all(hasattr(value, "features") for value in source.values()):  # a DatasetDict
            cause = f"{argument} holds the splits {', '.join(map(repr, source))} of a data set."
            raise NybbleError(cause, f"Pass one of them, as dataset[{next(iter(source))!r}].")
        yield argument, source
        return
    if isinstance(source, list | tuple) and source and all(map(_is_file_name, source)):
        cause = f"{argument} lists files, such as {source[0]}, and a list is taken for the texts themselves."
        raise NybbleError(cause, "Give one file or a folder, or read the files and pass their texts.")
    if hasattr(source, "to_pylist"):  # iterating over an Arrow table or a DataFrame would give its columns
        source = source.to_pylist()
    elif hasattr(source, "itertuples"):
        source = source.to_dict("records")
    elif getattr(source, "ndim", None) == 1:  # a tensor gives its numbers far more slowly one by one
        source = source.tolist()
    try:
        if isinstance(source, bytes | bytearray):
            raise TypeError
        items = iter(source)
    except TypeError:
        remedy = "Give a path, a datasets.Dataset, or a list or iterable of strings, conversations or token ids."
        raise NybbleError(f"{argument} cannot be {reprlib.repr(source)}.", remedy) from None

    first = list(islice(items, 1))
    if first and (is_message(first[0]) or _is_integer(first[0])):
        num_items = None if isinstance(source, Sized) else max_tokens
        yield argument, [*first, *islice(items, num_items)]
        return
    for index, item in enumerate(chain(first, items)):
        yield f"{argument}[{index}]", item


def _is_integer(value: Any) -> bool:
    return isinstance(value, int) or (getattr(value, "ndim", None) == 0 and isinstance(value.item(), int))


def _is_file_name(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and os.path.isfile(value)  # noqa: PTH113 (Path's raises for a long text)
