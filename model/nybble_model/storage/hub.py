"""Turns a folder or a Hub id into a local folder, downloading only what will be read."""

from functools import partial
from pathlib import Path

from nybble_model.architecture.families import read_layout
from nybble_model.architecture.overrides import Overrides
from nybble_model.errors import NybbleError, check_path
from nybble_model.storage.companions import companion_files, deciding_files, is_tokenizer_file, refuse_broken_links
from nybble_model.storage.folder import (
    MANIFEST,
    ModelFolder,
    list_files,
    read_config,
    refuse_adapter,
    weight_candidates,
    weight_entry,
    weight_files,
)
from nybble_model.storage.origin import ORIGIN
from nybble_model.storage.quantization_config import HQQ_PICKLE, SIDE_FILES, read_settings
from nybble_model.storage.snapshots import Snapshot, whole_snapshot
from nybble_model.storage.staging import refuse_unfinished


def resolve_model(
    model: str | Path,
    revision: str | None = None,
    *,
    config_only: bool = False,
    overrides: Overrides | None = None,
    download_dir: Path | None = None,
) -> ModelFolder:
    """The local folder of a model. With `config_only`, no weights are downloaded.

    A model that is unsupported, with `overrides` applied to its config, is refused before its weights are downloaded.
    `download_dir` takes the place of huggingface_hub's cache.
    """
    name = check_path("model", model)
    path = _local_folder(name)
    if path is None:
        fetch_files = partial(_fetch_model, config_only=config_only, overrides=overrides)
        try:
            path = whole_snapshot(name, revision, fetch_files, download_dir)
        except NybbleError:
            refuse_unfinished(Path(name).expanduser())  # only now, since an output may be named as its source is
            raise
        return ModelFolder(path=path, name=name, revision=path.name)
    if revision is not None:
        raise NybbleError(f"--revision applies to Hub models, but {name} is a folder.", "Leave it out.")
    refuse_unfinished(path)
    _refuse_gguf(name, list_files(path))
    refuse_adapter(list_files(path), name)
    if not config_only:
        refuse_broken_links(path)
    read_layout(read_config(path, overrides))
    return ModelFolder(path=path, name=name)


def resolve_tokenizer(name: str | Path, *, download_dir: Path | None = None) -> Path:
    """The local folder of a tokenizer."""
    path = _local_folder(str(name))
    if path is None:
        return whole_snapshot(str(name), None, _fetch_tokenizer, download_dir)
    refuse_broken_links(path)
    return path


def _local_folder(name: str) -> Path | None:
    """The folder of that name. None if there is no such path, so that the name may be a Hub id."""
    path = Path(name).expanduser()
    if path.is_file():
        _refuse_gguf(name, {path.name})
        raise NybbleError(f"{name} is a file.", "Give the folder that holds config.json, or a Hub id.")
    return path.resolve() if name and path.is_dir() else None


def _fetch_model(snapshot: Snapshot, *, config_only: bool, overrides: Overrides | None) -> None:
    _refuse_gguf(snapshot.name, snapshot.files)
    refuse_adapter(snapshot.files, snapshot.name)
    if "config.json" not in snapshot.files:
        raise snapshot.lacking("config.json", "Use a model in Hugging Face format.")
    snapshot.fetch(["config.json", MANIFEST, *SIDE_FILES])
    config = read_config(snapshot.path, overrides)
    read_layout(config)
    settings = read_settings(snapshot.path, has_hqq_pickle=HQQ_PICKLE in snapshot.files)
    if config_only:
        return
    if not weight_candidates(snapshot.files):
        raise snapshot.lacking("weights", "Use a complete model in Hugging Face format.")
    entry = weight_entry(snapshot.files, snapshot.name, config, settings)
    if snapshot.is_offline:  # a cache that another program filled seldom has the licence, and the model runs without it
        snapshot.fetch(deciding_files(snapshot.files))
    else:
        # The card names the licence, and an export's origin names the model that it was made from.
        snapshot.fetch([*companion_files(snapshot.files), "README.md", ORIGIN])
    snapshot.fetch_weights([entry])
    snapshot.fetch_weights(weight_files(snapshot.path, entry))


def _fetch_tokenizer(snapshot: Snapshot) -> None:
    names = [name for name in deciding_files(snapshot.files) if is_tokenizer_file(name)]
    if not names:
        raise snapshot.lacking("tokenizer", "Give --tokenizer a model or a tokenizer in Hugging Face format.")
    snapshot.fetch(["config.json", *names])


def _refuse_gguf(model: str, available: set[str]) -> None:
    if any(name.endswith(".gguf") for name in available) and not weight_candidates(available):
        raise NybbleError(
            f"{model} is in the GGUF format, which nybble does not read.",
            "Use the original model, or a GPTQ, AWQ or compressed-tensors copy of it.",
        )
