"""Reads the matrices of a GGUF file. Their codes and scales go to the kernels as they are."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nybble_kernels.packing import pack_codes, row_chunks
from nybble_kernels.transform import InputTransform
from nybble_kernels.weight_format import SUPERBLOCK_FORMATS, WeightFormat
from nybble_kernels.weights import ALL, Weight, build_weight
from nybble_model.errors import damaged
from nybble_model.formats.dense import LazyDense
from nybble_model.formats.reader import FormatReader, Shape
from nybble_model.planning.sizes import matrix_size
from nybble_model.storage.gguf.blocks import BLOCK_TYPES, Blocks, BlockType
from nybble_model.storage.gguf.tensors import BLOCKS_FIELD
from nybble_model.storage.tensor_store import StoredTensor, TensorStore


def weight_format(block_type: BlockType) -> WeightFormat:
    """The kernels' format for a block type."""
    if block_type.sub_scales is not None:
        return SUPERBLOCK_FORMATS[block_type.name]
    return WeightFormat(
        type="affine" if block_type.table is None else "codebook",
        bits=block_type.bits,
        group_size=block_type.group_size,
        has_zeros=block_type.dmin_at is not None,
    )


def to_weight(blocks: Blocks) -> Weight:
    """The same values as a weight of the kernels. Only the zero points of Q4_1 and Q5_1 are rounded, to fp16.

    An MXFP4 scale below fp16's range, 2 ** -24, becomes 0.
    """
    codes = blocks.codes
    tensors = {"scales": blocks.d.half()}
    if blocks.sub_scales is not None:
        tensors["multipliers"] = blocks.sub_scales
        if blocks.dmin is not None and blocks.sub_mins is not None:
            tensors |= {"min_scales": blocks.dmin.half(), "min_multipliers": blocks.sub_mins}
    elif blocks.dmin is not None:
        codes, tensors["scales"], tensors["zeros"] = _with_zero_points(codes, blocks.d, blocks.dmin)
    if blocks.type.table is not None:
        tensors["table"] = torch.tensor(blocks.type.table, dtype=torch.float32, device=codes.device)[:, None]
    tensors["codes"] = pack_codes(codes, blocks.type.bits)
    return build_weight(weight_format(blocks.type), tensors, codes.shape[1])


def _with_zero_points(codes: Tensor, scales: Tensor, mins: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, scales and zeros for `scale * code - min`.

    A group whose scale is 0, or tiny beside its minimum, has no zero point in fp16. Its weights are all equal, or as
    good as, so it gets codes of 0, a zero point of 1 and the minimum as its scale.
    """
    zeros = (mins / scales).half()
    is_flat = ~zeros.isfinite() & scales.isfinite()
    if is_flat.any():
        codes = torch.unflatten(codes, 1, (scales.shape[1], -1)).masked_fill(is_flat[..., None], 0).flatten(1)
    return codes, mins.where(is_flat, scales).half(), zeros.masked_fill(is_flat, 1)


@dataclass(frozen=True, slots=True)
class LazyBlocks:
    """A matrix whose blocks stay in the file until they are read."""

    module: str
    data: StoredTensor  # [N, bytes of a row] uint8
    block_type: BlockType
    shape: tuple[int, int]
    transform: InputTransform | None = None
    is_trellis: bool = False

    @property
    def nbytes(self) -> int:
        """The size of the matrix as the kernels take it."""
        return matrix_size(self.shape, weight_format(self.block_type), self.transform).nbytes

    @property
    def widened_nbytes(self) -> int:
        """Its size on a GPU, which keeps one level of scales."""
        return matrix_size(self.shape, weight_format(self.block_type).widened, self.transform).nbytes

    @property
    def column_step(self) -> int:
        return weight_format(self.block_type).column_step

    def read(self, rows: slice = ALL, columns: slice = ALL) -> Weight:
        """Read some output channels and stored columns, a few rows at a time, since unpacking takes a byte a code."""
        start, stop, _ = columns.indices(self.shape[1])
        assert start % self.column_step == 0 and stop % self.block_type.block_size == 0
        own_bytes = slice(self.block_type.row_bytes(start), self.block_type.row_bytes(stop))
        own_rows = range(self.shape[0])[rows]
        shape = len(own_rows), stop - start
        own_format = weight_format(self.block_type)
        specs = own_format.tensor_specs(shape)
        tensors = {name: torch.zeros(spec.shape, dtype=spec.dtype) for name, spec in specs.items()}
        for chunk in row_chunks(shape):
            run = own_rows[chunk]
            data = self.data.read(slice(run.start, run.stop, run.step), own_bytes)
            for name, values in to_weight(Blocks.unpack(self.block_type, data)).tensors().items():
                tensors[name][chunk if specs[name].is_per_row else ALL] = values
        if not all(values.isfinite().all() for values in tensors.values() if values.is_floating_point()):
            raise damaged(self.module, "its scales hold NaN or a value out of range")
        return build_weight(own_format, tensors, shape[1])


class GgufReader(FormatReader):
    """The reader for the tensors that `GgufTensors` presents. Experts come already stacked."""

    packed_fields = (BLOCKS_FIELD,)

    def expect(self, module: str, shape: Shape) -> None:
        """Each tensor has a type of its own, and no setting says which."""
        return

    def find(self, store: TensorStore, module: str, shape: Shape) -> LazyBlocks | LazyDense:
        """Dense matrices too, since GGUF never transposes them, as GPT-2's own files do."""
        name = f"{module}.{BLOCKS_FIELD}"
        if name not in store:
            return LazyDense(store.find(f"{module}.weight", shape), shape, transposed=False)
        block_type = BLOCK_TYPES[store.metadata[name]]
        data = store.find(name, (shape[0], block_type.row_bytes(shape[1])), (torch.uint8,))
        inputs = store.values.get(name)
        transform = InputTransform(gather=inputs) if isinstance(inputs, Tensor) else None
        return LazyBlocks(module, data, block_type, shape, transform)
