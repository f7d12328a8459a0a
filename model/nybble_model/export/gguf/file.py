"""Puts a GGUF file together, a tensor at a time."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from numpy.typing import NDArray

from nybble_model.checkpoint import Checkpoint
from nybble_model.export.draft_head import head_to_keep
from nybble_model.export.folding import Folding
from nybble_model.export.gguf.hyperparameters import describe_model
from nybble_model.export.gguf.matrices import Matrices
from nybble_model.export.gguf.pooling import LOST_SETTINGS_NOTE, describe_pooling
from nybble_model.export.gguf.vocabulary import describe_text
from nybble_model.progress import tracked
from nybble_model.storage.file_errors import writing
from nybble_model.storage.gguf.places import Place, tensor_places

log = logging.getLogger(__name__)

# `general.file_type` names one of llama.cpp's recipes. Ours is the nearest to the type that has the most weights.
_FILE_TYPES = {"F32": "ALL_F32", "Q3_K": "MOSTLY_Q3_K_M", "Q4_K": "MOSTLY_Q4_K_M", "Q5_K": "MOSTLY_Q5_K_M"}
_SIGNED_KEYS = ("general.sampling.top_k",)  # other whole numbers are unsigned


@dataclass(frozen=True, slots=True, kw_only=True)
class _Entry:
    """A tensor of the file, whose bytes are not read until they are written."""

    name: str
    type_name: str
    shape: tuple[int, ...]  # the slowest axis first
    nbytes: int
    read: Callable[[], NDArray[Any]]


class GgufExport:
    """A checkpoint as one GGUF file. Making one refuses what the format cannot hold, or llama.cpp would not compute."""

    def __init__(self, checkpoint: Checkpoint, dtype_name: str | None = None) -> None:
        """The type is that of the dense matrices, which by default stay as they are stored."""
        self.checkpoint = checkpoint
        self._model = describe_model(checkpoint.config, checkpoint.spec)
        pooling = describe_pooling(checkpoint)
        if pooling:
            self._model.metadata.update(pooling)
            self._model.notes.append(LOST_SETTINGS_NOTE)
        self._folding = Folding(checkpoint)
        self.folds_scales = bool(self._folding.folded)
        self._matrices = Matrices(checkpoint, self._folding, getattr(torch, dtype_name) if dtype_name else None)
        tokenizer = checkpoint.source.tokenizer()
        self._text = describe_text(tokenizer, checkpoint.folder, checkpoint.config, checkpoint.spec.vocab_size)
        self._entries = self._list_entries()

    @property
    def nbytes(self) -> int:
        """The size of the file's tensors."""
        return sum(entry.nbytes for entry in self._entries)

    def write(self, path: Path, name: str, more_metadata: Mapping[str, str]) -> None:
        """Write the file of the model of that name. `more_metadata` has whole keys, such as general.license."""
        for note in self._model.notes + self._text.notes:
            log.warning("%s", note)
        if head_to_keep(self.checkpoint) is not None:
            log.warning("The multi-token-prediction head is left out of the GGUF file.")
        architecture = self._model.architecture.name
        metadata = {
            "general.type": "model",
            "general.name": self._text.model_name(name),
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
            "general.file_type": self._file_type(),
            **more_metadata,
            **{f"{architecture}.{key}": value for key, value in self._model.metadata.items()},
            **self._text.entries,
        }
        with writing(path), closing(gguf.GGUFWriter(path, architecture)) as writer:
            for key, value in metadata.items():
                writer.add_key_value(key, value, _value_type(key, value))
            for entry in self._entries:
                ggml_type = gguf.GGMLQuantizationType[entry.type_name]
                # Any numpy type but uint8 makes the writer take the shape as it is.
                writer.add_tensor_info(entry.name, entry.shape, np.dtype(np.float32), entry.nbytes, ggml_type)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for entry in tracked("Writing the weights", self._entries):
                writer.write_tensor_data(entry.read())

    def _list_entries(self) -> list[_Entry]:
        entries = []
        for name, factors in self._model.tensors.items():
            read = partial(np.array, factors, np.float32)
            entries.append(
                _Entry(name=name, type_name="F32", shape=(len(factors),), nbytes=4 * len(factors), read=read)
            )
        for name, place in tensor_places(self._model.architecture, self.checkpoint.layout).items():
            if name in self.checkpoint.vectors:
                type_name, nbytes = "F32", 4 * math.prod(place.shape)
                read = partial(self._read_vector, name, place)
            else:
                module = name.removesuffix(".weight")
                type_name, nbytes = self._matrices.type_name(module), place.shape[0] * self._matrices.row_bytes(module)
                read = partial(self._read_matrix, module, place)
            entries.append(
                _Entry(name=place.name, type_name=type_name, shape=place.file_shape, nbytes=nbytes, read=read)
            )
        return entries

    def _read_vector(self, name: str, place: Place) -> NDArray[Any]:
        vector = self._folding.vectors.get(name)
        if vector is None:
            vector = self.checkpoint.vectors[name].read()
        values = place.to_file(vector.float().numpy())
        reordered = np.empty_like(values)
        reordered[place.file_rows(np.arange(len(values)))] = values
        return reordered

    def _read_matrix(self, module: str, place: Place) -> NDArray[Any]:
        return self._matrices.read(module, place).numpy()

    def _file_type(self) -> int:
        num_weights: Counter[str] = Counter()
        for entry in self._entries:
            if entry.name.startswith("blk."):
                num_weights[entry.type_name] += math.prod(entry.shape)
        type_name = num_weights.most_common(1)[0][0]
        return int(gguf.LlamaFileType[_FILE_TYPES.get(type_name, f"MOSTLY_{type_name}")])


def _value_type(key: str, value: object) -> gguf.GGUFValueType:
    """llama.cpp refuses a key of another type than it expects. The whole numbers in arrays are signed."""
    if type(value) is int and key not in _SIGNED_KEYS:
        return gguf.GGUFValueType.UINT32
    return gguf.GGUFValueType.get_type(value)
