"""Finds a file of the model that transformers is loading, beyond those that transformers itself reads."""

import inspect
import traceback
from pathlib import Path

from transformers.utils import cached_file


def fetch_beside_weights(filename: str) -> Path | None:
    """The model's file of that name, downloaded if need be. None if it has none, or is not being loaded.

    transformers tells a quantizer neither the model's name nor the caller's token, revision and cache. The file
    must come from the same place as the weights, so they are read from the running `from_pretrained`. The cache's
    path would give the name and the commit, but not a `token` or `local_files_only`. If transformers renames these
    variables, the result is None, which the test of a private Hub id catches.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "from_pretrained" and "download_kwargs" in frame.f_locals:
            model = frame.f_locals["pretrained_model_name_or_path"]
            options = frame.f_locals["download_kwargs"]
            path = cached_file(model, filename, _raise_exceptions_for_missing_entries=False, **options)
            return None if path is None else Path(path)
    return None
