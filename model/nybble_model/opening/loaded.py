"""Reads a loaded transformers model as `save_pretrained` would write it, without changing it."""

import json
import math
import re
import reprlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nybble_model.architecture.embedder import is_base_model
from nybble_model.architecture.families import plain_config
from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import NybbleError
from nybble_model.opening.memory import MemoryWeights
from nybble_model.progress import tracked
from nybble_model.source import FolderSource
from nybble_model.storage.folder import ModelFolder
from nybble_model.storage.tensor_store import FLOATS, StoredTensor
from nybble_model.textfiles import read_json_object

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
# Keys of a config that loading, saving or training sets, and that do not describe the model.
_INCIDENTAL_KEYS = ("architectures", "auto_map", "dtype", "torch_dtype", "transformers_version", "use_cache")


class LoadedModel:
    """A causal language model in memory. Making one refuses a model that cannot be read, and calls it `argument`."""

    def __init__(self, model: Any, argument: str) -> None:
        self._model = _unwrap(model)
        _check_kind(self._model, argument)
        state_dict = self._model.state_dict()
        _check_tensors(self._model, state_dict, argument)

        self.config: dict[str, Any] = json.loads(self._model.config.to_json_string())
        self.config["dtype"] = "float32" if self._model.dtype == torch.float64 else _name_of(self._model.dtype)
        own_class = _transformers_class(self._model)
        self.config["architectures"] = [(own_class or type(self._model)).__name__]
        if is_base_model(self.config):
            cause = f"{argument} is a {self.config['architectures'][0]}, which does not generate text."
            raise NybbleError(cause, "Give the whole model. Give an embedder as a folder or a Hub id, for its pooling.")
        if own_class is not None:  # the repository's own code, if it has any, was not loaded
            self.config.pop("auto_map", None)
        head = self._model.get_output_embeddings()
        if head is not None:
            is_tied = _is_tied(self._model)
            self.config["tie_word_embeddings"] = is_tied
            if is_tied:
                head_name = next(name for name, module in self._model.named_modules() if module is head)
                del state_dict[f"{head_name}.weight"]
        self.weights = MemoryWeights(state_dict)

    @property
    def generation_config(self) -> dict[str, Any]:
        """The contents of generation_config.json."""
        settings = getattr(self._model, "generation_config", None)
        return {} if settings is None else dict(json.loads(settings.to_json_string()))

    @property
    def name(self) -> str:
        """Its Hub id, its folder's last name, or for a model that was never saved its class's name."""
        return self._hub_id() or Path(self._model.name_or_path).name.strip(".") or type(self._model).__name__

    def find_origins(self) -> list[ModelFolder]:
        """The folders on this machine that it may have been loaded from, the likeliest first.

        transformers does not keep the commit of a Hub model, so each one in the cache is a candidate.
        """
        hub_id = self._hub_id()
        if hub_id is not None:
            return [ModelFolder(path=path, name=hub_id, revision=path.name) for path in _cached_snapshots(hub_id)]
        if self._model.name_or_path and Path(self._model.name_or_path, "config.json").is_file():
            return [ModelFolder(path=Path(self._model.name_or_path).resolve(), name=self.name)]
        return []

    def is_same_as(self, folder: Path) -> bool:
        """Whether the folder's model has the same config and the same values, in whatever type."""
        try:
            source = FolderSource(folder)
            saved = Checkpoint(source, quiet=True)
            stated = read_json_object(folder / "config.json")
            saved_config = json.loads(type(self._model.config).from_dict(stated).to_json_string())
            tensors = source.unwrapped(self.weights).tensors
        except (NybbleError, TypeError, ValueError):  # the folder has been changed since, or holds no weights
            return False
        saved_config["tie_word_embeddings"] = saved.spec.tie_word_embeddings
        if saved.format != "dense" or _essential(saved_config) != _essential(self.config):
            return False
        if saved.num_parameters != sum(math.prod(tensor.shape) for tensor in tensors):
            return False
        store = saved.source.open_tensors(saved.layout.names.prefix)
        for tensor in tracked("Comparing the model with its files", tensors):
            key = tensor.key
            if key == "lm_head.weight" and key not in store:  # transformers renames GPT-NeoX's head when it loads it
                key = f"{saved.layout.head}.weight"
            if store.shape(key) != tensor.shape or not _are_equal(store.find(key, tensor.shape), tensor):
                return False
        return True

    def _hub_id(self) -> str | None:
        name = str(self._model.name_or_path)
        return name if _HUB_ID.fullmatch(name) and not Path(name).exists() else None


