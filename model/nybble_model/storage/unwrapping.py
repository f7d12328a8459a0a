"""Presents the weights of a wrapper, and their quantization settings, as those of its text decoder alone."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from nybble_model.architecture.wrappers import Wrapper, unwrapped_name
from nybble_model.errors import NybbleError
from nybble_model.storage.quantization_config import QuantizationSettings
from nybble_model.storage.tensor_store import COPY_AGAIN, StoredTensor, TensorFile

_DEEPEST_SETTING = 8  # no tool nests a module's name deeper; a damaged file would exhaust the stack


class DecoderFile:
    """The `TensorFile` that holds the decoder's part of a wrapper's file, under the decoder's own names."""

    def __init__(self, file: TensorFile, wrapper: Wrapper) -> None:
        self.path = file.path
        self.metadata = {unwrapped_name(key): value for key, value in file.metadata.items()}
        self.values = {unwrapped_name(key): value for key, value in file.values.items()}
        self._originals: dict[str, StoredTensor] = {}
        for tensor in file.tensors:
            if wrapper.is_in_tower(tensor.key):
                continue
            name = unwrapped_name(tensor.key)
            if name in self._originals:
                raise NybbleError(f"{self.path} holds both {self._originals[name].key} and {tensor.key}.", COPY_AGAIN)
            self._originals[name] = tensor
        self.tensors = [replace(tensor, file=self, key=name) for name, tensor in self._originals.items()]

    def read(self, tensor: StoredTensor, index: tuple[slice, ...]) -> Tensor:
        """Read a slice of the tensor behind that one."""
        return self._originals[tensor.key].read(*index)


def unwrapped_settings(settings: QuantizationSettings) -> QuantizationSettings:
    """The settings with the decoder's own names, wherever they list modules or patterns of them."""
    return replace(settings, config=replace(settings.config, fields=_renamed(settings.config.fields, depth=0)))


def _renamed(value: Any, depth: int) -> Any:
    if isinstance(value, str):
        return unwrapped_name(value)
    if isinstance(value, list) and depth < _DEEPEST_SETTING:
        return [_renamed(item, depth + 1) for item in value]
    if isinstance(value, dict) and depth < _DEEPEST_SETTING:
        return {unwrapped_name(key): _renamed(item, depth + 1) for key, item in value.items()}
    return value
