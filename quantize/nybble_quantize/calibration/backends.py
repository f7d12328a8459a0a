"""The back ends on which the quantizer runs the decoder's layers, in fp32."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from nybble_kernels.backend import Backend, Experts
from nybble_kernels.cpu.backend import CpuBackend
from nybble_kernels.cpu.native import load_module, supported_isas
from nybble_kernels.cpu.quantizing import QuantizingKernels
from nybble_kernels.reference.backend import PlainLayer, ReferenceBackend
from nybble_kernels.transform import InputTransform
from nybble_kernels.weights import DenseWeight, Weight
from nybble_quantize.calibration.rotation import transform_inputs


class ExactBackend(ReferenceBackend):
    """The reference ops, which are differentiable, with a Hadamard rotation that is faster on many tokens."""

    def prepare(self, x: Tensor, transform: InputTransform) -> Tensor:
        if transform.gather is None:
            return transform_inputs(x, transform)
        return super().prepare(x, transform)


class _NativeBackend(CpuBackend):
    """The server's kernels run a packed layer several times faster than torch does. A dense one they do not."""

    def load(self, weight: Weight, bias: Tensor | None = None) -> Any:
        if isinstance(weight, DenseWeight):
            return PlainLayer(weight, bias)
        return super().load(weight, bias)

    def linear(self, x: Tensor, layer: Any, *, float32: bool = False) -> Tensor:
        if isinstance(layer, PlainLayer):
            return ReferenceBackend().linear(x, layer)
        return super().linear(x, layer)

    def load_experts(self, weight: Weight, bias: Tensor | None, num_experts: int) -> Experts[Any]:
        if isinstance(weight, DenseWeight):
            return ReferenceBackend().load_experts(weight, bias, num_experts)
        return super().load_experts(weight, bias, num_experts)

    def expert_linear(self, x: Tensor, experts: Experts[Any], routes: Tensor) -> Tensor:
        if isinstance(experts.stacked, PlainLayer):
            return ReferenceBackend().expert_linear(x, experts, routes)
        return super().expert_linear(x, experts, routes)

    def head_linear(self, x: Tensor, heads: Experts[Any]) -> Tensor:
        return ReferenceBackend().head_linear(x, heads)

    def without_rounding(self, layer: Any) -> Any:
        return layer if isinstance(layer, PlainLayer) else super().without_rounding(layer)


def fastest_backend(exact: ExactBackend) -> Backend[Any]:
    """The back end for calibration text on that device, where neither gradients nor the last digits are needed."""
    if exact.device.type == "cpu" and supported_isas()[0] != "portable":
        return _NativeBackend(num_threads=torch.get_num_threads(), kv_dtype=torch.float32)
    return exact


def kernels_for(weight: Tensor, *, portable: bool = False) -> QuantizingKernels | None:
    """The CPU's kernels for rounding these weights. None where torch does the same work, as on a GPU.

    The portable kernels are taken only if asked for, since torch is faster at most of their work.
    """
    if not weight.is_cpu or find_spec("nybble_kernels.cpu._portable") is None:  # a GPU needs no built checkout
        return None
    isa = supported_isas()[0]
    return None if isa == "portable" and not portable else QuantizingKernels(load_module(isa))
