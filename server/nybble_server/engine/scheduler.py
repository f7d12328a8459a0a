"""Decides what each step computes.

There are no prefill and decode modes, only a budget of tokens for each step. Every running stream gets its one
token first. Prompts share what is left, by priority and then age, so a long one is computed in chunks; while it is,
the request with the least to compute gets half. Drafts come last. A sequence that starts, or starts again after a
preemption, skips what the prefix cache holds. Places in the batch are shared by request, as groups.py says.
"""

import bisect
import itertools
import math
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from operator import attrgetter

import msgspec

from nybble_server.engine.adapter_slots import AdapterSlots
from nybble_server.engine.block_pool import PrefixKeys
from nybble_server.engine.cache_coordinator import CacheCoordinator
from nybble_server.engine.drafts import Drafter, Stream
from nybble_server.engine.grammar_matcher import GrammarMatcher
from nybble_server.engine.groups import FairQueue, SequenceGroup
from nybble_server.engine.held_results import HeldResult, HeldResults
from nybble_server.engine.messages import Failure, Load, Output, Request
from nybble_server.engine.plan import Limits, Plan, Result, Work
from nybble_server.engine.sequence import Sequence
from nybble_server.engine.speculation import add_drafts, count_draft

_ORDER = attrgetter("order")
# Starting a sequence hashes its prompt and indexes its biases, even if the prefix cache leaves little to compute.
_MAX_ADMITTED_ITEMS = 1 << 16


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
    num_admitted_items: int

    @property
    def is_spent(self) -> bool:
        return self.num_seqs <= 0 or self.num_tokens <= 0 or self.num_logits <= 0

    def spend(self, sequence: Sequence, max_tokens: int, max_logits: int) -> Work:
        work = sequence.take(max_tokens, max_logits)
        self.num_seqs -= 1
        self.num_tokens -= len(work.token_ids)
        self.num_logits -= work.num_logits
        return work


