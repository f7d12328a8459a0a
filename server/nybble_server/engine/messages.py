"""What the engine and its clients exchange."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Literal

import msgspec
from msgspec.structs import replace

from nybble_model.architecture.embedder import Embedder
from nybble_model.progress import Status
from nybble_server.engine.plan import Limits, Memory, Score
from nybble_server.engine.sampling_params import PoolingParams, SamplingParams

FinishReason = Literal["stop", "length", "error"]

MAX_PROMPT_SCORES = 1024  # in one Output


class Request(msgspec.Struct, tag=True, kw_only=True):
    """One sequence to generate or embed. Its prompt is not empty, and with max_tokens it fits the context."""

    id: int
    prompt: list[int]
    params: SamplingParams
    pooling: PoolingParams | None = None  # if it is to be embedded. No step may hold both kinds of request.
    group_id: int | None = None  # sequences with the same one get a single share of the engine. None: its own id
    cache_salt: str | None = None  # only requests with the same salt share cached prefixes
    adapter: str | None = None  # the name of its LoRA adapter
    priority: int = 0  # lower goes first
    queue_timeout_s: float | None = None  # it fails, with no other output, if it has not started by then
    message_starts: list[int] = []  # positions at which a later prompt may part from this one, the likeliest first


class _Sibling(msgspec.Struct, array_like=True):
    id: int
    prompt: list[int] | None  # None: that of the one before
    seed: int
    max_tokens: int
    min_tokens: int
    prompt_logprobs: int | None
    pooling: PoolingParams | None


class Siblings(msgspec.Struct, tag=True):
    """Several sequences of one group, with what they share sent once: the biases, the grammar, a sample's prompt."""

    first: Request
    others: list[_Sibling]

    @staticmethod
    def of(requests: Sequence[Request]) -> "Siblings":
        """Pack requests that differ only in the fields of `_Sibling`. Only the first has a deadline."""
        others = []
        for before, request in itertools.pairwise(requests):
            prompt = None if request.prompt is before.prompt else request.prompt
            params = request.params
            others.append(
                _Sibling(
                    request.id,
                    prompt,
                    params.seed,
                    params.max_tokens,
                    params.min_tokens,
                    params.prompt_logprobs,
                    request.pooling,
                )
            )
        return Siblings(requests[0], others)

    def requests(self) -> Iterator[Request]:
        """Unpack them."""
        request = self.first
        yield request
        for other in self.others:
            params = replace(
                request.params,
                seed=other.seed,
                max_tokens=other.max_tokens,
                min_tokens=other.min_tokens,
                prompt_logprobs=other.prompt_logprobs,
            )
            prompt = other.prompt or request.prompt
            request = replace(
                request, id=other.id, prompt=prompt, params=params, pooling=other.pooling, queue_timeout_s=None
            )
            yield request


class Abort(msgspec.Struct, tag=True):
    """Ends a request early, or several with consecutive ids. They get no further Output."""

    id: int
    count: int = 1


class Failure(msgspec.Struct, frozen=True):
    """Why one request or command ended. The others go on."""

    kind: Literal["queue_timeout", "grammar", "numerics", "model_not_found", "bad_adapter"]
    cause: str
    remedy: str


class LoadAdapter(msgspec.Struct, tag=True, kw_only=True):
    """Loads a LoRA adapter from a path that must stay beneath `root`."""

    id: int
    name: str
    path: str
    root: str
    replaces: bool  # any adapter of that name


class UnloadAdapter(msgspec.Struct, tag=True, kw_only=True):
    """Takes a LoRA adapter's name away. Its open requests go on."""

    id: int
    name: str


class AdapterInfo(msgspec.Struct, frozen=True, kw_only=True):
    """A LoRA adapter that requests can name."""

    name: str
    path: str  # as it was given
    key: str  # a digest of its files
    parent: str | None = None  # what its operator calls its base


class AdapterReply(msgspec.Struct):
    """The outcome of the `LoadAdapter` or `UnloadAdapter` with that id, and the adapters after it."""

    id: int
    failure: Failure | None
    adapters: list[AdapterInfo]


class Output(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A request's next token. One step may give a request several Outputs, in order.

    The last has no token if the request asked for none, failed, or completed its grammar. The scores of a long prompt
    begin before the first token, in Outputs that hold nothing else.
    """

    id: int
    token_id: int | None = None
    score: Score | None = None
    prompt_scores: list[Score] | None = None  # from the second token on
    embedding: bytes | None = None  # float32, in the only Output of a request that pools
    queued_s: float | None = None  # with the first token
    num_cached_tokens: int = 0  # with the first token: prompt tokens that came from the prefix cache
    finish_reason: FinishReason | None = None
    failure: Failure | None = None  # exactly when finish_reason is "error"

    @property
    def has_only_scores(self) -> bool:
        """Whether it is one of those that come before the first token."""
        return self.token_id is None and self.finish_reason is None


class Load(msgspec.Struct, array_like=True):
    """The scheduler's gauges and counters, for the metrics."""

    num_running: int = 0
    num_waiting: int = 0
    kv_usage: float = 0.0  # the share of blocks in use in the fullest pool, not counting those only cached
    num_snapshots: int = 0  # of recurrent state, in the prefix cache
    # Totals since the start:
    num_preemptions: int = 0
    num_queried_tokens: int = 0  # looked up in the prefix cache, not counting recomputation
    num_hit_tokens: int = 0
    num_drafts: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    num_accepted_by_position: tuple[int, ...] = ()  # in the draft


class Starting(msgspec.Struct, tag=True):
    """What the engine is doing before it is ready. It is sent whenever that changes."""

    status: Status


class Located(msgspec.Struct, tag=True):
    """The model's files are on disk, and loading has begun."""

    folder: str
    tokenizer: str | None = None  # its folder, if that is another


class Vocabulary(msgspec.Struct, tag=True):
    """The client's answer to `Located`. Grammars follow the very tokenizer that the client has read."""

    tokenizer_json: str


class Ready(msgspec.Struct, tag=True, kw_only=True):
    """The model is loaded and checked, and the engine takes requests."""

    limits: Limits
    vocab_size: int
    prefix_caching: bool = True
    embedder: Embedder | None = None  # if the model embeds text, and generates none
    adapters: list[AdapterInfo] = []
    labels: dict[str, str]  # the back end and its numeric mode


class Update(msgspec.Struct, tag=True, kw_only=True):
    """Sent after every step and once a second when idle, so that silence means a stuck engine."""

    outputs: list[Output]
    load: Load
    memory: list[Memory] | None
    started: list[int] = []  # requests that have left the queue; they come before `outputs`
    adapter_replies: list[AdapterReply] = []
    num_step_tokens: int = 0  # computed in this step; 0 if there was none


class Failed(msgspec.Struct, tag=True):
    """The engine, or one of its ranks, cannot go on."""

    cause: str
    remedy: str


ToEngine = Request | Siblings | Abort | LoadAdapter | UnloadAdapter
FromEngine = Starting | Located | Ready | Update | Failed
