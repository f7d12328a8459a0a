"""The quantizer that transformers calls at each stage of `from_pretrained` and `save_pretrained`."""

import copy
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers.core_model_loading import WeightRenaming
from transformers.quantizers import HfQuantizer
from transformers.utils.logging import is_progress_bar_enabled

from nybble.hf import layers
from nybble.hf.at_load import QuantizedAtLoad
from nybble.hf.config import NybbleConfig
from nybble.hf.downloads import fetch_beside_weights
from nybble.hf.stored import StoredWeights
from nybble_model.errors import NybbleError
from nybble_model.host import release_freed_memory
from nybble_model.progress import reporting, stage
from nybble_model.storage.manifest import FORMAT_VERSION, QUANT_METHOD
from nybble_model.storage.packed_modules import (
    IMPORT_HINT,
    UNFUSED_ATTENTION,
    check_format_version,
    list_packed_modules,
)
from nybble_model.storage.quantization_config import NYBBLE_INDEX_STEM, PACKED_MODULES
from nybble_quantize.torch_modules.attention import UnfusedAttention
from nybble_quantize.torch_modules.layer import packed_records
from nybble_quantize.torch_modules.recipe import rounds_activations
from nybble_quantize.torch_modules.swap import was_conv1d

_INDEX = f"{NYBBLE_INDEX_STEM}.safetensors.index.json"


class NybbleQuantizer(HfQuantizer):  # type: ignore[misc]
    """Gives a model packed layers: those that its files hold if it is `pre_quantized`, and otherwise new ones.

    The methods that transformers calls are in the order in which it does.
    """

    def __init__(self, quantization_config: NybbleConfig, **kwargs: Any) -> None:
        super().__init__(copy.deepcopy(quantization_config), **kwargs)  # the caller may use theirs again
        self._int8 = rounds_activations(self._settings["activations"])
        self._source: StoredWeights | QuantizedAtLoad | None = None  # of the packed weights, while the model loads
        self._followers: dict[str, list[str]] = {}  # for each layer to pack, those that are tied to it
        if self.pre_quantized:
            check_format_version(self._settings)
        else:
            self._source = QuantizedAtLoad(quantization_config.recipe())

    @classmethod
    def attach(cls, model: Any, settings: Mapping[str, Any]) -> None:
        """Take charge of saving a model whose layers were packed after it loaded."""
        packed = packed_records(model)
        if not packed:
            return
        layers.untie(model, packed)
        if getattr(model, "hf_quantizer", None) is None:
            config = NybbleConfig.from_dict(
                {"quant_method": QUANT_METHOD, "format_version": FORMAT_VERSION, **settings}
            )
            model.hf_quantizer = cls(config, pre_quantized=True)

    @property
    def _settings(self) -> dict[str, Any]:
        """The keys of the `quantization_config`. Changing them changes it."""
        settings: dict[str, Any] = self.quantization_config.__dict__
        return settings

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        """Refuse offloading, for which accelerate would have to move packed weights at each step."""
        if not isinstance(device_map, dict):
            return
        places = {str(device) for device in device_map.values()}
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise NybbleError(
                f"device_map would offload part of the model, to {'disk' if 'disk' in places else 'the CPU'}, "
                "which nybble's packed layers cannot do.",
                "Use fewer bits or more GPUs, raise max_memory, or pass device_map='cpu'.",
            )

    def update_attn_implementation(self, config: Any) -> Any:
        """Point transformers at a checkpoint's index. No other hook sees the config before the files are found."""
        if getattr(config, "distributed_config", None) is not None:
            cause = "transformers cannot shard nybble's packed layers, as tp_plan and distributed_config ask."
            raise NybbleError(cause, "Use device_map='auto', or `nybble serve --tensor-parallel-size`.")
        if not self.pre_quantized:
            return config
        config.dtype = config.dtype or torch.float32  # or transformers would take the type of some scales
        if PACKED_MODULES in self._settings:
            return config
        # Version 1 has the usual index, unless its owner renamed it.
        if self._settings["format_version"] > 1 or fetch_beside_weights(_INDEX) is not None:
            config.transformers_weights = _INDEX
        return config

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, **kwargs: Any
    ) -> None:
        with _reporting(), torch.device("cpu"):  # transformers has made meta the default device
            if self._source is None:
                self._source = StoredWeights(checkpoint_files, self._settings)
            self._followers = self._source.prepare(model)

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> list[Any]:
        """A folder from `save_pretrained` has its class's own names and layout. Another class may need other names."""
        if not self.pre_quantized or PACKED_MODULES not in self._settings:
            return weight_conversions
        if model.config.architectures == [type(model).__name__]:
            return []
        return [step for step in weight_conversions if isinstance(step, WeightRenaming)]

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return isinstance(self._source, QuantizedAtLoad) and self._source.takes(param_name)

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """The bytes a weight with which `device_map` plans."""
        if isinstance(self._source, QuantizedAtLoad) and self._source.takes(param_name):
            return self._source.packed_bytes(param_name) / param.numel()
        return param.element_size()

    def get_quantize_ops(self) -> Any:
        return self._source

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        source, self._source = self._source, None
        assert source is not None
        with _reporting(), torch.device("cpu"), stage("Packing the layers", len(self._followers)) as packing:
            for name, packed in source.weights():
                names = [name, *self._followers[name]]
                layers.untie(model, names)
                layers.install(model, names, packed, int8=self._int8)
                packing.advance()
        if isinstance(source, QuantizedAtLoad):
            _let_go_of_files(model)
        release_freed_memory()

        if isinstance(source, StoredWeights) and source.manifest is not None:
            recipe = source.manifest.recipe
            self._settings.update(bits=recipe.bits, group_size=recipe.group_size, method=recipe.method)
            self._settings.update(overrides=recipe.overrides)
        self._settings.pop(PACKED_MODULES, None)  # it is long, and is listed again on saving
        vars(model.config).pop("transformers_weights", None)
        return model

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        """What `save_pretrained` writes. It saves the config next, so the packed layers are listed there now."""
        self._settings["format_version"] = FORMAT_VERSION
        self._settings[PACKED_MODULES] = list_packed_modules(packed_records(model))
        if any(isinstance(layer, UnfusedAttention) for layer in model.modules()):
            self._settings[UNFUSED_ATTENTION] = True
        model.config.quantization_config = self.quantization_config
        model._weight_conversions = []  # saving would undo them, which cannot be done to packed weights

        state_dict = model.state_dict()
        for name, layer in model.named_modules():
            if was_conv1d(layer):
                state_dict[f"{name}.weight"] = layer.weight.detach().T
        return state_dict | {IMPORT_HINT: torch.empty(0)}, {}

    @property
    def is_trainable(self) -> bool:
        return False

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> NoReturn:
        raise NybbleError("nybble does not unpack a loaded model.", "Use `nybble export --format dense` on its folder.")


def _let_go_of_files(model: nn.Module) -> None:
    """transformers maps the weight files. While any tensor points into one, all that was read of it stays resident."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_cpu and not tensor.untyped_storage().resizable():
            tensor.data = tensor.data.clone()


def _reporting() -> AbstractContextManager[object]:
    """Show our stages of loading, unless transformers' own progress bars are off."""
    return reporting("Loading the model", quiet=not is_progress_bar_enabled())
