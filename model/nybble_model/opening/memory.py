"""A loaded model's tensors, behind the interfaces that a folder's files have. Only what is being read is copied."""

import hashlib
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from nybble_model.architecture.overrides import Overrides
from nybble_model.errors import NybbleError
from nybble_model.progress import tracked
from nybble_model.source import FolderSource
from nybble_model.storage.companions import deciding_files, list_model_files
from nybble_model.storage.digests import meaning_digest
from nybble_model.storage.file_errors import writing
from nybble_model.storage.tensor_store import StoredTensor, TensorStore
from nybble_model.storage.writer import ShardWriter
from nybble_model.textfiles import write_json

LOADED_MODEL = "the loaded model"  # what errors call it, in the place of a path


class MemoryWeights:
    """The `TensorFile` for a state dict, whose tensors may be on any device. float64 is read as float32."""

    def __init__(self, state_dict: Mapping[str, Tensor]) -> None:
        self.path = Path(LOADED_MODEL)
        self.metadata: dict[str, str] = {}
        self.values: dict[str, object] = {}
        self.tensors: list[StoredTensor] = []
        self._state_dict = state_dict
        for key, tensor in state_dict.items():
            dtype = torch.float32 if tensor.dtype == torch.float64 else tensor.dtype
            self.tensors.append(StoredTensor(file=self, key=key, shape=tuple(tensor.shape), dtype=dtype))

    def read(self, tensor: StoredTensor, index: tuple[slice, ...]) -> Tensor:
        """Copy a slice to the host."""
        assert isinstance(tensor.dtype, torch.dtype)
        part = self._state_dict[tensor.key][index]
        return torch.empty(part.shape, dtype=tensor.dtype, device="cpu").copy_(part)

    def versions(self) -> list[int]:
        """torch's count of the writes to each tensor. One that was made under `inference_mode` has none."""
        return [tensor._version for tensor in self._state_dict.values() if not tensor.is_inference()]

    def save(self, folder: Path) -> None:
        """Write the tensors as safetensors, a shard each, so that only one is copied at a time."""
        writer = ShardWriter(folder, len(self.tensors))
        weight_map = {}
        for tensor in tracked("Saving the loaded model", self.tensors):
            weight_map[tensor.key] = writer.write({tensor.key: tensor.read()})
        with writing(folder):
            write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})


class MemorySource(FolderSource):
    """The `Source` for a loaded model, whose folder holds everything but the weights."""

    def __init__(self, folder: Path, weights: MemoryWeights, overrides: Overrides | None) -> None:
        super().__init__(folder, overrides)
        self._weights = weights

    def open_tensors(self, prefix: str) -> TensorStore:
        """The tensors in memory."""
        return TensorStore(self._weights.path, [self.unwrapped(self._weights)], prefix)


class MemoryContent:
    """The `Content` of a loaded model, whose folder holds everything but the weights."""

    def __init__(self, folder: Path, weights: MemoryWeights) -> None:
        self._weights = weights
        self._versions = weights.versions()
        names = deciding_files(list_model_files(folder))
        self.settings_digests = {name: meaning_digest(folder / name) for name in names}

    @cached_property
    def digest(self) -> str:
        """The digest of the tensors and the config. It is not that of any folder to which the model is saved."""
        digest = hashlib.sha256(self.settings_digests["config.json"].encode())
        for tensor in tracked("Hashing the weights", self._weights.tensors):
            digest.update(repr((tensor.key, tensor.shape, tensor.dtype)).encode())
            for chunk in tensor.chunks() if tensor.shape else [tensor.read()]:
                digest.update(chunk.view(-1).view(torch.uint8).numpy().data)
        return f"sha256:{digest.hexdigest()}"

    def check_unchanged(self) -> None:
        """Raise NybbleError if another thread has written to the weights."""
        if self._weights.versions() != self._versions:
            cause = "The loaded model's weights changed while they were being read."
            raise NybbleError(cause, "Wait until training has ended.")
