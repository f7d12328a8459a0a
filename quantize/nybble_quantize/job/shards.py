"""The shards of a checkpoint in the making: each step of the quantizer writes one, and a resumed run reads it back."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from nybble_kernels.weights import DenseWeight
from nybble_model.checkpoint import Checkpoint
from nybble_model.formats.dense import dense_tensors
from nybble_model.formats.in_memory import InMemoryWeight
from nybble_model.formats.nybble import restore_packed, store_packed
from nybble_model.storage.writer import ShardWriter
from nybble_quantize.job.journal import JournalEntry, read_shard
from nybble_quantize.job.layer_quantizer import StepResult


@dataclass(frozen=True, slots=True)
class Part:
    """A part of the model that is quantized together and written as one shard."""

    name: str
    layer: int | None = None


EMBEDDING = Part("embedding")
HEAD = Part("head")
DRAFT_HEAD = Part("draft head")


def write_shard(writer: ShardWriter, checkpoint: Checkpoint, part: Part, result: StepResult) -> JournalEntry:
    """Write a part's matrices, with those of its tensors that are not quantized."""
    layout = checkpoint.layout
    matrices = dict(result.matrices)
    tensors: dict[str, Tensor] = {}
    if part is DRAFT_HEAD:
        tensors = {name: vector.read() for name, vector in checkpoint.vectors.items()}
    elif part is not EMBEDDING:
        tensors = {name: checkpoint.vectors[name].read() for name in layout.vectors(part.layer)}
    else:
        matrices |= {module: InMemoryWeight(checkpoint.matrices[module].read()) for module in layout.unquantized}

    entry = JournalEntry(errors=result.errors, notes=result.notes, num_unreached_experts=result.num_unreached_experts)
    for module, matrix in matrices.items():
        if isinstance(matrix.weight, DenseWeight):
            tensors |= dense_tensors(layout, module, matrix.weight.values)
        else:
            entry.layers[module], packed = store_packed(module, matrix.weight, matrix.transform)
            tensors |= packed
    entry.shard = writer.write(tensors)
    entry.checksums = {name: writer.checksums[name] for name in tensors}
    return entry


def recall_shard(checkpoint: Checkpoint, folder: Path, entry: JournalEntry) -> StepResult:
    """The result of a step that an earlier run wrote."""
    tensors = read_shard(folder, entry)
    result = StepResult(errors=entry.errors)
    for module in entry.errors:
        original = checkpoint.matrices[module]
        if module in entry.layers:
            result.matrices[module] = restore_packed(module, entry.layers[module], tensors, original.shape[1])
        else:
            result.matrices[module] = InMemoryWeight(original.read())
    return result
