"""Where things that are slow to make are kept between runs."""

import os
import tempfile
from pathlib import Path


def cache_root() -> Path:
    """The cache folder: NYBBLE_CACHE_DIR, else the user's own, else one in the temporary folder."""
    chosen = os.environ.get("NYBBLE_CACHE_DIR")
    if chosen:
        return Path(chosen)
    try:
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nybble"
        root.mkdir(parents=True, exist_ok=True)
        if os.access(root, os.W_OK):
            return root
    except (OSError, RuntimeError):  # a container's user may have no home, or a read-only one
        pass
    return Path(tempfile.gettempdir()) / f"nybble-{os.getuid()}"
