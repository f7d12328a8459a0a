"""Assembles a temporary folder for a model whose parts come from several places, or from memory."""

import os
import reprlib
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from nybble_model.adapters.files import read_files
from nybble_model.adapters.finding import find_base
from nybble_model.architecture.families import read_layout
from nybble_model.architecture.overrides import Overrides
from nybble_model.errors import NybbleError, check_path, first_line
from nybble_model.storage.companions import (
    companion_files,
    deciding_files,
    embedder_files,
    is_tokenizer_file,
    list_model_files,
)
from nybble_model.storage.content import ModelContent
from nybble_model.storage.file_errors import writing
from nybble_model.storage.folder import IsAdapterError, ModelFolder, read_config
from nybble_model.storage.hub import resolve_model, resolve_tokenizer
from nybble_model.textfiles import write_json

if TYPE_CHECKING:
    from nybble_model.opening.memory import MemoryWeights
    from nybble_model.source import Source

_GENERATION_CONFIG = "generation_config.json"
_CARD = "README.md"


@dataclass(frozen=True, slots=True, kw_only=True)
class AssembledModel(ModelFolder):
    """A model whose `path` is temporary. Its `name` is a Hub id or a folder's last name, and so may be published."""

    origin: Path | None = None  # a lasting folder with the same config and weights, if there is one
    weights: "MemoryWeights | None" = None  # None if they are in `path`


class Content(Protocol):
    """Knows a model by its content, and notices if that changes during a job."""

    @property
    def digest(self) -> str:
        """The digest of the weights and the config."""

    @property
    def settings_digests(self) -> dict[str, str]:
        """The digest of each file that decides the model's answers, apart from its weights."""

    def check_unchanged(self) -> None:
        """Raise NybbleError if the model has changed since this object was made."""


@contextmanager
def open_model(
    model: Any,
    tokenizer: Any = None,
    *,
    revision: str | None = None,
    overrides: Overrides | None = None,
    argument: str = "model",
    on_disk: bool = False,
) -> Iterator[ModelFolder]:
    """The model, downloaded if need be, for as long as the block lasts. A loaded one is read in place, and not changed.

    `tokenizer` is a loaded one, a folder or a Hub id. It replaces a folder's own, and a loaded model needs it.
    Errors call the model `argument`. With `on_disk`, the weights are in the folder too, for another process to read.
    A PEFT adapter is merged into its base.
    """
    is_named = isinstance(model, str | os.PathLike)
    origin = None
    if is_named and tokenizer is None:
        origin = _resolve_unless_adapter(check_path(argument, model), revision, overrides)
        if origin is not None:
            yield origin
            return

    with _temporary_folder(argument) as folder:
        if is_named and tokenizer is not None:
            _add_tokenizer(tokenizer, folder)
            origin = _resolve_unless_adapter(check_path(argument, model), revision, overrides)
        if origin is not None:
            _link_files(origin.path, folder, lambda name: not is_tokenizer_file(name))
            name = origin.name if origin.revision else origin.path.name
            yield AssembledModel(path=folder, name=name, revision=origin.revision, origin=origin.path)
        elif is_named:
            yield _assemble_merged(
                model, revision, folder, overrides, has_tokenizer=tokenizer is not None, on_disk=on_disk
            )
        elif revision is not None:
            raise NybbleError(f"revision applies to a Hub id, but {argument} is not one.", "Leave it out.")
        else:
            with _blaming_the_config():
                yield _assemble_loaded(model, tokenizer, folder, overrides, argument, on_disk=on_disk)


@contextmanager
def open_tokenizer(tokenizer: Any) -> Iterator[Path]:
    """The folder of a loaded tokenizer, a folder or a Hub id, for as long as the block lasts."""
    if isinstance(tokenizer, str | os.PathLike):
        yield resolve_tokenizer(check_path("tokenizer", tokenizer))
        return
    with _temporary_folder("tokenizer") as folder:
        _add_tokenizer(tokenizer, folder)
        yield folder


def source_of(model: ModelFolder, overrides: Overrides | None = None) -> "Source":
    """The config, tokenizer and tensors of an opened model, from which a `Checkpoint` is made."""
    from nybble_model.opening.memory import MemorySource
    from nybble_model.source import open_source

    if isinstance(model, AssembledModel) and model.weights is not None:
        return MemorySource(model.path, model.weights, overrides)
    return open_source(model.path, overrides)


def content_of(model: ModelFolder) -> Content:
    """The content of an opened model as it is now. Call it before `source_of`."""
    if isinstance(model, AssembledModel) and model.weights is not None:
        from nybble_model.opening.memory import MemoryContent

        return MemoryContent(model.path, model.weights)
    return ModelContent(model.path)


@contextmanager
def _temporary_folder(argument: str) -> Iterator[Path]:
    """A folder that stands for an argument. Errors name the argument, since the path is of no use afterwards."""
    with writing(Path(tempfile.gettempdir())):
        temporary = tempfile.TemporaryDirectory(prefix="nybble-")
    with temporary as name:
        try:
            yield Path(name)
        except NybbleError as error:
            if name not in error.cause or error.cause.startswith("Cannot write"):
                raise
            raise NybbleError(error.cause.replace(f"{name}/", "").replace(name, argument), error.remedy) from None


