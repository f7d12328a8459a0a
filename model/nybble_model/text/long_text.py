"""Tokenizes a long text in overlapping windows, since the library takes some 200 bytes a token for a whole one.

Tokens near a window's edge may differ from those of the whole text. So two windows are joined only in the middle of
their overlap, and only if both give the same tokens there:

    one window     ...................[ seam ].......|
    the next                  |.......[ seam ]..................
"""

import bisect
from collections.abc import Iterator
from typing import Any, NamedTuple

WINDOW_CHARS = 1 << 17
_MARGIN_CHARS = 1 << 10  # the length of a seam, and of the text on either side of it
_MAX_SHIFT_CHARS = 32  # inside one long word or number, the tokens depend on where the window begins


class _Window(NamedTuple):
    ids: list[int]
    positions: list[int]  # where each token begins in the whole text

    def between(self, start: int, end: int) -> "_Window":
        """The tokens that begin in a stretch of the text."""
        first = bisect.bisect_left(self.positions, start)
        last = bisect.bisect_left(self.positions, end)
        return _Window(self.ids[first:last], self.positions[first:last])


def encode_in_pieces(backend: Any, text: str) -> Iterator[list[int]]:
    """The ids that a tokenizer of the `tokenizers` library gives a text, without special tokens, piece by piece."""
    if len(text) <= WINDOW_CHARS:
        # The batch forms release the GIL, so a long prompt does not hold up other threads.
        yield backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return
    start = 0
    num_done_chars = 0
    length = WINDOW_CHARS
    while start + length < len(text):
        end = start + length
        window = _tokenize(backend, text, start, end)
        seam = end - 2 * _MARGIN_CHARS
        next_start = _find_next_start(backend, text, window, seam)
        if next_start is None:
            length *= 2
            continue
        yield window.between(num_done_chars, seam).ids
        start = next_start
        num_done_chars = seam
        length = WINDOW_CHARS
    yield _tokenize(backend, text, start, len(text)).between(num_done_chars, len(text) + 1).ids


def surrounding_ids(backend: Any) -> tuple[list[int], list[int]]:
    """The ids that `add_special_tokens` puts before a text, and after it."""
    encoding = backend.encode("a")
    is_added = encoding.special_tokens_mask
    num_before = is_added.index(0) if 0 in is_added else len(is_added)  # a vocabulary may lack even this letter
    end = num_before + is_added.count(0)
    return encoding.ids[:num_before], encoding.ids[end:]


def _find_next_start(backend: Any, text: str, window: _Window, seam: int) -> int | None:
    """Where a window can begin that agrees with this one along the seam."""
    expected = window.between(seam, seam + _MARGIN_CHARS)
    candidates = window.between(seam - _MARGIN_CHARS, seam - _MARGIN_CHARS // 2).positions
    if not expected.ids or not candidates:
        return None
    for start in range(candidates[0], candidates[0] + _MAX_SHIFT_CHARS):
        trial = _tokenize(backend, text, start, seam + 2 * _MARGIN_CHARS)
        if trial.between(seam, seam + _MARGIN_CHARS) == expected:
            return start
    return None


def _tokenize(backend: Any, text: str, start: int, end: int) -> _Window:
    (encoding,) = backend.encode_batch([text[start:end]], add_special_tokens=False)
    return _Window(encoding.ids, [start + offset for offset, _ in encoding.offsets])
