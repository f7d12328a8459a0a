"""Snapshots of Hub repositories in huggingface_hub's cache: the newest, or else the last one that is whole.

The cache's ref for a branch is what an offline start follows. So files are fetched by their commit, and the ref is
moved only when all have come. huggingface_hub is imported where it is used: it is slow, and a folder never needs it.
"""

import contextlib
import errno
import glob
import logging
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from nybble_model.errors import NybbleError, first_line
from nybble_model.progress import Stage, reporting, stage
from nybble_model.progress.downloads import byte_counter

log = logging.getLogger(__name__)

_TIMEOUT_S = 10
_NUM_DOWNLOADS = 8  # at once, as in snapshot_download
_LOG_IN = "run `hf auth login` or set HF_TOKEN"
_UNWRITABLE = (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST)
_COMMIT = re.compile(r"[0-9a-f]{40}")


class _FetchError(Exception):
    """A file is not in the cache and could not be downloaded. Its argument is the reason, an exception."""


class RangeError(Exception):
    """A part of a file could not be had. Some mirrors of the Hub give only whole ones."""


class FileRange(NamedTuple):
    """Some bytes of a file."""

    data: bytes
    file_size: int


class Snapshot:
    """One commit of a Hub repository. huggingface_hub judges what its folder in the cache lacks."""

    def __init__(self, cache: Path, name: str, commit: str, files: set[str] | None = None) -> None:
        """`files` is the Hub's listing of the commit. Without it, only the cache is used."""
        import huggingface_hub as hub

        self.name = name
        self.path = _cache_folder(cache, name) / "snapshots" / commit
        self.is_offline = files is None
        self._options: dict[str, Any] = {
            "revision": commit,
            "cache_dir": cache,
            "local_files_only": self.is_offline,
            "etag_timeout": _TIMEOUT_S,
        }
        if files is None:
            with contextlib.suppress(hub.errors.CachedRepoTreeNotFoundError):
                files = {file.path for file in hub.get_cached_repo_tree(name, revision=commit, cache_dir=cache)}
        self.is_listed = files is not None
        if files is None:  # transformers and older clients keep no listing
            files = {str(path.relative_to(self.path)) for path in self.path.rglob("*") if not path.is_dir()}
        self.files = files

    def fetch(self, names: list[str]) -> None:
        """Make sure that the folder holds each of these small files that the commit has."""
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils.tqdm import tqdm

        # One by one, because snapshot_download needs the commit's tree, which some mirrors of the Hub do not give.
        with stage("Downloading config and tokenizer", unit="bytes") as download:
            self._download(sorted(self.files.intersection(names)), download)
        no_progress_bar: Any = partial(tqdm, disable=True)  # it would draw three even with nothing to download
        try:  # this keeps the tree, if there is one, by which an offline start knows what it lacks
            snapshot_download(
                self.name,
                allow_patterns=[glob.escape(name) for name in names],
                tqdm_class=no_progress_bar,
                **self._options,
            )
        except Exception as error:  # the client raises its HTTP library's errors as well as its own
            raise _FetchError(error) from None

    def fetch_weights(self, names: list[str]) -> None:
        """Make sure that the folder holds all of these files, and show the bytes that have come."""
        missing = [name for name in names if not (self.path / name).is_file()]
        if not missing:
            return
        title = "Downloading the weights"
        with reporting(title), stage(title, self._bytes_to_download(missing), unit="bytes") as download:
            self._download(missing, download)

    def read_range(self, name: str, start: int, count: int) -> FileRange:
        """`count` bytes of a file on the Hub, or fewer at its end. They do not enter the cache."""
        import huggingface_hub as hub
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        url = hub.hf_hub_url(self.name, name, revision=self.path.name)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{start + count - 1}", "Accept-Encoding": "identity"}
        session = hub.get_session()
        try:
            with session.stream("GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_S) as response:
                found = re.fullmatch(rf"bytes {start}-[0-9]+/([0-9]+)", response.headers.get("Content-Range", ""))
                data = response.read() if found else b""  # any other answer may be the whole file
        except Exception as error:  # the client raises its HTTP library's errors
            raise RangeError(first_line(error)) from None
        if not found or len(data) != min(count, int(found[1]) - start):
            raise RangeError(f"HTTP {response.status_code} without the bytes that were asked for")
        return FileRange(data, int(found[1]))

    def _bytes_to_download(self, names: list[str]) -> int | None:
        """None if the Hub does not say. The download then reports why."""
        from huggingface_hub import hf_hub_download

        look_up = partial(hf_hub_download, self.name, dry_run=True, **self._options)
        with contextlib.suppress(Exception), ThreadPoolExecutor(_NUM_DOWNLOADS) as pool:
            files: list[Any] = list(pool.map(look_up, names))
            return sum(file.file_size for file in files if file.will_download)
        return None

    def _download(self, names: list[str], download: Stage) -> None:
        from huggingface_hub import hf_hub_download

        fetch_file = partial(hf_hub_download, self.name, tqdm_class=byte_counter(download), **self._options)
        try:
            with ThreadPoolExecutor(_NUM_DOWNLOADS) as pool:
                list(pool.map(fetch_file, names))
        except Exception as error:
            raise _FetchError(error) from None

    def lacking(self, what: str, remedy: str) -> Exception:
        """The error for something that `files` lacks. Without a listing, a download may have lost it."""
        if self.is_listed:
            return NybbleError(f"{self.name} has no {what}.", remedy)
        return _FetchError(FileNotFoundError(what))


def whole_snapshot(
    name: str, revision: str | None, fetch_files: Callable[[Snapshot], None], download_dir: Path | None
) -> Path:
    """The folder of a snapshot of that revision on which `fetch_files` has succeeded."""
    import huggingface_hub as hub
    from huggingface_hub import constants

    cache = Path(download_dir or constants.HF_HUB_CACHE).expanduser().resolve()
    try:
        # Unlike snapshot_download, this call takes a timeout, which a network that drops packets needs.
        with stage("Looking the model up on the Hub"):
            listing = hub.model_info(name, revision=revision, timeout=_TIMEOUT_S)
    except hub.errors.HFValidationError:
        remedy = "Give a model's folder, or a Hub id like owner/name."
        raise NybbleError(f"There is no folder {name}.", remedy) from None
    except Exception as error:
        return _cached_snapshot(cache, name, revision, fetch_files, error, newest=None)

    assert listing.sha is not None
    snapshot = Snapshot(cache, name, listing.sha, {file.rfilename for file in listing.siblings or []})
    try:
        fetch_files(snapshot)
    except _FetchError as error:
        return _cached_snapshot(cache, name, revision, fetch_files, error.args[0], newest=listing.sha)
    if _cached_commits(cache, name, revision)[:1] != [listing.sha]:
        _move_ref(cache, name, revision, listing.sha)
    return snapshot.path


def _cached_snapshot(
    cache: Path,
    name: str,
    revision: str | None,
    fetch_files: Callable[[Snapshot], None],
    reason: Exception,
    newest: str | None,
) -> Path:
    """The last whole snapshot in the cache. `reason` is why the Hub's is not used, and `newest` is its commit."""
    commits = _cached_commits(cache, name, revision)
    if newest is None and commits:
        newest = commits[0]
    for commit in commits:
        snapshot = Snapshot(cache, name, commit)
        try:
            fetch_files(snapshot)
        except _FetchError:
            continue
        except NybbleError:
            if commit == newest:
                raise
            continue
        if commit == newest:
            log.info("Using the cached copy of %s, as the Hub is not available (%s).", name, first_line(reason))
        else:
            message = "Using the earlier commit %s of %s, as commit %s could not be downloaded in full (%s)."
            log.warning(message, commit, name, newest, first_line(reason))
        return snapshot.path
    raise _explain(cache, name, revision, reason) from None


def _cache_folder(cache: Path, name: str) -> Path:
    from huggingface_hub.file_download import repo_folder_name

    return cache / repo_folder_name(repo_id=name, repo_type="model")


def _cached_commits(cache: Path, name: str, revision: str | None) -> list[str]:
    """The commits that the revision has stood for, newest first."""
    if revision is not None and _COMMIT.fullmatch(revision):
        return [revision]
    folder = _cache_folder(cache, name)
    refs = [path for path in (folder / "refs").rglob("*") if path.is_file()]
    own_ref = folder / "refs" / (revision or "main")
    if own_ref not in refs:
        return []
    commits = [own_ref.read_text().strip()]
    # Other programs move a ref before they download. The cache keeps no history, so other snapshots count as this
    # revision's only if it knows of no other branch or tag.
    if len(refs) == 1:
        snapshots = sorted(folder.glob("snapshots/*"), key=lambda path: path.stat().st_mtime, reverse=True)
        commits += [path.name for path in snapshots]
    return [commit for commit in dict.fromkeys(commits) if _COMMIT.fullmatch(commit)]


def _move_ref(cache: Path, name: str, revision: str | None, commit: str) -> None:
    """Record the commit as the revision's. The client's own way asks the Hub again, whose branch may have moved."""
    ref = _cache_folder(cache, name) / "refs" / (revision or "main")
    draft = _cache_folder(cache, name) / f".ref-{os.urandom(8).hex()}"
    try:
        ref.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(commit)
        draft.replace(ref)
    except OSError as error:
        log.warning("Cannot record commit %s in %s (%s), so an offline start will miss it.", commit, ref, error)


def _is_disk_full(error: Exception) -> bool:
    """Going by the text, which is all that the Xet downloader's errors keep."""
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))


