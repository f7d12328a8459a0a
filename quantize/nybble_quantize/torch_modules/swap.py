"""Finds a model's linear layers, and replaces submodules in a way that can be undone."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar, cast

from torch import nn

from nybble_quantize.torch_modules.attention import UnfusedAttention, plain_linear

log = logging.getLogger(__name__)

M = TypeVar("M", bound=nn.Module)

# By name, since importing them is slow.
_CONV1D = "transformers.pytorch_utils.Conv1D"
_FALCON_LINEAR = "transformers.models.falcon.modeling_falcon.FalconLinear"  # its own forward computes the same
_WAS_CONV1D = "nybble_was_conv1d"


def is_plain_linear(module: nn.Module) -> bool:
    """Whether a module is an nn.Linear and no more. A subclass with its own forward does more."""
    if not isinstance(module, nn.Linear):
        return False
    return type(module).forward is nn.Linear.forward or _class_name(module) == _FALCON_LINEAR


def is_plain_attention(module: nn.Module) -> bool:
    """Whether a module is an nn.MultiheadAttention and no more, so that an UnfusedAttention equals it."""
    return isinstance(module, nn.MultiheadAttention) and type(module).forward is nn.MultiheadAttention.forward


def is_conv1d(module: nn.Module) -> bool:
    """Whether a module is transformers' Conv1D: a linear layer whose weight is [K, N]."""
    return _class_name(module) == _CONV1D


def was_conv1d(module: nn.Module) -> bool:
    """Whether a module is the nn.Linear that `swapping` made of a Conv1D, and so holds that one's weight transposed."""
    return hasattr(module, _WAS_CONV1D)


class ModuleSwapper:
    """Replaces submodules wherever they occur in a model, and puts on `undo` the steps that bring them back."""

    def __init__(self, model: nn.Module, undo: ExitStack) -> None:
        self.root = model
        self._undo = undo

    def linears(self) -> dict[str, nn.Linear]:
        """The plain linear layers, by name."""
        return {name: cast(nn.Linear, module) for name, module in self.root.named_modules() if is_plain_linear(module)}

    def replace(self, old: nn.Module, new: nn.Module) -> None:
        """Put `new` in every place that holds `old`, which may be the root."""
        new.train(old.training)
        if old is self.root:
            self.set(self, "root", new)
            return
        places = [name for name, module in self.root.named_modules(remove_duplicate=False) if module is old]
        for place in places:
            parent, _, child = place.rpartition(".")
            self.set(self.root.get_submodule(parent), child, new)

    def set(self, owner: object, name: str, value: object) -> None:
        """Set an attribute in a way that can be undone."""
        self._undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)


@contextmanager
def swapping(model: nn.Module) -> Iterator[ModuleSwapper]:
    """A swapper for the model, whose changes are all undone on an error.

    First, the modules that hide a linear layer are replaced by equals that show it.
    """
    with ExitStack() as undo:
        swapper = ModuleSwapper(model, undo)
        for module in list(model.modules()):
            if is_plain_attention(module):
                swapper.replace(module, UnfusedAttention(cast(nn.MultiheadAttention, module)))
            elif isinstance(module, nn.MultiheadAttention):
                log.warning("%s has its own forward, so its input projections stay dense.", type(module).__name__)
            elif isinstance(module, nn.TransformerEncoder):
                swapper.set(module, "use_nested_tensor", False)  # that path needs dense weights
            elif is_conv1d(module):
                linear = plain_linear(module.get_parameter("weight").T, module.get_parameter("bias"))
                setattr(linear, _WAS_CONV1D, True)
                swapper.replace(module, linear)
        yield swapper
        undo.pop_all()


def _class_name(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"
