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

from nybble_server.engine.block_pool import PrefixKeys
from nybble_server.engine.drafts import Drafter, DraftRequest
from nybble_server.engine.grammar_matcher import GrammarMatcher
from nybble_server.engine.kv_cache import KVCacheManager
from nybble_server.engine.messages import Failure, Load, Output, Request
from nybble_server.engine.plan import Limits, Plan, Result, Work
from nybble_server.engine.sequence import Sequence

_ORDER = attrgetter("order")


@dataclass(frozen=True, slots=True, kw_only=True)
class Policy:
    """How the scheduler uses the workers' room. None of it changes an answer."""

    prefix_caching: bool
    num_kept_blocks: int  # in each pool, the prefix cache takes fresh memory until it has this many
    max_prompt_tokens_beside_streams: int  # in a step, while any sequence is decoding
    max_draft_tokens: int
    token_cost: float  # what each token adds to the time of a step, as a share of the step's fixed part


@dataclass(slots=True)
class _Budget:
    """What is left of one step."""

    num_seqs: int
    num_tokens: int
    num_logits: int

    @property
    def is_spent(self) -> bool:
        return self.num_seqs <= 0 or self.num_tokens <= 0 or self.num_logits <= 0

    def spend(self, sequence: Sequence, max_tokens: int) -> Work:
        work = sequence.take(max_tokens, self.num_logits)
        self.num_seqs -= 1
        self.num_tokens -= len(work.token_ids)
        self.num_logits -= work.num_logits
        return work


