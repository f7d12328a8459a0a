"""An opened model folder in any format, with every tensor's presence and shape checked."""

import hashlib
import math
from pathlib import Path

from nybble_model.errors import NybbleError
from nybble_model.families import read_layout
from nybble_model.formats.dense import find_dense
from nybble_model.formats.lazy import LazyWeight
from nybble_model.formats.nybble import QUANT_METHOD, LazyPacked
from nybble_model.formats.tensors import StoredTensor, TensorStore
from nybble_model.manifest import read_manifest
from nybble_model.textfiles import read_json_object


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.layout = read_layout(folder)
        self.spec = self.layout.spec
        self.config = read_json_object(folder / "config.json")
        self.format = self._format()
        self.manifest = read_manifest(folder) if self.format == QUANT_METHOD else None
        self._store = TensorStore(folder, self.layout.names.prefix)

        self.matrices: dict[str, LazyWeight] = {}
        self.vectors: dict[str, StoredTensor] = {}
        for part in self.layout.parts():
            self.matrices |= {name: self._matrix(name, shape) for name, shape in self.layout.matrices(part).items()}
            self.vectors |= {name: self._store.find(name, (size,)) for name, size in self.layout.vectors(part).items()}
        for table in (self.layout.names.embedding, self.layout.names.position_embedding):
            transform = self.matrices[table].transform if table else None
            if transform and (transform.gather is not None or table != self.layout.names.embedding):
                cause = f"{table} has an input transform that a table of embeddings cannot have."
                raise NybbleError(cause, "Quantize the model again.")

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

    def _format(self) -> str:
        settings = self.config.get("quantization_config")
        if settings is None:
            return "dense"
        method = settings.get("quant_method") if isinstance(settings, dict) else None
        if method != QUANT_METHOD:
            raise NybbleError(
                f"{self.folder} was quantized with {method!r}, a format that nybble does not read.",
                "Give nybble the unquantized model.",
            )
        return QUANT_METHOD

    def _matrix(self, module: str, shape: tuple[int, int]) -> LazyWeight:
        if self.manifest and module in self.manifest.layers:
            return LazyPacked(self._store, self.manifest.layers[module], module, shape)
        return find_dense(self._store, self.layout, module, shape)
