"""Exports the dequantized weights as an ordinary transformers checkpoint."""

from pathlib import Path

import torch
from torch import Tensor

from nybble_model.checkpoint import Checkpoint
from nybble_model.export.draft_head import head_to_keep
from nybble_model.export.folder import config_with_dtype, write_export
from nybble_model.formats.dense import dense_tensors
from nybble_model.formats.dequantized import Dequantized
from nybble_model.formats.lazy import LazyWeight


def export_dense(checkpoint: Checkpoint, folder: Path, dtype_name: str) -> dict[str, str]:
    """Write any checkpoint with every tensor in one float type, and return the checksums. Only float32 is exact."""
    dtype: torch.dtype = getattr(torch, dtype_name)

    def vector(name: str) -> Tensor:
        return checkpoint.vectors[name].read().to(dtype)

    def module_tensors(module: str) -> dict[str, Tensor]:
        return dense_tensors(checkpoint.layout, module, dense_matrix(checkpoint.matrices[module], dtype))

    config = config_with_dtype(checkpoint.config, dtype_name)
    config.pop("quantization_config", None)
    return write_export(
        checkpoint, folder, config, vector=vector, module_tensors=module_tensors, draft_head=head_to_keep(checkpoint)
    )


def dense_matrix(matrix: LazyWeight, dtype: torch.dtype) -> Tensor:
    """The dequantized [outputs, inputs] matrix, with its input transform folded in."""
    return Dequantized(matrix, dtype).read().values
