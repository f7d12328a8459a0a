"""What the packed linear layer and the packed embedding have in common: their weight and their state dict."""

from typing import Any

import torch
from torch import Tensor, nn

from nybble_model.formats.nybble import restore_packed, store_packed
from nybble_model.storage.manifest import MatrixRecord
from nybble_model.storage.packed_modules import PLACEHOLDER_SHAPE
from nybble_quantize.torch_modules.matrix import PackedMatrix


class PackedLayer(nn.Module):
    """A layer whose weight is packed. Its state dict holds that weight's tensors, in a checkpoint's layout."""

    def __init__(self, matrix: PackedMatrix, *, is_tied: bool = False) -> None:
        """The matrix of a layer that `is_tied` is in another layer's state dict, and not in this one's."""
        super().__init__()
        self.matrix = matrix
        self.is_tied = is_tied

    @property
    def weight(self) -> Tensor:
        """A dense copy, made on each use, for code that reads a layer's weight and does not call it."""
        return self.matrix.dense()

    @property
    def record(self) -> MatrixRecord:
        """The weight's format and transform, as a manifest records them."""
        return self.matrix.record

    def _packed_tensors(self, prefix: str) -> dict[str, Tensor]:
        packed = self.matrix.packed_weight()
        _, tensors = store_packed(f"{prefix}weight", packed.weight, packed.transform)
        # Layers may share a codebook's table, and safetensors refuses tensors that share memory.
        return {name: tensor.clone() if name.endswith(".table") else tensor for name, tensor in tensors.items()}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.is_tied:
            return
        destination.update(self._packed_tensors(prefix))
        # transformers only warns of a missing weight, and fills it at random. One of the wrong shape, it refuses.
        destination[f"{prefix}weight"] = torch.full(PLACEHOLDER_SHAPE, torch.nan)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        _, _, missing_keys, _, error_messages = arguments
        if not self.is_tied:
            self._load_packed_tensors(state_dict, prefix, missing_keys, error_messages)
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _load_packed_tensors(
        self, state_dict: Any, prefix: str, missing_keys: list[str], error_messages: list[str]
    ) -> None:
        """Take this layer's tensors out of the state dict, and add to the lists what is wrong with them."""
        own = self._packed_tensors(prefix)
        placeholder = state_dict.pop(f"{prefix}weight", None)
        if placeholder is not None and placeholder.shape != PLACEHOLDER_SHAPE:
            error_messages.append(f"{prefix}weight is dense, and this layer is packed.")
        given = {}
        for name, tensor in own.items():
            if name not in state_dict:
                missing_keys.append(name)
                continue
            value = state_dict.pop(name)
            if value.shape == tensor.shape and value.dtype == tensor.dtype:
                given[name] = value.cpu().clone()
            else:
                error_messages.append(f"{name} was packed with other settings.")
        if len(given) == len(own):
            self.matrix.set_weight(restore_packed(f"{prefix}weight", self.record, given, self.matrix.shape[1]))


def packed_records(model: nn.Module) -> dict[str, MatrixRecord]:
    """The record of each packed matrix in a model's state dict, by layer."""
    layers = ((name, layer) for name, layer in model.named_modules() if isinstance(layer, PackedLayer))
    return {name: layer.record for name, layer in layers if not layer.is_tied}
