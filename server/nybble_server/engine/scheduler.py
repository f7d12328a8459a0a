"""Decides what each step computes.

There are no prefill and decode modes, only a budget of tokens for each step. Every running stream gets its one
token first. Prompts share what is left, by priority and then age, so a long one is computed in chunks. Drafts
come last. A sequence that starts, or starts again after a preemption, skips what the prefix cache holds.
"""

import bisect
import itertools
import math
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from operator import attrgetter

import msgspec

from nybble_server.engine.block_pool import BlockPool, PrefixKeys
from nybble_server.engine.drafts import Ask, Drafter
from nybble_server.engine.grammar_matcher import GrammarMatcher
from nybble_server.engine.messages import Failure, Load, Output, Request
from nybble_server.engine.plan import Limits, Plan, Result, Work
from nybble_server.engine.sequence import Sequence

_ORDER = attrgetter("order")


@dataclass(frozen=True, slots=True, kw_only=True)
class Policy:
    """How the workers' room is used. None of it changes an answer."""

    prefix_caching: bool
    num_kept_blocks: int  # the prefix cache takes fresh memory until it has this many
    max_prompt_tokens_beside_streams: int  # in a step, while any sequence is answering
    max_draft_tokens: int
    token_cost: float  # what each token adds to the time of a step, as a share of the step's fixed part


@dataclass(slots=True)
class _Budget:
    seqs: int
    tokens: int
    logits: int

    def __bool__(self) -> bool:
        return self.seqs > 0 and self.tokens > 0 and self.logits > 0

    def spend(self, sequence: Sequence) -> Work:
        work = sequence.take(self.tokens, self.logits)
        self.seqs -= 1
        self.tokens -= len(work.token_ids)
        self.logits -= work.num_logits
        return work


