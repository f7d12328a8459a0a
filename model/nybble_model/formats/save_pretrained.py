"""Reads what transformers' `save_pretrained` writes of a model with nybble's packed layers."""

import glob

from nybble_model.architecture.config import Config
from nybble_model.architecture.layout import Layout
from nybble_model.formats.lazy import LazyWeight
from nybble_model.formats.nybble import LazyPacked, recorded_size
from nybble_model.formats.reader import FormatReader, Shape
from nybble_model.planning.sizes import SizedMatrix
from nybble_model.storage.manifest import MatrixRecord
from nybble_model.storage.packed_modules import IMPORT_HINT, PLACEHOLDER_SHAPE, read_packed_modules
from nybble_model.storage.tensor_store import TensorStore

_TRANSFORMERS_HEAD = "lm_head"  # in every family, whatever its files call it


class SavePretrainedReader(FormatReader):
    """The tensors are those of a nybble checkpoint, as fields of each module's `weight`."""

    packed_fields = ("weight.codes",)
    skippable = (glob.escape(IMPORT_HINT),)

    def __init__(self, settings: Config, layout: Layout) -> None:
        super().__init__(settings, layout)
        self._records = read_packed_modules(settings.fields)

    def record(self, module: str) -> MatrixRecord | None:
        """How the module is packed, or None if it is dense."""
        return self._records.get(_TRANSFORMERS_HEAD if module == self.layout.names.head else module)

    def expect(self, module: str, shape: Shape) -> SizedMatrix | None:
        record = self.record(module)
        return None if record is None else recorded_size(module, record, shape)

    def find(self, store: TensorStore, module: str, shape: Shape) -> LazyWeight | None:
        record = self.record(module)
        if record is None:
            return None
        store.find(f"{module}.weight", PLACEHOLDER_SHAPE)
        return LazyPacked(store, record, f"{module}.weight", shape)
