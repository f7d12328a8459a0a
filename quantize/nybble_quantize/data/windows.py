"""Cuts rows of text into windows of token ids."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator

from nybble_model.architecture.spec import ModelSpec
from nybble_model.errors import NybbleError
from nybble_model.text.tokenizer import Tokenizer
from nybble_quantize.data.corpora import Row

_PIECE_CHARACTERS = 8  # for each token of a window, so that a piece of a long text fills about two windows


def calibration_windows(rows: list[Row], tokenizer: Tokenizer, *, count: int, length: int) -> list[list[int]]:
    """A sample of the rows, joined and cut into `count` windows. If the text runs short, all of it is used.

    Pieces are taken in the order of their hashes: a shuffle that does not depend on the order of the file.
    """
    copies: Counter[str] = Counter()

    def place(piece: Row) -> bytes:
        copies[text := ascii(piece)] += 1  # or the copies of a repeated row would come in one run
        return hashlib.sha256(f"{copies[text]}{text}".encode()).digest()

    shuffled = sorted((piece for row in rows for piece in _pieces(row, _PIECE_CHARACTERS * length)), key=place)
    start = _start(tokenizer, length)
    step = length - len(start)
    ids = _encode(shuffled, tokenizer, count * step)
    return [start + ids[offset : offset + step] for offset in range(0, len(ids), step)]


def spread_windows(rows: list[Row], tokenizer: Tokenizer, *, count: int, length: int) -> list[list[int]]:
    """Windows spread evenly over a short text."""
    ids = tokenizer.encode("\n\n".join(_render(row, tokenizer) for row in rows), add_special_tokens=False)
    start = _start(tokenizer, length)
    step = length - len(start)
    return [start + ids[offset : offset + step] for offset in range(0, len(ids), max(step, len(ids) // count))[:count]]


def first_windows(rows: list[Row], tokenizer: Tokenizer, *, count: int, length: int) -> list[list[int]]:
    """The start of the text as it is, with no BOS: the usual way to measure perplexity."""
    ids = _encode(rows, tokenizer, count * length)
    return [ids[offset : offset + length] for offset in range(0, len(ids), length)]


def check_tokens(windows: list[list[int]], spec: ModelSpec) -> None:
    if not windows:
        raise NybbleError("The tokenizer makes no tokens of the text.", "Give another text.")
    if max(map(max, windows)) >= spec.vocab_size:
        raise NybbleError("The tokenizer has more tokens than the model.", "Put the model's own in its folder.")


def _start(tokenizer: Tokenizer, length: int) -> list[int]:
    """A window starts as a prompt does, with the tokenizer's BOS if it adds one."""
    return tokenizer.encode("")[: min(1, length - 1)]


def _pieces(row: Row, size: int) -> Iterator[Row]:
    """A conversation whole, and a text in runs of lines."""
    if not isinstance(row, str):
        yield row
        return
    text, start = row.strip(), 0
    while start < len(text):
        line_end = text.find("\n", start + size, start + 2 * size)
        end = line_end + 1 if line_end >= 0 else start + 2 * size
        yield text[start:end].rstrip("\n")
        start = end


def _encode(rows: Iterable[Row], tokenizer: Tokenizer, num_tokens: int) -> list[int]:
    """The first tokens of the joined rows. No more of them is tokenized than has to be."""
    ids: list[int] = []
    for row in rows:
        text = "\n\n" * bool(ids) + _render(row, tokenizer)
        ids += tokenizer.encode(text[: 64 * num_tokens], add_special_tokens=False)  # no token is nearly that long
        if len(ids) >= num_tokens:
            break
    return ids[:num_tokens]


def _render(row: Row, tokenizer: Tokenizer) -> str:
    if isinstance(row, str):
        return row
    if not tokenizer.has_chat_template:
        return "\n\n".join(message["content"] for message in row)
    try:
        return tokenizer.render_chat(row)
    except NybbleError:
        if row[0]["role"] != "system" or len(row) == 1:
            raise
        # Some templates have no system role. Their models are given it as part of the first turn.
        return tokenizer.render_chat([row[1] | {"content": f"{row[0]['content']}\n\n{row[1]['content']}"}, *row[2:]])
