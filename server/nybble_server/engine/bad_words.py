"""Finds the tokens that would complete a forbidden run of tokens, as transformers' `bad_words_ids` does."""

from collections import defaultdict
from collections.abc import Iterable, Sequence


class BadWords:
    """Runs of two or more tokens that a sequence must not come to hold. One may begin in the prompt."""

    def __init__(self, words: Iterable[Sequence[int]]) -> None:
        self._endings: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)  # by the tokens before them
        for *beginning, ending in words:
            self._endings[tuple(beginning)].add(ending)
        self._lengths = {len(beginning) for beginning in self._endings}

    def banned_after(self, tokens: list[int], draft: Sequence[int] = ()) -> set[int]:
        """The tokens that may not follow `tokens` and then `draft`."""
        tail = (*tokens[-max(self._lengths) :], *draft)
        banned: set[int] = set()
        for length in self._lengths:
            banned.update(self._endings.get(tail[-length:], ()))
        return banned
