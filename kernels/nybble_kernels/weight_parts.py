"""Reads some rows and columns of a stored weight, such as a tensor rank's share, and no more of its tensors."""

import math
from collections.abc import Callable

from torch import Tensor

from nybble_kernels.packing import BLOCK, packed_bytes
from nybble_kernels.weight_format import WeightFormat
from nybble_kernels.weights import ALL, TrellisWeight, Weight, build_weight

TensorReader = Callable[[str, slice, slice], Tensor]  # reads some rows and columns of the tensor of that name


def read_part(
    weight_format: WeightFormat, read: TensorReader, shape: tuple[int, int], rows: slice = ALL, columns: slice = ALL
) -> Weight:
    """Read part of a stored [N, K] matrix. The columns must start at a multiple of `column_step`."""
    start, stop, _ = columns.indices(shape[1])
    assert start % weight_format.column_step == 0
    if weight_format.type == "trellis" and start > 0:
        return _read_inner_trellis(weight_format, read, rows, start, stop)
    # The first k columns of a matrix lie at the start of its tensors, in the room that a matrix of k would take.
    up_to_start = weight_format.tensor_specs((shape[0], start))
    up_to_stop = weight_format.tensor_specs((shape[0], stop))
    tensors = {}
    for name, spec in up_to_stop.items():
        if spec.is_per_row:
            tensors[name] = read(name, rows, slice(up_to_start[name].shape[1], spec.shape[1]))
        else:
            tensors[name] = read(name, ALL, ALL)
    return build_weight(weight_format, tensors, stop - start)


def _read_inner_trellis(
    weight_format: WeightFormat, read: TensorReader, rows: slice, start: int, stop: int
) -> TrellisWeight:
    """Columns that need the codes before them. If they start within a group, they get shorter groups."""
    first_byte = packed_bytes(start, weight_format.bits)
    group_size = math.gcd(weight_format.group_size, start)
    stored_groups = [column // weight_format.group_size for column in range(start, stop, group_size)]
    return TrellisWeight(
        codes=read("codes", rows, slice(first_byte, packed_bytes(stop, weight_format.bits))),
        scales=read("scales", rows, ALL)[:, stored_groups],
        history=read("codes", rows, slice(first_byte - packed_bytes(BLOCK, weight_format.bits), first_byte)),
        bits=weight_format.bits,
        group_size=group_size,
        num_inputs=stop - start,
    )
