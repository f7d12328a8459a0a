"""Matches an adapter's tensors to a model's sites. A tensor that has no place there is an error."""

import io
import math
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from nybble_model.adapters.config import MERGE_WITH_PEFT, AdapterConfig, parse_config
from nybble_model.adapters.files import AdapterFiles
from nybble_model.architecture.layout import Layout
from nybble_model.architecture.wrappers import WRAPPERS, unwrapped_name
from nybble_model.errors import NybbleError
from nybble_model.storage.tensor_store import FLOATS

_PEFT_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<side>[AB])\.weight")
_OF_TABLE = re.compile(r"(^|\.)(lm_head|embed_\w+|wte|wpe|lora_embedding_[AB])(\.|$)")
_SAME_BASE = "Use it with the model that it was trained on."


class LoraFactors(NamedTuple):
    """One module's adapter, which adds scale * b @ a to its matrix."""

    a: Tensor  # [rank, K]
    b: Tensor  # [N, rank]
    scale: float


@dataclass(frozen=True, slots=True)
class Adapter:
    """An adapter that fits a model."""

    modules: dict[str, LoraFactors]  # by the model's own names

    @property
    def rank(self) -> int:
        """The highest of any module."""
        return max(len(factors.a) for factors in self.modules.values())


def read_adapter(files: AdapterFiles, layout: Layout, *, to_merge: bool = False) -> Adapter:
    """The adapter in those files. Raises NybbleError unless we would compute with it what PEFT does.

    One that is `to_merge` into the weights may also change matrices beside which none can run.
    """
    source = files.source
    config = parse_config(files.config, source)
    sites = [site for site in layout.spec.sites() if site.takes_adapters or (to_merge and not site.is_routed)]
    shapes = {module: site.shape(module) for site in sites for module in site.modules}

    sides: dict[str, dict[str, Tensor]] = defaultdict(dict)  # by the adapter's names of modules
    for key, tensor in _tensors(files).items():
        name = key.removeprefix(_PEFT_PREFIX)
        if any(wrapper.is_in_tower(name) for wrapper in WRAPPERS.values()):  # which text does not pass through
            continue
        match = _FACTOR.fullmatch(name)
        if match is None or _own_name(match["module"], layout) not in shapes:
            raise _no_place(source, key, layout)
        sides[match["module"]][match["side"]] = tensor

    modules: dict[str, LoraFactors] = {}
    for name, tensors in sides.items():
        module = _own_name(name, layout)
        if module in modules:
            raise NybbleError(f"The adapter {source} holds {module} under two names.", "Save it again with PEFT.")
        modules[module] = _factors(source, config, name, tensors, shapes[module])
    if not modules:
        raise NybbleError(f"The adapter {source} changes no layer of the text model.", "Use the model without it.")
    return Adapter(modules)


def _tensors(files: AdapterFiles) -> dict[str, Tensor]:
    try:
        if not files.is_pickle:
            return safetensors.torch.load(files.weights)
        entries = torch.load(io.BytesIO(files.weights), map_location="cpu", weights_only=True)
        return {str(key): tensor.detach().contiguous() for key, tensor in entries.items()}
    except Exception:  # both libraries raise many kinds, and torch's advice is to run the file's code
        if files.weights.startswith(b"version https://git-lfs"):
            cause = f"The weights of the adapter {files.source} are a Git LFS pointer."
            raise NybbleError(cause, "Run `git lfs pull` in its folder.") from None
        cause = f"The weights of the adapter {files.source} are truncated or damaged, or hold more than tensors."
        raise NybbleError(cause, "Download or copy it again.") from None


def _own_name(module: str, layout: Layout) -> str:
    """The model's name for a module, which may have been trained inside a wrapper, or in a model without a head."""
    name = unwrapped_name(module)
    prefix = layout.names.prefix
    return name if name.startswith(prefix) else prefix + name


def _factors(
    source: str, config: AdapterConfig, module: str, tensors: dict[str, Tensor], shape: tuple[int, int]
) -> LoraFactors:
    option = config.excluding_option(module)
    if option is not None:
        cause = f"The adapter {source} holds weights for {module}, which its {option} leaves out."
        raise NybbleError(cause, "Restore the adapter_config.json that was saved with them.")
    rank = config.rank(module)
    num_outputs, num_inputs = shape
    for side, expected in (("A", (rank, num_inputs)), ("B", (num_outputs, rank))):
        name = f"{module}.lora_{side}.weight"
        tensor = tensors.get(side)
        if tensor is None:
            raise NybbleError(f"The adapter {source} lacks the tensor {name}.", "Download or copy it again.")
        if rank < 1 or tensor.shape != expected or tensor.dtype not in FLOATS:
            raise NybbleError(
                f"The tensor {name} of the adapter {source} is {tensor.dtype} {list(tensor.shape)}, "
                f"but a rank of {rank} in this model calls for floats of {list(expected)}.",
                _SAME_BASE,
            )
        if not tensor.isfinite().all() or not math.isfinite(config.scale(module)):
            cause = f"The tensor {name} of the adapter {source}, or its lora_alpha, is not finite."
            raise NybbleError(cause, "Use a checkpoint from before its training diverged.")
    return LoraFactors(tensors["A"], tensors["B"], config.scale(module))


def _no_place(source: str, key: str, layout: Layout) -> NybbleError:
    found = f"The adapter {source} holds the tensor {key[:200]!r}"
    if key.endswith(".bias"):
        return NybbleError(f"{found}, but nybble does not implement the option bias.", MERGE_WITH_PEFT)
    if _OF_TABLE.search(key):
        return NybbleError(f"{found}, but nybble's adapters cannot change the embedding or the head.", MERGE_WITH_PEFT)
    if ".experts." in key:
        return NybbleError(f"{found}, but nybble's adapters cannot change experts.", MERGE_WITH_PEFT)
    match = _FACTOR.fullmatch(key.removeprefix(_PEFT_PREFIX))
    if match and any(_own_name(match["module"], layout) in site.modules for site in layout.spec.sites()):
        cause = f"{found}, but no adapter can run beside a router or the expansion of a latent."
        return NybbleError(cause, "Give the adapter to `nybble quantize`, which merges it.")
    return NybbleError(f"{found}, which has no place among the linear layers of this model.", _SAME_BASE)
