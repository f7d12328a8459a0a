"""What the engine and its workers exchange. All of it is plain data."""

from typing import Protocol

import msgspec

from nybble_model.adapters.files import AdapterFiles
from nybble_model.architecture.embedder import Embedder
from nybble_server.engine.sampling_params import PoolingParams, SamplingParams


class PoolSize(msgspec.Struct, frozen=True):
    """The blocks of KV cache that one cache group has."""

    num_blocks: int
    window: int | None = None  # the positions that its layers attend to; None for all


class StateSlots(msgspec.Struct, frozen=True, kw_only=True):
    """The slots of recurrent state. Each holds one sequence's state in every layer."""

    num_running: int  # for sequences that run
    num_snapshots: int  # for the prefix cache
    max_drafts: int  # the draft tokens whose inputs a slot can save

    @property
    def num_slots(self) -> int:
        return self.num_running + self.num_snapshots


class Limits(msgspec.Struct, frozen=True, kw_only=True):
    """What the workers have room for."""

    max_model_len: int
    max_num_seqs: int
    max_tokens_per_step: int
    max_logits_per_step: int
    pools: list[PoolSize]  # one for each cache group, the widest window first
    block_size: int
    max_loras: int = 0  # slots for LoRA adapters
    max_lora_rank: int = 0
    max_plans_in_flight: int = 1  # one for each pipeline stage
    states: StateSlots | None = None  # if the model has recurrent state

    @property
    def max_running(self) -> int:
        """The sequences that can run at once."""
        return self.max_num_seqs if self.states is None else min(self.max_num_seqs, self.states.num_running)

    @property
    def num_blocks(self) -> int:
        """The size of the KV cache in one figure: that of the pool whose layers see furthest."""
        return self.pools[0].num_blocks


class WeightMapping(msgspec.Struct, frozen=True, kw_only=True):
    """Has the ranks map their weights from the weight cache."""

    pages_experts: bool  # whether memory lacks the room for some experts
    most_bytes: int  # that the cache may hold
    planned_bytes: list[int]  # of each rank's weights


class Placement(msgspec.Struct, tag=True, frozen=True, kw_only=True):
    """How a model is split over the ranks, and what they then have room for."""

    tensor_size: int
    boundaries: list[int]  # of the stages' layers
    limits: Limits
    embedder: Embedder | None = None  # if they are to pool
    mapping: WeightMapping | None = None


class StateMove(msgspec.Struct, frozen=True, array_like=True):
    """The slots between which a work takes its sequence's recurrent state. `StateTable` has the rules."""

    source: int | None  # None: it starts from zeros
    slot: int
    num_accepted: int = 0  # of the draft tokens saved in the source


class Work(msgspec.Struct, kw_only=True, array_like=True):
    """One sequence's share of a step: compute `token_ids` at the positions from `start` on.

    Logits are wanted at the last `num_logits` of them. Each scores the token after it. If there is none
    after the last, its logits draw a new one. The last `num_draft` are draft tokens: the logits before each
    draw too, and the drawing ends at the first token that differs from the draft.
    """

    request_id: int
    token_ids: list[int]
    start: int
    num_logits: int
    next_token_id: int | None
    block_tables: list[list[int]]  # one for each cache group
    params: SamplingParams  # without the biases, the stop tokens and the grammar
    num_prompt_tokens: int
    penalties: list[bytes] = []  # a table of penalties.py for each draw, if it has penalties or biases
    early_bans: bytes = b""  # a table of the stop tokens, for the draws before `min_tokens`
    masks: list[bytes] = []  # a grammar's, one for each draw
    adapter_key: str | None = None  # of its LoRA adapter, which the workers hold
    adapter_slot: int = 0  # in which that is to be, from 1
    num_draft: int = 0
    state: StateMove | None = None  # if the model has recurrent state
    pooling: PoolingParams | None = None  # with which it wants no logits
    pooled: bytes = b""  # what the Result of its chunk before had

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)

    @property
    def num_draws(self) -> int:
        return 1 + self.num_draft if self.next_token_id is None and self.pooling is None else 0

    @property
    def num_scored(self) -> int:
        """The rows of logits that score tokens of the prompt. They come before those that draw."""
        return self.num_logits - self.num_draws

    @property
    def draft(self) -> list[int]:
        return self.token_ids[len(self.token_ids) - self.num_draft :]


