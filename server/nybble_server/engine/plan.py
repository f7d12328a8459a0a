"""What the engine and its workers exchange. All of it is plain data."""

from concurrent.futures import Future
from typing import Protocol

import msgspec

from nybble_server.engine.params import SamplingParams


class Limits(msgspec.Struct, frozen=True, kw_only=True):
    """What the workers have room for."""

    max_model_len: int
    max_num_seqs: int
    max_tokens_per_step: int
    max_logits_per_step: int
    num_blocks: int
    block_size: int


class Work(msgspec.Struct, kw_only=True):
    """One sequence's share of a step: compute tokens[start:end].

    Logits are wanted at the positions from `logits_from` to `end`. Each scores the token after it. The
    last token has none after it, so its logits draw a new one. The lists belong to the scheduler, which
    leaves them alone until it has the result.
    """

    request_id: int
    tokens: list[int]
    num_prompt_tokens: int
    start: int
    end: int
    logits_from: int
    blocks: list[int]
    params: SamplingParams

    @property
    def draws(self) -> bool:
        return self.end == len(self.tokens)


Plan = list[Work]


class Score(msgspec.Struct, frozen=True, array_like=True):
    """Log-probabilities before temperature, penalties and filters."""

    logprob: float
    alternatives: list[tuple[int, float]]  # the likeliest tokens, best first


class Result(msgspec.Struct, kw_only=True):
    """The outcome of one Work."""

    token_id: int | None = None
    scores: list[Score] = []  # one for each position with logits, if the request asked for them
    failed: bool = False  # its logits were not finite


class Memory(msgspec.Struct, frozen=True, kw_only=True):
    rank: int
    device: str
    weights_bytes: int
    kv_bytes: int
    other_bytes: int
    peak_bytes: int


class Workers(Protocol):
    """One worker or many."""

    @property
    def limits(self) -> Limits: ...

    def submit(self, plan: Plan) -> Future[list[Result]]: ...

    def memory(self) -> list[Memory]: ...
