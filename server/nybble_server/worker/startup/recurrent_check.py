"""Checks that a model's recurrent state survives from one step to the next, on all its ranks.

The probe is one prompt, so it reads no stored state. Here the start of its text is scored once as a prompt, and once in
short steps that store and load states in each of the ways that serving does.
"""

import logging
import math
from collections.abc import Sequence
from statistics import fmean

from nybble_model.errors import NybbleError
from nybble_server.engine.plan import Numerics, StateMove, Work, Workers
from nybble_server.engine.probe import rounding_tolerance
from nybble_server.engine.sampling_params import SamplingParams
from nybble_server.worker.kernel_check import WRONG_KERNEL_REMEDY

log = logging.getLogger(__name__)

_SCORING = SamplingParams(temperature=0, prompt_logprobs=0)


def check_recurrent_decoding(workers: Workers, token_ids: Sequence[int], numerics: Numerics) -> None:
    """Raise NybbleError unless decode steps give these tokens the log-probabilities that a prompt does.

    It overwrites block 0 and the first two slots, so it must come before any request fills the prefix cache.
    """
    limits = workers.limits
    text = list(token_ids[: min(limits.block_size, limits.max_model_len)])
    as_prompt = _Reader(workers, text).score(len(text))
    in_steps = _score_in_steps(_Reader(workers, text), len(text) // 2 - 1)
    if not in_steps:  # the context has no room for a second step
        return
    difference = fmean(abs(logprob - as_prompt[position]) for position, logprob in in_steps.items())
    tolerance = 2 * rounding_tolerance(numerics, len(text) - 1)  # both sides round
    if not difference <= tolerance:  # NaN fails too
        raise NybbleError(
            "Recurrent decoding is wrong: its log-probabilities differ from those of the same tokens in a prompt by "
            f"{difference:.3f} on average, and at most {tolerance:.3f} is rounding.",
            WRONG_KERNEL_REMEDY,
        )
    log.info("Recurrent decoding matches a prompt, within %.3f (limit %.3f).", difference, tolerance)


class _Reader:
    """Takes one sequence through a text, in steps that the caller chooses."""

    def __init__(self, workers: Workers, text: list[int]) -> None:
        assert workers.limits.states is not None
        self._workers = workers
        self._room = workers.limits.states
        self._max_tokens = min(workers.limits.max_tokens_per_step, workers.limits.max_logits_per_step)
        self._text = text
        self._position = 0
        self._move = StateMove(source=None, slot=0)  # of the next step

    def score(self, num_tokens: int) -> dict[int, float]:
        """Compute the next tokens, as far as the text goes. Returns by position the score of what follows each."""
        end = min(self._position + num_tokens, len(self._text) - 1)
        logprobs: dict[int, float] = {}
        while self._position < end:
            span = range(self._position, min(end, self._position + self._max_tokens))
            scores = self._run(self._text[span.start : span.stop], next_token_id=self._text[span.stop])
            logprobs |= dict(zip(span, scores or [math.nan] * len(span), strict=True))
            self._position = span.stop
        return logprobs

    def draft(self) -> None:
        """Compute a token, a draft token that is then accepted and one that is not, as far as there is room."""
        num_drafts = min(2, self._room.max_drafts, self._max_tokens - 1, len(self._text) - self._position - 2)
        if num_drafts < 1:
            return
        right = self._text[self._position : self._position + 2]
        self._run(right + right[: num_drafts - 1], num_drafts=num_drafts)
        self._position += len(right)
        self._move = StateMove(source=self._move.slot, slot=self._move.slot, num_accepted=1)

    def leave_snapshot(self) -> None:
        """Let the next step write another slot than it reads, if there is one."""
        self._move = StateMove(self._move.source, min(1, self._room.num_slots - 1), self._move.num_accepted)

    def _run(self, token_ids: list[int], *, next_token_id: int | None = None, num_drafts: int = 0) -> list[float]:
        work = Work(
            request_id=-1,
            token_ids=token_ids,
            start=self._position,
            num_logits=len(token_ids),
            next_token_id=next_token_id,
            block_tables=[[0] for _ in self._workers.limits.pools],
            params=_SCORING,
            num_prompt_tokens=len(self._text),
            num_draft=num_drafts,
            state=self._move,
        )
        (result,) = self._workers.submit([work]).result()
        self._move = StateMove(source=self._move.slot, slot=self._move.slot)
        return [score.logprob for score in result.scores]


def _score_in_steps(reader: _Reader, num_prompt_tokens: int) -> dict[int, float]:
    """The scores of the steps after a prompt. There are few, since each reads all of the model's weights."""
    reader.score(max(1, num_prompt_tokens))
    logprobs = reader.score(1)
    reader.draft()
    logprobs |= reader.score(1)
    reader.leave_snapshot()
    logprobs |= reader.score(1)
    return logprobs | reader.score(3)
