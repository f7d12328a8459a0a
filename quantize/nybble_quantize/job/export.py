"""One export: checks the checkpoint, writes its weights in another format, and adds a model card."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from nybble_model.checkpoint import Checkpoint
from nybble_model.export.awq import AwqExport
from nybble_model.export.compressed_tensors import CompressedTensorsExport
from nybble_model.export.dense import export_dense
from nybble_model.export.gptq import GptqExport
from nybble_model.export.integer import IntegerExport
from nybble_model.storage.content import ModelContent
from nybble_model.storage.file_checks import check_files
from nybble_model.storage.folder import ModelFolder
from nybble_model.storage.manifest import SourceRecord
from nybble_model.storage.model_card import ModelCard, read_source_card, write_card
from nybble_model.storage.origin import Origin, origin_of, write_origin
from nybble_model.storage.staging import staged_folder
from nybble_model.textfiles import read_json_object
from nybble_quantize.quality.card import make_card

_PACKED_EXPORTS: dict[str, Callable[[Checkpoint], IntegerExport]] = {
    export.name: export for export in (GptqExport, AwqExport, CompressedTensorsExport)
}


def export_model(source: ModelFolder, output: Path, format_name: str, dtype_name: str | None) -> None:
    """Write a model to `output` in that format. The folder appears whole or not at all."""
    content = ModelContent(source.path)
    checkpoint = Checkpoint(source.path)
    if format_name == "dense":
        write_weights = partial(export_dense, checkpoint, dtype_name=dtype_name or "float32")
    else:
        write_weights = partial(_PACKED_EXPORTS[format_name](checkpoint).write, dtype_name=dtype_name)

    with staged_folder(output) as folder:
        if checkpoint.manifest is not None:
            check_files(source.path, checkpoint.manifest)
        checkpoint.verify_checksums()
        checksums = write_weights(folder)
        nbytes = read_json_object(folder / "model.safetensors.index.json")["metadata"]["total_size"]
        origin = replace(checkpoint_origin(checkpoint, source), format=format_name, nbytes=nbytes, checksums=checksums)
        write_origin(folder, origin)
        write_card(folder, make_card(origin, _inherited_metadata(checkpoint)))
        content.check_unchanged()


def checkpoint_origin(checkpoint: Checkpoint, folder: ModelFolder) -> Origin:
    """What a manifest says of a checkpoint's origin. Without one, all that is known is the checkpoint itself."""
    if checkpoint.manifest is not None:
        return origin_of(checkpoint.manifest, nbytes=checkpoint.nbytes, num_parameters=checkpoint.num_parameters)
    name = folder.name if folder.revision else folder.path.name
    return Origin(
        format=checkpoint.format,
        nbytes=checkpoint.nbytes,
        num_parameters=checkpoint.num_parameters,
        source=SourceRecord(model=name, revision=folder.revision, digest=None),
        is_quantized=checkpoint.format != "dense",
    )


def _inherited_metadata(checkpoint: Checkpoint) -> ModelCard:
    """The checkpoint's licence, and the base that it was quantized from if its card names one."""
    card = read_source_card(checkpoint.folder)
    metadata = card.licence
    is_quantized_copy = checkpoint.manifest is not None or card.strings("base_model_relation") == ["quantized"]
    if is_quantized_copy and card.strings("base_model"):
        metadata["base_model"] = card.metadata["base_model"]
    return ModelCard(metadata)
