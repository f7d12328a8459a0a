"""Finds an adapter's folder, on this machine or on the Hub, and the model that it was trained on."""

import os
from dataclasses import dataclass
from pathlib import Path

from nybble_model.adapters.config import AdapterConfig, parse_config
from nybble_model.adapters.files import WEIGHT_FILES, holds_base, weight_file
from nybble_model.architecture.overrides import Overrides
from nybble_model.errors import NybbleError, check_path
from nybble_model.storage.companions import (
    MODULES_FILE,
    deciding_files,
    has_vocabulary,
    is_tokenizer_file,
    list_model_files,
)
from nybble_model.storage.file_errors import reading
from nybble_model.storage.folder import ADAPTER_CONFIG, ModelFolder
from nybble_model.storage.hub import resolve_model
from nybble_model.storage.snapshots import Snapshot, whole_snapshot


@dataclass(frozen=True, slots=True, kw_only=True)
class AdaptedModel:
    """An adapter that was given as a model."""

    adapter: ModelFolder
    base: str  # a folder or a Hub id
    base_revision: str | None
    is_beside_base: bool  # whether both are in one folder
    tokenizer: Path | None  # the adapter's folder, if that has one, whose chat template may be its own too


def resolve_adapter(adapter: str | Path, *, download_dir: Path | None = None) -> ModelFolder:
    """The local folder of an adapter that is given as a folder or a Hub id."""
    folder, _ = _resolve(adapter, None, download_dir)
    return folder


def find_base(
    model: str | Path, revision: str | None, *, overrides: Overrides | None = None, download_dir: Path | None = None
) -> AdaptedModel:
    """The adapter that `model` names, and its base: the model in the same place, or else the one in its config."""
    adapter, available = _resolve(model, revision, download_dir)
    config = _read_config(adapter.path, adapter.name)
    tokenizer = adapter.path if has_vocabulary(available) else None
    if holds_base(available):
        return AdaptedModel(
            adapter=adapter, base=adapter.name, base_revision=adapter.revision, is_beside_base=True, tokenizer=tokenizer
        )
    base = config.base_model_name_or_path
    if not base:
        raise _no_base(adapter.name, f"Its {ADAPTER_CONFIG} names none.")
    base_revision = None if os.path.isdir(base) else config.revision  # noqa: PTH112 (Path's raises for a long name)
    try:
        resolve_model(
            base, base_revision, config_only=True, overrides=overrides, download_dir=download_dir, takes_gguf=True
        )
    except NybbleError as error:
        raise _no_base(adapter.name, error.cause) from None
    return AdaptedModel(
        adapter=adapter, base=base, base_revision=base_revision, is_beside_base=False, tokenizer=tokenizer
    )


def _resolve(adapter: str | Path, revision: str | None, download_dir: Path | None) -> tuple[ModelFolder, set[str]]:
    """An adapter's local folder, and all the files of that folder or of its repository."""
    name = check_path("The adapter's path", adapter)
    path = Path(name).expanduser()
    if path.is_file():
        raise NybbleError(f"{name} is a file.", f"Give the folder that holds {ADAPTER_CONFIG}, or a Hub id.")
    if path.is_dir():
        return ModelFolder(path=path.resolve(), name=name), list_model_files(path)
    listings: dict[Path, set[str]] = {}

    def fetch(snapshot: Snapshot) -> None:
        listings[snapshot.path] = snapshot.files
        _fetch_adapter(snapshot)

    path = whole_snapshot(name, revision, fetch, download_dir)
    return ModelFolder(path=path, name=name, revision=path.name), listings[path]


def _fetch_adapter(snapshot: Snapshot) -> None:
    weights = weight_file(snapshot.files)
    if ADAPTER_CONFIG not in snapshot.files or weights is None:
        missing = WEIGHT_FILES[0] if ADAPTER_CONFIG in snapshot.files else ADAPTER_CONFIG
        raise snapshot.lacking(missing, "Use a LoRA adapter that PEFT saved.")
    snapshot.fetch([ADAPTER_CONFIG, MODULES_FILE, *filter(is_tokenizer_file, deciding_files(snapshot.files))])
    _read_config(snapshot.path, snapshot.name)  # an option that is refused needs no download
    snapshot.fetch_weights([weights])


def _read_config(folder: Path, source: str) -> AdapterConfig:
    with reading(folder / ADAPTER_CONFIG):
        return parse_config((folder / ADAPTER_CONFIG).read_bytes(), source)


def _no_base(adapter: str, reason: str) -> NybbleError:
    return NybbleError(
        f"{adapter} is a PEFT adapter, whose base model cannot be loaded. {reason}",
        f"Correct base_model_name_or_path in its {ADAPTER_CONFIG}, "
        "or use `nybble serve BASE --enable-lora --lora-modules NAME=ADAPTER`.",
    )
