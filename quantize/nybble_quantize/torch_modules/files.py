"""Saves and loads a model with packed layers, as one safetensors file."""

from pathlib import Path
from typing import cast, get_args

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from nybble_model.compute import Activations
from nybble_model.errors import NybbleError, check_choice, first_line
from nybble_model.formats.nybble import restore_packed
from nybble_model.storage.manifest import FORMAT_VERSION, MatrixRecord
from nybble_quantize.torch_modules.linear import PackedLinear
from nybble_quantize.torch_modules.swap import M, swapping


class _Header(msgspec.Struct):
    format_version: int
    layers: dict[str, MatrixRecord]


def save_module(model: nn.Module, path: str | Path) -> None:
    """All of its state. A file that is there already is replaced only once the new one is whole."""
    layers = {name: layer.record for name, layer in model.named_modules() if isinstance(layer, PackedLinear)}
    header = msgspec.json.encode(_Header(FORMAT_VERSION, layers)).decode()
    tensors = {name: t.cpu().clone(memory_format=torch.contiguous_format) for name, t in model.state_dict().items()}
    draft = Path(f"{path}.draft")
    try:
        draft.touch()
        mode = draft.stat().st_mode  # safetensors makes its file private, whatever the umask
        save_file(tensors, draft, metadata={"nybble": header})
        draft.chmod(mode)
        draft.replace(path)
    except (OSError, SafetensorError) as error:
        draft.unlink(missing_ok=True)
        raise NybbleError(
            f"Cannot write {path}: {first_line(error)}.", "Check the folder and its free space."
        ) from None


def load_module(model: M, path: str | Path, *, activations: Activations = "auto") -> M:
    """Fill `model`, a dense one of the same architecture, from what `save_module` wrote. Returns it."""
    check_choice("activations", activations, get_args(Activations))
    try:
        with safe_open(path, "pt") as file:
            header = msgspec.json.decode((file.metadata() or {}).get("nybble", "null"), type=_Header)
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    except (OSError, SafetensorError, msgspec.DecodeError) as error:
        raise NybbleError(f"Cannot read {path}: {first_line(error)}.", "Give a file from save_module.") from None
    if header.format_version != FORMAT_VERSION:
        raise NybbleError(f"{path} has format version {header.format_version}.", "Upgrade nybble.")

    remedy = "Give a dense model of the architecture that was saved."
    with swapping(model) as swap:
        linears = swap.linears()
        for name, record in header.layers.items():
            try:
                layer = linears[name]
                held = restore_packed(f"{name}.weight".lstrip("."), record, tensors, layer.in_features)
                if held.shape != layer.weight.shape or record.type != "affine":
                    raise ValueError
            except (KeyError, ValueError):
                raise NybbleError(f"The model has no linear layer like {name!r} of {path}.", remedy) from None
            swap.replace(layer, PackedLinear(held, layer.bias, layer.weight, int8=activations != "float"))
        wanted = {name: tensor.shape for name, tensor in swap.root.state_dict().items()}
        if odd := wanted.items() ^ {name: tensor.shape for name, tensor in tensors.items()}.items():
            raise NybbleError(f"The model and {path} differ in {min(odd)[0]}.", remedy)
        swap.root.load_state_dict(tensors)
    return cast(M, swap.root)
