"""Drafts with a smaller model or with the model's own head, for as long as that is expected to save time.

Each pass of the drafter adds a token to every draft that is still promising. The token's chance is what has been
learned of tokens that the drafter was as sure of. If that no longer pays for checking it, the draft ends without it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from nybble_server.engine.acceptance import GREEDY_CHANCES, SAMPLED_CHANCES, Acceptance, band_of
from nybble_server.engine.draft_cache import DraftCache, DrafterShape
from nybble_server.engine.draft_costs import CostMeter, Costs
from nybble_server.engine.drafts import DraftRequest, PromptLookup, Stream
from nybble_server.engine.plan import Limits, Plan, Result, Work

_SURE_LOOKUP = 0.85  # prompt lookup costs nothing, so it drafts where its first token has this chance
_SEQUENCE_MEMORY_STEPS = 64
_ENGINE_MEMORY_STEPS = 512
_EXPECTED_STEPS = 128  # that an answer is taken to go on for, beside as many as it has had
_LONG_BACKLOG = 32  # positions


@dataclass(slots=True)
class _Record:
    """One sequence's acceptance, and its latest guesses, which are judged once the true tokens are known."""

    acceptance: Acceptance
    start: int = 0  # the position of the first guess
    guesses: list[tuple[int, int]] = field(default_factory=list)  # each token with its band, if unchecked too

    def judge(self, tokens: Sequence[int]) -> None:
        for (token_id, band), actual in zip(self.guesses, tokens[self.start :], strict=False):
            self.acceptance.record(band, is_accepted=token_id == actual)
            if token_id != actual:
                break
        self.start = len(tokens)
        self.guesses = []
        self.acceptance.step()


@dataclass(slots=True)
class _Draft:
    """A draft in the making."""

    stream: Stream
    record: _Record
    max_tokens: int
    backlog: int
    tokens: list[int] = field(default_factory=list)
    chance: float = 1.0  # that all of them are accepted

    def gain(self, costs: Costs) -> float:
        """Of taking part in one more pass."""
        return self.record.acceptance.expected_gain(self.chance, costs.min_chance) - costs.draft_token