class Scheduler:
    """Continuous batching: requests go in, and each step a plan comes out and its results go back in."""

    def __init__(self, limits: Limits, policy: Policy, drafter: Drafter) -> None:
        self._limits = limits
        self.policy = policy
        self._drafter = drafter
        self.caches = CacheCoordinator(
            limits, prefix_caching=policy.prefix_caching, num_kept_blocks=policy.num_kept_blocks
        )
        self.kv_cache = self.caches.kv
        self._arrivals = itertools.count()
        self._sequences: dict[int, Sequence] = {}  # each is compiling, parked, running or waiting
        self.adapter_slots = AdapterSlots(limits.max_loras)
        self.compiling: dict[int, Future[GrammarMatcher | Failure]] = {}
        self._running: list[Sequence] = []  # in order
        self._queue = FairQueue()  # those that wait, and again those that run
        self._with_deadline: dict[int, Sequence] = {}  # until they start
        self._held = HeldResults()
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
            self._totals,
            num_running=num_running,
            num_waiting=num_waiting,
            kv_usage=self.kv_cache.usage,
            num_snapshots=self.caches.num_snapshots,
        )

    def add(
        self,
        request: Request,
        now_s: float,
        grammar: Future[GrammarMatcher | Failure] | None = None,
        adapter_key: str | None = None,
    ) -> None:
        """Queue a request. It joins the queue once any grammar is compiled, and any LoRA adapter has a slot."""
        # One full context always fits in the pools, so no accepted request can block the queue for ever.
        assert 0 < len(request.prompt) <= self._limits.max_model_len - request.params.max_tokens
        keys = PrefixKeys(request.cache_salt, self._limits.block_size, adapter_key)
        order = (request.priority, next(self._arrivals))
        sequence = Sequence(request, request.prompt, keys, order, now_s, adapter_key)
        self._sequences[request.id] = sequence
        if request.queue_timeout_s is not None:
            self._with_deadline[request.id] = sequence
        if grammar:
            self.compiling[request.id] = grammar
        else:
            self._enqueue(sequence)

    def remove(self, request_id: int) -> None:
        """Drop a request, if it has not already ended.

        Its memory is free at once, even if a plan in flight writes it: its next owner's plan runs later.
        """
        sequence = self._sequences.pop(request_id, None)
        if sequence is None:
            return
        if request_id in self.compiling:
            self.compiling.pop(request_id).cancel()
        elif not self.adapter_slots.remove(sequence):
            self._queue.remove(sequence)
        if sequence.tables is not None:
            self._running.remove(sequence)
            self.caches.release(sequence)
        self._with_deadline.pop(request_id, None)
        self._drafter.forget(request_id)

    def plan(self, now_s: float) -> Plan:
        """The next step. It may be called again before earlier plans have come back through `update`, in order."""
        for sequence in self.adapter_slots.activate():
            self._queue.add(sequence)
        limits = self._limits
        # Sequences are spread over as many plans as can be in flight, so that every pipeline stage has work.
        max_seqs = math.ceil(min(len(self._sequences), limits.max_running) / limits.max_plans_in_flight)
        budget = _Budget(max_seqs, limits.max_tokens_per_step, limits.max_logits_per_step, _MAX_ADMITTED_ITEMS)
        # Preemption comes before any planning, since a sequence that is in flight cannot give way.
        self._share_places(budget, now_s)
        streams = self._grow_tables()
        decodes = self._plan_decodes(streams, budget)
        plan = decodes
        if len(decodes) < len(self._sequences):
            plan = decodes + self._plan_prefills(budget, now_s)
        if decodes and self.policy.max_draft_tokens:
            self._add_drafts(decodes, budget, plan)
        if limits.states is not None:
            for work in plan:
                self.caches.assign_slots(self._sequences[work.request_id], work)
        return plan

    def take_back(self, plan: Plan) -> None:
        """Undo the latest `plan`, which failed. Recurrent state cannot be rewound, so it is computed again."""
        for work in plan:
            sequence = self._sequences.get(work.request_id)
            if sequence is None:
                continue
            sequence.num_in_flight -= 1
            if sequence.state is None:
                sequence.num_computed = work.start
            elif sequence.num_in_flight:
                sequence.state.is_lost = True
                sequence.num_computed = len(sequence.tokens)  # nothing is planned until it can be preempted
            else:
                self._preempt(sequence)

    def update(self, plan: Plan, results: list[Result]) -> list[Output]:
        """Take in the results of the oldest plan in flight, and return what the callers are to be told."""
        outputs = []
        for work, result in zip(plan, results, strict=True):
            sequence = self._sequences.get(work.request_id)
            if sequence is None:  # it was aborted while the step ran
                continue
            if result.token_ids and sequence.grammar and sequence.grammar.is_slow:
                self._held.add(HeldResult(sequence, work, result))
            else:
                outputs += self._finish(sequence, work, result)
        if self._held:
            for sequence, work, result in self._held.take():
                if self._sequences.get(work.request_id) is sequence:
                    outputs += self._finish(sequence, work, result)
        return outputs

    def sweep(self, now_s: float) -> list[Output]:
        """Queue the requests whose grammar is ready, and fail those with a bad one or past their deadline."""
        if not self.compiling and not self._with_deadline:
            return []
        outputs = []
        for request_id in [request_id for request_id, future in self.compiling.items() if future.done()]:
            sequence = self._sequences[request_id]
            grammar = self.compiling[request_id].result()
            if isinstance(grammar, Failure):
                outputs.append(sequence.fail(grammar))
                self.remove(request_id)
            else:
                sequence.grammar = grammar
                del self.compiling[request_id]
                self._enqueue(sequence)
        for request_id, sequence in list(self._with_deadline.items()):
            timeout_s = sequence.request.queue_timeout_s
            if timeout_s is not None and now_s - sequence.arrived_s > timeout_s:
                cause = f"The request waited {timeout_s:g} seconds in the queue."
                outputs.append(sequence.fail(Failure("queue_timeout", cause, "Try again later.")))
                self.remove(request_id)
        return outputs

    def take_started(self) -> list[int]:
        """The requests that have first left the queue since the last call."""
        started = self._started
        self._started = []
        return started

    def adapter_keys(self) -> set[str | None]:
        """Those of the LoRA adapters that open requests have."""
        return {sequence.adapter_key for sequence in self._sequences.values()}

    def _enqueue(self, sequence: Sequence) -> None:
        if sequence.adapter_key is None:
            self._queue.add(sequence)
        else:
            self.adapter_slots.park(sequence)

    def _grow_tables(self) -> list[Sequence]:
        """Make room for each running sequence's next token, and return the streams that got it."""
        streams = []
        for sequence in self._running.copy():
            if sequence.tables is None:  # it has just given way
                continue
            if sequence.can_decode:
                if self._make_room(sequence, len(sequence.tokens)):
                    streams.append(sequence)
            elif sequence.needs_prefill and not sequence.num_in_flight:  # a windowed table grows during a prompt too
                self._make_room(sequence, sequence.num_computed + 1)
        return streams

    def _make_room(self, sequence: Sequence, length: int) -> bool:
        """Grow a running sequence's tables, preempting the last in order, which may be the sequence itself."""
        assert sequence.tables is not None
        while not self.kv_cache.grow(sequence.tables, length):
            victim = self._queue.last_running()
            if victim.num_in_flight:
                return False
            self._preempt(victim)
            if victim is sequence:
                return False
        return True

    def _share_places(self, budget: _Budget, now_s: float) -> None:
        """Start the queue's head at the cost of any request that has more than its share of the batch."""
        while self._queue.num_waiting and budget.num_admitted_items > 0:
            (group,) = self._queue.first_groups(1)
            donor = self._queue.donor_for(group)
            # Its next sample waits for the one before, whose prompt it will then find in the prefix cache.
            if donor is None or any(sequence.needs_prefill for sequence in group.running):
                return
            if self.caches.awaits_snapshot(group.waiting[0]):
                return
            if self._admit(group, budget, now_s) is None:
                at_rest = [sequence for sequence in donor.running if not sequence.num_in_flight]
                if not at_rest:
                    return
                self._preempt(at_rest[-1])

    def _plan_decodes(self, streams: list[Sequence], budget: _Budget) -> Plan:
        plan = []
        for sequence in streams:
            if budget.is_spent:
                break
            if sequence.tables is not None:  # otherwise it has given way since
                plan.append(budget.spend(sequence, max_tokens=1, max_logits=1))
        return plan

    def _plan_prefills(self, budget: _Budget, now_s: float) -> Plan:
        begun = deque(sequence for sequence in self._running if sequence.needs_prefill)
        if not begun and not self._queue.num_waiting:
            return []
        if any(sequence.num_generated and not sequence.needs_prefill for sequence in self._running):
            budget.num_tokens = min(budget.num_tokens, self.policy.max_prompt_tokens_beside_streams)
        plan: Plan = []
        while not budget.is_spent:
            sequence = self._next_to_prefill(begun, budget, now_s)
            if sequence is None:
                break
            if not plan:
                plan += self._plan_lighter_prompt(self._queue.group_of(sequence), begun, budget, now_s)
            if not budget.is_spent:
                plan += self._plan_chunk(sequence, budget, budget.num_tokens, budget.num_logits)
        return plan

    def _next_to_prefill(self, begun: deque[Sequence], budget: _Budget, now_s: float) -> Sequence | None:
        """The first in order, of the running sequences in `begun` and the queue's head if it can start."""
        if self._queue.num_waiting and self._num_free_places:
            (group,) = self._queue.first_groups(1)
            if not begun or group.waiting[0].order < begun[0].order:
                admitted = self._admit(group, budget, now_s)
                if admitted is not None:
                    return admitted
        return begun.popleft() if begun else None

    def _plan_lighter_prompt(self, first: SequenceGroup, begun: deque[Sequence], budget: _Budget, now_s: float) -> Plan:
        """Give up to half of the step to the request with the least to compute, unless that is the `first` in order.

        Only requests that a free place awaits are considered. So prompts of one length still go strictly in order.
        """
        num_tokens_ahead = first.num_uncomputed_tokens
        if num_tokens_ahead <= min(budget.num_tokens, budget.num_logits):
            return []
        sizes = {group: group.num_uncomputed_tokens for group in map(self._queue.group_of, begun)}
        for group in self._queue.first_groups(self._num_free_places):
            if not group.running:
                sizes[group] = group.num_waiting_tokens - self.caches.expected_cached_length(group.waiting[0])
        lightest = min(sizes, key=sizes.__getitem__, default=first)
        if lightest is first or sizes[lightest] >= num_tokens_ahead:
            return []
        sequence = next((sequence for sequence in begun if sequence in lightest.running), None)
        if sequence is not None:
            begun.remove(sequence)
        else:
            sequence = self._admit(lightest, budget, now_s)
        if sequence is None:
            return []
        return self._plan_chunk(sequence, budget, math.ceil(budget.num_tokens / 2), math.ceil(budget.num_logits / 2))

    def _plan_chunk(self, sequence: Sequence, budget: _Budget, max_tokens: int, max_logits: int) -> Plan:
        """The next chunk of a prompt, if any. A snapshot, or a windowed pool that is nearly full, shortens it."""
        assert sequence.tables is not None
        chunk_end = min(len(sequence.tokens), sequence.num_computed + max_tokens, self.caches.chunk_limit(sequence))
        if chunk_end <= sequence.num_computed:
            return []
        self.kv_cache.grow(sequence.tables, chunk_end)
        return [budget.spend(sequence, chunk_end - sequence.num_computed, max_logits)]

    @property
    def _num_free_places(self) -> int:
        return self._limits.max_running - len(self._running)

    def _admit(self, group: SequenceGroup, budget: _Budget, now_s: float) -> Sequence | None:
        """Start a group's next sequence, if there is room for it."""
        if not self._num_free_places or budget.num_admitted_items <= 0:
            return None
        sequence = group.waiting[0]
        if self.caches.awaits_snapshot(sequence):
            return None
        params = sequence.request.params
        budget.num_admitted_items -= len(sequence.tokens) + len(params.logit_bias) + len(params.stop_token_ids)
        if not self.caches.start(sequence):
            return None
        self._queue.start(sequence)
        bisect.insort(self._running, sequence, key=_ORDER)
        if sequence.started_s is None:
            sequence.begin(now_s)
            self._with_deadline.pop(sequence.request.id, None)
            self._started.append(sequence.request.id)
            if self.caches.reads_cache(sequence):
                self._totals.num_queried_tokens += len(sequence.tokens)
                self._totals.num_hit_tokens += sequence.num_computed
        return sequence

    def _preempt(self, victim: Sequence) -> None:
        self.caches.release(victim)
        self._running.remove(victim)
        self._queue.preempt(victim)
        self._totals.num_preemptions += 1

    def _add_drafts(self, decodes: Plan, budget: _Budget, plan: Plan) -> None:
        streams = [Stream(self._sequences[work.request_id], work, self.kv_cache) for work in decodes]
        try:
            add_drafts(
                self._drafter,
                streams,
                room=min(budget.num_tokens, budget.num_logits),
                max_draft_tokens=self.policy.max_draft_tokens,
                cost=self.policy.token_cost * sum(len(work.token_ids) for work in plan),
                has_workers=len(decodes) == len(self._running),
            )
        except BaseException:  # a draft model can run out of memory, as a step can
            self.take_back(plan)
            raise

    def _finish(self, sequence: Sequence, work: Work, result: Result) -> list[Output]:
        length_before = len(sequence.tokens)
        outputs = sequence.finish(work, result)
        computed_end = work.end
        if work.num_draft:
            num_accepted = max(0, len(sequence.tokens) - length_before - 1)
            computed_end -= work.num_draft - num_accepted
            count_draft(self._totals, work.num_draft, num_accepted)
        if not result.failed:
            self.caches.finish(sequence, work, computed_end)
        if outputs and outputs[-1].finish_reason:
            self.remove(work.request_id)
        elif sequence.state is not None and sequence.state.is_lost and not sequence.num_in_flight:
            self._preempt(sequence)
        return outputs
