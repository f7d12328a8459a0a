"""The memory of a draft model or a multi-token-prediction head, all of which is on the rank that samples."""

from nybble_model.architecture.layout import DraftHeadLayout
from nybble_model.architecture.spec import ModelSpec
from nybble_model.planning.kv_cache import kv_bytes_per_token
from nybble_model.planning.sharding import Shard
from nybble_model.planning.sizes import SizedModel
from nybble_model.planning.stages import weight_sizes

_NUM_RECURRENT_SEQS = 4  # that a draft model with recurrent state serves at once; drafts pay in small batches


def num_state_slots(spec: ModelSpec) -> int:
    """A drafter's slots of recurrent state. A sequence has one for its final tokens, and one for its draft."""
    return 2 * _NUM_RECURRENT_SEQS if spec.recurrent_states(range(spec.num_layers)) else 0


def drafter_bytes(drafter: SizedModel, element_bytes: int, *, on_gpu: bool, is_only_rank: bool) -> int:
    """Its weights and recurrent state. On the only rank, a head shares the model's embedding and output matrix."""
    layout = drafter.layout
    spec = layout.spec
    sizes = weight_sizes(drafter, Shard.whole(spec), element_bytes, on_gpu=on_gpu)
    if isinstance(layout, DraftHeadLayout) and is_only_rank:
        return sizes.layers[-1] + drafter.matrices[layout.own.projection].nbytes
    slot_bytes = sum(state.slot_bytes(1, 0, 0) for state in spec.recurrent_states(range(spec.num_layers)))
    return sizes.of(0, spec.num_layers, has_embedding=True, has_head=True) + num_state_slots(spec) * slot_bytes


def drafter_bytes_per_token(drafter: SizedModel, kv_bytes: int) -> int:
    """What it adds to each position of the model's first cache group. A head also keeps the model's output there."""
    spec = drafter.layout.spec
    nbytes = sum(kv_bytes_per_token(spec, Shard.whole(spec), kv_bytes))
    if isinstance(drafter.layout, DraftHeadLayout):
        nbytes += spec.hidden_size * max(2, kv_bytes)
    return nbytes
