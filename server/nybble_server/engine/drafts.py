"""Guesses at a sequence's next tokens, for the model to check all in one step.

A guess is accepted only if it is the very token that plain decoding draws, so a drafter cannot change an answer.
"""

import sys
from collections.abc import Sequence
from typing import NamedTuple, Protocol

_SHORTEST_MATCH = 2
# The chance that a match of 2, 3, ... tokens goes on for one more, until the sequence shows otherwise.
_FIRST_CHANCES = (0.25, 0.4, 0.5, 0.6, 0.7, 0.75, 0.85)
_LONGEST_MATCH = _SHORTEST_MATCH + len(_FIRST_CHANCES) - 1
_LEARNING_RATE = 0.125


class Ask(NamedTuple):
    request_id: int
    tokens: Sequence[int]  # prompt and answer so far; they only grow from one call to the next
    max_tokens: int


class Drafter(Protocol):
    """It gets all of a step's sequences at once, so that a draft model can run them as a batch."""

    def propose(self, asks: Sequence[Ask], min_chance: float) -> list[list[int]]:
        """A draft for each, maybe empty. A token is worth checking if it is accepted with `min_chance` or more."""

    def forget(self, request_id: int) -> None:
        """The request has ended. It may never have been asked about."""


class PromptLookup:
    """Where the last few tokens have occurred before, guesses that what followed them follows again."""

    def __init__(self) -> None:
        self._matches: dict[int, _Match] = {}

    def propose(self, asks: Sequence[Ask], min_chance: float) -> list[list[int]]:
        drafts = []
        for request_id, tokens, max_tokens in asks:
            if (match := self._matches.get(request_id)) is None:
                match = self._matches[request_id] = _Match(tokens)
            match.follow(tokens)
            drafts.append(match.draft(tokens, max_tokens, min_chance))
        return drafts

    def forget(self, request_id: int) -> None:
        self._matches.pop(request_id, None)


class _Match:
    """An earlier occurrence of a sequence's end.

    Every new token shows whether a guess would have been right, drafted or not. So it learns for free, and
    where guesses fail it soon makes none.
    """

    def __init__(self, tokens: Sequence[int]) -> None:
        self._text = _spell(tokens)
        self._chances = list(_FIRST_CHANCES)
        self._length = 0  # 0: there is no match
        self._next = 0  # the position after it

    def follow(self, tokens: Sequence[int]) -> None:
        new = tokens[len(self._text) :]
        self._text += _spell(new)
        for token in new:
            if not self._length:
                break
            is_right, index = token == tokens[self._next], self._length - _SHORTEST_MATCH
            self._chances[index] += _LEARNING_RATE * (is_right - self._chances[index])
            self._length = min(self._length + 1, _LONGEST_MATCH) if is_right else 0
            self._next += 1
        if not self._length:
            self._search()

    def draft(self, tokens: Sequence[int], max_tokens: int, min_chance: float) -> list[int]:
        draft, chance = [], 1.0
        for offset in range(max_tokens if self._length else 0):
            chance *= self._chances[min(self._length + offset, _LONGEST_MATCH) - _SHORTEST_MATCH]
            if chance < min_chance:
                break
            draft.append(tokens[self._next + offset % (len(tokens) - self._next)])  # a short loop goes round again
        return draft

    def _search(self) -> None:
        """The latest of the longest matches. Each search goes on from the one before, so all are one scan."""
        end = len(self._text) - 1
        for length in range(_SHORTEST_MATCH, _LONGEST_MATCH + 1):
            if (start := self._text.rfind(self._text[-length:], 0, end)) < 0:
                return
            self._length = length
            self._next = end = start + length


def _spell(tokens: Sequence[int]) -> str:
    """A character for each token: searching a string is fast, and needs no index that would take memory."""
    return "".join([chr(token % sys.maxunicode) for token in tokens])
