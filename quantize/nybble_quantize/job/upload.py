"""Checks a folder that is to be pushed, and picks the files that belong to its model."""

import json
import logging
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import NybbleError
from nybble_model.storage.companions import companion_files, deciding_files, is_tokenizer_file, list_model_files
from nybble_model.storage.content import ModelContent
from nybble_model.storage.file_errors import reading
from nybble_model.storage.folder import MANIFEST, ModelFolder, list_files, weight_entry, weight_files
from nybble_model.storage.hub_repository import FileContent
from nybble_model.storage.manifest import QUANT_METHOD
from nybble_model.storage.model_card import CARD, ModelCard, read_card
from nybble_model.storage.origin import ORIGIN, Origin, encode_origin, read_export_origin
from nybble_model.storage.quantization_config import SIDE_FILES
from nybble_model.textfiles import read_json_object
from nybble_quantize.job.kinship import has_tokenizer
from nybble_quantize.job.provenance import verified_origin
from nybble_quantize.quality.report import REPORT

log = logging.getLogger(__name__)

_USUAL_LICENCE = re.compile(r"(licen[cs]e|notice|copying|use_policy)(\.md|\.txt)?", re.IGNORECASE)
_DOCUMENT = re.compile(r"[^.]+(\.(md|txt|rst|html|pdf|cff))?", re.IGNORECASE)
_SECRET = re.compile(rb"hf_[A-Za-z0-9]{30}|-----BEGIN [A-Z ]{0,20}PRIVATE KEY")
_SHORTEST_TOKEN = 16  # a shorter one could be a word of the vocabulary


@dataclass(frozen=True, slots=True, kw_only=True)
class Upload:
    """A folder that has been checked."""

    files: dict[str, FileContent]  # by name in the repository, without the card
    card: ModelCard  # as the folder has it
    origin: Origin
    content: ModelContent  # from before the checks


def prepare_upload(folder: Path, token: str) -> Upload:
    """Refuse a model that is damaged or that nybble did not write, and list what to upload of any other."""
    content = ModelContent(folder)
    checkpoint = Checkpoint(folder, quiet=True)
    _check_is_ours(checkpoint)
    origin = verified_origin(checkpoint, ModelFolder(path=folder, name=folder.name))
    if not has_tokenizer(folder):
        remedy = "Save it there with tokenizer.save_pretrained(folder), and push again."
        raise NybbleError(f"{folder} has no tokenizer, so nobody could run the model.", remedy)
    available = list_model_files(folder)
    entry = weight_entry(available, folder, checkpoint.config, checkpoint.source.quantization)
    weights = {entry, *weight_files(folder, entry)}
    records = [MANIFEST, REPORT] if checkpoint.manifest is not None else SIDE_FILES
    others = {*deciding_files(available), *_own_companions(available, origin), *available.intersection(records)}
    _refuse_secrets((folder / name for name in sorted(others | (available & {CARD}))), token)

    files: dict[str, FileContent] = {name: folder / name for name in sorted(weights | others)}
    files |= _without_local_paths(checkpoint, origin)
    if checkpoint.manifest is None:
        files[ORIGIN] = encode_origin(origin)
    uploaded = {CARD, *(name.partition("/")[0] for name in files)}
    left_out = sorted(list_files(folder) - uploaded)
    if left_out:
        listed = ", ".join(map(repr, left_out[:10])) + (", ..." if len(left_out) > 10 else "")
        log.warning("These are no part of the model, and are not uploaded: %s", listed)
    return Upload(files=files, card=read_card(folder), origin=origin, content=content)


def _check_is_ours(checkpoint: Checkpoint) -> None:
    is_packed_by_us = checkpoint.format.startswith(QUANT_METHOD)  # transformers saves such a model with no manifest
    if not is_packed_by_us and read_export_origin(checkpoint.folder, checkpoint.format) is None:
        raise NybbleError(
            f"{checkpoint.folder} is neither a nybble checkpoint nor an export with a {ORIGIN} of its format.",
            "Push the output of `nybble quantize` or `nybble export`. `hf upload` uploads any other folder.",
        )


def _own_companions(available: Collection[str], origin: Origin) -> list[str]:
    """The companions, less any file that only has a name like a licence's, such as license.key."""

    def belongs(name: str) -> bool:
        if is_tokenizer_file(name) or _USUAL_LICENCE.fullmatch(name):
            return True
        was_copied = origin.copied_files is None or name in origin.copied_files
        return was_copied and _DOCUMENT.fullmatch(name) is not None

    return list(filter(belongs, companion_files(available)))


def _refuse_secrets(paths: Iterable[Path], token: str) -> None:
    for path in paths:
        with reading(path):
            data = path.read_bytes()
        has_own_token = len(token) >= _SHORTEST_TOKEN and token.encode() in data
        if has_own_token or _SECRET.search(data):
            raise NybbleError(f"{path} holds an access token or a private key.", "Take it out, and push again.")


def _without_local_paths(checkpoint: Checkpoint, origin: Origin) -> dict[str, FileContent]:
    """New contents for the files in which format 1, or transformers, recorded a path on this machine."""
    changed = {}
    manifest = checkpoint.manifest
    if manifest is not None and manifest.source.model != origin.source.model:
        fields = read_json_object(checkpoint.folder / MANIFEST)
        changed[MANIFEST] = fields | {"source": fields["source"] | {"model": origin.source.model}}
    config = read_json_object(checkpoint.folder / "config.json")
    if config.pop("_name_or_path", None) is not None:
        changed["config.json"] = config
    return {name: json.dumps(fields, indent=2).encode() for name, fields in changed.items()}
