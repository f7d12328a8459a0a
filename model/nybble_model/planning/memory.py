"""What each device would hold, worked out from sizes alone. `serve`, `inspect` and `quantize --fit` all ask here."""

from collections.abc import Sequence
from dataclasses import dataclass

from nybble_kernels.batch import KV_BLOCK
from nybble_model.architecture.spec import ModelSpec
from nybble_model.errors import NybbleError
from nybble_model.planning.adapters import AdapterRoom, adapter_bytes
from nybble_model.planning.drafting import drafter_bytes, drafter_bytes_per_token
from nybble_model.planning.kv_cache import KVBudget, kv_bytes_per_token, slot_bytes
from nybble_model.planning.sharding import Shard, check_split, make_shard
from nybble_model.planning.sizes import SizedModel
from nybble_model.planning.stages import balance_stages, weight_sizes

_ROUNDING_BYTES_PER_LAYER = 4 << 20  # on a GPU, torch rounds its keys and its values up to 2 MiB each


@dataclass(frozen=True, slots=True, kw_only=True)
class Workload:
    """All but the model that decides how much memory is needed. The defaults are those of `serve` on a GPU."""

    on_gpu: bool = True
    activation_bytes: int = 2
    kv_bytes: int = 2  # of one element of a key or value
    max_model_len: int | None = None  # None: the model's own, or the longest that fits
    max_num_seqs: int = 64
    adapters: AdapterRoom | None = None  # for LoRA
    max_num_batched_tokens: int | None = None
    max_drafts: int = 7  # for a sequence in a step. Recurrent state has room for their inputs.
    drafter: SizedModel | None = None  # a draft model or head

    @property
    def max_tokens_per_step(self) -> int:
        # Past a few hundred tokens a CPU gains no speed, and running streams only wait longer for their step.
        return self.max_num_batched_tokens or max(self.max_num_seqs, 2048 if self.on_gpu else 512)

    @property
    def max_logits_per_step(self) -> int:
        return min(self.max_tokens_per_step, max(self.max_num_seqs, 64))


@dataclass(frozen=True, slots=True, kw_only=True)
class RankMemory:
    """What one rank needs before any KV cache."""

    shard: Shard
    usable_bytes: int
    weights_bytes: int
    working_bytes: int  # of one step
    draft_bytes: int = 0  # of a draft model or head, with its own passes
    adapter_bytes: int = 0

    @property
    def spare_bytes(self) -> int:
        """What is left for the KV cache. It may be negative."""
        return self.usable_bytes - self.weights_bytes - self.working_bytes - self.draft_bytes - self.adapter_bytes


@dataclass(frozen=True, slots=True, kw_only=True)
class MemoryPlan:
    """How a model would lie on its devices."""

    boundaries: list[int]  # of the stages' layers
    ranks: list[RankMemory]
    kv: KVBudget


def plan_memory(model: SizedModel, workload: Workload, tensor_size: int, usable_bytes: Sequence[int]) -> MemoryPlan:
    """`usable_bytes` has an entry for each rank. A lack of room is no error here: ask the plan's `kv`."""
    spec = model.layout.spec
    num_stages = len(usable_bytes) // tensor_size
    check_split(spec, tensor_size, num_stages)
    if workload.max_model_len and workload.max_model_len > spec.max_position_embeddings:
        cause = f"--max-model-len {workload.max_model_len} is more than the model's context."
        raise NybbleError(cause, f"Use {spec.max_position_embeddings} or less.")

    one_stage = [make_shard(spec, tensor_size, [0, spec.num_layers], index) for index in range(tensor_size)]
    sizes = [weight_sizes(model, shard, workload.activation_bytes, on_gpu=workload.on_gpu) for shard in one_stage]
    draft_bytes = [0] * len(usable_bytes)
    draft_bytes[-tensor_size] = _draft_bytes(workload, is_only_rank=len(usable_bytes) == 1)  # the rank that samples
    boundaries = balance_stages(
        sizes, [usable - taken for usable, taken in zip(usable_bytes, draft_bytes, strict=True)]
    )

    ranks = []
    for rank, usable in enumerate(usable_bytes):
        shard = make_shard(spec, tensor_size, boundaries, rank)
        weights_bytes = sizes[shard.rank.index].of(
            shard.layers.start, shard.layers.stop, has_embedding=shard.has_embedding, has_head=shard.has_head
        )
        lora_bytes = 0
        if workload.adapters is not None:
            lora_bytes = adapter_bytes(spec, model.matrices, shard, workload.adapters, workload.activation_bytes)
        working_bytes = _working_bytes(spec, shard, workload)
        ranks.append(
            RankMemory(
                shard=shard,
                usable_bytes=usable,
                weights_bytes=weights_bytes,
                working_bytes=working_bytes,
                draft_bytes=draft_bytes[rank],
                adapter_bytes=lora_bytes,
            )
        )
    kv = kv_budget(spec, workload, tensor_size, boundaries, [rank.spare_bytes for rank in ranks])
    return MemoryPlan(boundaries=boundaries, ranks=ranks, kv=kv)