class Scheduler:
    """Continuous batching: requests go in, and each step a plan comes out and its results go back in."""

    def __init__(self, limits: Limits, policy: Policy, drafter: Drafter) -> None:
        self._limits = limits
        self._policy = policy
        self._drafter = drafter
        self.kv_cache = KVCacheManager(limits, policy.num_kept_blocks)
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
        """The figures for the metrics."""
        num_running = len(self._running)
        num_waiting = len(self._sequences) - num_running
        return msgspec.structs.replace(
            self._totals, num_running=num_running, num_waiting=num_waiting, kv_usage=self.kv_cache.usage
        )

    def add(self, request: Request, now_s: float, grammar: Future[GrammarMatcher | Failure] | None = None) -> None:
        """Queue a request. One with a grammar joins the queue when that is compiled."""
        # One full context always fits in the pools, so no accepted request can block the queue for ever.
        assert 0 < len(request.prompt) <= self._limits.max_model_len - request.params.max_tokens
        keys = PrefixKeys(request.cache_salt, self._limits.block_size)
        order = (request.priority, next(self._arrivals))
        sequence = Sequence(request, list(request.prompt), keys, order, now_s)
        self._sequences[request.id] = sequence
        if grammar:
            self.compiling[request.id] = grammar
        else:
            bisect.insort(self._waiting, sequence, key=_ORDER)

    def remove(self, request_id: int) -> None:
        """Drop a request, if it has not already ended.

        Its blocks are free at once, even if a plan in flight writes them: their next owner's plan runs later.
        """
        sequence = self._sequences.pop(request_id, None)
        if sequence is None:
            return
        if request_id in self.compiling:
            self.compiling.pop(request_id).cancel()
        elif sequence.tables is None:
            self._waiting.remove(sequence)
        else:
            self._running.remove(sequence)
            self.kv_cache.release(sequence.tables)
        self._drafter.forget(request_id)

    def plan(self, now_s: float) -> Plan:
        """The next step. It may be called again before earlier plans have come back through `update`, in order."""
        limits = self._limits
        # Sequences are spread over as many plans as can be in flight, so that every pipeline stage has work.
        max_seqs = math.ceil(min(len(self._sequences), limits.max_num_seqs) / limits.max_plans_in_flight)
        budget = _Budget(max_seqs, limits.max_tokens_per_step, limits.max_logits_per_step)
        decodes = self._plan_decodes(budget)
        plan = decodes
        if len(decodes) < len(self._sequences):
            plan = decodes + self._plan_prefills(budget, now_s)
        if decodes and self._policy.max_draft_tokens:
            self._add_drafts(decodes, budget, sum(len(work.token_ids) for work in plan))
        return plan

    def take_back(self, plan: Plan) -> None:
        """Undo the latest `plan`, which did not run."""
        for work in plan:
            sequence = self._sequences.get(work.request_id)
            if sequence is not None:
                sequence.num_computed = work.start
                sequence.num_in_flight -= 1

    def update(self, plan: Plan, results: list[Result]) -> list[Output]:
        """Take in the results of the oldest plan in flight, and return what the callers are to be told."""
        outputs = []
        for work, result in zip(plan, results, strict=True):
            sequence = self._sequences.get(work.request_id)
            if sequence is not None:  # otherwise it was aborted while the step ran
                outputs += self._finish(sequence, work, result)
        return outputs

    def sweep(self, now_s: float) -> list[Output]:
        """Queue the requests whose grammar is ready, and fail those with a bad one or past their deadline."""
        if not self._waiting and not self.compiling:
            return []
        outputs = []
        unstarted = [sequence for sequence in self._waiting if sequence.started_s is None]
        for request_id, future in list(self.compiling.items()):
            sequence = self._sequences[request_id]
            if not future.done():
                unstarted.append(sequence)
                continue
            grammar = future.result()
            if isinstance(grammar, Failure):
                outputs.append(sequence.fail(grammar))
                continue
            sequence.grammar = grammar
            del self.compiling[request_id]
            bisect.insort(self._waiting, sequence, key=_ORDER)
        for sequence in unstarted:
            timeout_s = sequence.request.queue_timeout_s
            if timeout_s is not None and now_s - sequence.arrived_s > timeout_s:
                cause = f"The request waited {timeout_s:g} seconds in the queue."
                outputs.append(sequence.fail(Failure("queue_timeout", cause, "Try again later.")))
        for output in outputs:
            self.remove(output.id)
        return outputs

    def take_started(self) -> list[int]:
        """The requests that have first left the queue since the last call."""
        started = self._started
        self._started = []
        return started

    def _plan_decodes(self, budget: _Budget) -> Plan:
        plan = []
        for sequence in self._running:  # preemption shortens the list, from its end
            if sequence.can_decode:
                if budget.is_spent or not self._make_room(sequence, len(sequence.tokens)):
                    break
                plan.append(budget.spend(sequence, 1))
            elif sequence.needs_prefill and not sequence.num_in_flight:
                # A windowed table grows during a prompt too. It preempts now, before those after it are in flight.
                has_room = self._make_room(sequence, sequence.num_computed + 1)
                if not has_room:
                    break
        return plan

    def _plan_prefills(self, budget: _Budget, now_s: float) -> Plan:
        begun = deque(sequence for sequence in self._running if sequence.needs_prefill)
        if not begun and not self._waiting:
            return []
        if any(sequence.num_generated and not sequence.needs_prefill for sequence in self._running):
            budget.num_tokens = min(budget.num_tokens, self._policy.max_prompt_tokens_beside_streams)
        plan = []
        while not budget.is_spent:
            sequence = self._next_to_prefill(begun, now_s)
            if sequence is None:
                break
            # A windowed pool that is nearly full shortens the chunk.
            assert sequence.tables is not None
            capacity = self.kv_cache.capacity(sequence.tables)
            chunk_end = min(len(sequence.tokens), sequence.num_computed + budget.num_tokens, capacity)
            if chunk_end > sequence.num_computed:
                self.kv_cache.grow(sequence.tables, chunk_end)
                plan.append(budget.spend(sequence, chunk_end - sequence.num_computed))
        return plan

    def _next_to_prefill(self, begun: deque[Sequence], now_s: float) -> Sequence | None:
        """The first in order, of the running sequences in `begun` and the queue's head if it can start."""
        if self._waiting and (not begun or self._waiting[0].order < begun[0].order):
            admitted = self._admit(now_s)
            if admitted is not None:
                return admitted
        return begun.popleft() if begun else None

    def _make_room(self, sequence: Sequence, length: int) -> bool:
        """Grow a running sequence's tables, preempting the last in order, which may be the sequence itself."""
        assert sequence.tables is not None
        while not self.kv_cache.grow(sequence.tables, length):
            victim = self._running[-1]
            if victim.num_in_flight:
                return False
            assert victim.tables is not None
            self.kv_cache.release(victim.tables)
            victim.tables = None
            bisect.insort(self._waiting, self._running.pop(), key=_ORDER)
            self._totals.num_preemptions += 1
            if victim is sequence:
                return False
        return True

    def _admit(self, now_s: float) -> Sequence | None:
        """Start the queue's head, if there is room for it."""
        if len(self._running) >= self._limits.max_num_seqs:
            return None
        sequence = self._waiting[0]
        # A cached position has no logits, so a prompt that is to be scored is computed whole.
        reads_cache = self._policy.prefix_caching and not sequence.is_scoring
        num_cached = self.kv_cache.cached_length(sequence.tokens, sequence.keys) if reads_cache else 0
        sequence.tables = self.kv_cache.allocate(sequence.tokens, sequence.keys, num_cached)
        if sequence.tables is None:
            return None
        sequence.num_computed = num_cached
        bisect.insort(self._running, self._waiting.pop(0), key=_ORDER)
        if sequence.started_s is None:
            sequence.started_s = now_s
            sequence.num_cached_tokens = num_cached
            self._started.append(sequence.request.id)
            if reads_cache:
                self._totals.num_queried_tokens += len(sequence.tokens)
                self._totals.num_hit_tokens += num_cached
        return sequence

    def _add_drafts(self, decodes: Plan, budget: _Budget, num_step_tokens: int) -> None:
        """Nothing is preempted for a draft."""
        room = min(budget.num_tokens, budget.num_logits)
        sequences = [self._sequences[work.request_id] for work in decodes]
        requests = []
        for sequence in sequences:
            num_left = sequence.request.params.max_tokens - sequence.num_generated - 1
            max_tokens = min(room, self._policy.max_draft_tokens, num_left)
            requests.append(DraftRequest(sequence.request.id, sequence.tokens, max_tokens))
        # A draft token pays if its chance times the mean cost of a token in this step is more than its own cost.
        # So a lone stream drafts boldly, and a full batch, which is bound by arithmetic, hardly at all.
        cost = self._policy.token_cost * num_step_tokens
        drafts = self._drafter.propose(requests, min_chance=cost / (1 + cost))
        for sequence, work, proposed in zip(sequences, decodes, drafts, strict=True):
            draft = proposed[:room]
            assert sequence.tables is not None
            if draft and self.kv_cache.grow(sequence.tables, work.end + len(draft)):
                room -= sequence.add_draft(work, draft)

    def _finish(self, sequence: Sequence, work: Work, result: Result) -> list[Output]:
        assert sequence.tables is not None
        length_before = len(sequence.tokens)
        outputs = sequence.finish(work, result)
        computed_end = work.end
        if work.num_draft:
            num_accepted = max(0, len(sequence.tokens) - length_before - 1)
            computed_end -= work.num_draft - num_accepted
            self._totals.num_drafts += 1
            self._totals.num_draft_tokens += work.num_draft
            self._totals.num_accepted_tokens += num_accepted
        if self._policy.prefix_caching and not result.failed:
            self.kv_cache.cache(sequence.tables, sequence.tokens, sequence.keys, range(work.start, computed_end))
        self.kv_cache.slide_windows(sequence.tables, computed_end)
        if outputs and outputs[-1].finish_reason:
            self.remove(work.request_id)
        return outputs