class Scheduler:
    def __init__(self, limits: Limits, policy: Policy, drafter: Drafter) -> None:
        self._limits, self._policy, self._drafter = limits, policy, drafter
        self._pool = BlockPool(limits.num_blocks, limits.block_size, policy.num_kept_blocks)
        self._arrivals = itertools.count()
        self._sequences: dict[int, Sequence] = {}  # each is in one of the next three
        self.compiling: dict[int, Future[GrammarMatcher | Failure]] = {}
        self._waiting: list[Sequence] = []  # in order
        self._running: list[Sequence] = []  # in order
        self._started: list[int] = []
        self._totals = Load()

    @property
    def is_idle(self) -> bool:
        return not self._sequences

    @property
    def load(self) -> Load:
        running, used = len(self._running), self._pool.num_used
        waiting = len(self._sequences) - running
        return msgspec.structs.replace(self._totals, num_running=running, num_waiting=waiting, num_used_blocks=used)

    def add(self, request: Request, now_s: float, guide: Future[GrammarMatcher | Failure] | None = None) -> None:
        # One full context always fits in the pool, so no accepted request can block the queue for ever.
        assert 0 < len(request.prompt) <= self._limits.max_model_len - request.params.max_tokens
        keys = PrefixKeys(request.cache_salt, self._limits.block_size)
        sequence = Sequence(request, list(request.prompt), keys, (request.priority, next(self._arrivals)), now_s)
        self._sequences[request.id] = sequence
        if guide:
            self.compiling[request.id] = guide
        else:
            bisect.insort(self._waiting, sequence, key=_ORDER)

    def remove(self, request_id: int) -> None:
        """Does nothing if the request has already ended.

        Its blocks are free at once, even if a plan in flight writes them: their next owner's plan runs later.
        """
        if (sequence := self._sequences.pop(request_id, None)) is None:
            return
        if guide := self.compiling.pop(request_id, None):
            guide.cancel()
            return
        (self._running if sequence.blocks else self._waiting).remove(sequence)
        self._pool.release(sequence.blocks)
        self._drafter.forget(request_id)

    def plan(self, now_s: float) -> Plan:
        """May be called again before earlier plans have come back through `update`, in their order."""
        limits = self._limits
        # Sequences are spread over as many plans as can be in flight, so that every pipeline stage has work.
        max_seqs = math.ceil(min(len(self._sequences), limits.max_num_seqs) / limits.max_plans_in_flight)
        budget = _Budget(max_seqs, limits.max_tokens_per_step, limits.max_logits_per_step)
        streams = self._plan_streams(budget)
        plan = streams + self._plan_prompts(budget, now_s) if len(streams) < len(self._sequences) else streams
        if streams and self._policy.max_draft_tokens:
            self._add_drafts(streams, budget, sum(len(work.token_ids) for work in plan))
        return plan

    def take_back(self, plan: Plan) -> None:
        """Undo the latest `plan`, which did not run."""
        for work in plan:
            if sequence := self._sequences.get(work.request_id):
                sequence.num_computed = work.start
                sequence.num_in_flight -= 1

    def update(self, plan: Plan, results: list[Result]) -> list[Output]:
        outputs = []
        for work, result in zip(plan, results, strict=True):
            if (sequence := self._sequences.get(work.request_id)) is None:
                continue  # aborted while the step ran
            length = len(sequence.tokens)
            outputs += (own := sequence.finish(work, result))
            num_accepted = max(0, len(sequence.tokens) - length - 1)
            if work.num_draft:
                self._totals.num_drafts += 1
                self._totals.num_draft_tokens += work.num_draft
                self._totals.num_accepted_tokens += num_accepted
            if self._policy.prefix_caching and not result.failed:
                size = self._limits.block_size
                for index in range(work.start // size, (work.end - work.num_draft + num_accepted) // size):
                    self._pool.cache(sequence.blocks[index], sequence.keys.of(sequence.tokens, index))
            if own and own[-1].finish_reason:
                self.remove(work.request_id)
        return outputs

    def sweep(self, now_s: float) -> list[Output]:
        """Queues the requests whose grammar is ready, and fails those with a bad one or past their deadline."""
        if not self._waiting and not self.compiling:
            return []
        outputs = []
        unstarted = [sequence for sequence in self._waiting if sequence.started_s is None]
        for request_id, future in list(self.compiling.items()):
            sequence = self._sequences[request_id]
            if not future.done():
                unstarted.append(sequence)
            elif isinstance(guide := future.result(), Failure):
                outputs.append(sequence.fail(guide))
            else:
                sequence.guide = guide
                del self.compiling[request_id]
                bisect.insort(self._waiting, sequence, key=_ORDER)
        for sequence in unstarted:
            if (timeout_s := sequence.request.queue_timeout_s) is not None and now_s - sequence.arrived_s > timeout_s:
                cause = f"The request waited {timeout_s:g} seconds in the queue."
                outputs.append(sequence.fail(Failure("queue_timeout", cause, "Try again later.")))
        for output in outputs:
            self.remove(output.id)
        return outputs

    def take_started(self) -> list[int]:
        """The requests that have first left the queue since the last call."""
        started, self._started = self._started, []
        return started

    def _plan_streams(self, budget: _Budget) -> Plan:
        plan = []
        for sequence in self._running:  # preemption shortens the list, from its end
            if sequence.num_computed != len(sequence.tokens) - 1 or not sequence.num_generated:
                continue
            if not budget or not self._make_room(sequence):
                break
            plan.append(budget.spend(sequence))
        return plan

    def _make_room(self, sequence: Sequence) -> bool:
        """For its newest token, at the cost of the last in order, which may be the sequence itself."""
        while not self._pool.grow(sequence.blocks, len(sequence.tokens)):
            if (victim := self._running[-1]).num_in_flight:
                return False
            self._pool.release(victim.blocks)
            bisect.insort(self._waiting, self._running.pop(), key=_ORDER)
            self._totals.num_preemptions += 1
            if victim is sequence:
                return False
        return True

    def _plan_prompts(self, budget: _Budget, now_s: float) -> Plan:
        """Also what a preempted sequence recomputes."""
        plan: Plan = []
        begun = deque(s for s in self._running if len(s.tokens) - s.num_computed > (s.num_generated > 0))
        if (begun or self._waiting) and any(s.num_generated and s not in begun for s in self._running):
            budget.tokens = min(budget.tokens, self._policy.max_prompt_tokens_beside_streams)
        while budget:
            is_queues_turn = self._waiting and (not begun or self._waiting[0].order < begun[0].order)
            if sequence := (is_queues_turn and self._admit(now_s)) or (begun and begun.popleft()):
                plan.append(budget.spend(sequence))
            else:
                break
        return plan

    def _admit(self, now_s: float) -> Sequence | None:
        """A sequence starts only with blocks for all its tokens, or it would soon be preempted."""
        if len(self._running) >= self._limits.max_num_seqs:
            return None
        sequence, size = self._waiting[0], self._limits.block_size
        # A cached position has no logits. They are needed at the last token, or to score the prompt at all.
        reads_cache = self._policy.prefix_caching and not sequence.is_scoring
        indices = range((len(sequence.tokens) - 1) // size if reads_cache else 0)
        cached = self._pool.find(sequence.keys.of(sequence.tokens, index) for index in indices)
        if not self._pool.grow(sequence.blocks, len(sequence.tokens), cached):
            return None
        sequence.num_computed = len(cached) * size
        bisect.insort(self._running, self._waiting.pop(0), key=_ORDER)
        if sequence.started_s is None:
            sequence.started_s, sequence.num_cached_tokens = now_s, sequence.num_computed
            self._started.append(sequence.request.id)
            self._totals.num_queried_tokens += len(sequence.tokens) * reads_cache
            self._totals.num_hit_tokens += sequence.num_computed
        return sequence

    def _add_drafts(self, streams: Plan, budget: _Budget, num_tokens: int) -> None:
        """Nothing is preempted for a draft."""
        room = min(budget.tokens, budget.logits)
        sequences = [self._sequences[work.request_id] for work in streams]
        most = min(room, self._policy.max_draft_tokens)
        asks = [
            Ask(s.request.id, s.tokens, min(most, s.request.params.max_tokens - s.num_generated - 1)) for s in sequences
        ]
        # A guess pays if its chance times the mean cost of a token in this step is more than its own cost.
        # So a lone stream guesses boldly, and a full batch, which is bound by arithmetic, hardly at all.
        cost = self._policy.token_cost * num_tokens
        drafts = self._drafter.propose(asks, cost / (1 + cost))
        for sequence, work, draft in zip(sequences, streams, drafts, strict=True):
            if (draft := draft[:room]) and self._pool.grow(sequence.blocks, work.end + len(draft)):
                room -= sequence.add_draft(work, draft)
