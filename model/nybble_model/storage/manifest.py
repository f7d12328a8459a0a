"""The manifest, nybble.json: what a checkpoint holds, how it was made and what it lost.

docs/format.md specifies it.
"""

from pathlib import Path

import msgspec

from nybble_model.errors import NybbleError
from nybble_model.storage.folder import MANIFEST
from nybble_model.textfiles import read_json_object, write_json

QUANT_METHOD = "nybble"  # in the quantization_config of config.json
FORMAT_VERSION = 1


class SourceRecord(msgspec.Struct, frozen=True, kw_only=True):
    """The model that was quantized."""

    model: str
    revision: str | None


class CalibrationRecord(msgspec.Struct, frozen=True, kw_only=True):
    """The calibration text, and how much of it was used."""

    text: str
    samples: int
    seq_len: int
    num_tokens: int


class RecipeRecord(msgspec.Struct, frozen=True, kw_only=True):
    """The settings with which the checkpoint was made."""

    method: str
    bits: float | None  # None where `fit` set the size
    group_size: int | None  # None where it was left to the quantizer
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
    top1: float
    perplexity: float
    original_perplexity: float


class Probe(msgspec.Struct, frozen=True, kw_only=True):
    """A short text and its log-probabilities, which a server must reproduce at start-up."""

    token_ids: list[int]
    logprobs: list[float]  # of each token after the first


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """The contents of nybble.json."""

    format_version: int
    source: SourceRecord
    recipe: RecipeRecord
    cost: CostRecord
    sensitivities: dict[str, float] = {}  # the KL divergence that each matrix adds at 4 bits; nats if measured
    evidence: Evidence
    probe: Probe
    layers: dict[str, MatrixRecord]  # matrices not named here are dense
    checksums: dict[str, str]


def read_manifest(folder: Path) -> Manifest:
    """Read and validate a checkpoint's manifest."""
    path = folder / MANIFEST
    if not path.is_file():
        raise NybbleError(f"{folder} has no {MANIFEST}, so it is incomplete.", "Copy or quantize the model again.")
    fields = read_json_object(path)
    version = fields.get("format_version")
    if version != FORMAT_VERSION:
        raise NybbleError(
            f"{path} has format version {version!r}, and this nybble reads {FORMAT_VERSION}.",
            "Upgrade nybble.",
        )
    try:
        return msgspec.convert(fields, Manifest)
    except msgspec.ValidationError as error:
        raise NybbleError(f"{path} is damaged: {error}.", "Copy or quantize the model again.") from None


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Write the manifest, which makes the folder a complete checkpoint."""
    write_json(folder / MANIFEST, msgspec.to_builtins(manifest))
