"""`inspect`, which describes a checkpoint. It imports torch only when called."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from nybble_model.errors import NybbleError, check_path
from nybble_model.settings import build_config, check_settings, setting, settings_of, with_keywords
from nybble_model.storage.hub import resolve_model
from nybble_quantize.job.recipe import Recipe
from nybble_server.config import EngineConfig, ModelConfig


@dataclass(frozen=True, slots=True, kw_only=True)
class InspectConfig:
    """The settings of `inspect` that `serve` does not have."""

    config_only: bool = setting(False, "Neither download nor read the weights.")
    bits: float | None = setting(
        None,
        "Describe what `quantize --bits` would make of the model, and the memory that it would need.",
        check=settings_of(Recipe, "bits")[0].check,
    )
    device_memory: str | None = setting(None, "Plan the memory of such devices: 24GB, 24GiB or 4x24GB.", metavar="SIZE")
    device: Literal["cuda", "cpu"] = setting("cuda", "The kind of device to plan for.")

    def __post_init__(self) -> None:
        check_settings(self)


_PLANNED_SETTINGS = settings_of(
    EngineConfig,
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "max_model_len",
    "max_num_seqs",
    "kv_cache_dtype",
    "prefix_cache_snapshots",
    "gpu_memory_utilization",
)
_RECIPE_SETTINGS = [
    replace(each, help=f"With --bits, as for quantize: {each.help}")
    for each in settings_of(
        Recipe,
        "method",
        "group_size",
        "hadamard_size",
        "allocation",
        "overrides",
        "target",
        "samples",
        "seq_len",
        "search_paths",
    )
]
INSPECT_SETTINGS = [
    *settings_of(ModelConfig, "revision"),
    *settings_of(InspectConfig),
    *_PLANNED_SETTINGS,
    *_RECIPE_SETTINGS,
]


@with_keywords(*INSPECT_SETTINGS)
def inspect(model: str | Path, **settings: Any) -> dict[str, Any]:
    """A checkpoint's format, size, recorded quality and memory needs, as plain data.

    No weights are read with `config_only`, or if `model` is a config.json or a folder without weights.
    With `bits`, it describes the checkpoint that `quantize` would write, and downloads no weights.
    With `bits` or any keyword about devices or the load, the result has a `plan` of each device's memory.
    """
    config = build_config(InspectConfig, settings)
    serving = build_config(EngineConfig, {planned.name: settings[planned.name] for planned in _PLANNED_SETTINGS})
    recipe = _recipe(config.bits, settings)
    config_only = config.config_only
    path = Path(check_path("model", model)).expanduser()
    if path.name == "config.json" and path.is_file():
        model = path.parent
        config_only = True
    if recipe is not None and not path.is_dir():
        config_only = True
    folder = resolve_model(model, settings["revision"], config_only=config_only, takes_gguf=recipe is None)
    from nybble.planning import describe_plan
    from nybble.summary import open_model, summarize, summarize_forecast
    from nybble_model.planning.sizes import SizedModel
    from nybble_quantize.job.forecast import forecast

    opened = open_model(folder.path, config_only=config_only)
    sizes: SizedModel = opened
    if recipe is None:
        summary = summarize(opened, folder.name)
    else:
        expected = forecast(opened, recipe)
        sizes = expected.sizes
        summary = summarize_forecast(opened, folder.name, expected)
    plan = None
    if recipe is not None or config.device_memory is not None or config.device != "cuda" or serving != EngineConfig():
        plan = describe_plan(sizes, serving, config.device_memory, on_gpu=config.device == "cuda")
    return summary | {"plan": plan}


def _recipe(bits: float | None, settings: dict[str, Any]) -> Recipe | None:
    """The recipe to forecast, if there is one."""
    if bits is not None:
        return Recipe(bits=bits, **{each.name: settings[each.name] for each in _RECIPE_SETTINGS})
    for each in _RECIPE_SETTINGS:
        if settings[each.name] != each.default:
            raise NybbleError(f"{each.flag} describes a quantization to forecast.", "Add --bits, or leave it out.")
    return None
