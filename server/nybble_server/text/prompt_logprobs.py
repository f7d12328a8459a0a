"""The log-probabilities of a prompt's own tokens, in the shape of vLLM's `prompt_logprobs`."""

from dataclasses import dataclass

from nybble_model.text.tokenizer import Tokenizer
from nybble_server.engine.plan import Score


@dataclass(slots=True)
class Logprob:
    """One token's log-probability at a position of the prompt. The likeliest token there has rank 1."""

    logprob: float
    rank: int
    decoded_token: str


PositionLogprobs = dict[int, Logprob] | None  # by token id. The first position has None, as nothing predicts it.


def position_logprobs(token_id: int, score: Score | None, tokenizer: Tokenizer) -> PositionLogprobs:
    """The prompt's own token, followed by the score's alternatives. It is listed once, even if it is among them."""
    if score is None:
        return None
    entries = {token_id: (score.logprob, score.rank)}
    for rank, (alternative_id, logprob) in enumerate(score.alternatives, 1):
        entries[alternative_id] = (logprob, rank)
    return {
        id_: Logprob(logprob, rank, tokenizer.token_bytes(id_).decode(errors="replace"))
        for id_, (logprob, rank) in entries.items()
    }
