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

    def shuffle_key(piece: Row) -> bytes:
        text = ascii(piece)
        copies[text] += 1  # or the copies of a repeated row would come in one run
        return hashlib.sha256(f"{copies[text]}{text}".encode()).digest()

    pieces: list[Row] = []
    for row in rows:
        pieces += _pieces(row, _PIECE_CHARACTERS * length)
    pieces.sort(key=shuffle_key)
    bos = _bos(tokenizer, length)
    text_length = length - len(bos)
    ids = _encode(pieces, tokenizer, count * text_length)
    return [bos + ids[offset : offset + text_length] for offset in range(0, len(ids), text_length)]


def spread_windows(rows: list[Row], tokenizer: Tokenizer, *, count: int, length: int) -> list[list[int]]:
    """Windows spread evenly over a short text."""
    text = "\n\n".join(_render(row, tokenizer) for row in rows)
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


def check_tokens(windows: list[list[int]], spec: ModelSpec) -> None:
    """Raise NybbleError unless there are windows, and the model has an embedding for each of their tokens."""
    if not windows:
        raise NybbleError("The tokenizer makes no tokens of the text.", "Give another text.")
    if max(map(max, windows)) >= spec.vocab_size:
        raise NybbleError("The tokenizer has more tokens than the model.", "Put the model's own in its folder.")


def _bos(tokenizer: Tokenizer, length: int) -> list[int]:
    """A window starts as a prompt does, with the tokenizer's BOS if it adds one."""
    return tokenizer.encode("")[: min(1, length - 1)]


def _pieces(row: Row, size: int) -> Iterator[Row]:
    """A conversation whole, and a text in runs of lines."""
    if not isinstance(row, str):
        yield row
        return
    text = row.strip()
    start = 0
    while start < len(text):
        line_end = text.find("\n", start + size, start + 2 * size)
        end = line_end + 1 if line_end >= 0 else start + 2 * size
        yield text[start:end].rstrip("\n")
        start = end


def _encode(rows: Iterable[Row], tokenizer: Tokenizer, num_tokens: int) -> list[int]:
    """The first tokens of the joined rows. No more of them is tokenized than has to be."""
    ids: list[int] = []
    for row in rows:
        text = _render(row, tokenizer)
        if ids:
            text = "\n\n" + text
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
        system, first, *rest = row
        merged = first | {"content": f"{system['content']}\n\n{first['content']}"}
        return tokenizer.render_chat([merged, *rest])
