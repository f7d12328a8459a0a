"""How one sequence is generated, or embedded."""

import msgspec

from nybble_model.errors import NybbleError

MAX_LOGPROBS = 20


class RequestError(NybbleError):
    """A request that cannot be served. `param` names the field at fault."""

    def __init__(self, cause: str, remedy: str, param: str | None = None) -> None:
        super().__init__(cause, remedy)
        self.param = param


def check_between(name: str, value: float, low: float, high: float) -> None:
    """Refuse a request whose field `name` is out of range."""
    if not low <= value <= high:  # also refuses NaN
        raise RequestError(f"{name} cannot be {value}.", f"Use a value from {low} to {high}.", name)


class SamplingParams(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a sequence's tokens are drawn, and when it ends. The names are those of vLLM."""

    max_tokens: int = 16
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0 and -1 are off
    min_p: float = 0.0
    seed: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    bad_words_ids: list[list[int]] = []  # runs of two or more tokens that are never completed
    stop_token_ids: list[int] = []  # the model's end tokens among them, unless they are to be ignored
    logprobs: int | None = None  # how many alternatives to report with each token's log-probability
    prompt_logprobs: int | None = None  # the same for each token of the prompt
    grammar: str | None = None  # llguidance's Lark, or GBNF; the answer matches it, and ends when it is complete

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    def __post_init__(self) -> None:
        check_between("min_tokens", self.min_tokens, 0, self.max_tokens)
        check_between("temperature", self.temperature, 0, 2)
        check_between("top_p", self.top_p, 0, 1)
        check_between("top_k", self.top_k, -1, 2**31 - 1)
        check_between("min_p", self.min_p, 0, 1)
        check_between("presence_penalty", self.presence_penalty, -2, 2)
        check_between("frequency_penalty", self.frequency_penalty, -2, 2)
        check_between("repetition_penalty", self.repetition_penalty, 0.001, 1000)
        check_between("logprobs", self.logprobs or 0, 0, MAX_LOGPROBS)
        check_between("prompt_logprobs", self.prompt_logprobs or 0, 0, MAX_LOGPROBS)


class PoolingParams(msgspec.Struct, frozen=True, kw_only=True, array_like=True):
    """How a sequence that draws no tokens becomes an embedding."""

    start: int  # the first position that is pooled. Only those before it may come from the prefix cache.
    normalize: bool
    dimensions: int | None = None  # None: all
