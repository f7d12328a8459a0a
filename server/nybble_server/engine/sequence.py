"""One request's progress: which of its tokens are computed, and what its caller is told."""

from dataclasses import dataclass, field

import msgspec

from nybble_server.engine import penalties
from nybble_server.engine.bad_words import BadWords
from nybble_server.engine.block_pool import PrefixKeys
from nybble_server.engine.grammar_matcher import GrammarMatcher
from nybble_server.engine.kv_cache import BlockTables
from nybble_server.engine.messages import MAX_PROMPT_SCORES, Failure, Output, Request
from nybble_server.engine.plan import Result, Score, Work
from nybble_server.engine.recurrent_state import SequenceState
from nybble_server.engine.sampling_params import SamplingParams

_NOT_FINITE = Failure(
    "numerics", "The model's output was not finite for this request.", "On a GPU, try --dtype bfloat16."
)


@dataclass(slots=True, eq=False)
class Sequence:
    """A request in the scheduler, with its prompt and the tokens generated so far."""

    request: Request
    tokens: list[int]  # until it begins, the request's own list, which its other samples share
    keys: PrefixKeys
    order: tuple[int, int]  # priority, then arrival; the least goes first
    arrived_s: float
    adapter_key: str | None = None  # of its LoRA adapter
    adapter_slot: int = 0  # from 1, once it has one
    started_s: float | None = None
    grammar: GrammarMatcher | None = None
    num_computed: int = 0  # tokens, those in flight too
    num_in_flight: int = 0  # plans
    num_cached_tokens: int = 0  # at its first start
    num_expected_cached: int | None = None  # while it waits; looked up once
    tables: BlockTables | None = None  # only while it runs
    state: SequenceState | None = None  # likewise, if the model has recurrent state
    _pooled: bytes = b""  # of its chunks so far, if it is to be embedded
    _num_prompt_scores: int = 0
    _unsent_scores: list[Score] = field(default_factory=list)
    # Set when it begins:
    _step_params: SamplingParams = field(init=False)
    _stop_token_ids: frozenset[int] = frozenset()
    _penalties: bytes | None = None
    _bad_words: BadWords | None = None
    _early_bans: bytes = b""

    @property
    def group_id(self) -> int:
        """The same for all sequences of one caller's request."""
        return self.request.id if self.request.group_id is None else self.request.group_id

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def is_scoring(self) -> bool:
        """Whether it still needs logits at every position of its prompt."""
        return self.request.params.prompt_logprobs is not None and self.num_generated == 0

    @property
    def reusable_tokens(self) -> list[int]:
        """Its tokens up to the first whose output it needs. The prefix cache may spare it all but the last of them."""
        pooling = self.request.pooling
        return self.tokens if pooling is None else self.tokens[: pooling.start + 1]

    @property
    def awaits_pool(self) -> bool:
        """Whether its next chunk must wait for one in flight, to whose pool it adds."""
        pooling = self.request.pooling
        return pooling is not None and self.num_in_flight > 0 and self.num_computed > pooling.start

    @property
    def can_decode(self) -> bool:
        """Whether all that is left to compute is the token that it generated last."""
        return self.num_computed == len(self.tokens) - 1 and self.num_generated > 0

    @property
    def needs_prefill(self) -> bool:
        """Whether it has prompt tokens to compute, or generated ones to recompute after a preemption."""
        return self.num_computed < len(self.tokens) and not self.can_decode

    def begin(self, now_s: float) -> None:
        """Set up what it needs to run, when it first leaves the queue."""
        params = self.request.params
        self.started_s = now_s
        self.num_cached_tokens = self.num_computed
        self.tokens = list(self.tokens)
        # These would go to every rank in every step.
        self._step_params = msgspec.structs.replace(
            params, grammar=None, logit_bias={}, bad_words_ids=[], stop_token_ids=[]
        )
        self._stop_token_ids = frozenset(params.stop_token_ids)
        if params.bad_words_ids:
            self._bad_words = BadWords(params.bad_words_ids)
        if params.has_penalties or params.logit_bias or params.bad_words_ids:
            self._penalties = penalties.initial_table(self.tokens, params)
        if params.min_tokens:
            self._early_bans = penalties.banning_table(self._stop_token_ids)

    def take(self, max_tokens: int, max_logits: int) -> Work:
        """The next uncomputed tokens, which from now on count as computed."""
        assert self.tables is not None
        start = self.num_computed
        length = len(self.tokens)
        first_logit = max(start, self._num_prompt_scores if self.is_scoring else length - 1)
        if self.request.pooling is not None:
            first_logit = length
        end = min(length, start + max_tokens, first_logit + max_logits)
        self.num_computed = end
        self.num_in_flight += 1
        draws = end == length
        return Work(
            request_id=self.request.id,
            token_ids=self.tokens[start:end],
            start=start,
            num_logits=max(0, end - first_logit),
            next_token_id=None if draws else self.tokens[end],
            block_tables=self.tables.blocks,
            params=self._step_params,
            adapter_key=self.adapter_key,
            adapter_slot=self.adapter_slot,
            num_prompt_tokens=len(self.request.prompt),
            penalties=[self._without_bad_words(self._penalties, [])] if draws and self._penalties is not None else [],
            early_bans=self._early_bans if draws and self.num_generated < self._step_params.min_tokens else b"",
            masks=[self.grammar.mask] if draws and self.grammar and self.grammar.mask else [],
            pooling=self.request.pooling,
            pooled=self._pooled,
        )

    def add_draft(self, work: Work, draft: list[int]) -> int:
        """Add as much of the draft as the grammar allows to the work that `take` has just given, and count it."""
        if self.grammar:
            work.masks += self.grammar.look_ahead(draft)
            draft = draft[: len(work.masks) - 1]
        if work.penalties and self._penalties is not None:
            table = self._penalties
            for num_drafted, token_id in enumerate(draft, start=1):
                table = penalties.table_after(table, token_id, self.request.params)
                work.penalties.append(self._without_bad_words(table, draft[:num_drafted]))
        work.token_ids += draft
        work.num_logits += len(draft)
        work.num_draft = len(draft)
        return len(draft)

    def finish(self, work: Work, result: Result) -> list[Output]:
        """Take in the result of a work. If the sequence has ended, the last Output has a finish reason."""
        self.num_in_flight -= 1
        if work.pooling is not None:
            return self._finish_pooling(work, result)
        num_scored = work.num_scored
        earlier = self._add_prompt_scores(result.scores[:num_scored]) if num_scored else []
        is_first = self.num_generated == 0

        outputs: list[Output] = []
        has_ended = False
        for index, token_id in enumerate(result.token_ids):
            score = result.scores[num_scored + index] if self.request.params.logprobs is not None else None
            outputs += self._extend(token_id, score)
            has_ended = outputs[-1].finish_reason is not None
            if has_ended:
                break
        if result.failed and not has_ended:
            outputs.append(self.fail(_NOT_FINITE))

        if result.token_ids:
            self.num_computed = len(self.tokens) - 1
            if is_first:
                self._describe_prompt(outputs[0])
        return earlier + outputs

    def fail(self, failure: Failure) -> Output:
        """The Output that ends it with an error."""
        return Output(id=self.request.id, finish_reason="error", failure=failure)

    def _finish_pooling(self, work: Work, result: Result) -> list[Output]:
        if result.failed:
            return [self.fail(_NOT_FINITE)]
        if work.end < len(self.tokens):
            self._pooled = result.pooled
            return []
        output = Output(id=self.request.id, embedding=result.pooled, finish_reason="stop")
        self._describe_prompt(output)
        return [output]

    def _without_bad_words(self, table: bytes, draft: list[int]) -> bytes:
        """The table of penalties for the token that follows the sequence and then `draft`."""
        if self._bad_words is None:
            return table
        return penalties.table_without(table, self._bad_words.banned_after(self.tokens, draft))

    def _add_prompt_scores(self, scores: list[Score]) -> list[Output]:
        """Keep scores for the first token's Output, and send ahead what would make that one too large."""
        self._num_prompt_scores += len(scores)
        self._unsent_scores += scores
        outputs = []
        while len(self._unsent_scores) > MAX_PROMPT_SCORES:
            outputs.append(Output(id=self.request.id, prompt_scores=self._unsent_scores[:MAX_PROMPT_SCORES]))
            del self._unsent_scores[:MAX_PROMPT_SCORES]
        return outputs

    def _describe_prompt(self, first: Output) -> None:
        assert self.started_s is not None
        first.queued_s = self.started_s - self.arrived_s
        first.num_cached_tokens = self.num_cached_tokens
        if self.request.params.prompt_logprobs is not None:
            first.prompt_scores = self._unsent_scores
            self._unsent_scores = []

    def _extend(self, token_id: int, score: Score | None) -> list[Output]:
        params = self.request.params
        grammar = self.grammar
        if params.max_tokens == 0:
            return [Output(id=self.request.id, finish_reason="length")]
        if grammar and grammar.mask is None:  # it matches only the empty text
            return [Output(id=self.request.id, finish_reason="stop")]
        self.tokens.append(token_id)
        output = Output(id=self.request.id, token_id=token_id, score=score)
        if self._penalties is not None:
            self._penalties = penalties.table_after(self._penalties, token_id, params)
        if token_id in self._stop_token_ids:
            output.finish_reason = "stop"
            return [output]
        if grammar:
            grammar.advance(token_id)
            if grammar.failure:
                return [output, self.fail(grammar.failure)]
            if grammar.mask is None:
                return [output, Output(id=output.id, finish_reason="stop")]
        if self.num_generated >= params.max_tokens:
            output.finish_reason = "length"
        return [output]
