"""A model's sizes as its settings give them, for planning before any weight is downloaded."""

import copy
import math
from pathlib import Path

from nybble_kernels.weight_format import WeightFormat
from nybble_model.architecture.config import stated_dtype
from nybble_model.architecture.families import read_layout
from nybble_model.errors import NybbleError
from nybble_model.formats.nybble import MAX_INPUTS, recorded_size
from nybble_model.formats.registry import reader_for
from nybble_model.formats.stacks import per_expert_stacks
from nybble_model.planning.sizes import SizedMatrix, matrix_size
from nybble_model.source import Source, as_source


class Outline:
    """A model without its weights. It has those attributes of a `Checkpoint` that follow from the settings."""

    def __init__(self, model: Source | Path) -> None:
        source = as_source(model)
        self.source = source
        self.config = source.config
        self.format = source.quantization.method
        self.manifest = source.manifest
        self.layout = read_layout(self.config)
        self.spec = self.layout.spec
        self._reader = reader_for(source.quantization, self.layout)
        self._dense_format = WeightFormat(type="dense", bits=self._dense_bits())
        self._stacks = per_expert_stacks(self.layout)
        self._routers = {module for site in self.spec.sites() if site.is_router for module in site.modules}

        self.matrices: dict[str, SizedMatrix] = {}
        num_in_vectors = 0
        for part in self.layout.parts():
            for module, shape in self.layout.matrices(part).items():
                self.matrices[module] = self._size(module, shape)
            num_in_vectors += sum(self.layout.vectors(part).values())
        self._vector_bytes = num_in_vectors * self._dense_format.bits // 8
        self.num_parameters = num_in_vectors + sum(math.prod(matrix.shape) for matrix in self.matrices.values())

        self.notes = ["The sizes are from the settings alone. No weights were read."]
        if self._reader is not None:
            self.notes += self._reader.notes

    @property
    def nbytes(self) -> int:
        """The size of all weights, as the kernels take them."""
        return self._vector_bytes + sum(matrix.nbytes for matrix in self.matrices.values())

    def dequantized(self) -> "Outline":
        """The outline that the model would have if every matrix were dense."""
        view = copy.copy(self)
        view.matrices = {module: matrix_size(size.shape, self._dense_format) for module, size in self.matrices.items()}
        return view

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
        if self._reader is not None and module not in self._routers:
            stack = self._stacks.get(module)
            expected = self._reader.expect(module, shape) if stack is None else self._reader.expect_experts(stack)
            if expected is not None:
                return expected
        return matrix_size(shape, self._dense_format)
