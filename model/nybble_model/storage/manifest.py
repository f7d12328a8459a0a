"""The manifest, nybble.json: what a checkpoint holds, how it was made and what it lost.

docs/format.md specifies it.
"""

from pathlib import Path
from typing import Annotated, Literal

import msgspec

from nybble_model.errors import NybbleError
from nybble_model.storage.digests import json_digest
from nybble_model.storage.file_errors import writing
from nybble_model.storage.folder import MANIFEST
from nybble_model.storage.migration import migrate
from nybble_model.textfiles import read_json_object, write_json

QUANT_METHOD = "nybble"  # in the quantization_config of config.json
FORMAT_VERSION = 2  # the one that is written
READABLE_VERSIONS = (1, 2)
LAYERS_DIGEST = "layers_sha256"  # the key that `write_manifest` adds to the fields of a `Manifest`

SensitivityKind = Literal["measured", "estimated"]


class SourceRecord(msgspec.Struct, frozen=True, kw_only=True):
    """The model that was quantized."""

    model: str  # a Hub id, or a folder's name
    revision: str | None
    digest: Annotated[str, msgspec.Meta(pattern="^sha256:[0-9a-f]{64}$")] | None  # of its weights and config
    in_memory: bool = False  # it was loaded from `model`, but its weights or config then differed from any files'

    @property
    def is_on_hub(self) -> bool:
        """Whether `model` is a Hub id. A loaded model's commit may be unknown."""
        return self.revision is not None or (self.in_memory and "/" in self.model)


class OwnTextRecord(msgspec.Struct, frozen=True, kw_only=True):
    """The part of the calibration text that the model wrote itself, with its prompts."""

    num_tokens: int
    bits: float  # of the uncalibrated copy that wrote it


class CalibrationRecord(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The calibration text, and how much of it was used."""

    text: str
    samples: int
    seq_len: int
    num_tokens: int
    own_text: OwnTextRecord | None = None


class RecipeRecord(msgspec.Struct, frozen=True, kw_only=True):
    """The settings with which the checkpoint was made."""

    method: str
    bits: float | None  # None where `fit` set the size
    group_size: int | None  # None where it was left to the quantizer
    hadamard_size: int | None = None  # likewise
    search_paths: int = 0  # of the search for trellis codes
    allocation: str = "uniform"
    overrides: list[str] = []
    target: str = "nybble"
    fit: str | None = None
    serve_flags: str | None = None  # with which a server holds the load of `fit`
    calibration: CalibrationRecord | None


class TransformRecord(msgspec.Struct, frozen=True, kw_only=True):
    """The parts of a matrix's input transform. Their values are tensors."""

    gathered_width: int | None
    has_scale: bool
    hadamard: int


class MatrixRecord(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How one packed matrix is stored: the fields of its `WeightFormat`, which checks them, and its transform."""

    type: str
    bits: int
    group_size: int
    has_zeros: bool = False
    weights_per_code: int = 1
    transform: TransformRecord | None = None


class CostRecord(msgspec.Struct, frozen=True, kw_only=True):
    """The time and memory that quantizing took, and the error that it left in each matrix."""

    seconds: float
    peak_memory_bytes: int
    errors: dict[str, float]  # by matrix, relative RMS: of its outputs if calibrated, otherwise of its weights
    notes: list[str]  # where the recipe had to be bent


class Evidence(msgspec.Struct, frozen=True, kw_only=True):
    """The quantized model's quality on held-out text, against the original."""

    text: str
    num_tokens: int
    kl: float
    kl_stderr: float | None = None  # with whole windows as the samples; None if it was not recorded
    top1: float
    perplexity: float
    original_perplexity: float


class Probe(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A short text and its log-probabilities, which a server must reproduce at start-up."""

    token_ids: list[int]
    logprobs: list[float]  # of each token after the first
    experts: dict[str, bytes] = {}  # by mixture of experts, a signature of each one's output for a fixed input


class FileRecord(msgspec.Struct, frozen=True, kw_only=True):
    """The digests of a file that decides the checkpoint's answers. It is unchanged if either matches."""

    sha256: str
    canonical_sha256: str


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """The contents of nybble.json."""

    format_version: int  # in which it was written
    source: SourceRecord
    recipe: RecipeRecord
    cost: CostRecord
    sensitivities: dict[str, float] = {}  # the KL divergence that each matrix adds at 4 bits
    sensitivity_kind: SensitivityKind  # measured ones are in nats, and estimated ones in no unit
    evidence: Evidence | None  # None if the loss was not measured
    probe: Probe
    layers: dict[str, MatrixRecord]  # matrices not named here are dense
    checksums: dict[str, str]
    files: dict[str, FileRecord] | None  # None if they were not recorded
    copied_files: list[str] | None = None  # the tokenizer's and licence files from the source; None if not recorded


def read_manifest(folder: Path) -> Manifest:
    """Read and validate a checkpoint's manifest."""
    path = folder / MANIFEST
    if not path.is_file():
        raise NybbleError(f"{folder} has no {MANIFEST}, so it is incomplete.", "Copy or quantize the model again.")
    fields = read_json_object(path)
    version = fields.get("format_version")
    if version not in READABLE_VERSIONS:
        raise NybbleError(
            f"{path} has format version {version!r}, and this nybble reads 1 to {FORMAT_VERSION}.",
            "Upgrade nybble.",
        )
    try:
        return msgspec.convert(migrate(fields), Manifest)
    except msgspec.ValidationError as error:
        raise NybbleError(f"{path} is damaged: {error}.", "Copy or quantize the model again.") from None


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Write the manifest, which makes the folder a complete checkpoint."""
    fields = msgspec.to_builtins(manifest)
    with writing(folder / MANIFEST):
        write_json(folder / MANIFEST, fields | {LAYERS_DIGEST: json_digest(fields["layers"])})
