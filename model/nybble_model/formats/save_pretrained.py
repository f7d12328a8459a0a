"""Reads what transformers' `save_pretrained` writes of a model with nybble's packed layers."""

import glob
from collections.abc import Mapping
from typing import Any

from nybble_model.architecture.config import Config
from nybble_model.architecture.layout import Layout
from nybble_model.formats.lazy import LazyWeight
from nybble_model.formats.nybble import LazyPacked, recorded_size
from nybble_model.formats.reader import FormatReader, Shape
from nybble_model.planning.sizes import SizedMatrix
from nybble_model.storage.manifest import MatrixRecord
from nybble_model.storage.packed_modules import IMPORT_HINT, PLACEHOLDER_SHAPE, read_packed_modules
from nybble_model.storage.quantization_config import PACKED_MODULES
from nybble_model.storage.tensor_store import TensorStore

_TRANSFORMERS_HEAD = "lm_head"  # in every family, whatever its files call it


class SavePretrainedReader(FormatReader):
    """The tensors are those of a nybble checkpoint, as fields of each module's `weight`."""

    packed_fields = ("weight.codes",)
    skippable = (glob.escape(IMPORT_HINT),)

    def __init__(self, settings: Config, layout: Layout) -> None:
        super().__init__(settings, layout)
        self._records = saved_records(settings.fields, layout)

    def expect(self, module: str, shape: Shape) -> SizedMatrix | None:
        record = self._records.get(module)
        return None if record is None else recorded_size(module, record, shape)

    def find(self, store: TensorStore, module: str, shape: Shape) -> LazyWeight | None:
        record = self._records.get(module)
        if record is None:
            return None
        store.find(f"{module}.weight", PLACEHOLDER_SHAPE)
        return LazyPacked(store, record, f"{module}.weight", shape)


def saved_records(settings: Mapping[str, Any], layout: Layout) -> dict[str, MatrixRecord]:
    """The packed modules that a `quantization_config` lists, if any. The head is there under the layout's name too."""
    if PACKED_MODULES not in settings:
        return {}
    records = read_packed_modules(settings)
    if _TRANSFORMERS_HEAD in records:
        records[layout.names.head] = records[_TRANSFORMERS_HEAD]
    return records
