"""Saves and loads a model with packed layers, as one safetensors file."""

import contextlib
import tempfile
from pathlib import Path
from typing import cast

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from nybble_model.declared_types import check_declared_type
from nybble_model.errors import NybbleError, check_path, first_line
from nybble_model.formats.in_memory import InMemoryWeight
from nybble_model.formats.nybble import restore_packed
from nybble_model.storage.file_errors import reading, writing
from nybble_model.storage.manifest import FORMAT_VERSION, READABLE_VERSIONS, MatrixRecord
from nybble_quantize.torch_modules.embedding import PackedEmbedding
from nybble_quantize.torch_modules.layer import PackedLayer, packed_records
from nybble_quantize.torch_modules.linear import PackedLinear
from nybble_quantize.torch_modules.matrix import PackedMatrix
from nybble_quantize.torch_modules.swap import M, swapping

_METADATA_KEY = "nybble"
_SAME_ARCHITECTURE = "Give a dense model of the architecture that was saved."


class _Header(msgspec.Struct):
    format_version: int
    layers: dict[str, MatrixRecord]


def save_module(model: nn.Module, path: str | Path) -> None:
    """Save all of a quantized model's state. It replaces an earlier file from `save_module`, and no other."""
    check_declared_type("model", model, nn.Module)
    path = Path(check_path("path", path))
    if any(isinstance(layer, PackedEmbedding) for layer in model.modules()):
        raise NybbleError("The model has a packed embedding, which load_module cannot restore.", "Use save_pretrained.")
    _refuse_foreign_file(path)
    header = msgspec.json.encode(_Header(FORMAT_VERSION, packed_records(model))).decode()
    # Copies, because safetensors refuses tensors that share memory.
    tensors = {name: t.cpu().clone(memory_format=torch.contiguous_format) for name, t in _stored_state(model).items()}
    with writing(path), tempfile.TemporaryDirectory(prefix=".nybble-", dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        draft.touch()
        usual_mode = draft.stat().st_mode  # safetensors makes its file private, whatever the umask
        save_file(tensors, draft, metadata={_METADATA_KEY: header})
        draft.chmod(usual_mode)
        draft.replace(path)


def _refuse_foreign_file(path: Path) -> None:
    with reading(path):
        if not path.is_file() or path.stat().st_size == 0:
            return
        with contextlib.suppress(SafetensorError), safe_open(path, "pt") as file:
            if _METADATA_KEY in (file.metadata() or {}):
                return
    raise NybbleError(f"{path} exists, and is not a file from save_module.", "Remove it, or choose another name.")


def restore_module(model: M, path: str | Path, *, int8: bool) -> M:
    """Give a dense model the packed layers and the state that `save_module` wrote. On an error it is left as it was."""
    header, tensors = _read(path)
    with swapping(model) as swapper:
        linears = swapper.linears()
        for name, record in header.layers.items():
            try:
                packed = _restore_weight(name, linears[name], record, tensors)
            except (KeyError, ValueError):
                cause = f"The model has no linear layer like {name!r} of {path}."
                raise NybbleError(cause, _SAME_ARCHITECTURE) from None
            dense = linears[name]
            matrix = PackedMatrix(packed, dense.in_features, dense.weight, int8=int8)
            swapper.replace(dense, PackedLinear(matrix, dense.bias))
        wanted = {(name, tensor.shape) for name, tensor in _stored_state(swapper.root).items()}
        saved = {(name, tensor.shape) for name, tensor in tensors.items()}
        if wanted != saved:
            name, _ = min(wanted ^ saved)
            raise NybbleError(f"The model and {path} differ in {name}.", _SAME_ARCHITECTURE)
        swapper.root.load_state_dict(tensors)
    return cast(M, swapper.root)


def _stored_state(model: nn.Module) -> dict[str, Tensor]:
    """The state dict, less the placeholders of the packed layers' dense weights."""
    state = model.state_dict()
    for name, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, PackedLayer) and not layer.is_tied:
            del state[_weight_name(name)]
    return state


def _weight_name(layer: str) -> str:
    return f"{layer}.weight" if layer else "weight"  # the model may be the layer itself


def _read(path: str | Path) -> tuple[_Header, dict[str, Tensor]]:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            header = msgspec.json.decode(metadata.get(_METADATA_KEY, "null"), type=_Header)
            # Copies, so that the model outlives any change to the file.
            tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
    except (OSError, SafetensorError, msgspec.DecodeError) as error:
        raise NybbleError(f"Cannot read {path}: {first_line(error)}.", "Give a file from save_module.") from None
    if header.format_version not in READABLE_VERSIONS:
        raise NybbleError(f"{path} has format version {header.format_version}.", "Upgrade nybble.")
    return header, tensors


def _restore_weight(name: str, dense: nn.Linear, record: MatrixRecord, tensors: dict[str, Tensor]) -> InMemoryWeight:
    """Raises KeyError or ValueError if what was saved does not fit the layer."""
    packed = restore_packed(_weight_name(name), record, tensors, dense.in_features)
    if packed.shape != dense.weight.shape:
        raise ValueError("the shapes differ")
    return packed
