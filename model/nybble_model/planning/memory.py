"""What each device would hold, worked out from sizes alone. `serve`, `inspect` and `quantize --fit` all ask here."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from nybble_kernels.batch import KV_BLOCK
from nybble_kernels.packing import round_up
from nybble_model.architecture.spec import ModelSpec
from nybble_model.errors import NybbleError
from nybble_model.planning.sharding import Shard, check_split, make_shard
from nybble_model.planning.sizes import SizedModel
from nybble_model.planning.stages import balance_stages, weight_sizes

_DRIVER_BYTES = 500_000_000  # an allowance for what CUDA itself takes on a GPU; a server measures it
_MOST_DEVICES = 1024


@dataclass(frozen=True, slots=True, kw_only=True)
class Workload:
    """All but the model that decides how much memory is needed. The defaults are those of `serve` on a GPU."""

    on_gpu: bool = True
    activation_bytes: int = 2
    kv_bytes: int = 2  # of one element of a key or value
    max_model_len: int | None = None  # None: the model's own, or the longest that fits
    max_num_seqs: int = 64
    max_num_batched_tokens: int | None = None

    @property
    def max_tokens_per_step(self) -> int:
        # Past a few hundred tokens a CPU gains no speed, and running streams only wait longer for their step.
        return self.max_num_batched_tokens or max(self.max_num_seqs, 2048 if self.on_gpu else 512)

    @property
    def max_logits_per_step(self) -> int:
        return min(self.max_tokens_per_step, max(self.max_num_seqs, 64))


@dataclass(frozen=True, slots=True, kw_only=True)
class RankMemory:
    shard: Shard
    usable_bytes: int
    weights_bytes: int
    working_bytes: int  # of one step
    kv_block_bytes: int  # 0 on a stage without layers

    @property
    def spare_bytes(self) -> int:
        """What is left for the KV cache. It may be negative."""
        return self.usable_bytes - self.weights_bytes - self.working_bytes


@dataclass(frozen=True, slots=True, kw_only=True)
class MemoryPlan:
    tensor_size: int
    boundaries: list[int]  # of the stages' layers
    ranks: list[RankMemory]
    max_model_len: int  # as asked; otherwise the model's own, or the longest that fits
    num_blocks: int  # of KV cache that every rank has room for; 0 if the weights do not fit

    @property
    def kv_tokens(self) -> int:
        return self.num_blocks * KV_BLOCK

    @property
    def fits(self) -> bool:
        """Whether a server would start: it needs room for one sequence of the full context."""
        return 0 < self.max_model_len <= self.kv_tokens


def plan_memory(model: SizedModel, workload: Workload, tensor_size: int, usable_bytes: Sequence[int]) -> MemoryPlan:
    """`usable_bytes` has an entry for each rank. A lack of room is no error here: see the plan's `fits`."""
    spec = model.layout.spec
    check_split(spec, tensor_size, len(usable_bytes) // tensor_size)
    if (workload.max_model_len or 0) > spec.max_position_embeddings:
        cause = f"--max-model-len {workload.max_model_len} is more than the model's context."
        raise NybbleError(cause, f"Use {spec.max_position_embeddings} or less.")
    parts = (make_shard(model, tensor_size, [0, spec.num_layers], part) for part in range(tensor_size))
    sizes = [weight_sizes(model, shard, workload.activation_bytes) for shard in parts]
    boundaries = balance_stages(sizes, usable_bytes)

    def of_rank(rank: int) -> RankMemory:
        shard = make_shard(model, tensor_size, boundaries, rank)
        ends = {"has_embedding": shard.has_embedding, "has_head": shard.has_head}
        # One block's activations with their temporaries; logits, log-probabilities and on a GPU a sort of them.
        per_token = workload.activation_bytes * (6 * len(shard.mlp) + 12 * spec.hidden_size)
        per_logit_row = shard.has_head * (48 if workload.on_gpu else 12) * spec.vocab_size
        return RankMemory(
            shard=shard,
            usable_bytes=usable_bytes[rank],
            weights_bytes=sizes[rank % tensor_size].of(shard.layers.start, shard.layers.stop, **ends),
            working_bytes=workload.max_tokens_per_step * per_token + workload.max_logits_per_step * per_logit_row,
            kv_block_bytes=KV_BLOCK * kv_bytes_per_token(spec, shard, workload.kv_bytes),
        )

    ranks = [of_rank(rank) for rank in range(len(usable_bytes))]
    num_blocks = 0
    if all(rank.spare_bytes >= 0 for rank in ranks):
        num_blocks = min(rank.spare_bytes // rank.kv_block_bytes for rank in ranks if rank.kv_block_bytes)
    return MemoryPlan(
        tensor_size=tensor_size,
        boundaries=boundaries,
        ranks=ranks,
        max_model_len=workload.max_model_len or min(spec.max_position_embeddings, num_blocks * KV_BLOCK),
        num_blocks=num_blocks,
    )


def usual_kv_bytes(spec: ModelSpec, *, on_gpu: bool) -> int:
    """Of an element, in the type that `pick_dtype` chooses by itself."""
    return 4 if spec.fragile_keys and not on_gpu else 2


def kv_bytes_per_token(spec: ModelSpec, shard: Shard, element_bytes: int) -> int:
    scale_bytes = 4 if element_bytes == 1 else 0  # an 8-bit cache has one beside each head's key, and its value
    padded_head_dim = round_up(spec.head_dim, 16)
    return 2 * len(shard.layers) * len(shard.kv_heads) * (padded_head_dim * element_bytes + scale_bytes)


def usable_on(device_bytes: int, share: float = 0.9, *, on_gpu: bool = True) -> int:
    """What a server may use of an idle device of that size, at a --gpu-memory-utilization of `share`."""
    return max(0, min(int(device_bytes * share), device_bytes - on_gpu * _DRIVER_BYTES))


def parse_devices(flag: str, text: str) -> list[int]:
    """The bytes of each device in a size such as 24GB, 24GiB or 4x24GB. A GB is 10**9 bytes and a GiB 2**30."""
    pattern = r"(?:([0-9]{1,9})\s*[x\u00d7]\s*)?([0-9]{1,15}(?:\.[0-9]*)?|\.[0-9]+)\s*([kmgt])(i?)b"
    if found := re.fullmatch(pattern, text.strip().lower()):
        count, unit = int(found[1] or 1), (1024 if found[4] else 1000) ** ("kmgt".index(found[3]) + 1)
        if (nbytes := math.floor(float(found[2]) * unit)) and 0 < count <= _MOST_DEVICES:
            return [nbytes] * count
    raise NybbleError(
        f"{flag} cannot be {text!r}.", f"Use a size such as 24GB, 24GiB or 4x24GB, for at most {_MOST_DEVICES} devices."
    )
