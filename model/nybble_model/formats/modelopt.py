"""Reads the NVFP4 and FP8 checkpoints of NVIDIA's Model Optimizer, which may mix the two.

                NVFP4                         FP8
weight          uint8 [N, K / 2]              float8_e4m3fn [N, K]
weight_scale    float8_e4m3fn [N, K / 16]     one for the matrix, or [N]
weight_scale_2  one for the matrix
"""

from fnmatch import fnmatchcase

import torch

from nybble_model.architecture.config import Config
from nybble_model.architecture.layout import Layout
from nybble_model.formats.fp4 import NVFP4_GROUP, find_nvfp4, fp4_grouping
from nybble_model.formats.fp8 import ACTIVATION_SCALES, WEIGHT_ONLY, find_fp8, find_per_tile, fp8_grouping
from nybble_model.formats.grouping import Grouping
from nybble_model.formats.reader import FormatReader, Shape
from nybble_model.formats.repack import Repacked
from nybble_model.storage.quantization_config import MODELOPT_ALGORITHMS, MODELOPT_MIXED, modelopt_algorithms
from nybble_model.storage.tensor_store import TensorStore


class ModelOptReader(FormatReader):
    """The reader for `quant_method: modelopt`."""

    packed_fields = ("weight_scale", "weight_scale_2")
    skippable = ACTIVATION_SCALES

    def __init__(self, settings: Config, layout: Layout) -> None:
        super().__init__(settings, layout)
        self._excluded = settings.strings("ignore") + settings.strings("exclude_modules")
        if modelopt_algorithms(settings) != {"W4A16_NVFP4"}:
            self.note(WEIGHT_ONLY.format("activations"))
        if settings.fields.get("kv_cache_scheme") or settings.fields.get("kv_cache_quant_algo"):
            self.note(WEIGHT_ONLY.format("the KV cache"))

    def expect(self, module: str, shape: Shape) -> Grouping | None:
        algorithm = self._algorithm_of(module)
        if algorithm is None:
            return None
        if MODELOPT_ALGORITHMS[algorithm] == "NVFP4":
            return fp4_grouping(shape, NVFP4_GROUP)
        return fp8_grouping(shape, shape)

    def find(self, store: TensorStore, module: str, shape: Shape) -> Repacked | None:
        dtype = store.dtype(f"{module}.weight")
        if dtype == torch.uint8:
            return find_nvfp4(store, module, shape, "modelopt")
        if dtype != torch.float8_e4m3fn:
            return None
        name = f"{module}.weight_scale"
        row_shape = store.shape(name)
        if row_shape is not None and row_shape in (shape[:1], (shape[0], 1)):
            return find_fp8(store, module, shape, (1, shape[1]), store.find(name, row_shape))
        return find_fp8(store, module, shape, shape, find_per_tile(store, name, shape, shape))

    def _algorithm_of(self, module: str) -> str | None:
        """The module's `quant_algo`, or None if it is to stay dense. A name also stands for the modules inside it."""
        algorithm = self.settings.get("quant_algo", str, None)
        if algorithm != MODELOPT_MIXED:
            is_excluded = any(fnmatchcase(f"{module}.", f"{pattern}.*") for pattern in self._excluded)
            is_linear = self.is_converted(module) or module == self.layout.names.head
            return algorithm if is_linear and not is_excluded else None
        layers = self.settings.child("quantized_layers")
        while module and module not in layers.fields:
            module = module.rpartition(".")[0]
        return layers.child(module).get("quant_algo", str, None)
