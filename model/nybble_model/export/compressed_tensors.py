"""compressed-tensors' pack-quantized format, for transformers and vLLM. formats/compressed_tensors.py gives it."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from nybble_model.export.integer import IntegerExport, IntegerMatrix, IntegerScheme, pack_words


class CompressedTensorsExport(IntegerExport):
    name = "compressed-tensors"

    def obstacle(self, scheme: IntegerScheme, shape: tuple[int, int]) -> str | None:
        if self.checkpoint.layout.names.transposed:
            return "is a Conv1D, and the format has only Linear layers"
        return "has act-order groups, which the format's library no longer loads" if scheme.is_act_order else None

    def tensors(self, scheme: IntegerScheme, matrix: IntegerMatrix) -> dict[str, Tensor]:
        return {
            "weight_packed": pack_words(matrix.codes, scheme.bits),
            "weight_scale": matrix.scales,
            "weight_shape": torch.tensor(matrix.codes.shape),
            **({} if scheme.is_symmetric else {"weight_zero_point": pack_words(matrix.zeros.T, scheme.bits).T}),
        }

    def settings(self) -> dict[str, Any]:
        groups = {}
        for index, (scheme, _) in enumerate(Counter(self.schemes.values()).most_common()):
            is_whole = scheme.group_size == -1
            groups[f"group_{index}"] = {
                "targets": [module for module, own in self.schemes.items() if own == scheme] if index else ["Linear"],
                "format": "pack-quantized",
                "input_activations": None,
                "weights": {
                    "type": "int",
                    "num_bits": scheme.bits,
                    "symmetric": scheme.is_symmetric,
                    "strategy": "channel" if is_whole else "group",
                    "group_size": None if is_whole else scheme.group_size,
                },
            }
        return {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": [*self.dense, *sorted({"lm_head", self.checkpoint.layout.names.head})],
        }