def _explain(cache: Path, name: str, revision: str | None, error: Exception) -> NybbleError:
    """Put an error of huggingface_hub in words that name its remedy."""
    import huggingface_hub as hub
    from huggingface_hub import errors as hub_errors

    if _is_disk_full(error):
        return NybbleError(
            f"{name} could not be downloaded, as the disk of {cache} is full ({first_line(error)}).",
            "Free some space there, or set HF_HOME or --download-dir to a folder on a larger disk.",
        )
    if isinstance(error, OSError) and error.errno in _UNWRITABLE:
        return NybbleError(
            f"{name} could not be downloaded, as {cache} cannot be written ({first_line(error)}).",
            "Set HF_HOME or --download-dir to a folder that can.",
        )
    has_token = hub.get_token() is not None
    if isinstance(error, hub_errors.GatedRepoError):
        cause = "your token has no access to it" if has_token else "no Hugging Face token is set"
        remedy = f"Ask for access at https://huggingface.co/{name}, then {_LOG_IN} with that account's token."
        return NybbleError(f"{name} is a gated model, and {cause}.", remedy)
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return NybbleError(f"{name} has no revision {revision!r}.", "Give --revision a branch, a tag or a commit.")
    if isinstance(error, hub_errors.RemoteEntryNotFoundError):
        return NybbleError(f"{name} lacks a file that its index of weights lists.", "Use a complete model.")
    if isinstance(error, hub_errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
        private = "your token needs access to it" if has_token else f"it needs a token: {_LOG_IN}"
        return NybbleError(
            f"{name} is neither a folder nor a model that the Hub will give us (HTTP {error.response.status_code}).",
            f"Check the spelling. If the model is private, {private}.",
        )
    return NybbleError(
        f"{name} is not a folder, is not in the cache in full, and could not be downloaded ({first_line(error)}).",
        "Check the connection, HF_HUB_OFFLINE and the free space in HF_HOME, or give a local folder.",
    )
