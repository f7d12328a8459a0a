"""Speculative decoding's draft tokens, which the model checks all in one step.

A draft token is accepted only if it is the very token that plain decoding draws, so a drafter cannot change
an answer.
"""

import sys
from collections import abc
from typing import NamedTuple, Protocol

from nybble_server.engine.kv_cache import KVCacheManager
from nybble_server.engine.plan import Work
from nybble_server.engine.sequence import Sequence

_SHORTEST_MATCH = 2
# The chance that a match of 2, 3, ... tokens goes on for one more, until the sequence shows otherwise.
_FIRST_CHANCES = (0.25, 0.4, 0.5, 0.6, 0.7, 0.75, 0.85)
_LONGEST_MATCH = _SHORTEST_MATCH + len(_FIRST_CHANCES) - 1
_LEARNING_RATE = 0.125


class Stream(NamedTuple):
    """A sequence that decodes in the coming step, with its work, which has no draft yet."""

    sequence: Sequence
    work: Work
    kv_cache: KVCacheManager

    def reserve(self, num_draft_tokens: int) -> bool:
        """Give the sequence blocks for a draft of that length, if any are free."""
        assert self.sequence.tables is not None
        return self.kv_cache.grow(self.sequence.tables, self.work.end + num_draft_tokens)


class DraftRequest(NamedTuple):
    """A sequence that wants a draft."""

    request_id: int
    tokens: abc.Sequence[int]  # prompt and answer so far; they only grow from one call to the next
    max_tokens: int
    stream: Stream | None = None  # only in a step in which the drafter may use the workers


class Drafter(Protocol):
    """Proposes draft tokens. It gets all of a step's sequences at once, so that a draft model can batch them."""

    def propose(self, requests: abc.Sequence[DraftRequest], min_chance: float) -> list[list[int]]:
        """A draft for each, maybe empty. A token is worth checking if it is accepted with `min_chance` or more."""

    def forget(self, request_id: int) -> None:
        """Drop the state of a request that has ended. It may never have wanted a draft."""


class PromptLookup:
    """The n-gram drafter: where the last few tokens have occurred before, it drafts what followed them."""

    def __init__(self) -> None:
        self._matches: dict[int, _Match] = {}

    def propose(self, requests: abc.Sequence[DraftRequest], min_chance: float) -> list[list[int]]:
        drafts = []
        for request_id, tokens, max_tokens, _ in requests:
            if request_id not in self._matches:
                self._matches[request_id] = _Match(tokens)
            match = self._matches[request_id]
            match.follow(tokens)
            drafts.append(match.draft(tokens, max_tokens, min_chance))
        return drafts

    def first_chance(self, request_id: int) -> float:
        """That of the first token that could have been drafted for the request in the latest call."""
        return self._matches[request_id].first_chance

    def forget(self, request_id: int) -> None:
        self._matches.pop(request_id, None)


class _Match:
    """An earlier occurrence of a sequence's end.

    Every new token shows whether a draft would have been right, made or not. So it learns for free, and
    where drafts fail it soon makes none.
    """

    def __init__(self, tokens: abc.Sequence[int]) -> None:
        self._text = _as_text(tokens)
        self._chances = list(_FIRST_CHANCES)
        self._length = 0  # 0: there is no match
        self._next = 0  # the position after it

    @property
    def first_chance(self) -> float:
        return self._chances[self._length - _SHORTEST_MATCH] if self._length else 0.0

    def follow(self, tokens: abc.Sequence[int]) -> None:
        """Take in the tokens that are new since the last call."""
        new_tokens = tokens[len(self._text) :]
        self._text += _as_text(new_tokens)
        for token in new_tokens:
            if not self._length:
                break
            is_right = token == tokens[self._next]
            index = self._length - _SHORTEST_MATCH
            self._chances[index] += _LEARNING_RATE * (float(is_right) - self._chances[index])
            self._length = min(self._length + 1, _LONGEST_MATCH) if is_right else 0
            self._next += 1
        if not self._length:
            self._search()

    def draft(self, tokens: abc.Sequence[int], max_tokens: int, min_chance: float) -> list[int]:
        """The tokens after the match, for as long as all of them are likely enough."""
        if not self._length:
            return []
        period = len(tokens) - self._next  # a short loop goes round again
        draft = []
        chance = 1.0
        for offset in range(max_tokens):
            length = min(self._length + offset, _LONGEST_MATCH)
            chance *= self._chances[length - _SHORTEST_MATCH]
            if chance < min_chance:
                break
            draft.append(tokens[self._next + offset % period])
        return draft

    def _search(self) -> None:
        """Find the latest of the longest matches. Each search goes on from the one before, so all are one scan."""
        end = len(self._text) - 1
        for length in range(_SHORTEST_MATCH, _LONGEST_MATCH + 1):
            start = self._text.rfind(self._text[-length:], 0, end)
            if start < 0:
                return
            end = start + length
            self._length = length
            self._next = end


def _as_text(tokens: abc.Sequence[int]) -> str:
    """A character for each token: searching a string is fast, and needs no index that would take memory."""
    return "".join([chr(token % sys.maxunicode) for token in tokens])
