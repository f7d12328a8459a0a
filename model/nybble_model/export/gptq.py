"""Exports to GPTQ, for GPTQModel, transformers and vLLM. formats/gptq.py gives the layout."""

import logging
import re
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nybble_model.checkpoint import Checkpoint
from nybble_model.export.integer import IntegerExport, IntegerMatrix, IntegerScheme, pack_words
from nybble_model.export.vllm import with_fused_names
from nybble_model.formats.gptq import WIDTHS

log = logging.getLogger(__name__)


class GptqExport(IntegerExport):
    """The export for `--format gptq`."""

    name = "gptq"
    settings_file = "quantize_config.json"

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        # Every loader takes version 1, but it cannot hold a zero point of 0, so it is kept for symmetric weights.
        self._is_version_1 = all(scheme.is_symmetric for scheme in self.schemes.values())
        # transformers reads no settings by module, so all that can be made alike without loss is.
        self._group_size = self.common_group_size(self.schemes)
        for module, scheme in self.schemes.items():
            self.schemes[module] = replace(scheme, group_size=self._group_size, is_symmetric=self._is_version_1)
        routers = {module for site in checkpoint.spec.sites() if site.is_router for module in site.modules}
        widths = {scheme.bits for scheme in self.schemes.values()}
        others = [module for module in self.dense if module not in routers]
        if len(widths) > 1 or others:
            example = f", as {others[0]} is dense" if others else ""
            log.warning(
                "The layers' widths differ%s. GPTQModel opens such a model, but transformers' loader does not.", example
            )

    def obstacle(self, module: str, scheme: IntegerScheme) -> str | None:
        num_outputs, num_inputs = self.stored_shape(module)
        if scheme.bits not in WIDTHS:
            return f"has {scheme.bits} bits, and the format has 2, 3, 4 or 8"
        if num_outputs % 32 or num_inputs % 32:
            return f"is {num_outputs} by {num_inputs}, and both must be multiples of 32"
        return None

    def vllm_obstacle(self) -> str | None:
        if not self._is_version_1:
            return "the weights have zero points, and it takes only symmetric ones"
        return super().vllm_obstacle()

    def tensors(self, scheme: IntegerScheme, matrix: IntegerMatrix) -> dict[str, Tensor]:
        zeros = matrix.zeros - 1 if self._is_version_1 else matrix.zeros
        return {
            "qweight": pack_words(matrix.codes, scheme.bits).T,
            "qzeros": pack_words(zeros.T, scheme.bits),
            "scales": matrix.scales.T,
            "g_idx": matrix.group_index,
        }

    def module_tensors(self, module: str, dtype: torch.dtype | None) -> dict[str, Tensor]:
        tensors = super().module_tensors(module, dtype)
        if module == self.checkpoint.layout.names.head and not module.endswith("lm_head"):
            # Under transformers 5, GPTQModel looks for no other name, and goes on with an unfilled head.
            tensors["lm_head.weight"] = tensors[f"{module}.weight"].clone()
        return tensors

    def settings(self) -> dict[str, Any]:
        ((usual_bits, _),) = Counter(scheme.bits for scheme in self.schemes.values()).most_common(1)
        settings: dict[str, Any] = {
            "quant_method": "gptq",
            "bits": usual_bits,
            "group_size": self._group_size,
            "sym": self._is_version_1,
            "desc_act": any(scheme.is_act_order for scheme in self.schemes.values()),
            "lm_head": False,
            "checkpoint_format": "gptq" if self._is_version_1 else "gptq_v2",
        }
        rules: dict[str, dict[str, int]] = {f"-:{re.escape(name)}$": {} for name in with_fused_names(self.dense)}
        rules |= {f"-:{re.escape(prefix)}.*": {} for prefix in self.dense_prefixes}
        for bits in sorted({scheme.bits for scheme in self.schemes.values()} - {usual_bits}):
            modules = [module for module, scheme in self.schemes.items() if scheme.bits == bits]
            rules |= {f"+:{re.escape(name)}$": {"bits": bits} for name in with_fused_names(modules)}
        if rules:
            settings["dynamic"] = rules
        return settings
