"""Keeps the paths of the machine that saved a model out of the files that are copied from it, and then published."""

import json
from pathlib import Path
from typing import Any

from nybble_model.storage.file_errors import reading
from nybble_model.textfiles import read_json_object

_SETTINGS_FILES = ("generation_config.json", "tokenizer_config.json")
# transformers ignores the stored value of each, and works it out again when it loads the folder.
_PATH_KEYS = (
    "_name_or_path",
    "added_tokens_file",
    "cache_dir",
    "chat_template_file",
    "gguf_file",
    "merges_file",
    "name_or_path",
    "special_tokens_map_file",
    "tokenizer_config_file",
    "tokenizer_file",
    "vocab_file",
)


def without_local_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """A config without the keys in which transformers notes where it was loaded from, in nested configs too."""
    kept = {}
    for key, value in settings.items():
        if isinstance(value, str) and key in _PATH_KEYS:
            continue
        kept[key] = without_local_paths(value) if isinstance(value, dict) else value
    return kept


def read_for_publishing(path: Path) -> bytes:
    """The bytes of a file that goes with the weights. It is rewritten only if it holds a local path."""
    if path.name in _SETTINGS_FILES:
        settings = read_json_object(path)
        published = without_local_paths(settings)
        if published != settings:
            return (json.dumps(published, indent=2) + "\n").encode()
    with reading(path):
        return path.read_bytes()
