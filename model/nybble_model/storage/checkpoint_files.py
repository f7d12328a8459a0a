"""Tells the files of a nybble checkpoint from any others that have been put in its folder."""

import re
from pathlib import Path

from nybble_model.errors import NybbleError
from nybble_model.storage.companions import companion_files, list_model_files
from nybble_model.storage.folder import MANIFEST, weight_files
from nybble_model.storage.manifest import read_manifest
from nybble_model.storage.quantization_config import NYBBLE_INDEX_STEM

_WRITTEN = ("config.json", MANIFEST, "README.md", "report.html")
_INDEXES = (f"{NYBBLE_INDEX_STEM}.safetensors.index.json", "model.safetensors.index.json")  # the second is format 1's
_SHARD = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")


def checkpoint_entries(folder: Path) -> set[str]:
    """The names in a folder that `nybble quantize` wrote there. There are none unless it holds a checkpoint."""
    available = list_model_files(folder)
    index = next((name for name in _INDEXES if name in available), None)
    if index is None:
        return set()
    try:
        manifest = read_manifest(folder)
        shards = filter(_SHARD.fullmatch, weight_files(folder, index))
    except NybbleError:
        return set()
    copied = companion_files(available if manifest.copied_files is None else manifest.copied_files)
    written = {*_WRITTEN, index, *shards, *copied}

    def is_written(path: Path) -> bool:
        if path.is_symlink():
            return False
        name = path.relative_to(folder).as_posix()
        if path.is_dir():
            return any(each.startswith(f"{name}/") for each in written) and all(map(is_written, path.iterdir()))
        return name in written

    return {path.name for path in folder.iterdir() if is_written(path)}
