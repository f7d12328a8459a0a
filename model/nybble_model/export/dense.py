"""An ordinary transformers checkpoint of the dequantized weights."""

from pathlib import Path

import torch
from torch import Tensor

from nybble_kernels.packing import row_chunks
from nybble_model.checkpoint import Checkpoint
from nybble_model.formats.dense import dense_tensors
from nybble_model.formats.lazy import LazyWeight, fold
from nybble_model.storage.writer import ShardWriter, staged_folder


def export_dense(checkpoint: Checkpoint, output: Path, dtype: str) -> None:
    """Only float32 holds the weights exactly."""
    layout, element = checkpoint.layout, getattr(torch, dtype)
    with staged_folder(output) as folder:
        checkpoint.verify_checksums()
        writer = ShardWriter(folder, len(layout.parts()))
        for part in layout.parts():
            tensors = {name: checkpoint.vectors[name].read().to(element) for name in layout.vectors(part)}
            for module in layout.matrices(part):
                tensors |= dense_tensors(layout, module, dense_matrix(checkpoint.matrices[module], element))
            writer.write(tensors)
        config = {key: value for key, value in checkpoint.config.items() if key != "quantization_config"}
        writer.finish(config | {"dtype": dtype, "torch_dtype": dtype}, checkpoint.folder)


def dense_matrix(matrix: LazyWeight, dtype: torch.dtype) -> Tensor:
    """[outputs, inputs], with the input transform folded in."""
    weight, values = matrix.read(), torch.empty(matrix.shape, dtype=dtype)
    for rows in row_chunks(matrix.shape):
        values[rows] = fold(weight.rows(rows).dequantize(), matrix.transform, matrix.shape[1])
    return values
