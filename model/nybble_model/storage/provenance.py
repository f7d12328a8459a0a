"""What tells one served model from another: the Hub commit that it came from, and a fingerprint of its content."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import msgspec

from nybble_model.errors import NybbleError
from nybble_model.storage.companions import deciding_files, list_model_files
from nybble_model.storage.digests import bytes_digest, json_digest, remembered_digest
from nybble_model.storage.folder import read_config, weight_entry, weight_files
from nybble_model.storage.gguf.file_names import is_gguf, part_names
from nybble_model.storage.manifest import QUANT_METHOD, read_manifest
from nybble_model.storage.quantization_config import SIDE_FILES, read_settings

_COMMIT = re.compile(r"[0-9a-f]{40}")
_SHA256 = re.compile(r"[0-9a-f]{64}")
_FINGERPRINT_DIGITS = 16
_NUM_READERS = 8


@dataclass(frozen=True, slots=True, kw_only=True)
class Provenance:
    """The identity of a model's files, wherever they lie."""

    revision: str | None  # their Hub commit. For a local nybble checkpoint, that of the model that was quantized.
    fingerprint: str  # of the weights, the settings, the tokenizer and the chat templates

    @property
    def labels(self) -> dict[str, str]:
        """Both as labels of a metric, in which an empty value means none."""
        return {"revision": self.revision or "", "fingerprint": self.fingerprint}


def read_provenance(folder: Path) -> Provenance:
    """That of a model's folder or GGUF file. It reads all weights, unless a manifest or a cache has their digests."""
    if is_gguf(folder):
        return _gguf_provenance(folder)
    available = list_model_files(folder)
    names = deciding_files(available) + [name for name in SIDE_FILES if name in available]
    files = {name: bytes_digest(folder / name) for name in names}
    revision = _commit_of(folder)
    weights: object
    settings = read_settings(folder)
    if settings.method == QUANT_METHOD:
        # Not the whole manifest: it also holds the time taken, in which two replicas that quantize at load differ.
        manifest = read_manifest(folder)
        weights = {"checksums": manifest.checksums, "layers": msgspec.to_builtins(manifest.layers)}
        revision = revision or manifest.source.revision
    else:
        entry = weight_entry(available, folder, read_config(folder), settings)
        with ThreadPoolExecutor(_NUM_READERS) as pool:
            weights = list(pool.map(_weights_digest, [folder / name for name in weight_files(folder, entry)]))
    fingerprint = json_digest({"files": files, "weights": weights})[:_FINGERPRINT_DIGITS]
    return Provenance(revision=revision, fingerprint=fingerprint)


def _gguf_provenance(path: Path) -> Provenance:
    """Its parts hold its settings and its tokenizer too. They may lie in a folder within a snapshot."""
    with ThreadPoolExecutor(_NUM_READERS) as pool:
        weights = list(pool.map(_weights_digest, map(path.with_name, part_names(path.name))))
    revision = next(filter(None, map(_commit_of, path.parents)), None)
    return Provenance(revision=revision, fingerprint=json_digest({"weights": weights})[:_FINGERPRINT_DIGITS])


def _commit_of(folder: Path) -> str | None:
    return folder.name if folder.parent.name == "snapshots" and _COMMIT.fullmatch(folder.name) else None


def adapted_fingerprint(fingerprint: str, adapter_key: str) -> str:
    """The fingerprint of a model together with a LoRA adapter."""
    return json_digest({"model": fingerprint, "adapter": adapter_key})[:_FINGERPRINT_DIGITS]


def _weights_digest(path: Path) -> str:
    """The SHA-256 of a file of weights. Hugging Face's cache links to a blob that is named after it."""
    if path.is_symlink():
        blob = path.readlink()
        if blob.parent.name == "blobs" and _SHA256.fullmatch(blob.name):
            return blob.name
    try:
        return remembered_digest(path, bytes_digest)
    except NybbleError:
        # Kubernetes changes the ctimes on a shared volume whenever a pod mounts it, which must not stop this replica.
        # A change to the bytes is for the loader to report.
        return bytes_digest(path)
