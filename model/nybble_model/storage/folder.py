"""Which files make up a model's folder."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nybble_model.errors import NybbleError
from nybble_model.storage.quantization_config import HQQ_PICKLE, QuantizationSettings
from nybble_model.textfiles import read_json_object

MANIFEST = "nybble.json"
TOKENIZER_SETTINGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_OLD_VOCABULARIES = ("tokenizer.model", "vocab.json", "merges.txt")
_WEIGHT_ENDINGS = (".safetensors", ".bin", ".pt")  # best first
_INDEX = ".index.json"


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelFolder:
    """A model's local folder, and where it came from."""

    path: Path
    name: str  # what the user called it
    revision: str | None = None  # the Hub's commit


def read_config(folder: Path) -> dict[str, Any]:
    """The contents of a model folder's config.json."""
    if not (folder / "config.json").is_file():
        raise NybbleError(f"{folder} has no config.json.", "Give the folder of a model in Hugging Face format.")
    return read_json_object(folder / "config.json")


def tokenizer_files(available: Collection[str]) -> list[str]:
    """Those of the `available` files that make up the tokenizer."""
    vocabulary = ("tokenizer.json",) if "tokenizer.json" in available else _OLD_VOCABULARIES
    return [name for name in (*vocabulary, *TOKENIZER_SETTINGS) if name in available]


def weight_entry(available: Collection[str], model: object, settings: QuantizationSettings) -> str:
    """The file that holds or lists the weights."""
    stems = [*settings.weight_stems(), "model", "pytorch_model"]
    usual_names = [HQQ_PICKLE] if settings.method == "hqq" else []
    for ending, stem in itertools.product(_WEIGHT_ENDINGS, stems):
        usual_names += [stem + ending + _INDEX, stem + ending]
    candidates = weight_candidates(available)
    for name in usual_names:
        if name in candidates:
            return name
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
