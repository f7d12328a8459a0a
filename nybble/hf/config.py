"""The `quantization_config` of a model with nybble's packed layers."""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers.utils.quantization_config import QuantizationConfigMixin

from nybble_model.compute import Activations
from nybble_model.errors import NybbleError
from nybble_model.storage.manifest import QUANT_METHOD
from nybble_quantize.job.recipe import Method
from nybble_quantize.torch_modules.recipe import ModuleRecipe, rounds_activations

_RECIPE_KEYS = ("bits", "group_size", "method", "overrides")


class NybbleConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """Pass one to `from_pretrained` as `quantization_config`, to quantize a dense model while it loads.

    bits:         2, 3, 4, 5, 6 or 8, for every linear layer but the head.
    group_size:   weights that share a scale.
    method:       auto, rtn, hqq or higgs. None of them reads calibration text here.
    overrides:    widths for some layers, such as ["lm_head=8", "down_proj=dense"].
    activations:  int8 lets a CPU round each packed layer's inputs to 8 bits, which is faster and less exact.
    """

    def __init__(
        self,
        bits: int = 4,
        *,
        group_size: int = 64,
        method: Method = "auto",
        overrides: Sequence[str] = (),
        activations: Activations = "float",
        **unknown: object,
    ) -> None:
        if unknown:
            raise NybbleError(
                f"NybbleConfig has no setting {next(iter(unknown))!r}.",
                f"Use {', '.join(_RECIPE_KEYS)} or activations.",
            )
        rounds_activations(activations)
        recipe = _checked_recipe(bits=bits, group_size=group_size, method=method, overrides=overrides)
        self.quant_method = QUANT_METHOD
        self.bits = recipe.bits
        self.group_size = recipe.group_size
        self.method = recipe.method
        self.overrides = list(recipe.overrides)
        self.activations = activations

    @classmethod
    def from_dict(cls, config_dict: Mapping[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        """Settings with a `format_version` describe stored weights, and are kept as they are."""
        if "format_version" in config_dict:
            config = cls.__new__(cls)
            config.__dict__.update({"activations": "float", **config_dict})
        else:
            config = cls(**{key: value for key, value in config_dict.items() if key != "quant_method"})
        unused = config.update(**kwargs)
        return (config, unused) if return_unused_kwargs else config

    def get(self, key: str, default: Any = None) -> Any:
        """As a dict's. transformers calls it when a loaded model's config is passed to `from_pretrained`."""
        return getattr(self, key, default)

    def recipe(self) -> ModuleRecipe:
        """The settings for quantizing at load, checked."""
        return _checked_recipe(**{key: getattr(self, key, None) for key in _RECIPE_KEYS})


def _checked_recipe(**settings: Any) -> ModuleRecipe:
    recipe = ModuleRecipe.from_arguments(**settings)
    if recipe.needs_calibration:
        raise NybbleError(
            f"method={recipe.method!r} needs calibration, which cannot run while a model loads.",
            "Use auto, rtn, hqq or higgs, or run nybble.quantize and load the checkpoint that it writes.",
        )
    return recipe
