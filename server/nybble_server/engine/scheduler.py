"""Decides what each step computes.

There are no prefill and decode modes. Oldest first, each sequence gets as many of its uncomputed tokens
as the step's budget allows. Only the youngest can be cut short, so a long prompt is computed in chunks
while every stream before it still gets its token.
"""

import math
from collections import deque
from dataclasses import dataclass, field

from nybble_server.engine.blocks import BlockPool
from nybble_server.engine.messages import Failure, FinishReason, Load, Output, Request
from nybble_server.engine.plan import Limits, Plan, Result, Score, Work

_NOT_FINITE = Failure(
    "numerics", "The model's output was not finite for this request.", "On a GPU, try --dtype bfloat16."
)


@dataclass(slots=True, eq=False)
class _Sequence:
    request: Request
    tokens: list[int]
    arrived_s: float
    started_s: float | None = None
    num_computed: int = 0
    num_in_flight: int = 0  # plans
    blocks: list[int] = field(default_factory=list)
    prompt_scores: list[Score] = field(default_factory=list)

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    def take(self, max_tokens: int, max_logits: int) -> Work:
        """The next uncomputed tokens, which from now on count as computed."""
        params, start = self.request.params, self.num_computed
        scoring = params.score_prompt and self.num_generated == 0
        logits_from = max(start, len(self.prompt_scores) if scoring else len(self.tokens) - 1)
        end = self.num_computed = min(len(self.tokens), start + max_tokens, logits_from + max_logits)
        self.num_in_flight += 1
        draws = end == len(self.tokens)
        return Work(
            request_id=self.request.id,
            token_ids=self.tokens[start:end],
            start=start,
            num_logits=max(0, end - logits_from),
            next_token_id=None if draws else self.tokens[end],
            blocks=self.blocks,
            params=params,
            num_prompt_tokens=len(self.request.prompt),
            history=self.tokens if draws and params.has_penalties else [],
        )


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._pool = BlockPool(limits.num_blocks, limits.block_size)
        self._sequences: dict[int, _Sequence] = {}
        self._waiting: deque[_Sequence] = deque()
        self._running: list[_Sequence] = []
        self._num_preemptions = 0
        self.started: list[int] = []

    @property
    def is_idle(self) -> bool:
        return not self._sequences

    @property
    def load(self) -> Load:
        return Load(len(self._running), len(self._waiting), self._pool.num_used, self._num_preemptions)

    def add(self, request: Request, now_s: float) -> None:
        # One full context always fits in the pool, so no accepted request can block the queue for ever.
        assert 0 < len(request.prompt) <= self._limits.max_model_len - request.params.max_tokens
        self._sequences[request.id] = sequence = _Sequence(request, list(request.prompt), now_s)
        self._waiting.append(sequence)

    def remove(self, request_id: int) -> None:
        """Does nothing if the request has already ended.

        Its blocks are free at once, even if a plan in flight writes them: their next owner's plan runs later.
        """
        if sequence := self._sequences.pop(request_id, None):
            (self._running if sequence.blocks else self._waiting).remove(sequence)
            self._pool.release(sequence.blocks)

    def plan(self, now_s: float) -> Plan:
        """May be called again before earlier plans have come back through `update`, in their order."""
        limits = self._limits
        plan: Plan = []
        tokens_left, logits_left = limits.max_tokens_per_step, limits.max_logits_per_step
        # Sequences are spread over as many plans as can be in flight, so that every pipeline stage has work.
        max_seqs = math.ceil(min(len(self._sequences), limits.max_num_seqs) / limits.max_plans_in_flight)
        index = 0
        while (
            tokens_left and logits_left and len(plan) < max_seqs and (index < len(self._running) or self._admit(now_s))
        ):
            sequence = self._running[index]
            if not self._pool.grow(sequence.blocks, len(sequence.tokens)):
                if self._running[-1].num_in_flight:
                    break
                self._preempt_youngest()
                continue
            index += 1
            if sequence.num_computed < len(sequence.tokens):  # otherwise its next token is being drawn
                plan.append(work := sequence.take(tokens_left, logits_left))
                tokens_left -= len(work.token_ids)
                logits_left -= work.num_logits
        return plan

    def expire(self, now_s: float) -> list[Output]:
        late = [
            s.request.id
            for s in self._waiting
            if s.started_s is None
            and s.request.queue_timeout_s is not None
            and now_s - s.arrived_s > s.request.queue_timeout_s
        ]
        for request_id in late:
            self.remove(request_id)
        failure = Failure("queue_timeout", "The request waited too long in the queue.", "Try again later.")
        return [Output(id=request_id, finish_reason="error", failure=failure) for request_id in late]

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
            sequence.num_in_flight -= 1
            if result.failed:
                output = Output(id=work.request_id, finish_reason="error", failure=_NOT_FINITE)
            elif work.draws:
                output = self._extend(sequence, result)
            else:
                sequence.prompt_scores += result.scores
                continue
            outputs.append(output)
            if output.finish_reason:
                self.remove(output.id)
        return outputs

    def _admit(self, now_s: float) -> bool:
        """A sequence starts only with blocks for all its tokens, or it would soon be preempted."""
        if not self._waiting or len(self._running) >= self._limits.max_num_seqs:
            return False
        sequence = self._waiting[0]
        if not self._pool.grow(sequence.blocks, len(sequence.tokens)):
            return False
        self._running.append(self._waiting.popleft())
        if sequence.started_s is None:
            sequence.started_s = now_s
            self.started.append(sequence.request.id)
        return True

    def _preempt_youngest(self) -> None:
        sequence = self._running.pop()
        self._pool.release(sequence.blocks)
        sequence.num_computed = 0
        self._waiting.appendleft(sequence)
        self._num_preemptions += 1

    def _extend(self, sequence: _Sequence, result: Result) -> Output:
        params, output = sequence.request.params, Output(id=sequence.request.id)
        if sequence.num_generated == 0:
            assert sequence.started_s is not None
            output.queued_s = sequence.started_s - sequence.arrived_s
            if params.score_prompt:
                output.prompt_scores = sequence.prompt_scores + result.scores[:-1]
        if params.max_tokens > 0:
            assert result.token_id is not None
            sequence.tokens.append(result.token_id)
            output.token_id, output.score = result.token_id, result.scores[-1] if result.scores else None
        output.finish_reason = _finish_reason(sequence, output.token_id)
        return output


def _finish_reason(sequence: _Sequence, token_id: int | None) -> FinishReason | None:
    if token_id in sequence.request.params.stop_token_ids:
        return "stop"
    return "length" if sequence.num_generated >= sequence.request.params.max_tokens else None
