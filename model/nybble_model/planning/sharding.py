"""Which part of the model each rank holds.

Pipeline stages take whole layers. The tensor ranks of a stage share out its heads, MLP channels and
vocabulary, unevenly if need be. Rank r is tensor rank r % tensor_size of stage r // tensor_size.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nybble_kernels.packing import ceil_div
from nybble_kernels.transform import InputTransform
from nybble_model.architecture.spec import ModelSpec
from nybble_model.errors import NybbleError
from nybble_model.planning.sizes import PaperMatrix, SizedMatrix, SizedModel


@dataclass(frozen=True, slots=True, kw_only=True)
class Shard:
    layers: range
    heads: range
    kv_heads: range
    mlp: range  # intermediate channels
    vocab: range
    has_embedding: bool = True
    has_head: bool = True
    adds_biases: bool = True  # of the layers whose outputs are summed over the tensor ranks, where one rank must

    @staticmethod
    def whole(spec: ModelSpec) -> Shard:
        return Shard(
            layers=range(spec.num_layers),
            heads=range(spec.num_attention_heads),
            kv_heads=range(spec.num_key_value_heads),
            mlp=range(spec.intermediate_size),
            vocab=range(spec.vocab_size),
        )


def span(items: range, width: int = 1, offset: int = 0) -> slice:
    """The channels of `items`, each of which is `width` channels wide."""
    return slice(offset + items.start * width, offset + items.stop * width)


def share(count: int, num_parts: int, part: int, step: int = 1) -> range:
    """One of `num_parts` nearly equal runs of range(count), cut at multiples of `step`."""
    num_steps = ceil_div(count, step)
    return range(*(min(count, ceil_div(num_steps * edge, num_parts) * step) for edge in (part, part + 1)))


def check_split(spec: ModelSpec, tensor_size: int, num_stages: int) -> None:
    most = min(spec.num_attention_heads, spec.intermediate_size, spec.vocab_size)
    if tensor_size > most:
        raise NybbleError(
            f"--tensor-parallel-size {tensor_size} would leave a rank without one of the model's "
            f"{spec.num_attention_heads} attention heads.",
            f"Use {most} or less, and --pipeline-parallel-size (up to {spec.num_layers}) for further devices.",
        )
    if num_stages > spec.num_layers:
        raise NybbleError(
            f"--pipeline-parallel-size {num_stages} is more than the model's {spec.num_layers} layers.",
            f"Use {spec.num_layers} or less, and --tensor-parallel-size (up to {most}) for further devices.",
        )


def make_shard(model: SizedModel, tensor_size: int, boundaries: Sequence[int], rank: int) -> Shard:
    """Stage s holds the layers from boundaries[s] to boundaries[s + 1]."""
    spec, (stage, part) = model.layout.spec, divmod(rank, tensor_size)
    group = spec.num_attention_heads // spec.num_key_value_heads
    if tensor_size <= spec.num_key_value_heads:
        kv_heads = share(spec.num_key_value_heads, tensor_size, part)
        heads = range(kv_heads.start * group, kv_heads.stop * group)
    else:  # several ranks each keep a copy of one KV head, and share out its query heads
        teams = [share(tensor_size, spec.num_key_value_heads, head) for head in range(spec.num_key_value_heads)]
        head, team = next((head, team) for head, team in enumerate(teams) if part in team)
        own = share(group, len(team), team.index(part))
        kv_heads, heads = range(head, head + 1), range(head * group + own.start, head * group + own.stop)

    # The MLP can be cut anywhere, so it is cut where no group or Hadamard block has to be kept twice.
    downs = (model.layout.linears(layer, "down")[0] for layer in range(spec.num_layers))
    step = math.lcm(*(model.matrices[module].column_step for module in downs))
    return Shard(
        layers=range(boundaries[stage], boundaries[stage + 1]),
        heads=heads,
        kv_heads=kv_heads,
        mlp=share(
            spec.intermediate_size, tensor_size, part, step if spec.intermediate_size >= 2 * tensor_size * step else 1
        ),
        vocab=share(spec.vocab_size, tensor_size, part),
        has_embedding=stage == 0,
        has_head=stage == len(boundaries) - 2,
        adds_biases=part == 0,
    )


def sort_inputs(down: SizedMatrix) -> tuple[Tensor | None, SizedMatrix]:
    """The order in which a down projection gathers its inputs, and the matrix for inputs that come in that order.

    An act-order layer's groups are scattered over its inputs, so a rank with any run of them would need every
    group. The MLP's channels may stand in any order, so the layers before are loaded with their rows in this one.
    """
    whole = down.transform
    if whole is None or whole.gather is None:
        return None, down
    is_input = whole.gather >= 0
    order = whole.gather[is_input].long()
    if bool((order.diff() > 0).all()):
        return None, down
    gather = None if is_input.all() else (is_input.cumsum(0) - 1).where(is_input, -1).int()
    is_needed = gather is not None or whole.scale is not None or whole.hadamard > 1
    transform = replace(whole, gather=gather) if is_needed else None
    return order, PaperMatrix(down.shape, down.nbytes, down.column_step, transform)


def cut_inputs(matrix: SizedMatrix, inputs: slice) -> tuple[slice, InputTransform | None]:
    """The stored columns that a rank needs for its `inputs`, and the transform from those inputs to them.

    The rank keeps the whole of every group and Hadamard block that it touches, and feeds zeros for the
    inputs of other ranks. The layer is linear, so the ranks' outputs still add up to the whole.
    """
    start, stop, _ = inputs.indices(matrix.shape[1])
    if stop - start == matrix.shape[1]:
        return slice(None), matrix.transform
    whole = matrix.transform or InputTransform()
    sources = torch.arange(matrix.shape[1], dtype=torch.int32) if whole.gather is None else whole.gather
    owned = (sources >= start) & (sources < stop)
    places, step = owned.nonzero(), matrix.column_step
    columns = slice(int(places[0]) // step * step, min(len(sources), (int(places[-1]) // step + 1) * step))
    gather = (sources - start).where(owned, -1)[columns].clone()
    in_place = torch.equal(gather, torch.arange(stop - start, dtype=torch.int32))
    if in_place and whole.scale is None and whole.hadamard == 1:
        return columns, None
    scale = None if whole.scale is None else whole.scale[columns].clone()
    return columns, InputTransform(gather=None if in_place else gather, scale=scale, hadamard=whole.hadamard)
