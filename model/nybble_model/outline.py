"""A model's sizes as its settings give them, for planning before any weight is downloaded."""

from pathlib import Path

from nybble_kernels.weights import WeightFormat
from nybble_model.architecture.config import stated_dtype
from nybble_model.architecture.families import read_layout
from nybble_model.errors import NybbleError
from nybble_model.formats.nybble import MAX_INPUTS, QUANT_METHOD, recorded_size
from nybble_model.formats.registry import READERS
from nybble_model.planning.sizes import SizedMatrix, matrix_size
from nybble_model.storage.folder import read_config
from nybble_model.storage.manifest import read_manifest
from nybble_model.storage.quantization_config import read_settings


class Outline:
    """It has those of a Checkpoint's attributes that need no weights."""

    def __init__(self, folder: Path) -> None:
        self.config = read_config(folder)
        layout = self.layout = read_layout(self.config)
        self.spec = layout.spec
        settings = read_settings(folder)
        self.format = settings.method
        self.manifest = read_manifest(folder) if self.format == QUANT_METHOD else None
        reader = READERS[self.format](settings.config, layout) if self.format in READERS else None
        # With no type given, transformers would take 32 bits too, unless quantized weights imply 16.
        dtype = stated_dtype(self.config) or ("float16" if reader else "float32")
        element_bytes = 4 if dtype == "float32" else 2
        dense = WeightFormat(type="dense", bits=8 * element_bytes)

        def matrix(module: str, shape: tuple[int, int]) -> SizedMatrix:
            if shape[1] > MAX_INPUTS:
                raise NybbleError(f"config.json gives {module} {shape[1]} inputs.", "Correct it.")
            if self.manifest and module in self.manifest.layers:
                return recorded_size(module, self.manifest.layers[module], shape)
            return (reader.expect(module, shape) if reader else None) or matrix_size(shape, dense)

        parts = layout.parts()
        self.matrices = {name: matrix(name, shape) for part in parts for name, shape in layout.matrices(part).items()}
        num_in_vectors = sum(sum(layout.vectors(part).values()) for part in parts)
        self.nbytes = sum(m.nbytes for m in self.matrices.values()) + element_bytes * num_in_vectors
        self.num_parameters = sum(m.shape[0] * m.shape[1] for m in self.matrices.values()) + num_in_vectors
        self.notes = ["The sizes are from the settings alone. No weights were read.", *(reader.notes if reader else [])]
