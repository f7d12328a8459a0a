"""Writes an exported model's folder, in any format.

It follows the layout's list of stored tensors, whole and in their own order of rows. So fused and interleaved
matrices need no special case, and neither does any family. Dense experts go back to the family's own layout.
"""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nybble_model.architecture.experts import Stack
from nybble_model.checkpoint import Checkpoint
from nybble_model.export.draft_head import dense_head_tensors
from nybble_model.formats.stacks import published_stacks, unstack
from nybble_model.progress import tracked
from nybble_model.storage.writer import ShardWriter


def write_export(
    checkpoint: Checkpoint,
    folder: Path,
    config: Mapping[str, Any],
    *,
    vector: Callable[[str], Tensor],
    module_tensors: Callable[[str], dict[str, Tensor]],
    stacks: Collection[Stack] | None = None,
    refusal: str | None = None,
    draft_head: Checkpoint | None = None,
) -> dict[str, str]:
    """Write a shard for each part of the layout, then `config` and the companions. Returns the tensors' checksums.

    `vector` gives a norm's tensor or a bias by its name, and `module_tensors` the named tensors of a matrix.
    `stacks` give the places of experts, if not the published ones. transformers fails with `refusal`, if there is one.
    A `draft_head` gets a shard of its own, in the type that `config` states.
    """
    layout = checkpoint.layout
    writer = ShardWriter(folder, len(layout.parts()) + (draft_head is not None))
    for part in tracked("Writing the weights", layout.parts()):
        tensors = {name: vector(name) for name in layout.vectors(part)}
        for module in layout.matrices(part):
            tensors |= module_tensors(module)
        writer.write(unstack(tensors, published_stacks(layout, part) if stacks is None else stacks))
    if draft_head is not None:
        writer.write(dense_head_tensors(draft_head, getattr(torch, config["dtype"])))
    writer.finish(config, checkpoint.source.path, refusal=refusal)
    return writer.checksums


def config_with_dtype(config: Mapping[str, Any], dtype_name: str) -> dict[str, Any]:
    """A copy of the config that states the type under transformers' key for it, and under its former one."""
    return {**config, "dtype": dtype_name, "torch_dtype": dtype_name}
