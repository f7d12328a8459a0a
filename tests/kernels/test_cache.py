import os
import stat
import tempfile

import pytest

from nybble import LLM, NybbleError
from nybble_kernels.cache import cache_root


@pytest.fixture
def fallback(tmp_path, monkeypatch):
    """Where the cache goes for a user whose home cannot be made."""
    monkeypatch.delenv("NYBBLE_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    (tmp_path / "file").touch()
    monkeypatch.setenv("HOME", str(tmp_path / "file" / "home"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"nybble-{os.getuid()}"


@pytest.mark.parametrize("was_open", [False, True])
@pytest.mark.parametrize("has_home", [False, True])
def test_the_default_cache_is_private(fallback, tmp_path, monkeypatch, has_home, was_open):
    root = fallback
    if has_home:
        monkeypatch.setenv("HOME", str(tmp_path))
        root = tmp_path / ".cache" / "nybble"
    if was_open:
        root.mkdir(mode=0o755, parents=True)
    assert cache_root() == root and stat.S_IMODE(root.stat().st_mode) == 0o700


@pytest.mark.parametrize("kind", ["link", "file", "writable by all", "another user's"])
def test_a_temporary_cache_that_others_could_have_filled_is_refused(tiny, fallback, tmp_path, monkeypatch, kind):
    if kind == "link":
        fallback.symlink_to(tmp_path)
    elif kind == "file":
        fallback.touch()
    elif kind == "writable by all":
        fallback.mkdir()
        fallback.chmod(0o777)
    else:
        (tmp_path / "nybble-54321").mkdir(mode=0o700)
        monkeypatch.setattr(os, "getuid", lambda: 54321)
    with pytest.raises(NybbleError, match="only this user can write.*NYBBLE_CACHE_DIR"):
        LLM(tiny, bits=4)