Plan = list[Work]


class Score(msgspec.Struct, frozen=True, array_like=True):
    """Log-probabilities before temperature, penalties and filters."""

    logprob: float
    alternatives: list[tuple[int, float]]  # the likeliest tokens, best first
    rank: int  # the number of tokens that are at least as likely, so 1 for the likeliest


class Result(msgspec.Struct, kw_only=True):
    """The outcome of one Work."""

    token_ids: list[int] = []  # those drawn
    scores: list[Score] = []  # of the scored tokens and then the drawn ones, if `logprobs` asks for those
    pooled: bytes = b""  # of a work that pools: the pool so far, or after the last chunk the embedding in float32
    failed: bool = False  # the logits after those, or the embedding, were not finite


class Numerics(msgspec.Struct, frozen=True, kw_only=True):
    """The back end and the precision in which a worker computes."""

    backend: str
    hardware: str
    on_gpu: bool
    activations: str  # "int8" if packed layers round their inputs, otherwise the type of the activations
    activation_bytes: int
    kv_dtype: str
    kv_bytes: int
    has_decode_graphs: bool = False  # whether decode steps take another path than prompts
    maps_weights: bool = False  # whether it can use the weight cache
    token_errors: list[float] | None = None  # as in `RoundingReport`, once there is one
    is_checked: bool = False  # whether the model has passed the start-up checks before, in just this way


class RoundingReport(msgspec.Struct, frozen=True, kw_only=True):
    """What rounding costs a model on a CPU, as measured at start-up, and what is done about it."""

    spared: list[str] = []  # the modules that take their inputs in float32, worst first
    cache_kl: float = 0.0  # the KL divergence that the KV cache's planned type causes, if it had to be looked into
    widens_cache: bool = False  # to float32
    token_errors: list[float]  # that remain in the log-probabilities of the text, which is the probe if there is one
    is_recalled: bool = False  # from an earlier start, at which all the other checks passed too


class MappedMemory(msgspec.Struct, frozen=True, kw_only=True):
    """The weights that a rank maps from the weight cache."""

    nbytes: int
    resident_bytes: int
    read_bytes: int | None  # of experts since the start, if they do not all fit


class Memory(msgspec.Struct, frozen=True, kw_only=True):
    """What one rank's device holds."""

    rank: int
    device: str
    weights_bytes: int  # that are resident
    mapped: MappedMemory | None = None
    adapter_bytes: int = 0
    kv_bytes: int
    state_bytes: int = 0  # recurrent state, snapshots included
    draft_bytes: int = 0  # a draft model or head, with its caches
    other_bytes: int
    peak_bytes: int

    @property
    def all_weights_bytes(self) -> int:
        """With those that are only on disk."""
        return self.weights_bytes + (0 if self.mapped is None else self.mapped.nbytes - self.mapped.resident_bytes)


class Pending(Protocol):
    """A plan that has been submitted, such as a Future."""

    def result(self) -> list[Result]:
        """The result of each of its works. Waits until it has run."""


class Workers(Protocol):
    """The ranks that run plans: one in this process, or many in their own."""

    @property
    def limits(self) -> Limits: ...

    def submit(self, plan: Plan) -> Pending:
        """Start a step. Plans run in the order in which they were submitted, and are read before this returns."""

    def draft(self, plan: Plan) -> list[Result]:
        """Run a pass of the draft model or head, and wait for it. Each work draws one token or none."""

    def memory(self) -> list[Memory]:
        """Each rank's memory. Like a plan's result, it raises NybbleError once a worker has failed."""

    def record_checks(self) -> None:
        """Have ranks that map their weights note that all start-up checks have passed."""

    def add_adapter(self, files: AdapterFiles) -> None:
        """Let later plans name a LoRA adapter, which has been checked against the model, by its key."""

    def drop_adapter(self, key: str) -> None:
        """Free an adapter once the plans so far have run."""

    def close(self) -> None:
        """Stop the ranks."""
