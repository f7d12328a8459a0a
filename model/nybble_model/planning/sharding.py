"""Which part of the model each rank holds.

Pipeline stages take whole layers. The tensor ranks of a stage share out its heads, MLP channels and
vocabulary, unevenly if need be. Rank r is tensor rank r % tensor_size of stage r // tensor_size.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from nybble_model.architecture.spec import ModelSpec
from nybble_model.architecture.splits import Split, share
from nybble_model.errors import NybbleError


@dataclass(frozen=True, slots=True)
class TensorRank:
    """A rank's place among the tensor ranks of its stage."""

    index: int = 0
    size: int = 1


@dataclass(frozen=True, slots=True, kw_only=True)
class Shard:
    """The part of a model that one rank holds."""

    layers: range
    rank: TensorRank
    vocab: range
    has_embedding: bool
    has_head: bool

    @staticmethod
    def whole(spec: ModelSpec) -> "Shard":
        """All of the model, on one rank."""
        return make_shard(spec, 1, [0, spec.num_layers], 0)


def make_shard(spec: ModelSpec, tensor_size: int, boundaries: Sequence[int], rank: int) -> Shard:
    """Stage s holds the layers from boundaries[s] to boundaries[s + 1]."""
    stage, index = divmod(rank, tensor_size)
    return Shard(
        layers=range(boundaries[stage], boundaries[stage + 1]),
        rank=TensorRank(index, tensor_size),
        vocab=share(spec.vocab_size, tensor_size, index),
        has_embedding=stage == 0,
        has_head=stage == len(boundaries) - 2,
    )


def max_tensor_size(spec: ModelSpec) -> int:
    """The most tensor ranks that all get a part of every sublayer."""
    return min(_num_units(_coarsest_split(spec)), spec.vocab_size)


def check_split(spec: ModelSpec, tensor_size: int, num_stages: int) -> None:
    """Refuse parallel sizes that would leave a rank with nothing to do."""
    most = max_tensor_size(spec)
    if tensor_size > most:
        coarsest = _coarsest_split(spec)
        raise NybbleError(
            f"--tensor-parallel-size {tensor_size} would leave a rank without one of the model's "
            f"{_num_units(coarsest)} {coarsest.unit_name}.",
            f"Use {most} or less, and --pipeline-parallel-size (up to {spec.num_layers}) for further devices.",
        )
    if num_stages > spec.num_layers:
        raise NybbleError(
            f"--pipeline-parallel-size {num_stages} is more than the model's {spec.num_layers} layers.",
            f"Use {spec.num_layers} or less, and --tensor-parallel-size (up to {most}) for further devices.",
        )


def _coarsest_split(spec: ModelSpec) -> Split:
    return min((site.input_split for site in spec.sites() if site.input_split is not None), key=_num_units)


def _num_units(split: Split) -> int:
    return split.width // split.unit_width
