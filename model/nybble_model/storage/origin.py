"""Where a model that nybble wrote came from. An export has no manifest, and keeps this in nybble_origin.json."""

import json
from pathlib import Path, PurePath

import msgspec
from msgspec.structs import replace

from nybble_model.errors import NybbleError
from nybble_model.storage.file_errors import reading, writing
from nybble_model.storage.gguf.header import read_model
from nybble_model.storage.manifest import (
    QUANT_METHOD,
    CostRecord,
    Evidence,
    Manifest,
    RecipeRecord,
    SensitivityKind,
    SourceRecord,
)
from nybble_model.storage.quantization_config import GGUF
from nybble_model.textfiles import read_json_object

ORIGIN = "nybble_origin.json"
GGUF_ORIGIN_KEY = "nybble.origin"  # holds the same JSON in a GGUF file's metadata
COMPRESSOR_RECIPE = "recipe.yaml"  # llm-compressor's record of the steps that it took

_FOLDING_STEPS = (b"AWQModifier", b"SmoothQuantModifier")


class Origin(msgspec.Struct, frozen=True, kw_only=True):
    """What a model card says of a model. The parts of a manifest are None if nybble did not quantize it."""

    format: str  # as `Checkpoint.format`
    nbytes: int  # of its tensors
    num_parameters: int
    source: SourceRecord
    is_quantized: bool = True  # false only for a dense export of a dense model
    recipe: RecipeRecord | None = None
    cost: CostRecord | None = None
    evidence: Evidence | None = None
    sensitivity_kind: SensitivityKind | None = None
    copied_files: list[str] | None = None  # as in a manifest
    checksums: dict[str, str] = {}  # by tensor, as in a manifest
    has_folded_scales: bool | None = None  # of an export: whether input scales have moved into the weights before them


def origin_of(manifest: Manifest, *, nbytes: int, num_parameters: int) -> Origin:
    """The origin of a nybble checkpoint of that size."""
    return Origin(
        format=QUANT_METHOD,
        nbytes=nbytes,
        num_parameters=num_parameters,
        source=without_path(manifest.source),
        recipe=manifest.recipe,
        cost=replace(manifest.cost, errors={}),
        evidence=manifest.evidence,
        sensitivity_kind=manifest.sensitivity_kind,
        copied_files=manifest.copied_files,
    )


def without_path(source: SourceRecord) -> SourceRecord:
    """A local source under its folder's name alone. Format 1 recorded the whole path."""
    if source.is_on_hub:
        return source
    return replace(source, model=PurePath(source.model).name)


def read_origin(folder: Path) -> Origin:
    """Read and validate an export's record."""
    try:
        return msgspec.convert(read_json_object(folder / ORIGIN), Origin)
    except msgspec.ValidationError as error:
        raise NybbleError(f"{folder / ORIGIN} is damaged: {error}.", "Copy or export the model again.") from None


def read_gguf_origin(path: Path) -> Origin | None:
    """The record in a GGUF file that nybble wrote.

    None for any other file, and for one whose tensors have another size by now: tools copy the metadata that they find.
    """
    model = read_model(path)
    try:
        origin = msgspec.json.decode(model.metadata.get(GGUF_ORIGIN_KEY, str, "null"), type=Origin | None)
    except msgspec.DecodeError as error:
        raise NybbleError(f"{path} has a damaged {GGUF_ORIGIN_KEY}: {error}.", "Export the model again.") from None
    nbytes = sum(entry.nbytes or 0 for entry in model.tensors.values())
    return origin if origin is not None and origin.nbytes == nbytes else None


def read_export_origin(path: Path, format_name: str) -> Origin | None:
    """An export's record. One of another format is not this model's: tools copy such files from what they quantize."""
    if format_name == GGUF:
        return read_gguf_origin(path)
    if not (path / ORIGIN).is_file():
        return None
    origin = read_origin(path)
    return origin if origin.format == format_name else None


def has_folded_scales(path: Path, format_name: str) -> bool:
    """Whether a model's files show that its layers' inputs are scaled otherwise than the original's, as by AWQ."""
    origin = read_export_origin(path, format_name)
    if origin is not None and origin.has_folded_scales is not None:
        return origin.has_folded_scales
    recipe = path / COMPRESSOR_RECIPE
    if format_name == "compressed-tensors" and recipe.is_file():
        with reading(recipe):
            steps = recipe.read_bytes()
        return any(step in steps for step in _FOLDING_STEPS)
    return format_name == "awq"


def encode_origin(origin: Origin) -> bytes:
    """The contents of nybble_origin.json."""
    return json.dumps(msgspec.to_builtins(origin), indent=2).encode() + b"\n"


def write_origin(folder: Path, origin: Origin) -> None:
    """Write an export's record."""
    with writing(folder / ORIGIN):
        (folder / ORIGIN).write_bytes(encode_origin(origin))