def kv_budget(
    spec: ModelSpec, workload: Workload, tensor_size: int, boundaries: Sequence[int], room_bytes: Sequence[int]
) -> KVBudget:
    """The budget of ranks that have `room_bytes` each for their KV caches."""
    block_bytes = []
    own_slot_bytes = []
    for rank in range(len(room_bytes)):
        shard = make_shard(spec, tensor_size, boundaries, rank)
        block_bytes.append([KV_BLOCK * nbytes for nbytes in kv_bytes_per_token(spec, shard, workload.kv_bytes)])
        own_slot_bytes.append(slot_bytes(spec, shard, workload.max_drafts))
    if workload.drafter is not None:
        block_bytes[-tensor_size][0] += KV_BLOCK * drafter_bytes_per_token(workload.drafter, workload.kv_bytes)
    num_stages = len(boundaries) - 1
    return KVBudget(
        groups=spec.cache_groups,
        block_bytes=block_bytes,
        room_bytes=room_bytes,
        num_tokens_in_flight=num_stages * workload.max_tokens_per_step,
        slot_bytes=own_slot_bytes,
    )


def _draft_bytes(workload: Workload, *, is_only_rank: bool) -> int:
    if workload.drafter is None:
        return 0
    spec = workload.drafter.layout.spec
    nbytes = drafter_bytes(
        workload.drafter, workload.activation_bytes, on_gpu=workload.on_gpu, is_only_rank=is_only_rank
    )
    return nbytes + _working_bytes(spec, Shard.whole(spec), workload)


def _working_bytes(spec: ModelSpec, shard: Shard, workload: Workload) -> int:
    """One layer's activations with their temporaries, and the logits with the sampler's copies.

    It is an estimate for planning. A server on a GPU measures what it needs before it sizes its KV cache.
    """
    inner_width = 0  # the most channels that the rank has between a sublayer's matrices, outside experts
    token_width = 0
    for site in spec.sites():
        if site.input_split is None:
            continue
        width = len(site.input_split.cut(shard.rank.size, shard.rank.index))
        if site.top_k is None:
            inner_width = max(inner_width, width)
            token_width = max(token_width, 6 * width + site.scratch_width * width // site.num_inputs)
        else:  # each of a token's experts has its own channels, and its own output until they are combined
            token_width = max(token_width, site.top_k * (6 * width + 2 * spec.hidden_size))
    if spec.layer_embedding is not None:  # its two parts and their sum, or the copies that pass between stages
        token_width += 4 * spec.layer_embedding.total_width
    token_bytes = workload.activation_bytes * (token_width + 12 * spec.hidden_size)
    nbytes = workload.max_tokens_per_step * token_bytes
    if shard.has_head:
        logit_bytes = 28 if workload.on_gpu else 12
        nbytes += workload.max_logits_per_step * spec.vocab_size * logit_bytes
    if workload.on_gpu:
        decoded_bytes = workload.activation_bytes * 2 * inner_width * spec.hidden_size  # gate and up, for cuBLAS
        nbytes += decoded_bytes + len(shard.layers) * _ROUNDING_BYTES_PER_LAYER
    return nbytes
