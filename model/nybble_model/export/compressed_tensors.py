"""Exports to compressed-tensors' pack-quantized format, for transformers and vLLM.

formats/compressed_tensors.py gives the layout.
"""

import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from nybble_model.export.integer import WHOLE_ROW, IntegerExport, IntegerMatrix, IntegerScheme, pack_words
from nybble_model.export.vllm import with_fused_names


class CompressedTensorsExport(IntegerExport):
    """The export for `--format compressed-tensors`."""

    name = "compressed-tensors"

    def obstacle(self, module: str, scheme: IntegerScheme) -> str | None:
        if self.checkpoint.layout.is_transposed(module):
            return "is a Conv1D, and the format has only Linear layers"
        if scheme.is_act_order:
            return "has act-order groups, which the format's library no longer loads"
        if module in self.stacks and not scheme.is_symmetric:
            return "has zero points, which transformers does not read for experts"
        return None

    def tensors(self, scheme: IntegerScheme, matrix: IntegerMatrix) -> dict[str, Tensor]:
        tensors = {
            "weight_packed": pack_words(matrix.codes, scheme.bits),
            "weight_scale": matrix.scales,
            "weight_shape": torch.tensor(matrix.codes.shape),
        }
        if not scheme.is_symmetric:
            tensors["weight_zero_point"] = pack_words(matrix.zeros.T, scheme.bits).T
        return tensors

    def settings(self) -> dict[str, Any]:
        modules_of: dict[IntegerScheme, list[str]] = defaultdict(list)
        for module, scheme in self.schemes.items():
            modules_of[scheme].append(module)
        # The commonest scheme targets the whole class. The others name their modules, which takes precedence.
        # Where there are experts, it is theirs that does, since transformers looks for it there.
        of_experts = {self.schemes[module] for module in self.stacks}
        commonest, *others = sorted(modules_of, key=lambda scheme: (scheme not in of_experts, -len(modules_of[scheme])))
        groups = [_config_group(commonest, ["Linear"])]
        groups += [_config_group(scheme, with_fused_names(modules_of[scheme])) for scheme in others]
        heads = sorted({"lm_head", self.checkpoint.layout.names.head})
        return {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": self.dense + heads + [f"re:{re.escape(prefix)}.*" for prefix in self.dense_prefixes],
        }


def _config_group(scheme: IntegerScheme, targets: list[str]) -> dict[str, Any]:
    is_per_channel = scheme.group_size == WHOLE_ROW
    return {
        "targets": targets,
        "format": "pack-quantized",
        "input_activations": None,
        "weights": {
            "type": "int",
            "num_bits": scheme.bits,
            "symmetric": scheme.is_symmetric,
            "strategy": "channel" if is_per_channel else "group",
            "group_size": None if is_per_channel else scheme.group_size,
        },
    }
