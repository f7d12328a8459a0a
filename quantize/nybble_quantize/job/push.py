"""One push: decides what a Hub repository gains and loses, finishes the model card, and commits."""

import logging
import tempfile
from collections.abc import Collection
from pathlib import Path

from nybble_model.errors import NybbleError
from nybble_model.progress import stage
from nybble_model.storage.companions import companion_files, deciding_files, is_tokenizer_file
from nybble_model.storage.folder import (
    MANIFEST,
    read_config,
    refuse_adapter,
    weight_candidates,
    weight_entry,
    weight_files,
)
from nybble_model.storage.hub_repository import HubRepository
from nybble_model.storage.manifest import QUANT_METHOD, SourceRecord, read_manifest
from nybble_model.storage.model_card import CARD, LICENCE_KEYS, ModelCard, read_source_card
from nybble_model.storage.origin import ORIGIN, Origin, read_origin, without_path
from nybble_model.storage.quantization_config import SIDE_FILES, read_settings
from nybble_quantize.job.upload import prepare_upload
from nybble_quantize.quality.card import has_own_text, make_card, title_of
from nybble_quantize.quality.report import REPORT

log = logging.getLogger(__name__)

_RECORDS = (MANIFEST, ORIGIN, REPORT, *SIDE_FILES)
_MODEL_ENDINGS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack", ".npz")


def push_model(
    folder: Path,
    repo_id: str,
    token: str,
    *,
    private: bool | None,
    overwrite: bool,
    base_model: str | None,
    commit_message: str | None,
) -> str:
    """Upload a checkpoint or an export in one commit, and return the repository's URL."""
    with stage("Checking the model"):
        upload = prepare_upload(folder, token)
    with stage("Reading the repository"), tempfile.TemporaryDirectory() as scratch:
        repository = HubRepository(repo_id, token)
        _check_visibility(repository, private)
        replaced, earlier_card = _survey(repository, upload.origin, Path(scratch, "earlier"), overwrite=overwrite)
        draft = _merge_cards(upload.card, earlier_card)
        draft = _with_base(draft, upload.origin, base_model, token)
        draft = _with_licence(draft, token, Path(scratch, "base"))
    if repo_id.lower() in map(str.lower, draft.strings("base_model")):
        raise NybbleError(f"{repo_id} is the model that this one was made from.", "Push to a repository of its own.")
    files = upload.files | {CARD: make_card(upload.origin, draft, repo_id=repo_id).to_bytes()}

    if not repository.exists:
        repository.create(private=private is not False)
    message = commit_message or f"Upload {title_of(upload.origin, draft)}"
    with repository.committing(files, replaced - files.keys(), message):
        upload.content.check_unchanged()
    log.info("Pushed to the %s repository %s.", "private" if repository.is_private else "public", repo_id)
    return repository.url


def _check_visibility(repository: HubRepository, private: bool | None) -> None:
    """A push never changes who can see a repository, as that would show or hide its whole history."""
    if repository.exists and private is not None and private != repository.is_private:
        actual, asked = ("private", "public") if repository.is_private else ("public", "private")
        raise NybbleError(
            f"{repository.id} exists and is {actual}, but a {asked} repository was asked for.",
            f"Make it {asked} in its settings on the Hub, or choose another name.",
        )


def _survey(repository: HubRepository, ours: Origin, scratch: Path, *, overwrite: bool) -> tuple[set[str], ModelCard]:
    """The repository's files that the push supersedes, and its card if that is not another model's."""
    files = repository.files
    scratch.mkdir()
    repository.download([CARD, "config.json", MANIFEST, ORIGIN, *SIDE_FILES], scratch)
    if not deciding_files(files) and not any(name.endswith(_MODEL_ENDINGS) for name in files):
        return set(), read_source_card(scratch)

    entry = _entry_of_earlier_push(files, scratch, ours)
    if entry is None and not overwrite:
        raise NybbleError(
            f"{repository.id} holds another model, or this one in another format.",
            "Push to a new repository, or pass --overwrite to replace that model.",
        )
    replaced = {*deciding_files(files), *filter(is_tokenizer_file, files), *_RECORDS}
    if entry is None:
        replaced |= {*weight_candidates(files), *companion_files(files), "adapter_config.json"}
        return replaced & files, ModelCard()
    if entry.endswith(".json"):
        repository.download([entry], scratch)
    replaced |= {entry, *weight_files(scratch, entry)}
    return replaced & files, read_source_card(scratch)


def _entry_of_earlier_push(files: Collection[str], settings_folder: Path, ours: Origin) -> str | None:
    """The file that holds or lists a repository's weights, if they have our source and our format."""
    try:
        refuse_adapter(files, settings_folder)
        config = read_config(settings_folder)
        settings = read_settings(settings_folder)
        if settings.method != ours.format:
            return None
        if settings.method == QUANT_METHOD:
            source = without_path(read_manifest(settings_folder).source)
        else:
            theirs = read_origin(settings_folder)
            if theirs.num_parameters != ours.num_parameters:  # the source may be known only by its folder's name
                return None
            source = theirs.source
        entry = weight_entry(files, settings_folder, config, settings)
    except NybbleError:  # so nybble did not write it
        return None
    return entry if _is_same_model(source, ours.source) else None


def _is_same_model(first: SourceRecord, second: SourceRecord) -> bool:
    """By content where that is known, as two folders may have one name. A Hub model's commits all count as one."""
    if first.digest is None or second.digest is None:
        return first.model == second.model
    are_published = all(source.revision is not None and not source.in_memory for source in (first, second))
    return first.digest == second.digest or (are_published and first.model == second.model)


def _merge_cards(local: ModelCard, remote: ModelCard) -> ModelCard:
    """What was written on the Hub stays, unless the folder's card has its own word on that."""
    kept = {key: value for key, value in remote.metadata.items() if not (local.licence and key in LICENCE_KEYS)}
    metadata = kept | local.metadata | {"tags": [*local.strings("tags"), *remote.strings("tags")]}
    return ModelCard(metadata, local.text if has_own_text(local) else remote.text)


def _with_base(card: ModelCard, origin: Origin, base_model: str | None, token: str) -> ModelCard:
    """The card with the base model that was given, or else with its own or the source."""
    if base_model is not None:
        if not HubRepository(base_model, token).exists:
            raise NybbleError(f"The Hub has no model {base_model} that your token can see.", "Check --base-model.")
        return ModelCard(card.metadata | {"base_model": base_model}, card.text)
    if origin.source.is_on_hub:
        return ModelCard({"base_model": origin.source.model} | card.metadata, card.text)
    if not card.strings("base_model"):
        log.warning("The card names no base model, as the source was not on the Hub. Give one with --base-model.")
    return card


def _with_licence(card: ModelCard, token: str, scratch: Path) -> ModelCard:
    """The card with the licence that its base model has on the Hub, unless it names one already."""
    if card.licence:
        return card
    for base in card.strings("base_model")[:1]:
        try:
            HubRepository(base, token).download([CARD], scratch)
        except NybbleError as error:
            log.warning("%s", error.cause)
    licence = read_source_card(scratch).licence
    if not licence:
        log.warning("The card names no licence. Add `license:` to the metadata in the folder's README.md.")
    return ModelCard(card.metadata | licence, card.text)