@contextmanager
def _blaming_the_config() -> Iterator[None]:
    """A loaded model that lacks a tensor is not a damaged download: it was edited, and its config was not."""
    from nybble_model.opening.memory import LOADED_MODEL
    from nybble_model.storage.tensor_store import COPY_AGAIN

    try:
        yield
    except NybbleError as error:
        if LOADED_MODEL not in error.cause or error.remedy != COPY_AGAIN:
            raise
        remedy = "If you removed or resized layers, change the model's config to match, such as its num_hidden_layers."
        raise NybbleError(error.cause, remedy) from None


def _resolve_unless_adapter(model: str, revision: str | None, overrides: Overrides | None) -> ModelFolder | None:
    try:
        return resolve_model(model, revision, overrides=overrides)
    except IsAdapterError:
        return None


def _assemble_merged(
    model: str | Path,
    revision: str | None,
    folder: Path,
    overrides: Overrides | None,
    *,
    has_tokenizer: bool,
    on_disk: bool,
) -> AssembledModel:
    from nybble_model.opening.merged import MergedWeights

    found = find_base(model, revision, overrides=overrides)
    base = resolve_model(found.base, found.base_revision, overrides=overrides, beside_adapter=found.is_beside_base)
    adapter = found.adapter
    weights = MergedWeights(base.path, read_files(adapter.path, adapter.name))
    if not has_tokenizer:
        _add_tokenizer(found.tokenizer or base.path, folder)
    settings_files = ("config.json", _GENERATION_CONFIG, *embedder_files(list_model_files(base.path)))
    _link_files(base.path, folder, lambda name: name in settings_files)
    _link_licence_and_card(base.path, folder)
    name = adapter.name if adapter.revision else adapter.path.name
    if on_disk:
        weights.save(folder)
    return AssembledModel(path=folder, name=name, revision=adapter.revision, weights=None if on_disk else weights)


def _assemble_loaded(
    model: Any, tokenizer: Any, folder: Path, overrides: Overrides | None, argument: str, *, on_disk: bool
) -> AssembledModel:
    from nybble_model.opening.loaded import LoadedModel

    loaded = LoadedModel(model, argument)
    if tokenizer is None:
        cause = f"{argument} is a loaded model, so it needs its tokenizer."
        raise NybbleError(cause, "Pass tokenizer=AutoTokenizer.from_pretrained(...).")
    with writing(folder):
        write_json(folder / "config.json", loaded.config)
        write_json(folder / _GENERATION_CONFIG, loaded.generation_config)
    read_layout(read_config(folder, overrides))
    _add_tokenizer(tokenizer, folder)

    candidates = loaded.find_origins()
    for origin in candidates:
        if loaded.is_same_as(origin.path):  # then the result is that of naming it, and `eval` can find it later
            (folder / "config.json").unlink()
            _link_files(origin.path, folder, lambda name: not is_tokenizer_file(name) and name != _GENERATION_CONFIG)
            return AssembledModel(path=folder, name=loaded.name, revision=origin.revision, origin=origin.path)

    revision = None
    if candidates:
        revision = candidates[0].revision
        _link_licence_and_card(candidates[0].path, folder)
    if on_disk:
        loaded.weights.save(folder)
        return AssembledModel(path=folder, name=loaded.name, revision=revision)
    return AssembledModel(path=folder, name=loaded.name, revision=revision, weights=loaded.weights)


def _add_tokenizer(tokenizer: Any, folder: Path) -> None:
    if isinstance(tokenizer, str | os.PathLike):
        source = resolve_tokenizer(check_path("tokenizer", tokenizer))
        names = list(filter(is_tokenizer_file, list_model_files(source)))
        if not names:
            raise NybbleError(f"tokenizer is {source}, which holds no tokenizer.", "Give the folder of its files.")
        for name in names:
            with writing(folder):
                (folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(source / name, folder / name)
        return

    from transformers import PreTrainedTokenizerBase

    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        remedy = "Give what AutoTokenizer.from_pretrained returns, a folder or a Hub id."
        raise NybbleError(f"tokenizer cannot be {reprlib.repr(tokenizer)}.", remedy)
    with writing(folder):
        try:
            tokenizer.save_pretrained(folder)
        except (TypeError, ValueError) as error:
            cause = f"tokenizer cannot be saved with the model: {first_line(error)}."
            raise NybbleError(cause, "Give one whose save_pretrained works.") from None


def _link_licence_and_card(origin: Path, folder: Path) -> None:
    available = list_model_files(origin)
    licences = set(companion_files(available)) - set(deciding_files(available))
    _link_files(origin, folder, lambda name: name == _CARD or (name in licences and not is_tokenizer_file(name)))


def _link_files(origin: Path, folder: Path, is_wanted: Callable[[str], bool]) -> None:
    for name in filter(is_wanted, list_model_files(origin)):
        with writing(folder):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).symlink_to(origin / name)
