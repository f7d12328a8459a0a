"""Plans a mixture whose experts do not all fit in memory, and are read from a mapped file as tokens choose them."""

from dataclasses import dataclass, replace

from nybble_model.planning.cuts import SublayerCut
from nybble_model.planning.kv_cache import KVBudget
from nybble_model.planning.memory import MemoryPlan
from nybble_model.planning.sharding import Shard
from nybble_model.planning.sizes import SizedModel

_KV_SHARE = 0.25  # of the spare memory. Whatever the KV cache fills is taken from the experts.


@dataclass(frozen=True, slots=True, kw_only=True)
class ExpertBytes:
    """The size of a rank's routed experts."""

    total: int
    of_one_token: int  # with less room than this, each token would push out what the next one needs


def expert_bytes(model: SizedModel, shard: Shard) -> ExpertBytes:
    """Those of a shard."""
    total = of_one_token = 0.0
    for layer in shard.layers:
        for sublayer in model.layout.spec.layers[layer].sublayers:
            cut = SublayerCut(model.matrices, sublayer, shard.rank)
            for site in sublayer.sites:
                if site.top_k is not None:
                    nbytes = sum(model.matrices[module].nbytes * cut.fraction(site, module) for module in site.modules)
                    total += nbytes
                    of_one_token += nbytes * site.top_k / site.num_experts
    return ExpertBytes(total=round(total), of_one_token=round(of_one_token))


def with_one_tokens_experts(plan: MemoryPlan, model: SizedModel) -> MemoryPlan:
    """The plan in which each rank holds as few experts as it can work with."""
    ranks = []
    for rank in plan.ranks:
        experts = expert_bytes(model, rank.shard)
        ranks.append(replace(rank, weights_bytes=rank.weights_bytes - experts.total + experts.of_one_token))
    return replace(plan, ranks=ranks, kv=replace(plan.kv, room_bytes=[rank.spare_bytes for rank in ranks]))


def leaving_room_for_experts(kv: KVBudget, context: int) -> KVBudget:
    """A share of that plan's budget, or if that is more, what one sequence of `context` tokens needs."""
    room_bytes = []
    for rank, spare_bytes in enumerate(kv.room_bytes):
        wanted_bytes = max(int(_KV_SHARE * spare_bytes), kv.nbytes(rank, kv.blocks_for(context)))
        room_bytes.append(min(spare_bytes, wanted_bytes))
    return replace(kv, room_bytes=room_bytes)
