"""Cuts rows of text into windows of token ids."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Protocol

from nybble_model.errors import NybbleError
from nybble_model.text.tokenizer import Tokenizer
from nybble_quantize.data.chat_rendering import ChatRenderer
from nybble_quantize.data.rows import Row

_PIECE_CHARACTERS = 8  # for each token of a window, so that a piece of a long text fills about two windows


class HasVocabulary(Protocol):
    """A `ModelSpec`, or a loaded model's config."""

    @property
    def vocab_size(self) -> int:
        """The number of tokens that have an embedding."""


def calibration_windows(rows: list[Row], tokenizer: Tokenizer, *, count: int, length: int) -> list[list[int]]:
    """A sample of the rows, joined and cut into `count` windows. If the text runs short, all of it is used.

    Pieces are taken in the order of their hashes: a shuffle that does not depend on the order of the file.
    """
    copies: Counter[str] = Counter()

    def shuffle_key(piece: Row) -> bytes:
        text = ascii(piece)
        copies[text] += 1  # or the copies of a repeated row would come in one run
        return hashlib.sha256(f"{copies[text]}{text}".encode()).digest()

    bos = _bos(tokenizer, length)
    text_length = length - len(bos)
    pieces: list[Row] = []
    for row in rows:
        if isinstance(row, str):
            pieces += _runs_of_lines(row, _PIECE_CHARACTERS * length)
        elif isinstance(row, tuple):
            pieces += _runs_of_ids(row, bos, text_length)
        else:
            pieces.append(row)
    pieces.sort(key=shuffle_key)
    ids = _encode(pieces, tokenizer, count * text_length)
    return [bos + ids[offset : offset + text_length] for offset in range(0, len(ids), text_length)]


def spread_windows(rows: list[Row], tokenizer: Tokenizer, *, count: int, length: int) -> list[list[int]]:
    """Windows spread evenly over a short built-in text, whose conversations quote no control token."""
    renderer = ChatRenderer(tokenizer)
    text = "\n\n".join(renderer.render(row) if isinstance(row, list) else str(row) for row in rows)
    ids = tokenizer.encode(text, add_special_tokens=False)
    bos = _bos(tokenizer, length)
    text_length = length - len(bos)
    stride = max(text_length, len(ids) // count)
    offsets = range(0, len(ids), stride)[:count]
    return [bos + ids[offset : offset + text_length] for offset in offsets]


def first_windows(rows: list[Row], tokenizer: Tokenizer, *, count: int, length: int) -> list[list[int]]:
    """Windows from the start of the text as it is, with no BOS: the usual way to measure perplexity."""
    ids = _encode(rows, tokenizer, count * length)
    return [ids[offset : offset + length] for offset in range(0, len(ids), length)]


def blank_windows(count: int, length: int) -> list[list[int]]:
    """Stand-ins for windows, where only their sizes count."""
    return [[0] * length] * count


def check_tokens(windows: list[list[int]], spec: HasVocabulary) -> None:
    """Raise NybbleError unless there are windows, and the model has an embedding for each of their tokens."""
    if not windows:
        raise NybbleError("The tokenizer makes no tokens of the text.", "Give another text.")
    largest = max(map(max, windows))
    if largest >= spec.vocab_size:
        cause = (
            f"The text has the token id {largest}, so its tokenizer has more tokens than the model's {spec.vocab_size}."
        )
        raise NybbleError(cause, "Use the model's own tokenizer, or call resize_token_embeddings after adding tokens.")


def _bos(tokenizer: Tokenizer, length: int) -> list[int]:
    """A window starts as a prompt does, with the tokenizer's BOS if it adds one."""
    return tokenizer.encode("")[: min(1, length - 1)]


def _runs_of_ids(ids: tuple[int, ...], bos: list[int], size: int) -> list[Row]:
    """Runs that fill a window each, so that a row of one window's length stays that window."""
    start = len(bos) if list(ids[: len(bos)]) == bos else 0
    return [ids[offset : offset + size] for offset in range(start, len(ids), size)]


def _runs_of_lines(row: str, size: int) -> Iterator[str]:
    text = row.strip()
    start = 0
    while start < len(text):
        line_end = text.find("\n", start + size, start + 2 * size)
        end = line_end + 1 if line_end >= 0 else start + 2 * size
        yield text[start:end].rstrip("\n")
        start = end


def _encode(rows: Iterable[Row], tokenizer: Tokenizer, num_tokens: int) -> list[int]:
    """The first tokens of the joined rows. No more of them is tokenized than has to be."""
    renderer = ChatRenderer(tokenizer)
    ids: list[int] = []
    for row in rows:
        separator = "\n\n" if ids else ""
        if isinstance(row, tuple):
            ids += row
        elif isinstance(row, str):
            text = separator + row[: 64 * num_tokens]  # no token is nearly that long
            ids += tokenizer.encode(text, add_special_tokens=False)
        else:
            ids += renderer.encode(row, separator)
        if len(ids) >= num_tokens:
            break
    return ids[:num_tokens]
