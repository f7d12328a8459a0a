"""From the end of the residual stream to logits."""

from typing import Any

from torch import Tensor

from nybble_kernels.backend import Backend, Loaded
from nybble_model.nn.norm import Norm
from nybble_model.nn.rounding import NONE_SPARED, Rounding
from nybble_model.nn.weights import ModelWeights


class Head:
    """The final norm and the language-model head. The caller loads the head's rows, whole or a few at a time."""

    def __init__(self, ops: Backend[Any], weights: ModelWeights) -> None:
        self._ops = ops
        self._module = weights.layout.head
        self._cap = weights.layout.spec.logit_cap
        self.norm = Norm(ops, weights, weights.layout.spec.final_norm)
        transform = weights.matrices[weights.layout.head].transform
        self._transform = None if transform is None else transform.to(ops.device)
        self.nbytes = self.norm.nbytes

    def prepare(self, residual: Tensor) -> Tensor:
        """The input of `logits`, from the output of the last layer."""
        x = self.norm(residual)
        return x if self._transform is None else self._ops.prepare(x, self._transform)

    def logits(self, prepared: Tensor, rows: Loaded, rounding: Rounding = NONE_SPARED) -> Tensor:
        """[num_tokens, rows] fp32."""
        logits = rounding.linear(self._ops, self._module, prepared, rows, float32=True)
        return logits if self._cap is None else self._ops.soft_cap(logits, self._cap)
