"""Which files make up a model's folder."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nybble_model.architecture.config import Config
from nybble_model.architecture.families import plain_config
from nybble_model.architecture.overrides import Overrides, apply_overrides
from nybble_model.errors import NybbleError
from nybble_model.storage.gguf.file_names import is_gguf
from nybble_model.storage.quantization_config import HQQ_PICKLE, QuantizationSettings
from nybble_model.textfiles import read_json_object

MANIFEST = "nybble.json"
_WEIGHT_ENDINGS = (".safetensors", ".bin", ".pt")  # best first
_INDEX = ".index.json"
# In the order in which transformers looks for them. Saving one file over old shards leaves their index behind.
_TRANSFORMERS_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_CONFIG = "adapter_config.json"
# In the place of a weight file's name, this stops transformers from filling an export's experts at random.
EXPERTS_REFUSAL = (
    "transformers cannot read this family's packed experts. Use nybble, or `nybble export --format dense`."
)


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelFolder:
    """A model's local folder, or its GGUF file, and where it came from."""

    path: Path
    name: str  # what the user called it
    revision: str | None = None  # the Hub's commit


def as_hub_model(folder: Path) -> ModelFolder | None:
    """The Hub model of which a folder is the cached snapshot, as `snapshot_download` returns one. Else None."""
    match = re.search(r"/models--([^/]+)/snapshots/([0-9a-f]{40})$", folder.as_posix())
    if match is None:
        return None
    return ModelFolder(path=folder, name=match[1].replace("--", "/"), revision=match[2])


def read_config(folder: Path, overrides: Overrides | None = None) -> dict[str, Any]:
    """The contents of a model folder's config.json, for its text model alone and with any `overrides` applied.

    A GGUF file may stand for the folder.
    """
    if is_gguf(folder):
        from nybble_model.storage.gguf.config import model_config  # the gguf package is slow to import
        from nybble_model.storage.gguf.header import read_model

        return apply_overrides(model_config(read_model(folder)), overrides)
    if not (folder / "config.json").is_file():
        raise NybbleError(f"{folder} has no config.json.", "Give the folder of a model in Hugging Face format.")
    return apply_overrides(plain_config(read_json_object(folder / "config.json")), overrides)


def read_generation_config(folder: Path) -> dict[str, Any]:
    """The contents of a model folder's generation_config.json, if it has one, or a GGUF file's equivalent."""
    if is_gguf(folder):
        from nybble_model.storage.gguf.header import read_model
        from nybble_model.storage.gguf.vocabulary import generation_config

        return generation_config(read_model(folder))
    path = folder / "generation_config.json"
    return read_json_object(path) if path.is_file() else {}


class IsAdapterError(NybbleError):
    """What was given as a model holds a PEFT adapter. A caller that can apply one catches this."""


def refuse_adapter(available: Collection[str], model: object) -> None:
    """Raise IsAdapterError if the files hold a PEFT adapter, which transformers would apply to the weights."""
    if ADAPTER_CONFIG in available:
        raise IsAdapterError(
            f"{model} holds a PEFT adapter ({ADAPTER_CONFIG}), which cannot be applied here.",
            "`serve`, `chat` and `quantize` take one as MODEL. "
            "Otherwise, merge it with PEFT's merge_and_unload() and save the result to a new folder. "
            "To use weights that lie beside it as they are, remove the adapter's files.",
        )


def weight_entry(
    available: Collection[str], model: object, config: Mapping[str, Any], settings: QuantizationSettings
) -> str:
    """The file that holds or lists the weights. Where there are several, it is the one that transformers takes."""
    candidates = weight_candidates(available)
    stated = Config(config).get("transformers_weights", str, None)
    names_a_file = settings.method != "nybble" and stated != EXPERTS_REFUSAL  # ours may have kept their source's
    if stated is not None and names_a_file:
        if stated not in candidates:
            cause = f"config.json sets transformers_weights to {stated[:200]!r}, but {model} has no such weight file."
            raise NybbleError(cause, "Restore the file beside config.json, or remove that key.")
        return stated
    for name in _usual_weight_names(config, settings):
        if name in candidates:
            return name
    if MANIFEST in available and settings.method == "dense" and candidates:
        cause = f"{model} holds a nybble checkpoint, but its config.json has no quantization_config."
        raise NybbleError(cause, "Restore the config.json that `nybble quantize` wrote.")
    # Old GPTQ and AWQ uploads have names of their own. Of any other model, such a file is likelier an adapter.
    is_old = settings.method in ("gptq", "awq") or all(name.startswith("gptq_model") for name in candidates)
    choices = [name for name in candidates if name.endswith(_INDEX)] or candidates
    if is_old and len(choices) == 1:
        return choices[0]
    if candidates:
        listed = ", ".join(choices[:8])
        if len(choices) > 8:
            listed += ", ..."
        raise NybbleError(
            f"{model} has no weights under a usual name, and no index that chooses among these: {listed}.",
            "Restore model.safetensors.index.json, or name the one whole set of weights model.safetensors.",
        )
    raise NybbleError(
        f"{model} has no weights: no model.safetensors, pytorch_model.bin or index of either is there.",
        "Use a complete model in Hugging Face format.",
    )


def _usual_weight_names(config: Mapping[str, Any], settings: QuantizationSettings) -> list[str]:
    """Best first. A tool's own names come before transformers', unless transformers can load the model too."""
    tools_names = _weight_names(settings.weight_stems())
    if settings.method == "hqq":
        tools_names.append(HQQ_PICKLE)
    is_for_transformers = settings.method != "nybble" and bool(config.get("quantization_config"))
    preferred = _TRANSFORMERS_WEIGHTS[:2] if is_for_transformers else ()
    return [*preferred, *tools_names, *_TRANSFORMERS_WEIGHTS, *_weight_names(["model", "pytorch_model"])]


def _weight_names(stems: list[str]) -> list[str]:
    return [stem + ending + index for ending in _WEIGHT_ENDINGS for stem in stems for index in ("", _INDEX)]


def weight_candidates(available: Collection[str]) -> list[str]:
    """Those of the `available` files that may hold or list weights, going by their names."""
    files = (name for name in available if "/" not in name and name != "training_args.bin")
    return sorted(name for name in files if name.removesuffix(_INDEX).endswith(_WEIGHT_ENDINGS))


def weight_files(folder: Path, entry: str) -> list[str]:
    """The files that hold the weights: `entry` itself, or the shards that it lists."""
    if not entry.endswith(_INDEX):
        return [entry]
    files = read_json_object(folder / entry).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(f, str) and f == Path(f).name for f in files.values()):
        raise NybbleError(f"{folder / entry} has no weight_map to files in its own folder.", "Download it again.")
    return sorted(set(files.values()))


def list_files(folder: Path) -> set[str]:
    """The names in a folder."""
    return {path.name for path in folder.iterdir()}
