"""Which files make up a model's folder."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from nybble_model.errors import NybbleError
from nybble_model.textfiles import read_json_object

MANIFEST = "nybble.json"
TOKENIZER_SETTINGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_OLD_VOCABULARIES = ("tokenizer.model", "vocab.json", "merges.txt")
_WEIGHT_ENTRIES = (  # best first
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
)


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelFolder:
    path: Path
    name: str  # what the user called it
    revision: str | None = None  # the Hub's commit


def tokenizer_files(available: Collection[str]) -> list[str]:
    vocabulary = ("tokenizer.json",) if "tokenizer.json" in available else _OLD_VOCABULARIES
    return [name for name in (*vocabulary, *TOKENIZER_SETTINGS) if name in available]


def weight_entry(available: Collection[str], model: object) -> str:
    """The file that holds or lists the weights."""
    for name in _WEIGHT_ENTRIES:
        if name in available:
            return name
    raise NybbleError(
        f"{model} has no weights: none of {', '.join(_WEIGHT_ENTRIES)} is there.",
        "Use a complete model in Hugging Face format.",
    )


def weight_files(folder: Path, entry: str) -> list[str]:
    if not entry.endswith(".index.json"):
        return [entry]
    files = read_json_object(folder / entry).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(f, str) and f == Path(f).name for f in files.values()):
        raise NybbleError(f"{folder / entry} has no weight_map to files in its own folder.", "Download it again.")
    return sorted(set(files.values()))


def list_files(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir()}
