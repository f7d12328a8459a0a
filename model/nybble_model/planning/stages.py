"""Shares the layers out among pipeline stages, by their bytes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

from nybble_kernels.packing import ceil_div, round_up
from nybble_model.planning.cuts import SublayerCut
from nybble_model.planning.sharding import Shard
from nybble_model.planning.sizes import SizedModel, WidenedMatrix

_VECTOR_ELEMENT_BYTES = 4  # norms and biases are held in fp32

# What the Triton back end's layout (nybble_kernels/triton/layout.py) adds to each row of a packed weight.
_GPU_TILE = 128  # inputs, to which the row is padded
_GPU_ROW_BYTES = 4
_GPU_TRELLIS_ROW_BYTES = 16
_GPU_TRELLIS_GROUP_BYTES = 2
_USUAL_TRELLIS_GROUP = 512  # the shortest that the quantizer chooses by itself


@dataclass(frozen=True, slots=True, kw_only=True)
class WeightSizes:
    """The bytes that one tensor rank would hold of each part of the model."""

    layers: list[int]  # running total: layers[n] is the bytes of the first n
    embedding: int
    head: int
    shared: int  # of those two, held once by a stage that has both

    def of(self, first: int, last: int, *, has_embedding: bool, has_head: bool) -> int:
        """The bytes of a stage with the layers from `first` up to `last`."""
        nbytes = self.layers[last] - self.layers[first]
        if has_embedding:
            nbytes += self.embedding
        if has_head:
            nbytes += self.head
        if has_embedding and has_head:
            nbytes -= self.shared
        return nbytes


def weight_sizes(model: SizedModel, shard: Shard, element_bytes: int, *, on_gpu: bool = False) -> WeightSizes:
    """The sizes for the shard's tensor rank. `element_bytes` is the most that the back end keeps for a dense weight.

    The padding of a GPU's layout is counted for experts alone. Their rows are short, so it adds several percent.
    """
    layout = model.layout
    spec = layout.spec

    def loaded_bytes(module: str) -> int:
        matrix = model.matrices[module]
        if on_gpu and isinstance(matrix, WidenedMatrix):
            return matrix.widened_nbytes
        if matrix.column_step > 1:
            return matrix.nbytes
        # Only a dense matrix can be cut at every column, and only a dense one is narrowed at load.
        return min(matrix.nbytes, math.prod(matrix.shape) * element_bytes)

    def layer_bytes(index: int) -> int:
        nbytes = float(_VECTOR_ELEMENT_BYTES * sum(layout.vectors(index).values()))
        for sublayer in spec.layers[index].sublayers:
            cut = SublayerCut(model.matrices, sublayer, shard.rank)
            for site in sublayer.sites:
                for module in site.modules:
                    matrix = model.matrices[module]
                    held_bytes = loaded_bytes(module) * cut.fraction(site, module)
                    if site.is_absorbed and matrix.column_step > 1:  # it is expanded at load
                        held_bytes = math.prod(matrix.shape) * element_bytes * cut.fraction(site, module)
                    if on_gpu and site.is_routed and matrix.column_step > 1:
                        held_bytes = _in_gpu_layout(held_bytes, cut.held_shape(site, module), matrix.is_trellis)
                    nbytes += held_bytes
        return round(nbytes)

    embedding = sum(map(loaded_bytes, layout.token_tables)) * len(shard.vocab) // spec.vocab_size
    embedding += sum(map(loaded_bytes, layout.unquantized))
    head = loaded_bytes(layout.head) * len(shard.vocab) // spec.vocab_size
    return WeightSizes(
        layers=[0, *accumulate(map(layer_bytes, range(spec.num_layers)))],
        embedding=embedding,
        head=head,
        shared=head if spec.tie_word_embeddings else 0,
    )


def _in_gpu_layout(stored_bytes: float, shape: tuple[int, int], is_trellis: bool) -> float:
    """The bytes that a packed matrix takes on a GPU."""
    num_rows, num_columns = shape
    row_bytes = _GPU_ROW_BYTES
    if is_trellis:
        row_bytes += _GPU_TRELLIS_ROW_BYTES + _GPU_TRELLIS_GROUP_BYTES * ceil_div(num_columns, _USUAL_TRELLIS_GROUP)
    return stored_bytes * round_up(num_columns, _GPU_TILE) / num_columns + num_rows * row_bytes


def balance_stages(sizes: Sequence[WeightSizes], free_bytes: Sequence[int]) -> list[int]:
    """The layer boundaries that leave the fullest device least full. `sizes` is by tensor rank, `free_bytes` by rank.

    The first and last stage may get no layer, when the embedding or the head is load enough.
    """
    num_layers = len(sizes[0].layers) - 1
    tensor_size = len(sizes)
    last_stage = len(free_bytes) // tensor_size - 1

    def fullness(stage: int, first: int, last: int) -> float:
        """Of the stage's fullest device."""
        shares = []
        for index, size in enumerate(sizes):
            nbytes = size.of(first, last, has_embedding=stage == 0, has_head=stage == last_stage)
            shares.append(nbytes / max(1, free_bytes[stage * tensor_size + index]))
        return max(shares)

    @cache
    def best(stage: int, first: int) -> tuple[list[float], list[int]]:
        """From this stage on: how full each is, fullest first, and where each ends."""
        if stage == last_stage:
            return [fullness(stage, first, num_layers)], [num_layers]
        earliest = first if stage == 0 else first + 1
        latest = num_layers - (last_stage - stage - 1)  # each later stage but the last needs a layer
        options = []
        for last in range(earliest, latest + 1):
            later, ends = best(stage + 1, last)
            options.append((sorted([fullness(stage, first, last), *later], reverse=True), [last, *ends]))
        return min(options)

    _, ends = best(0, 0)
    return [0, *ends]