class ModelDrafter:
    """The `Drafter` for a draft model or a head, which `run` runs. Prompt lookup drafts wherever that does not."""

    def __init__(
        self, run: Callable[[Plan], list[Result]], shape: DrafterShape, limits: Limits, meter: CostMeter
    ) -> None:
        self._run = run
        self._shape = shape
        self._limits = limits
        self._meter = meter
        self._cache = DraftCache(shape, limits.block_size)
        self._lookup = PromptLookup()
        self._records: dict[int, _Record] = {}
        self._greedy_acceptance = Acceptance(_ENGINE_MEMORY_STEPS, GREEDY_CHANCES)
        self._sampled_acceptance = Acceptance(_ENGINE_MEMORY_STEPS, SAMPLED_CHANCES)

    def propose(self, requests: Sequence[DraftRequest], min_chance: float) -> list[list[int]]:
        plan = [request.stream.work for request in requests if request.stream is not None]
        self._meter.end_step(plan)
        costs = self._meter.costs(len(plan)) if plan else None
        proposals = self._lookup.propose(requests, min_chance if costs is None else costs.min_chance)
        self._greedy_acceptance.step()
        self._sampled_acceptance.step()
        if costs is not None and _pays([1 - costs.min_chance - costs.draft_token] * len(plan), costs):
            drafts = [self._begin(request) for request in requests]
            self._write([draft for draft in drafts if draft is not None], costs, num_streams=len(plan))
            for index, draft in enumerate(drafts):
                if draft is not None and draft.record.guesses:
                    proposals[index] = draft.tokens
        self._meter.start_step(plan)
        return proposals

    def forget(self, request_id: int) -> None:
        self._lookup.forget(request_id)
        self._cache.forget(request_id)
        self._records.pop(request_id, None)

    def _begin(self, request: DraftRequest) -> _Draft | None:
        """An empty draft, unless the sequence is left to prompt lookup."""
        stream = request.stream
        assert stream is not None
        if request.request_id not in self._records:
            prior = self._sampled_acceptance if stream.work.params.temperature else self._greedy_acceptance
            self._records[request.request_id] = _Record(Acceptance(_SEQUENCE_MEMORY_STEPS, prior))
        record = self._records[request.request_id]
        record.judge(request.tokens)
        if request.max_tokens <= 0 or not self._cache.has_room(stream.sequence):
            return None
        if self._lookup.first_chance(request.request_id) >= _SURE_LOOKUP:
            return None
        max_tokens = min(request.max_tokens, self._shape.max_length - len(request.tokens))
        return _Draft(stream, record, max_tokens, self._cache.backlog(stream.sequence))

    def _write(self, drafts: list[_Draft], costs: Costs, *, num_streams: int) -> None:
        """Run passes of the drafter until no further one pays."""
        room = min(self._limits.max_logits_per_step, self._limits.max_tokens_per_step) - num_streams
        drafts = [draft for draft in drafts if _repays_backlog(draft, costs, len(drafts))]
        works = self._first_works(sorted(drafts, key=lambda draft: draft.backlog)[:room])
        while works:
            plan = [work for _, work in works]
            with self._meter.timing_pass(sum(len(work.token_ids) for work in plan)):
                results = self._run(plan)
            longer = [draft for (draft, _), result in zip(works, results, strict=True) if _add(draft, result, costs)]
            room -= len(longer)
            promising = [draft for draft in longer if len(draft.tokens) < draft.max_tokens and draft.gain(costs) > 0]
            promising = promising[:room]
            if not _pays([draft.gain(costs) for draft in promising], costs):
                return
            works = self._next_works(promising)

    def _first_works(self, drafts: list[_Draft]) -> list[tuple[_Draft, Work]]:
        """Only one long backlog is taken on in a step, since the next sequence may share its blocks."""
        works = []
        num_tokens_left = self._limits.max_tokens_per_step
        for draft in drafts:
            if not self._cache.has_room(draft.stream.sequence) or not draft.stream.reserve(1):
                continue
            work = self._cache.catch_up(draft.stream, num_tokens_left)
            works.append((draft, work))
            num_tokens_left -= len(work.token_ids)
            if not num_tokens_left or draft.backlog > _LONG_BACKLOG:
                break
        return works

    def _next_works(self, drafts: list[_Draft]) -> list[tuple[_Draft, Work]]:
        works = []
        for draft in drafts:
            grammar = draft.stream.sequence.grammar
            masks = grammar.look_ahead(draft.tokens) if grammar else []
            has_ended = grammar is not None and len(masks) < len(draft.tokens)
            if not has_ended and draft.stream.reserve(len(draft.tokens) + 1):
                work = self._cache.extend(draft.stream, draft.tokens)
                work.masks = masks[-1:]
                works.append((draft, work))
        return works


def _pays(gains: list[float], costs: Costs) -> bool:
    """Whether a pass is worth running for sequences with those gains."""
    return sum(gains) > costs.draft_pass


def _repays_backlog(draft: _Draft, costs: Costs, num_drafts: int) -> bool:
    """Whether drafts for the rest of the answer are likely to win more than catching up costs."""
    sequence = draft.stream.sequence
    num_left = sequence.request.params.max_tokens - sequence.num_generated
    num_steps = min(num_left, _EXPECTED_STEPS + sequence.num_generated)
    gain_per_step = draft.gain(costs) - costs.draft_pass / num_drafts
    return gain_per_step * num_steps > (draft.backlog - 1) * costs.draft_token


def _add(draft: _Draft, result: Result, costs: Costs) -> bool:
    """Add the token that a pass has drawn, if there is one and it is worth checking."""
    if not result.token_ids:
        return False
    (token_id,) = result.token_ids
    band = band_of(math.exp(result.scores[0].logprob))
    draft.record.guesses.append((token_id, band))
    draft.chance *= draft.record.acceptance.chances[band]
    if draft.chance < costs.min_chance:
        return False
    draft.tokens.append(token_id)
    return True
