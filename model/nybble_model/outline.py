"""A model's sizes as its settings give them, for planning before any weight is downloaded."""

import math
from pathlib import Path

from nybble_kernels.weights import WeightFormat
from nybble_model.architecture.config import stated_dtype
from nybble_model.architecture.families import read_layout
from nybble_model.errors import NybbleError
from nybble_model.formats.nybble import MAX_INPUTS, recorded_size
from nybble_model.formats.registry import reader_for
from nybble_model.planning.sizes import SizedMatrix, matrix_size
from nybble_model.source import Source, as_source


class Outline:
    """A model without its weights. It has those attributes of a `Checkpoint` that follow from the settings."""

    def __init__(self, model: Source | Path) -> None:
        source = as_source(model)
        self.config = source.config
        self.format = source.quantization.method
        self.manifest = source.manifest
        self.layout = read_layout(self.config)
        self.spec = self.layout.spec
        self._reader = reader_for(source.quantization, self.layout)
        self._dense_format = WeightFormat(type="dense", bits=self._dense_bits())

        self.matrices: dict[str, SizedMatrix] = {}
        num_in_vectors = 0
        for part in self.layout.parts():
            for module, shape in self.layout.matrices(part).items():
                self.matrices[module] = self._size(module, shape)
            num_in_vectors += sum(self.layout.vectors(part).values())
        vector_bytes = num_in_vectors * self._dense_format.bits // 8
        self.nbytes = vector_bytes + sum(matrix.nbytes for matrix in self.matrices.values())
        self.num_parameters = num_in_vectors + sum(math.prod(matrix.shape) for matrix in self.matrices.values())

        self.notes = ["The sizes are from the settings alone. No weights were read."]
        if self._reader is not None:
            self.notes += self._reader.notes

    def _dense_bits(self) -> int:
        dtype = stated_dtype(self.config)
        if dtype:
            return 32 if dtype == "float32" else 16
        # With no type given, transformers would take 32 bits too, unless quantized weights imply 16.
        return 32 if self._reader is None else 16

    def _size(self, module: str, shape: tuple[int, int]) -> SizedMatrix:
        if shape[1] > MAX_INPUTS:
            raise NybbleError(f"config.json gives {module} {shape[1]} inputs.", "Correct it.")
        if self.manifest is not None and module in self.manifest.layers:
            return recorded_size(module, self.manifest.layers[module], shape)
        if self._reader is not None:
            expected = self._reader.expect(module, shape)
            if expected is not None:
                return expected
        return matrix_size(shape, self._dense_format)
