"""Puts packed layers in the place of a transformers model's dense ones, in two steps.

Before the weights load, a dense layer is *hollowed*: it keeps its class and its bias, and gives up its weight.
So transformers loads, initializes and places the model as it does any other, and never allocates that weight.
Afterwards the hollow layer is replaced by a packed one.
"""

from collections.abc import Collection
from typing import Any, cast

import torch
from torch import Tensor, nn

from nybble_model.errors import NybbleError
from nybble_model.formats.in_memory import InMemoryWeight
from nybble_quantize.torch_modules.attention import UnfusedAttention
from nybble_quantize.torch_modules.embedding import PackedEmbedding
from nybble_quantize.torch_modules.linear import PackedLinear
from nybble_quantize.torch_modules.matrix import PackedMatrix
from nybble_quantize.torch_modules.swap import is_conv1d, is_plain_attention, is_plain_linear

_ROOM = "nybble_room"  # a hollow layer's buffer, as large as its packed weight, which `device_map` counts and places


def is_linear(layer: nn.Module) -> bool:
    """Whether a PackedLinear can stand in for the layer."""
    return is_plain_linear(layer) or is_conv1d(layer)


def is_embedding(layer: nn.Module) -> bool:
    """Whether a PackedEmbedding can stand in for the layer."""
    if not isinstance(layer, nn.Embedding) or layer.max_norm is not None:
        return False
    is_scaled = type(layer).__name__.endswith("ScaledWordEmbedding") and hasattr(layer, "embed_scale")
    return is_scaled or type(layer).forward is nn.Embedding.forward


def as_rows(layer: nn.Module, weight: Tensor | None = None) -> Tensor:
    """The layer's weight, or another tensor of its shape, as [N, K]."""
    if weight is None:
        weight = cast(Tensor, layer.weight)
    return weight.T if is_conv1d(layer) else weight


def tied_layers(model: Any) -> dict[str, str]:
    """For each layer that takes its weight from another, that other layer."""
    pairs = model.all_tied_weights_keys.items()
    return {
        target.removesuffix(".weight"): source.removesuffix(".weight")
        for target, source in pairs
        if target.endswith(".weight")
    }


def unfuse_attention(model: nn.Module) -> None:
    """Split each nn.MultiheadAttention into linear layers, as `quantize_module` did to the model that was saved."""
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if is_plain_attention(child):
                parent.set_submodule(name, UnfusedAttention(cast(nn.MultiheadAttention, child)))
                vars(parent)["_is_hf_initialized"] = True  # its initializer would look for the fused weight


def check_packable(model: nn.Module, name: str) -> None:
    """Raise NybbleError unless a packed layer can stand in for that one."""
    layer = model.get_submodule(name)
    if not is_linear(layer) and not is_embedding(layer):
        cause = f"{name} is a {type(layer).__name__}, which nybble cannot pack."
        raise NybbleError(cause, "Leave its weight dense, in every layer that shares it.")


def hollow(layer: nn.Module, room_bytes: int, device: torch.device) -> None:
    """Leave only the shape and type of the layer's weight, in a plain attribute that no loader sees."""
    weight = torch.empty_like(cast(Tensor, layer.weight), device="meta")
    del layer.weight
    layer.weight = weight
    layer.register_buffer(_ROOM, torch.empty(room_bytes, dtype=torch.uint8, device=device), persistent=False)


def untie(model: Any, layers: Collection[str]) -> None:
    """Stop transformers from tying these layers' dense weights, now and whenever `tie_weights` is called."""
    weights = {f"{name}.weight" for name in layers}
    if weights.isdisjoint(model.all_tied_weights_keys):
        return
    for prefix, module in model.named_modules():
        if not hasattr(module, "all_tied_weights_keys"):
            continue
        own = {name.removeprefix(f"{prefix}.") for name in weights} if prefix else weights
        if own.isdisjoint(module.all_tied_weights_keys):
            continue
        ties = {target: source for target, source in module.all_tied_weights_keys.items() if target not in own}
        module.all_tied_weights_keys = ties
        module._tied_weights_keys = dict(ties)  # from which `tie_weights` lists them anew


def install(model: nn.Module, names: list[str], packed: InMemoryWeight, *, int8: bool) -> None:
    """Replace a layer, and those after it in `names`, which are tied to it. They share one copy on each device."""
    matrices: dict[torch.device, PackedMatrix] = {}
    for name in names:
        dense = model.get_submodule(name)
        weight = as_rows(dense)
        device = getattr(dense, _ROOM, weight).device
        setattr(dense, _ROOM, None)  # the packed weight needs its memory
        if device not in matrices:
            like = torch.empty(0, dtype=weight.dtype, device=device)
            matrices[device] = PackedMatrix(packed, weight.shape[1], like, int8=int8)
            matrices[device].move_to_gpu()
        layer = _packed_layer(dense, matrices[device], is_tied=name != names[0])
        layer.train(dense.training)
        _move_hook(dense, layer)
        model.set_submodule(name, layer)


def _packed_layer(dense: Any, matrix: PackedMatrix, *, is_tied: bool) -> nn.Module:
    if is_linear(dense):
        return PackedLinear(matrix, dense.bias, is_tied=is_tied)
    scale = float(getattr(dense, "embed_scale", 1.0))
    return PackedEmbedding(matrix, padding_idx=dense.padding_idx, scale=scale, is_tied=is_tied)


def _move_hook(old: nn.Module, new: nn.Module) -> None:
    """In a model on several devices, accelerate's hook brings each layer's input to that layer's device."""
    hook: Any = getattr(old, "_hf_hook", None)
    if hook is not None:
        from accelerate.hooks import add_hook_to_module  # type: ignore[import-untyped]

        add_hook_to_module(new, hook)
