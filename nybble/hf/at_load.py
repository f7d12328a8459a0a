"""Quantizes a dense model while transformers loads it, each weight as soon as it is read."""

import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from nybble.hf import layers
from nybble_kernels.weight_format import WeightFormat
from nybble_model.errors import NybbleError
from nybble_model.formats.in_memory import InMemoryWeight
from nybble_quantize.methods.solver import oversize_note
from nybble_quantize.torch_modules.recipe import ModuleRecipe, fits_packing

log = logging.getLogger(__name__)

_NOTABLE_SHARE = 0.2  # of a model's weights


class QuantizedAtLoad(ConversionOps):  # type: ignore[misc]
    """The packed matrices that a recipe makes of a dense model. transformers hands it each weight to `convert`."""

    def __init__(self, recipe: ModuleRecipe) -> None:
        self._recipe = recipe
        self._formats: dict[str, WeightFormat] = {}
        self._streamed: set[str] = set()  # the layers to pack as they are read. Tied ones wait until they are tied.
        self._packed: dict[str, InMemoryWeight] = {}
        self._dense: dict[str, nn.Module] = {}

    def prepare(self, model: Any) -> dict[str, list[str]]:
        """Choose the layers to pack. Returns, for each of them, the layers that are tied to it."""
        ties = layers.tied_layers(model)
        candidates = _candidates(model)
        formats = self._recipe.formats(candidates, _usually_dense(model, candidates)) if candidates else {}
        if not formats:
            cause = f"These settings would pack no layer of a {type(model).__name__}."
            raise NybbleError(cause, "Leave out quantization_config, or name a linear layer in its overrides.")
        self._formats = {ties.get(name, name): weight_format for name, weight_format in formats.items()}

        followers = {name: [target for target, source in ties.items() if source == name] for name in self._formats}
        for source, tied in followers.items():
            for name in (source, *tied):
                layers.check_packable(model, name)
        self._streamed = {name for name, tied in followers.items() if not tied}
        self._dense = {name: model.get_submodule(name) for name in followers}
        _warn_of_other_weights(model)
        return followers

    def takes(self, parameter: str) -> bool:
        """Whether the parameter of that name is packed as it is read."""
        return parameter.endswith(".weight") and parameter.removesuffix(".weight") in self._streamed

    def packed_bytes(self, parameter: str) -> int:
        """The size that a parameter which it `takes` will have."""
        name = parameter.removesuffix(".weight")
        num_rows, num_inputs = layers.as_rows(self._dense[name]).shape
        return self._formats[name].nbytes((num_rows, num_inputs))

    @torch.no_grad()
    def convert(self, input_dict: dict[str, Any], missing_keys: set[str], **_: Any) -> dict[str, Tensor]:
        """Pack the weights that were just read, and hollow their layers. Returns those that stay dense for now."""
        left = {}
        for parameter, value in input_dict.items():
            weight = value[0] if isinstance(value, list) else value
            name = parameter.removesuffix(".weight")
            if not self.takes(parameter) or not self._is_sound(name, weight):
                left[parameter] = weight
                continue
            layer = self._dense[name]
            with torch.device("cpu"):  # the caller may have made a GPU the default device
                self._packed[name] = self._recipe.quantize(layers.as_rows(layer, weight), self._formats[name])
            layers.hollow(layer, 0, weight.device)
            missing_keys.discard(parameter)
        return left

    def weights(self) -> Iterator[tuple[str, InMemoryWeight]]:
        """Each chosen layer's packed weight. Those that loaded dense are packed now, if they can be."""
        for name, weight_format in self._formats.items():
            weight = layers.as_rows(self._dense.pop(name)).detach()
            if name in self._packed:
                yield name, self._packed.pop(name)
            elif fits_packing(name, weight):
                yield name, self._recipe.quantize(weight, weight_format)

    def _is_sound(self, name: str, weight: Tensor) -> bool:
        """transformers would hide an error raised in `convert`, so a faulty weight is left for later checks."""
        if weight.shape == self._dense[name].weight.shape and oversize_note(name, weight) is None:  # NaN is oversize
            return True
        self._streamed.remove(name)  # so that transformers checks its shape
        return False


def _candidates(model: Any) -> list[str]:
    """The layers that can be packed: linear ones, and embeddings that a head is tied to."""
    tie_sources = set(layers.tied_layers(model).values())
    # nn.MultiheadAttention reads its output layer's weight, and never calls it.
    uncalled = {module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
    names = []
    for name, layer in model.named_modules():
        is_called_linear = layers.is_linear(layer) and layer not in uncalled
        is_tied_embedding = layers.is_embedding(layer) and name in tie_sources
        if is_called_linear or is_tied_embedding:
            names.append(name)
    return names


def _usually_dense(model: Any, names: list[str]) -> list[str]:
    """What transformers' quantizers leave alone: the head, tied layers, and what the model wants in float32."""
    in_float32 = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]
    patterns = HfQuantizer.get_modules_to_not_convert(model, keep_in_fp32_modules=in_float32)
    return [name for name in names if not should_convert_module(name, patterns)]


def _warn_of_other_weights(model: nn.Module) -> None:
    """Much of a model may be in layers of other kinds: stacked experts, convolutions, or its own linear class."""
    others = {}
    for name, layer in model.named_modules():
        if not layers.is_linear(layer) and not isinstance(layer, nn.Embedding):
            others[name] = sum(parameter.numel() for parameter in layer.parameters(recurse=False))
    share = sum(others.values()) / sum(parameter.numel() for parameter in model.parameters())
    if share > _NOTABLE_SHARE:
        largest = max(others, key=others.__getitem__)
        log.warning("%.0f%% of the weights stay dense, in layers of other kinds such as %s.", 100 * share, largest)
