"""A model's sizes as its settings give them, for planning before any weight is downloaded."""

from pathlib import Path

import torch

from nybble_kernels.transform import InputTransform
from nybble_model.architecture.config import stated_dtype
from nybble_model.architecture.families import read_layout
from nybble_model.errors import NybbleError, damaged
from nybble_model.formats.grouping import some_order
from nybble_model.formats.nybble import QUANT_METHOD
from nybble_model.formats.registry import READERS
from nybble_model.planning.sizes import SizedMatrix, dense_size, packed_size
from nybble_model.storage.folder import read_config
from nybble_model.storage.manifest import Layer, read_manifest
from nybble_model.storage.quantization_config import read_settings

_WIDEST = 1 << 20  # far above any model; a damaged width would exhaust memory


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

        def matrix(module: str, shape: tuple[int, int]) -> SizedMatrix:
            if shape[1] > _WIDEST:
                raise NybbleError(f"config.json gives {module} {shape[1]} inputs.", "Correct it.")
            if self.manifest and module in self.manifest.layers:
                return _recorded(module, self.manifest.layers[module], shape)
            return (reader.expect(module, shape) if reader else None) or dense_size(shape, element_bytes)

        parts = layout.parts()
        self.matrices = {name: matrix(name, shape) for part in parts for name, shape in layout.matrices(part).items()}
        num_in_vectors = sum(sum(layout.vectors(part).values()) for part in parts)
        self.nbytes = sum(m.nbytes for m in self.matrices.values()) + element_bytes * num_in_vectors
        self.num_parameters = sum(m.shape[0] * m.shape[1] for m in self.matrices.values()) + num_in_vectors
        self.notes = ["The sizes are from the settings alone. No weights were read.", *(reader.notes if reader else [])]


def _recorded(module: str, layer: Layer, shape: tuple[int, int]) -> SizedMatrix:
    transform = None
    if record := layer.transform:
        width = record.gathered_width or shape[1]
        if not shape[1] <= width <= _WIDEST or record.hadamard not in [2**i for i in range(13) if width % 2**i == 0]:
            raise damaged(module, f"no kernel takes {record}")
        # A gather that only pads is taken to keep the order, and any other to shuffle it.
        gather = some_order(width) if width == shape[1] else torch.arange(width)
        transform = InputTransform(
            gather=gather.where(gather < shape[1], -1).int() if record.gathered_width else None,
            scale=torch.ones(width) if record.has_scale else None,
            hadamard=record.hadamard,
        )
    if not 1 <= layer.bits <= 8:
        raise damaged(module, f"no kernel takes {layer.bits} bits")
    return packed_size(
        shape,
        layer.bits,
        layer.group_size,
        has_zeros=layer.has_zeros,
        is_codebook=layer.type == "codebook",
        weights_per_code=layer.weights_per_code,
        transform=transform,
    )
