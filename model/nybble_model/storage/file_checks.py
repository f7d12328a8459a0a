"""Records the files that decide a checkpoint's answers, and refuses a checkpoint in which they have changed."""

from pathlib import Path

from nybble_model.errors import NybbleError
from nybble_model.storage.companions import (
    MODULES_FILE,
    deciding_files,
    embedder_files,
    is_template,
    is_tokenizer_file,
    list_model_files,
)
from nybble_model.storage.digests import bytes_digest, json_digest, meaning_digest
from nybble_model.storage.folder import MANIFEST
from nybble_model.storage.manifest import LAYERS_DIGEST, FileRecord, Manifest
from nybble_model.textfiles import read_json_object, refuse_lfs_pointer


def record_files(folder: Path) -> dict[str, FileRecord]:
    """The manifest's `files` for a checkpoint's folder."""
    return {
        name: FileRecord(sha256=bytes_digest(folder / name), canonical_sha256=meaning_digest(folder / name))
        for name in deciding_files(list_model_files(folder))
    }


def check_files(folder: Path, manifest: Manifest, *, uses_tokenizer: bool = True, uses_template: bool = True) -> None:
    """Raise NybbleError if such a file was changed, removed or added. Those that are not used do not count."""
    if manifest.files is None:
        return
    check_layers(folder / MANIFEST)
    available = list_model_files(folder)
    for name in sorted({*manifest.files, *deciding_files(available)}):
        if (not uses_tokenizer and is_tokenizer_file(name)) or (not uses_template and is_template(name)):
            continue
        path = folder / name
        if name not in available:
            raise NybbleError(f"{path} is missing from the checkpoint.", f"Copy it again. {_deliberate_way(name)}")
        if name not in manifest.files:
            cause = f"{path} was added after the checkpoint was made, and would change its answers."
            raise NybbleError(cause, f"Move it out of the folder. {_deliberate_way(name)}")
        record = manifest.files[name]
        # The bytes are compared first, because parsing a large vocabulary takes a second.
        if bytes_digest(path) != record.sha256 and meaning_digest(path) != record.canonical_sha256:
            refuse_lfs_pointer(path)
            cause = f"{path} was changed after the checkpoint was made, so its recorded quality no longer holds."
            raise NybbleError(cause, f"Restore it. {_deliberate_way(name)}")


def check_layers(path: Path) -> None:
    """Raise NybbleError if a manifest's layers were changed: a wrong size of rotation fits every tensor's shape."""
    fields = read_json_object(path)
    if fields.get(LAYERS_DIGEST) != json_digest(fields.get("layers")):
        raise NybbleError(f"The layers in {path} were changed after it was made.", "Copy or quantize the model again.")


def _deliberate_way(name: str) -> str:
    if name == "config.json":
        return """To serve with other settings, pass them as --hf-overrides '{"KEY": VALUE}'."""
    if is_template(name):
        return "To serve with another template, pass --chat-template FILE."
    if is_tokenizer_file(name):
        return "To serve with another tokenizer or template, pass --tokenizer FOLDER or --chat-template FILE."
    if name in embedder_files([MODULES_FILE, name]):
        return "To pool in another way, pass --pooler-config, or change the source's file and quantize again."
    return "To sample in another way, say so in each request, or change the source's file and quantize again."
