"""Writes an exported model's folder, in any format.

It follows the layout's list of stored tensors, whole and in their own order of rows. So fused and interleaved
matrices need no special case, and neither does any family.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nybble_model.checkpoint import Checkpoint
from nybble_model.storage.content import ModelContent
from nybble_model.storage.file_checks import check_files
from nybble_model.storage.file_errors import writing
from nybble_model.storage.staging import staged_folder
from nybble_model.storage.writer import ShardWriter
from nybble_model.textfiles import write_json


def write_export(
    checkpoint: Checkpoint,
    content: ModelContent,
    output: Path,
    module_tensors: Callable[[str], dict[str, Tensor]],
    *,
    vector_dtype: torch.dtype | None,
    config: Mapping[str, Any],
    settings_file: str | None = None,
) -> None:
    """Write a shard for each part of the layout, then `config` and the companions. It appears whole or not at all.

    `content` is the checkpoint's, from before it was opened.
    `module_tensors` gives the named tensors of a matrix. With no `vector_dtype`, norms and biases keep their types.
    A `settings_file` gets a second copy of the config's `quantization_config`.
    """
    layout = checkpoint.layout
    with staged_folder(output) as folder:
        if checkpoint.manifest is not None:
            check_files(checkpoint.source.path, checkpoint.manifest)
        checkpoint.verify_checksums()
        writer = ShardWriter(folder, len(layout.parts()))
        for part in layout.parts():
            tensors = {}
            for name in layout.vectors(part):
                vector = checkpoint.vectors[name].read()
                tensors[name] = vector if vector_dtype is None else vector.to(vector_dtype)
            for module in layout.matrices(part):
                tensors |= module_tensors(module)
            writer.write(tensors)
        if settings_file is not None:
            with writing(folder / settings_file):
                write_json(folder / settings_file, config["quantization_config"])
        writer.finish(config, checkpoint.source.path)
        content.check_unchanged()


def config_with_dtype(config: Mapping[str, Any], dtype_name: str) -> dict[str, Any]:
    """A copy of the config that states the type under transformers' key for it, and under its former one."""
    return {**config, "dtype": dtype_name, "torch_dtype": dtype_name}
