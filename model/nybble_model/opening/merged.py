"""A dense model with an adapter merged into it. Rows are merged as they are read, so no copy is ever whole."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from nybble_model.adapters.config import MERGE_WITH_PEFT
from nybble_model.adapters.files import AdapterFiles
from nybble_model.adapters.weights import read_adapter
from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import NybbleError
from nybble_model.formats.dense import LazyDense
from nybble_model.opening.memory import MemoryWeights
from nybble_model.source import FolderSource
from nybble_model.storage.tensor_store import StoredTensor
from nybble_model.storage.weight_files import open_weight_files


class MergedWeights(MemoryWeights):
    """The `TensorFile` for all of a base's tensors. A merged matrix keeps its type, as in `merge_and_unload`."""

    def __init__(self, base: Path, files: AdapterFiles) -> None:
        super().__init__({})
        self.path = base
        source = FolderSource(base)
        checkpoint = Checkpoint(source, quiet=True)
        if checkpoint.format != "dense":
            cause = f"The base of the adapter {files.source} is in the {checkpoint.format} format, and not dense."
            raise NybbleError(cause, "Name the unquantized model in its base_model_name_or_path.")

        by_stored_name = {}
        for module, factors in read_adapter(files, checkpoint.layout, to_merge=True).modules.items():
            matrix = checkpoint.matrices[module]
            if not isinstance(matrix, LazyDense):
                raise NybbleError(f"nybble cannot merge an adapter into {module}.", MERGE_WITH_PEFT)
            left, right = (factors.a.T, factors.b.T) if matrix.transposed else (factors.b, factors.a)
            by_stored_name[matrix.values.key] = left, right, factors.scale

        self._originals: dict[str, StoredTensor] = {}
        self._changes: dict[str, tuple[Tensor, Tensor, float]] = {}  # each is the product of the three
        for file in open_weight_files(base, source.config, source.quantization):
            self._originals |= {tensor.key: tensor for tensor in file.tensors}
        for key in self._originals:
            name = source.decoder_name(key)
            if name in by_stored_name:
                self._changes[key] = by_stored_name.pop(name)
        assert not by_stored_name
        self.tensors = [replace(tensor, file=self) for tensor in self._originals.values()]

    def read(self, tensor: StoredTensor, index: tuple[slice, ...]) -> Tensor:
        """Read a slice of the base's tensor, and add the same slice of the adapter's product."""
        values = self._originals[tensor.key].read(*index)
        if tensor.key not in self._changes:
            return values
        left, right, scale = self._changes[tensor.key]
        rows, columns = (*index, slice(None), slice(None))[:2]
        merged = torch.addmm(values.float(), left[rows].float(), right[:, columns].float(), alpha=scale)
        return merged.to(values.dtype)
