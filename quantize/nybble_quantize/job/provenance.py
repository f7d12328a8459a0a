"""What a model's own files record of its origin, in a checkpoint's manifest or an export's nybble_origin.json."""

from msgspec.structs import replace

from nybble_model.checkpoint import Checkpoint
from nybble_model.storage.file_checks import check_files
from nybble_model.storage.folder import ModelFolder
from nybble_model.storage.manifest import SourceRecord
from nybble_model.storage.origin import Origin, origin_of, read_export_origin


def recorded_origin(checkpoint: Checkpoint) -> Origin | None:
    """The origin by which to find or recognize a model's original. None unless nybble quantized the model."""
    manifest = checkpoint.manifest
    if manifest is not None:
        origin = origin_of(manifest, nbytes=checkpoint.nbytes, num_parameters=checkpoint.num_parameters)
        return replace(origin, source=manifest.source)  # with the whole path, if format 1 recorded one
    exported = read_export_origin(checkpoint.folder, checkpoint.format)
    if exported is None or exported.recipe is None:
        return None
    return exported


def verified_origin(checkpoint: Checkpoint, folder: ModelFolder) -> Origin:
    """The origin to publish, once the files have been checked against all that was recorded of them.

    Without a record, all that is known is the checkpoint itself.
    """
    if checkpoint.manifest is not None:
        check_files(checkpoint.folder, checkpoint.manifest)
        checkpoint.verify_checksums()
        return origin_of(checkpoint.manifest, nbytes=checkpoint.nbytes, num_parameters=checkpoint.num_parameters)
    exported = read_export_origin(checkpoint.folder, checkpoint.format)
    if exported is not None:
        checkpoint.source.open_tensors(checkpoint.layout.names.prefix).verify(exported.checksums)
        return exported
    name = folder.name if folder.revision else folder.path.name
    return Origin(
        format=checkpoint.format,
        nbytes=checkpoint.nbytes,
        num_parameters=checkpoint.num_parameters,
        source=SourceRecord(model=name, revision=folder.revision, digest=None),
        is_quantized=checkpoint.format != "dense",
    )
