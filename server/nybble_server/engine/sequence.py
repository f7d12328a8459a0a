"""One request's progress: which of its tokens are computed, and what its caller is told."""

from dataclasses import dataclass, field

from nybble_server.engine.block_pool import PrefixKeys
from nybble_server.engine.grammar_matcher import GrammarMatcher
from nybble_server.engine.messages import Failure, Output, Request
from nybble_server.engine.plan import Result, Score, Work

_NOT_FINITE = Failure(
    "numerics", "The model's output was not finite for this request.", "On a GPU, try --dtype bfloat16."
)


@dataclass(slots=True, eq=False)
class Sequence:
    request: Request
    tokens: list[int]
    keys: PrefixKeys
    order: tuple[int, int]  # priority, then arrival; the least goes first
    arrived_s: float
    started_s: float | None = None
    guide: GrammarMatcher | None = None
    num_computed: int = 0  # those in flight too
    num_in_flight: int = 0  # plans
    num_cached_tokens: int = 0  # at its first start
    blocks: list[int] = field(default_factory=list)
    prompt_scores: list[Score] = field(default_factory=list)

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def is_scoring(self) -> bool:
        return self.request.params.score_prompt and self.num_generated == 0

    def take(self, max_tokens: int, max_logits: int) -> Work:
        """The next uncomputed tokens, which from now on count as computed."""
        params, start, length = self.request.params, self.num_computed, len(self.tokens)
        logits_from = max(start, len(self.prompt_scores) if self.is_scoring else length - 1)
        end = self.num_computed = min(length, start + max_tokens, logits_from + max_logits)
        self.num_in_flight += 1
        draws = end == length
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
            masks=[self.guide.mask] if draws and self.guide and self.guide.mask else [],
        )

    def add_draft(self, work: Work, draft: list[int]) -> int:
        """Adds to the work that `take` has just given as much of the draft as the grammar allows."""
        if self.guide:
            work.masks += self.guide.look_ahead(draft)
            draft = draft[: len(work.masks) - 1]
        work.token_ids += draft
        work.num_logits += len(draft)
        work.num_draft = len(draft)
        return len(draft)

    def finish(self, work: Work, result: Result) -> list[Output]:
        """Takes in the result. If the sequence has ended, the last Output has a reason."""
        self.num_in_flight -= 1
        num_scored = work.num_logits - work.num_draws
        self.prompt_scores += result.scores[:num_scored]
        is_first, outputs = self.num_generated == 0, []
        for index, token_id in enumerate(result.token_ids):
            outputs += self._extend(token_id, result.scores[num_scored + index] if result.scores else None)
            if outputs[-1].finish_reason:
                break
        else:
            if result.failed:
                outputs.append(self.fail(_NOT_FINITE))
        if result.token_ids:
            self.num_computed = len(self.tokens) - 1
            if is_first:
                assert self.started_s is not None
                outputs[0].queued_s = self.started_s - self.arrived_s
                outputs[0].num_cached_tokens = self.num_cached_tokens
                outputs[0].prompt_scores = self.prompt_scores if self.request.params.score_prompt else None
        return outputs

    def fail(self, failure: Failure) -> Output:
        return Output(id=self.request.id, finish_reason="error", failure=failure)

    def _extend(self, token_id: int, score: Score | None) -> list[Output]:
        params, guide = self.request.params, self.guide
        if params.max_tokens == 0:
            return [Output(id=self.request.id, finish_reason="length")]
        if guide and guide.mask is None:  # it matches only the empty text
            return [Output(id=self.request.id, finish_reason="stop")]
        self.tokens.append(token_id)
        output = Output(id=self.request.id, token_id=token_id, score=score)
        if token_id in params.stop_token_ids:
            output.finish_reason = "stop"
            return [output]
        if guide:
            guide.advance(token_id)
            if guide.mask is None:
                ending = self.fail(guide.failure) if guide.failure else Output(id=output.id, finish_reason="stop")
                return [output, ending]
        if self.num_generated >= params.max_tokens:
            output.finish_reason = "length"
        return [output]
