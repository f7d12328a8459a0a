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


@dataclass(frozen=True, slots=True)
class _Loaded:
    ops: Backend[Any]
    layer: Any
    transform: InputTransform | None


@cache
def _backend(device: torch.device, is_bfloat16: bool, int8: bool) -> Backend[Any]:
    if device.type == "cpu":
        return cpu_backend(min(usable_cpus(), torch.get_num_threads()), torch.float16, int8)
    return triton_backend(device, torch.bfloat16 if is_bfloat16 else torch.float16, int8=False)


class PackedLinear(nn.Module):
    """Stands in for nn.Linear. It is repacked for a device when its first input arrives there."""

    def __init__(self, held: InMemoryWeight, bias: nn.Parameter | None, like: Tensor, *, int8: bool) -> None:
        """`like` has the type and device of the weight that this replaces. `int8`: a CPU rounds the inputs."""
        super().__init__()
        self.out_features, self.in_features = held.shape
        self.bias, self._held, self._int8 = bias, held, int8
        self._loaded: _Loaded | None = None
        self._like: Tensor
        self.register_buffer("_like", like.new_empty(0), persistent=False)  # follows .to() and .half()

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.in_features:
            raise ValueError(f"This layer takes {self.in_features} features, and its input is {list(x.shape)}.")
        y: Tensor = _Multiply.apply(x, self)  # type: ignore[no-untyped-call]
        return y if self.bias is None else y + self.bias

    @property
    def weight(self) -> Tensor:
        """A dense copy, made on each use, for code that reads a layer's weight and does not call it."""
        held = self.held()
        return fold(held.weight.dequantize(), held.transform, self.in_features).to(self._like)

    @property
    def record(self) -> MatrixRecord:
        assert isinstance(self._held.weight, AffineWeight)
        return store_packed("", self._held.weight, self._held.transform)[0]

    def held(self) -> InMemoryWeight:
        """In the layout of a checkpoint. On a CPU only the kernels' copy of the codes is kept, so it is read back."""
        weight = self._held.weight
        assert isinstance(weight, AffineWeight)
        if not weight.codes.is_meta:
            return self._held
        assert self._loaded
        values = self._loaded.ops.embed(torch.arange(self.out_features, dtype=torch.int32), self._loaded.layer)
        zeros = torch.full_like(weight.scales, 2 ** (weight.bits - 1)) if weight.zeros is None else weight.zeros
        grid = AffineGrid(weight.format, weight.scales.float(), zeros.float())
        return replace(self._held, weight=grid.pack(grid.nearest_codes(values)))

    def multiply(self, x: Tensor) -> Tensor:
        ops = _backend(x.device, x.is_cuda and x.dtype == torch.bfloat16, self._int8)
        if not self._loaded or self._loaded.ops is not ops:
            self._held = held = self.held()
            self._loaded = _Loaded(ops, ops.load(held.weight), held.transform and held.transform.to(x.device))
            if x.is_cpu and isinstance(held.weight, AffineWeight):
                self._held = replace(held, weight=replace(held.weight, codes=held.weight.codes.to("meta")))
        rows = x.reshape(-1, self.in_features).to(ops.dtype).contiguous()
        if self._loaded.transform:
            rows = ops.prepare(rows, self._loaded.transform)
        y = ops.linear(rows, self._loaded.layer).to(x.dtype).contiguous()
        return y.view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bits={self.record.bits}"

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_held": self.held(), "_loaded": None}

    def _packed_tensors(self, prefix: str) -> dict[str, Tensor]:
        held = self.held()
        assert isinstance(held.weight, AffineWeight)
        return store_packed(f"{prefix}weight", held.weight, held.transform)[1]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update(self._packed_tensors(prefix))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        _, _, missing_keys, _, messages = arguments
        own = self._packed_tensors(prefix)
        given = {name: state_dict.pop(name).cpu().clone() for name in own if name in state_dict}
        missing_keys += own.keys() - given.keys()
        if wrong := [name for name, t in given.items() if (t.shape, t.dtype) != (own[name].shape, own[name].dtype)]:
            messages.append(f"{wrong[0]} was packed with other settings.")
        elif len(given) == len(own):
            self._held, self._loaded = restore_packed(f"{prefix}weight", self.record, given, self.in_features), None
        super()._load_from_state_dict(state_dict, prefix, *arguments)


class _Multiply(torch.autograd.Function):
    """Lets gradients pass to the input, so that other layers can still be trained."""

    @staticmethod
    def forward(context: Any, x: Tensor, layer: PackedLinear) -> Tensor:
        context.layer = layer
        return layer.multiply(x).detach()  # not a view, which callers could not change in place

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0] @ context.layer.weight.to(gradients[0]), None
