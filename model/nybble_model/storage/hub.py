"""Turns a folder or a Hub id into a local folder, downloading only what will be read."""

import glob
import logging
from collections.abc import Callable
from pathlib import Path

from nybble_model.architecture.families import read_layout
from nybble_model.errors import NybbleError, first_line
from nybble_model.storage.folder import (
    MANIFEST,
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
_LOG_IN = "run `hf auth login` or set HF_TOKEN"


def resolve_model(model: str | Path, revision: str | None = None, *, config_only: bool = False) -> ModelFolder:
    """An unsupported model is refused before its weights are downloaded. With `config_only`, they never are."""

    def download(fetch: Callable[[list[str]], Path], available: set[str]) -> Path:
        _refuse_gguf(model, available)
        if "config.json" not in available:
            raise NybbleError(f"{model} has no config.json.", "Use a model in Hugging Face format.")
        folder = fetch(["config.json", *SIDE_FILES])
        read_layout(read_config(folder))
        settings = read_settings(folder, has_hqq_pickle=HQQ_PICKLE in available)
        if config_only:
            return fetch(["config.json", MANIFEST])
        entry = weight_entry(available, model, settings)
        folder = fetch([entry, "generation_config.json", MANIFEST, *tokenizer_files(available)])
        return fetch(weight_files(folder, entry))

    folder = _resolve(str(model), revision, download, marker="config.json")
    _refuse_gguf(model, list_files(folder.path))
    read_layout(read_config(folder.path))
    return folder


def _refuse_gguf(model: object, available: set[str]) -> None:
    if any(name.endswith(".gguf") for name in available) and not weight_candidates(available):
        raise NybbleError(
            f"{model} is in the GGUF format, which nybble does not read.",
            "Use the original model, or a GPTQ, AWQ or compressed-tensors copy of it.",
        )


def resolve_tokenizer(name: str | Path) -> Path:
    def download(fetch: Callable[[list[str]], Path], available: set[str]) -> Path:
        return fetch(["config.json", *tokenizer_files(available)])

    return _resolve(str(name), None, download, marker="tokenizer_config.json").path


def _resolve(
    name: str, revision: str | None, download: Callable[[Callable[[list[str]], Path], set[str]], Path], *, marker: str
) -> ModelFolder:
    path = Path(name).expanduser()
    if name and path.is_dir():
        if revision is not None:
            raise NybbleError(f"--revision applies to Hub models, but {name} is a folder.", "Leave it out.")
        return ModelFolder(path=path.resolve(), name=name)
    if path.is_file():
        _refuse_gguf(name, {path.name})
        raise NybbleError(f"{name} is a file.", "Give the folder that holds config.json, or a Hub id.")
    import huggingface_hub as hub  # slow, and a local folder never needs it

    def fetch(files: list[str]) -> Path:
        cached = [hub.try_to_load_from_cache(name, file, revision=revision) for file in files if file in available]
        folders = {Path(file).parent if isinstance(file, str) else Path() for file in cached}
        if [folder.name for folder in folders] == [info.sha]:
            return folders.pop()
        patterns = [glob.escape(file) for file in files]
        return Path(hub.snapshot_download(name, revision=revision, allow_patterns=patterns, etag_timeout=_TIMEOUT_S))

    try:
        info = hub.model_info(name, revision=revision, timeout=_TIMEOUT_S)
        available = {file.rfilename for file in info.siblings or []}
        path = download(fetch, available)
    except NybbleError:
        raise
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        path = _from_cache(name, revision, marker, error)
    return ModelFolder(path=path, name=name, revision=path.name)


def _from_cache(name: str, revision: str | None, marker: str, error: Exception) -> Path:
    import huggingface_hub as hub
    from huggingface_hub import errors as hub_errors

    if isinstance(error, hub_errors.HFValidationError):
        raise NybbleError(f"There is no folder {name}.", "Give a model's folder, or a Hub id like owner/name.")
    cached = hub.try_to_load_from_cache(name, marker, revision=revision)
    if not isinstance(cached, str) or isinstance(error, hub_errors.GatedRepoError):
        raise _explain(name, revision, error) from None
    log.info("Using the cached copy of %s, as the Hub is not available (%s).", name, first_line(error))
    return Path(cached).parent


def _explain(name: str, revision: str | None, error: Exception) -> NybbleError:
    import huggingface_hub as hub
    from huggingface_hub import errors as hub_errors

    has_token = hub.get_token() is not None
    if isinstance(error, hub_errors.GatedRepoError):
        cause = "your token has no access to it" if has_token else "no Hugging Face token is set"
        remedy = f"Ask for access at https://huggingface.co/{name}, then {_LOG_IN} with that account's token."
        return NybbleError(f"{name} is a gated model, and {cause}.", remedy)
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return NybbleError(f"{name} has no revision {revision!r}.", "Give --revision a branch, a tag or a commit.")
    if isinstance(error, hub_errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
        private = "your token needs access to it" if has_token else f"it needs a token: {_LOG_IN}"
        return NybbleError(
            f"{name} is neither a folder nor a model that the Hub will give us (HTTP {error.response.status_code}).",
            f"Check the spelling. If the model is private, {private}.",
        )
    return NybbleError(
        f"{name} is not a folder, is not in the cache, and could not be downloaded ({first_line(error)}).",
        "Check the connection, HF_HUB_OFFLINE and the free space in HF_HOME, or give a local folder.",
    )
