"""How a folder from transformers' `save_pretrained` lists its packed modules: in config.json, since it has no manifest.

docs/format.md specifies it.
"""

from collections.abc import Mapping
from typing import Any

import msgspec

from nybble_model.errors import NybbleError
from nybble_model.storage.manifest import FORMAT_VERSION, READABLE_VERSIONS, MatrixRecord
from nybble_model.storage.quantization_config import PACKED_MODULES

PLACEHOLDER_SHAPE = (1,)  # of what a packed layer's state dict holds under the name of the dense weight
# The name of an empty tensor. transformers shows it in the report with which it refuses such a folder.
IMPORT_HINT = "To load this model, first run `import nybble.hf`"
# A key that is true if each nn.MultiheadAttention is stored as four linear layers.
UNFUSED_ATTENTION = "unfused_attention"


class _ModuleGroup(msgspec.Struct):
    """The modules that have one format."""

    format: MatrixRecord
    modules: list[str]


def list_packed_modules(records: Mapping[str, MatrixRecord]) -> list[Any]:
    """The value of `packed_modules`, as plain data."""
    groups: dict[MatrixRecord, _ModuleGroup] = {}
    for module, record in records.items():
        groups.setdefault(record, _ModuleGroup(record, [])).modules.append(module)
    return [msgspec.to_builtins(group) for group in groups.values()]


def read_packed_modules(settings: Mapping[str, Any]) -> dict[str, MatrixRecord]:
    """The record of each packed module, from the `quantization_config`."""
    check_format_version(settings)
    try:
        groups = msgspec.convert(settings[PACKED_MODULES], list[_ModuleGroup])
    except msgspec.ValidationError as error:
        raise NybbleError(f"{PACKED_MODULES} in config.json is damaged: {error}.", "Save the model again.") from None
    return {module: group.format for group in groups for module in group.modules}


def check_format_version(settings: Mapping[str, Any]) -> None:
    """Raise NybbleError unless the `quantization_config` gives a version that we read."""
    version = settings.get("format_version")
    if version not in READABLE_VERSIONS:
        cause = f"config.json gives the format version {version!r}, and this nybble reads 1 to {FORMAT_VERSION}."
        raise NybbleError(cause, "Upgrade nybble.")
