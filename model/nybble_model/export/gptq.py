"""GPTQ, for GPTQModel, transformers and vLLM. formats/gptq.py gives the layout."""

import logging
import math
import re
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nybble_model.checkpoint import Checkpoint
from nybble_model.export.integer import IntegerExport, IntegerMatrix, IntegerScheme, pack_words
from nybble_model.formats.gptq import WIDTHS

log = logging.getLogger(__name__)


class GptqExport(IntegerExport):
    name = "gptq"
    settings_file = "quantize_config.json"

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        # Every loader takes version 1, but it cannot hold a zero point of 0, so it is kept for symmetric weights.
        self._is_version_1 = all(scheme.is_symmetric for scheme in self.schemes.values())
        # transformers reads no settings by layer, so all that can be made alike without loss is.
        size = -1
        if sizes := {scheme.group_size for scheme in self.schemes.values()} - {-1}:
            size = math.gcd(*sizes, *(checkpoint.matrices[module].shape[1] for module in self.schemes))
        alike: dict[str, Any] = {"group_size": size, "is_symmetric": self._is_version_1}
        self.schemes = {module: replace(scheme, **alike) for module, scheme in self.schemes.items()}
        if "dynamic" in self.settings():
            log.warning("The layers' widths differ. GPTQModel opens such a model, but transformers' loader does not.")

    def obstacle(self, scheme: IntegerScheme, shape: tuple[int, int]) -> str | None:
        if scheme.bits not in WIDTHS:
            return f"has {scheme.bits} bits, and the format has 2, 3, 4 or 8"
        return (
            f"is {shape[0]} by {shape[1]}, and both must be multiples of 32" if shape[0] % 32 or shape[1] % 32 else None
        )

    def tensors(self, scheme: IntegerScheme, matrix: IntegerMatrix) -> dict[str, Tensor]:
        return {
            "qweight": pack_words(matrix.codes, scheme.bits).T,
            "qzeros": pack_words(matrix.zeros.T - int(self._is_version_1), scheme.bits),
            "scales": matrix.scales.T,
            "g_idx": matrix.group_index,
        }

    def module_tensors(self, module: str, element: torch.dtype | None) -> dict[str, Tensor]:
        tensors = super().module_tensors(module, element)
        if module == self.checkpoint.layout.names.head != "lm_head":
            # Under transformers 5, GPTQModel looks for no other name, and goes on with an unfilled head.
            tensors["lm_head.weight"] = tensors[f"{module}.weight"].clone()
        return tensors

    def settings(self) -> dict[str, Any]:
        schemes = self.schemes.values()
        bits = Counter(scheme.bits for scheme in schemes).most_common(1)[0][0]
        dynamic: dict[str, dict[str, int]] = {f"-:{re.escape(module)}$": {} for module in self.dense}
        dynamic |= {f"+:{re.escape(name)}$": {"bits": s.bits} for name, s in self.schemes.items() if s.bits != bits}
        return {
            "quant_method": "gptq",
            "bits": bits,
            "group_size": next(iter(schemes)).group_size,
            "sym": self._is_version_1,
            "desc_act": any(scheme.is_act_order for scheme in schemes),
            "lm_head": False,
            "checkpoint_format": "gptq" if self._is_version_1 else "gptq_v2",
            **({"dynamic": dynamic} if dynamic else {}),
        }
