"""Writes a checkpoint in a form that other tools open."""

from pathlib import Path

import torch
from torch import Tensor

from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import check_choice
from nybble_model.formats.dense import dense_tensors
from nybble_model.formats.lazy import LazyWeight, fold
from nybble_model.writer import ShardWriter, staged_folder


def export_dense(checkpoint: Checkpoint, output: Path, dtype: str) -> None:
    """An ordinary transformers checkpoint of the dequantized weights. Only float32 holds them exactly."""
    check_choice("--dtype", dtype, ("float32", "float16", "bfloat16"))
    layout, element = checkpoint.layout, getattr(torch, dtype)
    with staged_folder(output) as folder:
        checkpoint.verify_checksums()
        writer = ShardWriter(folder, len(layout.parts()))
        for part in layout.parts():
            tensors = {name: checkpoint.vectors[name].read().to(element) for name in layout.vectors(part)}
            for module in layout.matrices(part):
                tensors |= dense_tensors(layout, module, _plain(checkpoint.matrices[module]).to(element))
            writer.write(tensors)
        config = {key: value for key, value in checkpoint.config.items() if key != "quantization_config"}
        writer.finish(config | {"dtype": dtype, "torch_dtype": dtype}, checkpoint.folder)


def _plain(matrix: LazyWeight) -> Tensor:
    return fold(matrix.read().dequantize(), matrix.transform, matrix.shape[1])
