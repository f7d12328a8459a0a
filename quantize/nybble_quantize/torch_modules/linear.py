"""A torch layer that multiplies by packed weights on our kernels."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from nybble_kernels.backend import Backend
from nybble_kernels.transform import InputTransform
from nybble_kernels.weights import AffineWeight
from nybble_model.backends import cpu_backend, triton_backend
from nybble_model.formats.in_memory import InMemoryWeight
from nybble_model.formats.lazy import fold
from nybble_model.formats.nybble import restore_packed, store_packed
from nybble_model.host import usable_cpus
from nybble_model.storage.manifest import MatrixRecord
from nybble_quantize.methods.grid import AffineGrid

_PLACEHOLDER_SHAPE = (1,)  # of what a state dict holds under the name of the dense weight


@dataclass(frozen=True, slots=True)
class _LoadedWeight:
    """A weight as one back end has repacked it, with its transform on that back end's device."""

    backend: Backend[Any]
    weight: Any
    transform: InputTransform | None


@cache
def _backend(device: torch.device, is_bfloat16: bool, int8: bool) -> Backend[Any]:
    if device.type == "cpu":
        return cpu_backend(min(usable_cpus(), torch.get_num_threads()), torch.float16, int8)
    return triton_backend(device, torch.bfloat16 if is_bfloat16 else torch.float16, int8=False)


class PackedLinear(nn.Module):
    """A quantized stand-in for nn.Linear. Its weight is repacked for a device when its first input arrives there."""

    def __init__(self, packed: InMemoryWeight, bias: nn.Parameter | None, like: Tensor, *, int8: bool) -> None:
        """`like` has the type and device of the weight that this replaces. With `int8`, a CPU rounds activations."""
        super().__init__()
        self.out_features, self.in_features = packed.shape
        self.bias = bias
        self._packed = packed
        self._int8 = int8
        self._loaded: _LoadedWeight | None = None
        self._like: Tensor
        self.register_buffer("_like", like.new_empty(0), persistent=False)  # follows .to() and .half()

    def forward(self, x: Tensor) -> Tensor:
        """Takes and returns what nn.Linear does."""
        if x.shape[-1] != self.in_features:
            raise ValueError(f"This layer takes {self.in_features} features, and its input is {list(x.shape)}.")
        y: Tensor = _Multiply.apply(x, self)  # type: ignore[no-untyped-call]
        return y if self.bias is None else y + self.bias

    @property
    def weight(self) -> Tensor:
        """A dense copy, made on each use, for code that reads a layer's weight and does not call it."""
        packed = self.packed_weight()
        return fold(packed.weight.dequantize(), packed.transform, self.in_features).to(self._like)

    @property
    def record(self) -> MatrixRecord:
        """The weight's format and transform, as a manifest records them."""
        record, _ = store_packed("", self._packed.weight, self._packed.transform)
        return record

    def packed_weight(self) -> InMemoryWeight:
        """The weight in a checkpoint's layout. A CPU keeps only the kernels' copy of the codes, so it is read back."""
        weight = self._packed.weight
        assert isinstance(weight, AffineWeight)
        if not weight.codes.is_meta:
            return self._packed
        assert self._loaded is not None
        every_row = torch.arange(self.out_features, dtype=torch.int32)
        values = self._loaded.backend.embed(every_row, self._loaded.weight)
        zeros = torch.full_like(weight.scales, 2 ** (weight.bits - 1)) if weight.zeros is None else weight.zeros
        grid = AffineGrid(weight.format, weight.scales.float(), zeros.float())
        return replace(self._packed, weight=grid.pack(grid.nearest_codes(values)))

    def multiply(self, x: Tensor) -> Tensor:
        """The product of activations and weight, without the bias or a gradient."""
        loaded = self._load_for(x)
        backend = loaded.backend
        rows = x.reshape(-1, self.in_features).to(backend.dtype).contiguous()
        if loaded.transform is not None:
            rows = backend.prepare(rows, loaded.transform)
        y = backend.linear(rows, loaded.weight).to(x.dtype).contiguous()
        return y.view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bits={self.record.bits}"

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_packed": self.packed_weight(), "_loaded": None}

    def _load_for(self, x: Tensor) -> _LoadedWeight:
        """The weight on the back end that suits these activations. It is repacked only when that changes."""
        backend = _backend(x.device, x.is_cuda and x.dtype == torch.bfloat16, self._int8)
        if self._loaded is not None and self._loaded.backend is backend:
            return self._loaded
        self._packed = self.packed_weight()
        weight, transform = self._packed.weight, self._packed.transform
        assert isinstance(weight, AffineWeight)
        on_device = None if transform is None else transform.to(x.device)
        self._loaded = _LoadedWeight(backend, backend.load(weight), on_device)
        if x.is_cpu:  # or host memory would hold the codes twice
            self._packed = InMemoryWeight(replace(weight, codes=weight.codes.to("meta")), transform)
        return self._loaded

    def _packed_tensors(self, prefix: str) -> dict[str, Tensor]:
        packed = self.packed_weight()
        _, tensors = store_packed(f"{prefix}weight", packed.weight, packed.transform)
        return tensors

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update(self._packed_tensors(prefix))
        # transformers only warns of a missing weight, and fills it at random. One of the wrong shape, it refuses.
        destination[f"{prefix}weight"] = torch.full(_PLACEHOLDER_SHAPE, torch.nan)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        _, _, missing_keys, _, error_messages = arguments
        own = self._packed_tensors(prefix)
        placeholder = state_dict.pop(f"{prefix}weight", None)
        if placeholder is not None and placeholder.shape != _PLACEHOLDER_SHAPE:
            error_messages.append(f"{prefix}weight is dense, and this layer is packed.")
        given = {}
        for name, tensor in own.items():
            if name not in state_dict:
                missing_keys.append(name)
                continue
            value = state_dict.pop(name)
            if value.shape == tensor.shape and value.dtype == tensor.dtype:
                given[name] = value.cpu().clone()
            else:
                error_messages.append(f"{name} was packed with other settings.")
        if len(given) == len(own):
            self._packed = restore_packed(f"{prefix}weight", self.record, given, self.in_features)
            self._loaded = None
        super()._load_from_state_dict(state_dict, prefix, *arguments)


class _Multiply(torch.autograd.Function):
    """A packed matmul that lets gradients pass to its input, so that other layers can still be trained."""

    @staticmethod
    def forward(context: Any, x: Tensor, layer: PackedLinear) -> Tensor:
        context.layer = layer
        return layer.multiply(x).detach()  # not a view, which callers could not change in place

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0] @ context.layer.weight.to(gradients[0]), None
