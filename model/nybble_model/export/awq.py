"""Exports to AWQ's GEMM layout, for transformers, AutoAWQ and vLLM. formats/awq.py gives the layout."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nybble_model.architecture.mlp import MlpSpec
from nybble_model.checkpoint import Checkpoint
from nybble_model.export.integer import WHOLE_ROW, IntegerExport, IntegerMatrix, IntegerScheme, pack_words
from nybble_model.export.vllm import with_fused_names

_BITS = 4
_INTERLEAVE = [0, 2, 4, 6, 1, 3, 5, 7]  # the outputs in a word, from its lowest nibble
_KERNEL_GROUP_SIZES = (32, 64, 128)  # those that the loaders' GPU kernels take


class AwqExport(IntegerExport):
    """The export for `--format awq`."""

    name = "awq"

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._group_size = self.common_group_size(self.schemes)  # the format has no settings by module
        if self._group_size != WHOLE_ROW:
            self._group_size = math.gcd(self._group_size, max(_KERNEL_GROUP_SIZES))
        for module, scheme in self.schemes.items():
            self.schemes[module] = replace(scheme, group_size=self._group_size, is_symmetric=False)
        mixers = [sublayer.mixer for layer in checkpoint.spec.layers for sublayer in layer.sublayers]
        self._behind_activation = {mlp.down.module for mlp in mixers if isinstance(mlp, MlpSpec) and mlp.gate is None}

    def obstacle(self, module: str, scheme: IntegerScheme) -> str | None:
        num_outputs = self.stored_shape(module)[0]
        if self.checkpoint.layout.is_transposed(module):
            return "is a Conv1D, and the format's loaders replace only Linear layers"
        if scheme.bits != _BITS:
            return f"has {scheme.bits} bits, and the format has only {_BITS}"
        if scheme.is_act_order:
            return "has act-order groups"
        if num_outputs % len(_INTERLEAVE):
            return f"has {num_outputs} outputs, which must be a multiple of {len(_INTERLEAVE)}"
        return None

    def vllm_obstacle(self) -> str | None:
        if self._group_size not in (WHOLE_ROW, *_KERNEL_GROUP_SIZES):
            return f"its groups have {self._group_size} weights, and it takes 32, 64 or 128"
        return super().vllm_obstacle()

    def tensors(self, scheme: IntegerScheme, matrix: IntegerMatrix) -> dict[str, Tensor]:
        return {
            "qweight": _pack_outputs(matrix.codes),
            "qzeros": _pack_outputs(matrix.zeros),
            "scales": matrix.scales.T,
        }

    def module_tensors(self, module: str, dtype: torch.dtype | None) -> dict[str, Tensor]:
        tensors = super().module_tensors(module, dtype)
        if module in self._behind_activation:  # loaders divide an ungated MLP's activations by these
            num_inputs = self.checkpoint.matrices[module].shape[1]
            tensors[f"{module.rpartition('.')[0]}.act.scales"] = torch.ones(num_inputs, dtype=torch.float16)
        return tensors

    def settings(self) -> dict[str, Any]:
        return {
            "quant_method": "awq",
            "bits": _BITS,
            "group_size": self._group_size,
            "zero_point": True,
            "version": "gemm",
            "modules_to_not_convert": with_fused_names(self.dense) + self.dense_prefixes or None,
        }


def _pack_outputs(values: Tensor) -> Tensor:
    """From [N, R] uint8 values of 4 bits to [R, N / 8] int32 words."""
    interleaved = values.T.unflatten(1, (-1, len(_INTERLEAVE)))[:, :, _INTERLEAVE]
    return pack_words(interleaved.flatten(1), _BITS)
