"""One export: checks the checkpoint, writes its weights in another format, and adds a model card."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from nybble_model.checkpoint import Checkpoint
from nybble_model.export.awq import AwqExport
from nybble_model.export.compressed_tensors import CompressedTensorsExport
from nybble_model.export.dense import export_dense
from nybble_model.export.gguf.file import GgufExport
from nybble_model.export.gptq import GptqExport
from nybble_model.export.integer import IntegerExport
from nybble_model.storage.companions import legal_files, list_model_files
from nybble_model.storage.content import ModelContent
from nybble_model.storage.file_errors import writing
from nybble_model.storage.folder import ModelFolder
from nybble_model.storage.local_paths import read_for_publishing
from nybble_model.storage.model_card import ModelCard, read_source_card, write_card
from nybble_model.storage.origin import GGUF_ORIGIN_KEY, Origin, has_folded_scales, write_origin
from nybble_model.storage.staging import staged_file, staged_folder
from nybble_model.textfiles import read_json_object
from nybble_quantize.job.provenance import verified_origin
from nybble_quantize.quality.card import GGUF_NAME, make_card

_PACKED_EXPORTS: dict[str, Callable[[Checkpoint], IntegerExport]] = {
    export.name: export for export in (GptqExport, AwqExport, CompressedTensorsExport)
}

_GGUF_LICENCE_KEYS = {
    "license": "general.license",
    "license_name": "general.license.name",
    "license_link": "general.license.link",
}


def export_model(source: ModelFolder, output: Path, format_name: str, dtype_name: str | None) -> None:
    """Write a model to `output` in that format. The folder appears whole or not at all."""
    content = ModelContent(source.path)
    checkpoint = Checkpoint(source.path)
    is_folded = has_folded_scales(checkpoint.folder, checkpoint.format)
    if format_name == "dense":
        write_weights = partial(export_dense, checkpoint, dtype_name=dtype_name or "float32")
    else:
        export = _PACKED_EXPORTS[format_name](checkpoint)
        is_folded |= export.folds_scales
        write_weights = partial(export.write, dtype_name=dtype_name)

    with staged_folder(output) as folder:
        origin = verified_origin(checkpoint, source)
        checksums = write_weights(folder)
        nbytes = read_json_object(folder / "model.safetensors.index.json")["metadata"]["total_size"]
        origin = replace(origin, format=format_name, nbytes=nbytes, checksums=checksums, has_folded_scales=is_folded)
        write_origin(folder, origin)
        write_card(folder, make_card(origin, _inherited_metadata(checkpoint)))
        content.check_unchanged()


def export_gguf(source: ModelFolder, output: Path, dtype_name: str | None, *, as_file: bool) -> None:
    """Write a model as GGUF: `as_file`, or in a folder with its card and licence. It appears whole or not at all."""
    content = ModelContent(source.path)
    checkpoint = Checkpoint(source.path)
    export = GgufExport(checkpoint, dtype_name)
    with staged_file(output, GGUF_NAME) if as_file else staged_folder(output) as folder:
        origin = write_gguf(export, source, folder)
        write_card(folder, make_card(origin, _inherited_metadata(checkpoint)))
        for name in legal_files(list_model_files(source.path)):
            data = read_for_publishing(source.path / name)
            with writing(folder / name):
                (folder / name).write_bytes(data)
        content.check_unchanged()


def write_gguf(export: GgufExport, source: ModelFolder, folder: Path) -> Origin:
    """Write the export of `source` as the file GGUF_NAME in `folder`, and return the origin that it records."""
    checkpoint = export.checkpoint
    origin = replace(
        verified_origin(checkpoint, source),
        format="gguf",
        nbytes=export.nbytes,
        checksums={},
        copied_files=None,
        has_folded_scales=export.folds_scales or has_folded_scales(checkpoint.folder, checkpoint.format),
    )
    metadata = {GGUF_ORIGIN_KEY: msgspec.json.encode(origin).decode()}
    card = read_source_card(source.path)
    for card_key, key in _GGUF_LICENCE_KEYS.items():
        if card.strings(card_key):
            metadata[key] = ",".join(card.strings(card_key))
    export.write(folder / GGUF_NAME, origin.source.model.rpartition("/")[2], metadata)
    return origin


def _inherited_metadata(checkpoint: Checkpoint) -> ModelCard:
    """The checkpoint's licence, and the base that it was quantized from if its card names one."""
    card = read_source_card(checkpoint.folder)
    metadata = card.licence
    is_quantized_copy = checkpoint.manifest is not None or card.strings("base_model_relation") == ["quantized"]
    if is_quantized_copy and card.strings("base_model"):
        metadata["base_model"] = card.metadata["base_model"]
    return ModelCard(metadata)