def _unwrap(model: Any) -> Any:
    """The model inside the wrappers of `torch.compile` and data parallelism."""
    while isinstance(model, nn.Module):
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model._orig_mod
        else:
            break
    return model


def _check_kind(model: Any, argument: str) -> None:
    remedy = "Give a folder, a Hub id, or what AutoModelForCausalLM.from_pretrained returns."
    if not isinstance(model, nn.Module):
        raise NybbleError(f"{argument} cannot be {reprlib.repr(model)}.", remedy)
    if any(type(module).__module__.startswith("peft.") for module in model.modules()):
        cause = f"{argument} has PEFT adapters, which nybble cannot apply."
        raise NybbleError(cause, "Merge them into the weights first, and pass what merge_and_unload() returns.")

    from transformers import PreTrainedModel

    if not isinstance(model, PreTrainedModel):
        cause = f"{argument} is a {type(model).__name__}, and not a transformers model."
        raise NybbleError(cause, f"{remedy} nybble.quantize_module takes any other torch module.")


def _check_tensors(model: Any, state_dict: dict[str, Tensor], argument: str) -> None:
    """Refuse a model unless all of its weights are at hand, as plain floating-point tensors."""
    parameters = list(model.parameters())
    has_packed_parameters = any(parameter.dtype not in (*FLOATS, torch.float64) for parameter in parameters)
    has_packed_buffers = any(tensor.dtype in (torch.uint8, torch.int8, torch.int32) for tensor in state_dict.values())
    if getattr(model.config, "quantization_config", None) or has_packed_parameters or has_packed_buffers:
        cause = f"{argument} is already quantized."
        raise NybbleError(cause, "Load the unquantized model, or give the folder of a quantized one.")
    for name, tensor in state_dict.items():
        if type(tensor) is not Tensor:
            cause = f"{argument} holds {name} as a {type(tensor).__name__}, and not as a plain tensor."
            raise NybbleError(cause, "Load it without sharding or quantizing, or give its folder or Hub id.")
        if name.endswith(".weight_orig") or ".parametrizations." in name:
            cause = f"{argument} computes a weight from {name} at each call, by pruning or a parametrization."
            raise NybbleError(cause, "Make that permanent with torch's prune.remove or remove_parametrizations.")
        if tensor.is_meta:
            cause = f"{argument} has no values for {name}: it is on the meta device, or offloaded by a device_map."
            raise NybbleError(cause, "Load it without offloading, or give its folder or Hub id.")


def _is_tied(model: Any) -> bool:
    """Whether the head is the embedding, whatever the config says. Across two devices, a tied head is a copy."""
    head = model.get_output_embeddings().weight
    embedding = model.get_input_embeddings().weight
    if head.device == embedding.device and head.is_set_to(embedding):
        return True
    return bool(getattr(model.config, "tie_word_embeddings", False)) and torch.equal(head.cpu(), embedding.cpu())


def _transformers_class(model: Any) -> type | None:
    """The class of transformers that the model is or derives from. None for a repository's own code."""
    if type(model).__module__.startswith("transformers_modules."):
        return None
    return next((each for each in type(model).__mro__ if each.__module__.startswith("transformers.models.")), None)


def _cached_snapshots(hub_id: str) -> list[Path]:
    """A Hub model's folders in the cache: that of `main`, and then the others."""
    from huggingface_hub import constants, try_to_load_from_cache

    repository = Path(constants.HF_HUB_CACHE).expanduser().resolve() / f"models--{hub_id.replace('/', '--')}"
    snapshots = [path.parent for path in sorted(repository.glob("snapshots/*/config.json"))]
    main_config = try_to_load_from_cache(hub_id, "config.json") if snapshots else None
    main_commit = Path(main_config).parent.name if isinstance(main_config, str) else None
    return sorted(snapshots, key=lambda path: path.name != main_commit)


def _essential(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in plain_config(config).items() if key not in _INCIDENTAL_KEYS}


def _are_equal(first: StoredTensor, second: StoredTensor) -> bool:
    pairs = zip(first.chunks(), second.chunks(), strict=True)
    return all(torch.equal(rows.float(), other_rows.float()) for rows, other_rows in pairs)


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
