"""Tells one quantization from another, without reading the weights."""

import hashlib
from importlib.metadata import version

from nybble_model.storage.folder import ModelFolder, list_files, tokenizer_files


def run_identity(source: ModelFolder, *settings: object) -> str:
    """A Hub model is known by its commit, and a folder by the sizes and times of the model's own files."""
    names = list_files(source.path)
    own = {"config.json", "generation_config.json", *tokenizer_files(names)} & names
    own |= {name for name in names if name.endswith((".safetensors", ".bin", ".pt", ".index.json"))}
    files = [(name, (stat := (source.path / name).stat()).st_size, stat.st_mtime_ns) for name in sorted(own)]
    facts = version("nybble"), source.revision or (str(source.path), files), settings
    return hashlib.sha256(repr(facts).encode()).hexdigest()
