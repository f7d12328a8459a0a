"""Refuses an adapter over a copy of its base whose channel scales have been folded into the weights.

AWQ and SmoothQuant scale a layer's input in the norm or the matrix before it. The model computes the same, but an
adapter of the original would read inputs of other sizes, and the scales that could undo that are not kept.
"""

import os
from pathlib import Path

from nybble_model.adapters.config import parse_config
from nybble_model.adapters.files import AdapterFiles
from nybble_model.errors import NybbleError
from nybble_model.storage.folder import ADAPTER_CONFIG, as_hub_model


def check_trained_on(files: AdapterFiles, base: Path) -> None:
    """Raise NybbleError unless the adapter names as its base that folder or GGUF file, which has folded scales."""
    trained_on = parse_config(files.config, files.source).base_model_name_or_path or ""
    on_hub = as_hub_model(base)
    if on_hub is not None and trained_on.lower() == on_hub.name.lower():
        return
    if trained_on and _absolute(trained_on) == _absolute(base):
        return
    raise NybbleError(
        f"The adapter {files.source} was trained on {trained_on[:200] or 'an unnamed model'}, and would give wrong "
        "answers over this copy, whose channel scales are folded into its weights.",
        "Serve it over that model or a nybble checkpoint of it, or merge it with `nybble quantize`. If it was trained "
        f"on this very copy, set base_model_name_or_path in its {ADAPTER_CONFIG} to {on_hub.name if on_hub else base}.",
    )


def _absolute(path: str | Path) -> str:
    """Links are not followed, since an adapter that a client loads may make us look at nothing outside its folder."""
    return os.path.abspath(path)  # noqa: PTH100
