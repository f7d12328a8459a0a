"""Turns a checkpoint's matrices into GGUF's tensors. Codes are repacked, and never rounded again."""

import numpy as np
import torch
from torch import Tensor

from nybble_kernels.packing import row_chunks
from nybble_kernels.weights import AffineWeight, CodebookWeight, DenseWeight, SuperblockWeight, Weight
from nybble_model.architecture.delta_net import DeltaNetSpec
from nybble_model.architecture.layout import Layout
from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import NybbleError
from nybble_model.export.folding import Folding
from nybble_model.formats.gguf import weight_format
from nybble_model.storage.gguf.blocks import BLOCK_TYPES, DENSE_TYPES, Blocks, BlockType
from nybble_model.storage.gguf.places import Place

_DENSE_NAMES = {dtype: name for name, dtype in DENSE_TYPES.items()}
WRITTEN_TYPES = {name: block_type for name, block_type in BLOCK_TYPES.items() if not block_type.has_exponent}


def run_lengths(layout: Layout) -> dict[str, int]:
    """By module, the columns that stay together in the file, of which a block type must be a divisor.

    That is a whole row, except where a delta net's heads change places.
    """
    lengths = {module: shape[1] for part in layout.parts() for module, shape in layout.matrices(part).items()}
    for layer in layout.spec.layers:
        net = layer.sublayers[0].mixer
        if isinstance(net, DeltaNetSpec) and 1 < net.value_heads.num_kv_heads < net.value_heads.num_heads:
            lengths[net.output.module] = net.value_heads.head_dim
    return lengths


def block_type_of(weight: Weight, run_length: int) -> BlockType | None:
    """The type that holds a weight's codes. A longer group fits a type of 32 weights, by repeating its scale."""
    own = weight.format
    table = weight.tensors().get("table")
    for block_type in WRITTEN_TYPES.values():
        theirs = weight_format(block_type)
        is_alike = (own.type, own.bits, own.has_zeros) == (theirs.type, theirs.bits, theirs.has_zeros)
        has_whole_blocks = own.group_size % theirs.group_size == 0 and run_length % block_type.block_size == 0
        if is_alike and has_whole_blocks and (table is None or tuple(table.flatten().tolist()) == block_type.table):
            return block_type
    return None


def to_blocks(weight: Weight, block_type: BlockType, row_factors: Tensor | None = None) -> Blocks:
    """The same codes in that type, with each row times its factor, if there are any.

    Packing rounds to fp16 what is a product here: the minimums of Q4_1 and Q5_1, and scales times factors.
    """
    assert isinstance(weight, AffineWeight | CodebookWeight | SuperblockWeight)
    factors = 1 if row_factors is None else row_factors[:, None]
    if isinstance(weight, SuperblockWeight):
        return Blocks(
            type=block_type,
            codes=weight.unpack(),
            d=weight.scales.float() * factors,
            dmin=None if weight.min_scales is None else weight.min_scales.float() * factors,
            sub_scales=weight.multipliers,
            sub_mins=weight.min_multipliers,
        )
    groups = torch.arange(0, weight.num_inputs, block_type.block_size) // weight.group_size  # of each block
    d = weight.scales[:, groups].float() * factors
    dmin = None
    if isinstance(weight, AffineWeight) and weight.zeros is not None:
        dmin = d * weight.zeros[:, groups]
    return Blocks(type=block_type, codes=weight.unpack(), d=d, dmin=dmin)


class Matrices:
    """A checkpoint's matrices in GGUF's types. Making one refuses those that no type holds."""

    def __init__(self, checkpoint: Checkpoint, folding: Folding, dtype: torch.dtype | None) -> None:
        """`dtype` is that of the dense ones, if not as they are stored. Routers and gates are always fp32."""
        self._checkpoint = checkpoint
        self._folding = folding
        self._dtype = dtype
        self._in_fp32 = {module for site in checkpoint.spec.sites() if site.stays_dense for module in site.modules}
        self._run_lengths = run_lengths(checkpoint.layout)
        self._types = {module: self._choose_type(module) for module in checkpoint.matrices}

    def type_name(self, module: str) -> str:
        """GGUF's name for the type in which a matrix is written."""
        chosen = self._types[module]
        return chosen.name if isinstance(chosen, BlockType) else _DENSE_NAMES[chosen]

    def row_bytes(self, module: str) -> int:
        """The size of a row in the file."""
        chosen = self._types[module]
        num_inputs = self._checkpoint.matrices[module].shape[1]
        return chosen.row_bytes(num_inputs) if isinstance(chosen, BlockType) else num_inputs * chosen.itemsize

    def read(self, module: str, place: Place) -> Tensor:
        """[N, row_bytes] uint8, with the rows and the columns in the file's order."""
        shape = self._checkpoint.matrices[module].shape
        data = torch.empty((shape[0], self.row_bytes(module)), dtype=torch.uint8)
        for rows in row_chunks(shape):
            data[place.file_rows(np.arange(rows.start, rows.stop))] = self._read_rows(module, rows)
        if place.columns is None:
            return data
        run_length = self._run_lengths[module]
        runs = data.view(len(data), shape[1] // run_length, -1)
        return runs[:, place.columns[::run_length].argsort()].flatten(1)

    def _read_rows(self, module: str, rows: slice) -> Tensor:
        weight = self._checkpoint.matrices[module].read(rows)
        row_factors = self._folding.row_factors[module][rows] if module in self._folding.row_factors else None
        chosen = self._types[module]
        if isinstance(chosen, BlockType):
            blocks = to_blocks(weight, chosen, row_factors)
            if not all(part is None or part.half().isfinite().all() for part in (blocks.d, blocks.dmin)):
                raise _refusal(f"{module} has scales that are too large for fp16")
            return blocks.pack()
        values = weight.dequantize() * self._folding.column_factors.get(module, 1)
        if row_factors is not None:
            values *= row_factors[:, None]
        values = values.to(chosen)
        if chosen == torch.float16 and values.isinf().any():
            raise NybbleError(f"{module} has weights that are too large for fp16.", "Use --dtype bfloat16.")
        return values.contiguous().view(torch.uint8)

    def _choose_type(self, module: str) -> BlockType | torch.dtype:
        matrix = self._checkpoint.matrices[module]
        first_row = matrix.read(slice(1))
        transform = matrix.transform
        if transform is not None and transform.hadamard > 1:
            raise _refusal(f"{module} rotates its inputs")
        if transform is not None and transform.gather is not None:
            raise _refusal(f"{module} reorders or pads its inputs")
        if transform is not None and transform.scale is not None and module not in self._folding.folded:
            raise _refusal(f"{module} scales its inputs")
        if isinstance(first_row, DenseWeight):
            is_scaled = module in self._folding.column_factors or module in self._folding.row_factors
            if module in self._in_fp32 or (is_scaled and self._dtype is None):
                return torch.float32
            return self._dtype or first_row.values.dtype
        block_type = block_type_of(first_row, self._run_lengths[module])
        if block_type is None:
            own = first_row.format
            zeros = " with zero points" if own.has_zeros else ""
            raise _refusal(
                f"no block type holds {module}, which has {own.bits}-bit {own.type} codes{zeros} "
                f"in groups of {own.group_size} and runs of {self._run_lengths[module]} columns"
            )
        return block_type


def _refusal(reason: str) -> NybbleError:
    return NybbleError(
        f"This checkpoint cannot be expressed as gguf: {reason}.",
        "Quantize the original model with `nybble quantize --target gguf`.",
    )
