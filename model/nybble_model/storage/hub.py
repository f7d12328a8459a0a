"""Turns a folder or a Hub id into a local folder or GGUF file, downloading only what will be read."""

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
from nybble_model.storage.gguf.file_names import is_gguf
from nybble_model.storage.gguf_choice import GgufChoice
from nybble_model.storage.origin import COMPRESSOR_RECIPE, ORIGIN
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
    takes_gguf: bool = False,
    beside_adapter: bool = False,
) -> ModelFolder:
    """The local folder of a model. With `config_only`, no weights are downloaded.

    A model that is unsupported, with `overrides` applied to its config, is refused before its weights are downloaded.
    `download_dir` takes the place of huggingface_hub's cache.
    A GGUF model is refused unless the caller `takes_gguf`. Its path is then that of its first file.
    A PEFT adapter among the files raises IsAdapterError, unless the caller knows that the model lies `beside_adapter`.
    """
    name = check_path("model", model)
    choice = GgufChoice(name, is_allowed=takes_gguf, may_download=not config_only)
    path = _local_path(choice)
    if path is None:
        fetch_files = partial(
            _fetch_model, choice=choice, config_only=config_only, overrides=overrides, beside_adapter=beside_adapter
        )
        try:
            snapshot = whole_snapshot(choice.place, revision, fetch_files, download_dir)
        except NybbleError:
            refuse_unfinished(Path(name).expanduser())  # only now, since an output may be named as its source is
            raise
        path = choice.within(snapshot)
        if is_gguf(path):
            _check_gguf(path, overrides)
        return ModelFolder(path=path, name=name, revision=snapshot.name)
    if revision is not None:
        kind = "folder" if path.is_dir() else "file"
        raise NybbleError(f"--revision applies to Hub models, but {name} is a {kind}.", "Leave it out.")
    if is_gguf(path):
        _check_gguf(path, overrides)
        return ModelFolder(path=path, name=name)
    refuse_unfinished(path)
    if not beside_adapter:
        refuse_adapter(list_files(path), name)
    if not config_only:
        refuse_broken_links(path)
    read_layout(read_config(path, overrides))
    return ModelFolder(path=path, name=name)


def resolve_tokenizer(name: str | Path, *, download_dir: Path | None = None, takes_gguf: bool = False) -> Path:
    """The local folder of a tokenizer, or if the caller `takes_gguf`, the GGUF file that holds it."""
    choice = GgufChoice(str(name), is_allowed=takes_gguf, is_for_tokenizer=True)
    path = _local_path(choice)
    if path is None:
        return choice.within(whole_snapshot(choice.place, None, partial(_fetch_tokenizer, choice=choice), download_dir))
    if path.is_dir():
        refuse_broken_links(path)
    return path


def _local_path(choice: GgufChoice) -> Path | None:
    """The folder or the GGUF file of that name. None if there is no such path, so that the name may be a Hub id."""
    path = Path(choice.place).expanduser()
    if is_gguf(path):
        return choice.first_part(path)
    if path.is_file():
        raise NybbleError(f"{choice.place} is a file.", "Give the folder that holds config.json, or a Hub id.")
    if not choice.place or not path.is_dir():
        choice.refuse_missing_file()
        return None
    choice.choose(list_files(path))
    return choice.within(path.resolve())


def _check_gguf(path: Path, overrides: Overrides | None) -> None:
    from nybble_model.storage.gguf.checks import check_settings  # the gguf package is slow to import
    from nybble_model.storage.gguf.header import read_model

    check_settings(read_model(path), overrides)


def _fetch_model(
    snapshot: Snapshot, *, choice: GgufChoice, config_only: bool, overrides: Overrides | None, beside_adapter: bool
) -> None:
    if choice.fetch(snapshot, overrides):
        return
    if not beside_adapter:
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
        # The card names the licence, and the two records say how the model was made.
        snapshot.fetch([*companion_files(snapshot.files), "README.md", ORIGIN, COMPRESSOR_RECIPE])
    snapshot.fetch_weights([entry])
    snapshot.fetch_weights(weight_files(snapshot.path, entry))


def _fetch_tokenizer(snapshot: Snapshot, *, choice: GgufChoice) -> None:
    if choice.fetch(snapshot):
        return
    names = [name for name in deciding_files(snapshot.files) if is_tokenizer_file(name)]
    if not names:
        raise snapshot.lacking("tokenizer", "Give --tokenizer a model or a tokenizer in Hugging Face format.")
    snapshot.fetch(["config.json", *names])
