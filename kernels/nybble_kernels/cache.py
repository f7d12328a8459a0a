"""Where things that are slow to make are kept between runs."""

import contextlib
import os
import stat
import tempfile
from pathlib import Path


class NoCacheError(OSError):
    """There is no folder for the cache that is safe from other users."""

    remedy = "Set NYBBLE_CACHE_DIR to a folder that you can write."

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}"


def cache_root() -> Path:
    """The cache folder: NYBBLE_CACHE_DIR, else a private one in the user's cache or in the temporary folder."""
    chosen = os.environ.get("NYBBLE_CACHE_DIR")
    if chosen:
        return Path(chosen).expanduser()
    with contextlib.suppress(OSError, RuntimeError):  # a container's user may have no home, or a read-only one
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nybble"
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(root, os.W_OK):
            _make_private(root)
            return root
    try:
        return _temporary_root()
    except OSError as error:
        raise NoCacheError(f"There is no writable home, and no temporary folder for the cache: {error}.") from None


def cache_triton_binaries() -> None:
    """Have Triton keep its binaries in the cache folder, unless the user chose another."""
    if "TRITON_CACHE_DIR" not in os.environ:
        os.environ["TRITON_CACHE_DIR"] = str(cache_root() / "triton")


def _temporary_root() -> Path:
    """Its name is predictable and compiled kernels are loaded from it, so nobody else may ever have written to it."""
    root = Path(tempfile.gettempdir()) / f"nybble-{os.getuid()}"
    with contextlib.suppress(FileExistsError):
        root.mkdir(mode=0o700)
    status = root.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"{root} is not a folder that only this user can write")
    _make_private(root)
    return root


def _make_private(folder: Path) -> None:
    status = folder.stat()
    if status.st_uid == os.getuid() and status.st_mode & 0o077:
        with contextlib.suppress(PermissionError):  # some file systems have no modes
            folder.chmod(0o700)
