"""An opened model folder in any format, with every tensor's presence and shape checked."""

import hashlib
import logging
import math
from dataclasses import replace
from pathlib import Path

import torch

from nybble_model.architecture.families import read_layout
from nybble_model.errors import NybbleError
from nybble_model.formats.dense import LazyDense, find_dense
from nybble_model.formats.lazy import LazyWeight
from nybble_model.formats.nybble import QUANT_METHOD, LazyPacked
from nybble_model.formats.registry import READERS
from nybble_model.formats.repack import Repacked
from nybble_model.storage.folder import read_config
from nybble_model.storage.manifest import read_manifest
from nybble_model.storage.quantization_config import SIDE_FILES, read_settings
from nybble_model.storage.tensor_store import TensorStore
from nybble_model.storage.weight_files import StoredTensor

log = logging.getLogger(__name__)

_PACKED_FIELDS = (
    "qweight",
    "weight_packed",
    "weight_scale",
    "weight_scale_inv",
    "W_q",
    "weight.absmax",
    "SCB",
    "tables2",
)


class Checkpoint:
    def __init__(self, folder: Path, *, quiet: bool = False) -> None:
        """The `notes` are logged as warnings, unless `quiet`."""
        self.folder = folder
        self.config = read_config(folder)
        self.layout = read_layout(self.config)
        settings = read_settings(folder)
        self.format = settings.method
        self.manifest = read_manifest(folder) if self.format == QUANT_METHOD else None
        self._reader = READERS[self.format](settings.config, self.layout) if self.format in READERS else None
        self._store = TensorStore(folder, self.layout.names.prefix, settings)
        self.notes: list[str] = []
        self._untie_if_apart()
        self.spec = self.layout.spec

        self.matrices: dict[str, LazyWeight] = {}
        self.vectors: dict[str, StoredTensor] = {}
        for part in self.layout.parts():
            self.matrices |= {name: self._matrix(name, shape) for name, shape in self.layout.matrices(part).items()}
            self.vectors |= {name: self._store.find(name, (size,)) for name, size in self.layout.vectors(part).items()}
        self._check_tables()
        self._check_biases()
        self._check_against_settings(has_settings=bool(settings.config.fields))
        for note in () if quiet else self.notes:
            log.warning("%s", note)

    @property
    def nbytes(self) -> int:
        return sum(m.nbytes for m in self.matrices.values()) + sum(v.nbytes for v in self.vectors.values())

    @property
    def num_parameters(self) -> int:
        return sum(math.prod(m.shape) for m in self.matrices.values()) + sum(v.shape[0] for v in self.vectors.values())

    @property
    def fingerprint(self) -> str:
        """Tells models apart by their metadata, without reading their weights."""
        facts = (self.config, self.nbytes, self.manifest and self.manifest.checksums)
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    def verify_checksums(self, part: int = 0, num_parts: int = 1) -> None:
        """Processes that read the same files share out the work by `part`."""
        if self.manifest:
            self._store.verify(dict(list(self.manifest.checksums.items())[part::num_parts]))

    def _matrix(self, module: str, shape: tuple[int, int]) -> LazyWeight:
        if self.manifest and module in self.manifest.layers:
            return LazyPacked(self._store, self.manifest.layers[module], module, shape)
        module = self._stored_name(module)
        if self._reader and (matrix := self._reader.find(self._store, module, shape)):
            return matrix
        if field := self._packed_field(module):
            raise self._unexplained(module, field, shape)
        return find_dense(self._store, self.layout, module, shape)

    def _packed_field(self, module: str) -> str | None:
        return next((field for field in _PACKED_FIELDS if f"{module}.{field}" in self._store), None)

    def _has(self, module: str) -> bool:
        return f"{module}.weight" in self._store or self._packed_field(module) is not None

    def _stored_name(self, module: str) -> str:
        """Some tools call every head lm_head, and some keep only the head of a tied pair."""
        is_head = module == self.layout.head
        names = (module, self.layout.names.head, "lm_head") if is_head else (module,)
        return next(filter(self._has, names), module)

    def _untie_if_apart(self) -> None:
        """A tied head that is stored too is used if it differs from the embedding, as a quantized one does."""
        names, spec = self.layout.names, self.layout.spec
        if self.manifest or not spec.tie_word_embeddings or not (self._has(names.embedding) and self._has(names.head)):
            return
        if not self._packed_field(names.embedding) and not self._packed_field(names.head):
            shape = (spec.vocab_size, spec.hidden_size)
            first, second = (self._store.find(f"{name}.weight", shape) for name in (names.embedding, names.head))
            if all(torch.equal(a, b.to(a.dtype)) for a, b in zip(first.chunks(), second.chunks(), strict=True)):
                return
            self.notes.append(f"config.json ties {names.head} to the embedding, but the two differ. Both are used.")
        self.layout = replace(self.layout, spec=replace(spec, tie_word_embeddings=False))
        self.config["tie_word_embeddings"] = False

    def _check_tables(self) -> None:
        for table in (self.layout.names.embedding, self.layout.names.position_embedding):
            transform = self.matrices[table].transform if table else None
            if transform and (transform.gather is not None or table != self.layout.names.embedding):
                cause = f"{table} has an input transform that a table of embeddings cannot have."
                raise NybbleError(cause, "Quantize the model again.")

    def _check_biases(self) -> None:
        """AutoGPTQ once gave every layer a bias, of zeros where the model had none."""
        for module, matrix in self.matrices.items():
            name = f"{self._stored_name(module)}.bias"
            if (
                name in self._store
                and name not in self.vectors
                and self._store.find(name, matrix.shape[:1]).read().any()
            ):
                raise NybbleError(
                    f"The weights hold {name}, which is not zero, but config.json describes a model without it.",
                    "Check that config.json and the weights come from the same model.",
                )

    def _check_against_settings(self, *, has_settings: bool) -> None:
        if self._reader is None:
            return
        packed = {name for name, matrix in self.matrices.items() if not isinstance(matrix, LazyDense)}
        if not packed:
            raise NybbleError(
                f"The settings in {self.folder} say {self.format}, but none of its weights is in that format.",
                f"If the model is not quantized, remove its quantization_config and any {' or '.join(SIDE_FILES)}.",
            )
        self.notes += self._reader.notes
        if padded := [m for m in self.matrices.values() if isinstance(m, Repacked) and m.grouping.is_padded]:
            size, larger = padded[0].grouping.group_size, padded[0].grouping.kernel_format.group_size
            self.notes.append(f"Groups of {size} are padded to {larger} for the kernels, which costs memory and speed.")
        blocks = (item for layer in range(self.spec.num_layers) for item in self.layout.matrices(layer).items())
        odd = [
            name
            for name, shape in blocks
            if has_settings and bool(self._reader.expect(name, shape)) != (name in packed)
        ]
        if odd:
            self.notes.append(
                f"{odd[0]} is {'quantized' if odd[0] in packed else 'dense'}, against what the settings say"
                f"{f', and {len(odd) - 1} more modules differ too' if odd[1:] else ''}. Each is read as it is stored."
            )

    def _unexplained(self, module: str, field: str, shape: tuple[int, int]) -> NybbleError:
        found = f"{self.folder} holds quantized tensors such as {module}.{field}"
        if self.format != "dense":
            cause = f"{found}, which the {self.format} format that its settings name does not have."
            return NybbleError(cause, "Check that config.json and the weights come from the same model.")
        remedy = "Restore the model's original config.json."
        words, scales = (self._store.shape(f"{module}.{name}") or () for name in ("qweight", "scales"))
        if len(words) == len(scales) == 2 and words[1] == scales[1] == shape[0] and scales[0]:
            bits, size = 32 * words[0] // shape[1], 2 ** math.ceil(math.log2(shape[1] / scales[0]))
            remedy += (
                f' If it is a GPTQ model of version 1, add a quantize_config.json of {{"bits": {bits}, '
                f'"group_size": {size if scales[0] > 1 else -1}}}.'
            )
        cause = f"{found}, but no settings for them: no quantization_config in config.json, and no {SIDE_FILES[0]}."
        return NybbleError(cause, remedy)
