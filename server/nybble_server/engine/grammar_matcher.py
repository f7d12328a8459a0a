"""Holds a sequence to a grammar with llguidance: before each token, a mask of those that may come."""

import copy
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from llguidance import LLMatcher

from nybble_server.engine.messages import Failure

REMEDY = "Correct or simplify the schema."
_MAX_CAUSE_CHARS = 300
_SLOW_TOKEN_S = 0.002  # the mask of an ordinary schema takes a small part of this


@dataclass(slots=True)
class _Cost:
    """The CPU time of a grammar's latest token, in whichever sequence."""

    latest_s: float = 0.0


class GrammarMatcher:
    """One sequence's place in its grammar. Bit t of a mask, counted from its first byte's lowest, allows token t."""

    def __init__(self, compiled: LLMatcher, drawable_bits: int) -> None:
        """`drawable_bits` is the mask of the model's own tokens."""
        self._compiled = compiled
        self._matcher = compiled
        self._drawable_bits = drawable_bits
        self._stop_bits = 0
        self._tokens: list[int] = []
        self._can_look_ahead = True
        self._cost = _Cost()  # shared with its forks
        self.mask = self._compute_mask()  # None once the grammar is complete or has failed
        self._may_be_empty = compiled.is_accepting()

    def fork(self, stop_token_ids: Collection[int]) -> "GrammarMatcher":
        """A copy for one sequence, of a matcher that stays at the start. It shares the large parts until it moves."""
        fork = copy.copy(self)
        fork._stop_bits = _as_bits(stop_token_ids)
        fork._tokens = []
        if self.mask and self._may_be_empty:
            fork.mask = fork._pack(int.from_bytes(self.mask, "little") | fork._stop_bits)
        return fork

    @property
    def is_slow(self) -> bool:
        """Whether the next token is likely to take so long that a batch of such would hold up a step."""
        return self._cost.latest_s > _SLOW_TOKEN_S

    @property
    def failure(self) -> Failure | None:
        """Why no token can follow, unless one can or the grammar is complete."""
        if self.mask is not None:
            return None
        if not self._matcher.is_error() and self._matcher.is_accepting():
            return None
        first_line = self._matcher.get_error().strip().partition("\n")[0]
        reason = first_line[:_MAX_CAUSE_CHARS].rstrip(".") or "no token fits"
        return Failure("grammar", f"The grammar cannot be enforced: {reason}.", REMEDY)

    def advance(self, token_id: int) -> None:
        """Move past a token that the mask allowed."""
        self._tokens.append(token_id)
        self.mask = self._mask_after(token_id)

    def look_ahead(self, draft: Sequence[int]) -> list[bytes]:
        """The mask after each token of the draft, for as long as the grammar takes them and goes on."""
        if not self._can_look_ahead:
            return []
        masks = []
        mask = self.mask
        num_consumed = 0
        for token in draft:
            assert mask is not None
            is_stop = (self._stop_bits >> token) & 1
            is_allowed = (mask[token // 8] >> (token % 8)) & 1
            if is_stop or not is_allowed or self.is_slow:
                break
            mask = self._mask_after(token)
            num_consumed += 1
            if mask is None:
                break
            masks.append(mask)
        if num_consumed:
            self._roll_back(num_consumed)
        return masks

    def _roll_back(self, num_tokens: int) -> None:
        if not self._matcher.is_error() and self._matcher.rollback(num_tokens):
            return
        # Some grammars cannot go back, and a mere draft must not fail the request.
        self._can_look_ahead = False
        self._matcher = self._compiled.deep_copy()
        self._matcher.consume_tokens(self._tokens)

    def _mask_after(self, token_id: int) -> bytes | None:
        start_s = time.thread_time()
        if self._matcher is self._compiled:
            self._matcher = self._compiled.deep_copy()
        self._matcher.consume_token(token_id)
        mask = self._compute_mask()
        self._cost.latest_s = time.thread_time() - start_s
        return mask

    def _compute_mask(self) -> bytes | None:
        allowed = int.from_bytes(self._matcher.compute_bitmask(), "little") & self._drawable_bits
        if not allowed or self._matcher.is_error():
            return None
        if self._matcher.is_accepting():
            allowed |= self._stop_bits
        return self._pack(allowed)

    def _pack(self, allowed: int) -> bytes:
        num_bits = (self._drawable_bits | self._stop_bits).bit_length()
        return allowed.to_bytes(num_bits // 8 + 1, "little")


def _as_bits(token_ids: Collection[int]) -> int:
    flags = np.bincount(np.fromiter(token_ids, np.int64)) > 0
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")
