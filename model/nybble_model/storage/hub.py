"""Turns a folder or a Hub id into a local folder, downloading only what will be read."""

import contextlib
import glob
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from nybble_model.architecture.families import read_layout
from nybble_model.errors import NybbleError, first_line
from nybble_model.storage.folder import (
    MANIFEST,
    TOKENIZER_SETTINGS,
    ModelFolder,
    list_files,
    read_config,
    tokenizer_files,
    weight_candidates,
    weight_entry,
    weight_files,
)
from nybble_model.storage.quantization_config import HQQ_PICKLE, SIDE_FILES, read_settings

log = logging.getLogger(__name__)

_TIMEOUT_S = 10
_NUM_DOWNLOADS = 8  # at once, as in snapshot_download
_LOG_IN = "run `hf auth login` or set HF_TOKEN"


def resolve_model(model: str | Path, revision: str | None = None, *, config_only: bool = False) -> ModelFolder:
    """The local folder of a model. With `config_only`, no weights are downloaded.

    An unsupported model is refused before its weights are downloaded.
    """
    name = str(model)
    path = _local_folder(name)
    if path is None:
        snapshot = _Snapshot(name, revision)
        _download_model(snapshot, config_only=config_only)
        return ModelFolder(path=snapshot.path, name=name, revision=snapshot.path.name)
    if revision is not None:
        raise NybbleError(f"--revision applies to Hub models, but {name} is a folder.", "Leave it out.")
    _refuse_gguf(name, list_files(path))
    read_layout(read_config(path))
    return ModelFolder(path=path, name=name)


def resolve_tokenizer(name: str | Path) -> Path:
    """The local folder of a tokenizer."""
    path = _local_folder(str(name))
    if path is not None:
        return path
    snapshot = _Snapshot(str(name), None)
    snapshot.fetch(_tokenizer_names(snapshot))
    return snapshot.path


class _Snapshot:
    """One commit of a Hub repository, and its folder in huggingface_hub's cache.

    huggingface_hub alone judges that cache: what to download, and offline whether a file is missing.
    """

    path: Path  # from the first `fetch` on

    def __init__(self, name: str, revision: str | None) -> None:
        import huggingface_hub as hub  # slow, and a local folder never needs it

        self.name = name
        self._revision = revision
        self._listing_error: Exception | None = None
        try:
            # Unlike snapshot_download, this call takes a timeout, which a network that drops packets needs.
            listing = hub.model_info(name, revision=revision, timeout=_TIMEOUT_S).siblings or []
            self.files = {file.rfilename for file in listing}
        except Exception as error:  # the client raises its HTTP library's errors as well as its own
            self._listing_error = error
            self.fetch(["config.json"])
            self.files = list_files(self.path)
            log.info("Using the cached copy of %s, as the Hub is not available (%s).", name, first_line(error))

    def fetch(self, names: list[str]) -> None:
        """Make sure that the folder holds each of these small files that the commit has."""
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils.tqdm import tqdm

        no_progress_bar: Any = partial(tqdm, disable=True)  # it would draw three even with nothing to download
        with self._explaining_errors():
            folder = snapshot_download(
                self.name,
                revision=self._revision,
                allow_patterns=[glob.escape(name) for name in names],
                local_files_only=self._listing_error is not None,
                etag_timeout=_TIMEOUT_S,
                tqdm_class=no_progress_bar,
            )
        self.path = Path(folder)
        self._revision = self.path.name  # the commit, since a branch may move between two fetches

    def fetch_weights(self, names: list[str]) -> None:
        """Make sure that the folder holds all of these files. Each that must be downloaded shows its progress."""
        import huggingface_hub as hub

        fetch_file = partial(
            hub.hf_hub_download,
            self.name,
            revision=self._revision,
            local_files_only=self._listing_error is not None,
            etag_timeout=_TIMEOUT_S,
        )
        with self._explaining_errors(), ThreadPoolExecutor(_NUM_DOWNLOADS) as pool:
            list(pool.map(fetch_file, names))

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise _explain(self.name, self._revision, self._listing_error or error) from None


def _local_folder(name: str) -> Path | None:
    """The folder of that name. None if there is no such path, so that the name may be a Hub id."""
    path = Path(name).expanduser()
    if path.is_file():
        _refuse_gguf(name, {path.name})
        raise NybbleError(f"{name} is a file.", "Give the folder that holds config.json, or a Hub id.")
    return path.resolve() if name and path.is_dir() else None


def _download_model(snapshot: _Snapshot, *, config_only: bool) -> None:
    _refuse_gguf(snapshot.name, snapshot.files)
    if "config.json" not in snapshot.files:
        raise NybbleError(f"{snapshot.name} has no config.json.", "Use a model in Hugging Face format.")
    snapshot.fetch(["config.json", MANIFEST, *SIDE_FILES])
    read_layout(read_config(snapshot.path))
    settings = read_settings(snapshot.path, has_hqq_pickle=HQQ_PICKLE in snapshot.files)
    if config_only:
        return
    snapshot.fetch(["generation_config.json", *_tokenizer_names(snapshot)])
    entry = weight_entry(snapshot.files, snapshot.name, settings)
    snapshot.fetch_weights([entry])
    snapshot.fetch_weights(weight_files(snapshot.path, entry))


def _tokenizer_names(snapshot: _Snapshot) -> list[str]:
    """Offline, `files` lacks what a download lost. So the usual names are asked for whether it has them or not."""
    return ["config.json", "tokenizer.json", *TOKENIZER_SETTINGS, *tokenizer_files(snapshot.files)]


def _refuse_gguf(model: str, available: set[str]) -> None:
    if any(name.endswith(".gguf") for name in available) and not weight_candidates(available):
        raise NybbleError(
            f"{model} is in the GGUF format, which nybble does not read.",
            "Use the original model, or a GPTQ, AWQ or compressed-tensors copy of it.",
        )


def _explain(name: str, revision: str | None, error: Exception) -> NybbleError:
    """Put an error of huggingface_hub in words that name its remedy."""
    import huggingface_hub as hub
    from huggingface_hub import errors as hub_errors

    if isinstance(error, hub_errors.HFValidationError):
        return NybbleError(f"There is no folder {name}.", "Give a model's folder, or a Hub id like owner/name.")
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
