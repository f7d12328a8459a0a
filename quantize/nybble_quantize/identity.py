"""Tells one quantization from another, without reading the weights."""

import hashlib
from importlib.metadata import version

from nybble_model.folder import ModelFolder


def run_identity(source: ModelFolder, *settings: object) -> str:
    """A Hub model is known by its commit, and a folder by its files' sizes and times."""
    files = sorted((p.name, p.stat().st_size, p.stat().st_mtime_ns) for p in source.path.iterdir() if p.is_file())
    facts = version("nybble"), source.revision or (str(source.path), files), settings
    return hashlib.sha256(repr(facts).encode()).hexdigest()
