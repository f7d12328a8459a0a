"""GPTQ, for GPTQModel, transformers and vLLM. formats/gptq.py gives the layout."""

import re
from collections import Counter
from functools import cached_property
from typing import Any

from torch import Tensor

from nybble_model.export.integer import IntegerExport, Integers, Scheme, words
from nybble_model.formats.gptq import WIDTHS


class GptqExport(IntegerExport):
    name = "gptq"
    settings_file = "quantize_config.json"

    @cached_property
    def _is_version_1(self) -> bool:
        """Every loader takes it, but it cannot hold a zero point of 0, so it is kept for symmetric weights."""
        return all(scheme.is_symmetric for scheme in self.schemes.values())

    def obstacle(self, scheme: Scheme, shape: tuple[int, int]) -> str | None:
        if scheme.bits not in WIDTHS:
            return f"has {scheme.bits} bits, and the format has 2, 3, 4 or 8"
        return (
            f"is {shape[0]} by {shape[1]}, and both must be multiples of 32" if shape[0] % 32 or shape[1] % 32 else None
        )

    def tensors(self, scheme: Scheme, matrix: Integers) -> dict[str, Tensor]:
        return {
            "qweight": words(matrix.codes, scheme.bits).T,
            "qzeros": words(matrix.zeros.T - int(self._is_version_1), scheme.bits),
            "scales": matrix.scales.T,
            "g_idx": matrix.group_index,
        }

    def settings(self) -> dict[str, Any]:
        # desc_act is true for all layers or none: it only tells a loader to heed g_idx.
        is_scattered = any(scheme.is_scattered for scheme in self.schemes.values())
        own = {module: (s.bits, s.group_size, s.is_symmetric) for module, s in self.schemes.items()}
        usual = Counter(own.values()).most_common(1)[0][0]

        def fields(values: tuple[int, int, bool]) -> dict[str, Any]:
            return dict(zip(("bits", "group_size", "sym"), values, strict=True))

        dynamic = {f"-:{re.escape(module)}$": {} for module in self.dense} | {
            f"+:{re.escape(module)}$": fields(values) for module, values in own.items() if values != usual
        }
        return {
            "quant_method": "gptq",
            **fields(usual),
            "desc_act": is_scattered,
            "lm_head": False,
            "checkpoint_format": "gptq" if self._is_version_1 else "gptq_v2",
            **({"dynamic": dynamic} if dynamic else {}),
        }
