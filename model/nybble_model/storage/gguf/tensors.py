"""Presents a GGUF model's tensors under transformers' names, with the converter's changes undone.

A dense tensor keeps its name. A quantized matrix becomes `MODULE.gguf_blocks`, uint8 [N, bytes of a row], and the
file's `metadata` has its block type under that name. Whole rows move, so no code is touched. Columns cannot move
within blocks, so if they are out of order, `values` has under that name the input behind each.
"""

import math
import re
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from nybble_model.architecture.attention import AttentionSpec
from nybble_model.architecture.latent_attention import LatentAttentionSpec
from nybble_model.architecture.layout import Layout
from nybble_model.errors import NybbleError
from nybble_model.storage.file_errors import reading
from nybble_model.storage.gguf.blocks import BLOCK_TYPES, DENSE_TYPES, Blocks
from nybble_model.storage.gguf.config import architecture_in
from nybble_model.storage.gguf.container import DOWNLOAD_AGAIN, TensorEntry
from nybble_model.storage.gguf.expansions import JoinedExpansion, half_places
from nybble_model.storage.gguf.header import GgufModel
from nybble_model.storage.gguf.places import Indices, Place, draft_head_places, tensor_places
from nybble_model.storage.gguf.rope import DIVISORS, LONGROPE_FACTORS
from nybble_model.storage.tensor_store import StoredTensor
from nybble_model.storage.weight_files import check_unchanged

BLOCKS_FIELD = "gguf_blocks"

# Tensors that some files hold in place of several, whose rows they have one after the other.
_JOINED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


class GgufTensors:
    """The `TensorFile` for all parts of a GGUF model. Making one checks its tensors against the layout."""

    def __init__(self, model: GgufModel, layout: Layout) -> None:
        self.path = model.path
        self.metadata: dict[str, str] = {}
        self.values: dict[str, object] = {}
        self.tensors: list[StoredTensor] = []
        self._model = model
        self._places: dict[str, Place] = {}

        architecture = architecture_in(model)
        places = tensor_places(architecture, layout)
        layers = list(layout.spec.layers)
        if layout.draft_head is not None and f"blk.{len(layers)}.nextn.shared_head_norm.weight" in model.tensors:
            places |= draft_head_places(architecture, layout)
            layers.append(layout.draft_head.layer)
        _follow_joins(places, model, len(layers))
        for index, layer in enumerate(layers):
            for sublayer in layer.sublayers:
                if isinstance(sublayer.mixer, LatentAttentionSpec) and f"blk.{index}.attn_k_b.weight" in model.tensors:
                    name = f"{sublayer.mixer.expansion.module}.weight"
                    self.tensors.append(self._joined_expansion(name, places.pop(name), index, sublayer.mixer))
        self.tensors += [self._stored(name, place) for name, place in places.items()]
        _check_all_used(model, layout, {place.name for place in self._places.values()})

    def read(self, tensor: StoredTensor, index: tuple[slice, ...]) -> Tensor:
        """Read the rows that the slice takes, and cut its columns from them."""
        assert isinstance(tensor.dtype, torch.dtype)
        place = self._places[tensor.key]
        rows = np.arange(*(index[0] if index else slice(None)).indices(tensor.shape[0]))
        values = self._read_rows(self._model.tensors[place.name], place.file_rows(rows), tensor)
        if place.changes_values:
            values = torch.from_numpy(place.from_file(values.float().numpy())).to(tensor.dtype)
        if place.columns is not None and values.is_floating_point():
            values = values[:, torch.from_numpy(place.columns)]
        return values[(slice(None), *index[1:])].contiguous()

    def _stored(self, name: str, place: Place) -> StoredTensor:
        entry = self._checked_entry(place)
        if entry.type in DENSE_TYPES:
            tensor = StoredTensor(file=self, key=name, shape=place.shape, dtype=DENSE_TYPES[entry.type])
        else:
            num_rows, num_inputs = place.shape
            key = f"{name.removesuffix('.weight')}.{BLOCKS_FIELD}"
            shape = num_rows, BLOCK_TYPES[entry.type].row_bytes(num_inputs)
            tensor = StoredTensor(file=self, key=key, shape=shape, dtype=torch.uint8)
            self.metadata[key] = entry.type
            if place.columns is not None:
                self.values[key] = torch.from_numpy(place.columns).argsort().int()
        self._places[tensor.key] = place
        return tensor

    def _joined_expansion(self, name: str, place: Place, layer: int, attention: LatentAttentionSpec) -> StoredTensor:
        halves = [self._stored(half.name, half) for half in half_places(layer, attention)]
        dtypes = {half.dtype for half in halves}
        is_one_dense_type = len(dtypes) == 1 and torch.uint8 not in dtypes
        return JoinedExpansion(
            file=self,
            key=name,
            shape=place.shape,
            dtype=halves[0].dtype if is_one_dense_type else torch.float16,
            num_heads=attention.num_heads,
            read_halves=lambda: list(map(self._dequantized, halves)),
        )

    def _dequantized(self, tensor: StoredTensor) -> Tensor:
        if tensor.key not in self.metadata:
            return tensor.read()
        return Blocks.unpack(BLOCK_TYPES[self.metadata[tensor.key]], tensor.read()).dequantize()

    def _checked_entry(self, place: Place) -> TensorEntry:
        entry = self._model.tensors.get(place.name)
        if entry is None:
            raise NybbleError(f"{self.path} lacks the tensor {place.name}.", DOWNLOAD_AGAIN)
        if _without_ones(entry.shape) != _without_ones(place.file_shape):
            shapes = f"{list(entry.shape)}, but its metadata calls for {list(place.file_shape)}"
            raise NybbleError(f"The tensor {place.name} in {entry.path} has the shape {shapes}.", DOWNLOAD_AGAIN)
        is_matrix = len(place.shape) == 2 and entry.shape[-1] == place.shape[1]
        if entry.type not in DENSE_TYPES and not (is_matrix and entry.type in BLOCK_TYPES):
            raise NybbleError(
                f"The tensor {place.name} in {entry.path} has the type {entry.type}, which nybble does not read there.",
                f"Use a file whose matrices are in {', '.join([*BLOCK_TYPES, *DENSE_TYPES])}, such as one in Q4_K_M.",
            )
        return entry

    def _read_rows(self, entry: TensorEntry, file_rows: Indices, tensor: StoredTensor) -> Tensor:
        """Each run of rows that are neighbours in the file takes one read."""
        assert isinstance(tensor.dtype, torch.dtype)
        row_bytes = math.prod(tensor.shape[1:]) * tensor.dtype.itemsize
        in_order = np.sort(file_rows)
        values = torch.empty((len(in_order), *tensor.shape[1:]), dtype=tensor.dtype)
        if not len(in_order):
            return values
        raw_rows = values.view(-1).view(torch.uint8).numpy().reshape(len(in_order), row_bytes)
        starts = [0, *(np.flatnonzero(np.diff(in_order) != 1) + 1).tolist()]
        with reading(entry.path), entry.path.open("rb") as file:
            for start, stop in zip(starts, [*starts[1:], len(in_order)], strict=True):
                file.seek(entry.start + int(in_order[start]) * row_bytes)
                file.readinto(raw_rows[start:stop].data)
        check_unchanged(entry.path, self._model.stamps[entry.path])  # so no read fell short either
        if np.array_equal(in_order, file_rows):
            return values
        return values[torch.from_numpy(np.searchsorted(in_order, file_rows))]


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    """ggml does not tell [1, K] from [K]."""
    return [size for size in shape if size != 1]


def _follow_joins(places: dict[str, Place], model: GgufModel, num_layers: int) -> None:
    """Move the places of tensors that this file has joined into one."""
    our_names = {place.name: name for name, place in places.items()}
    for layer in range(num_layers):
        for joined, parts in _JOINED.items():
            for kind in ("weight", "bias"):
                joined_name = f"blk.{layer}.{joined}.{kind}"
                names = [our_names.get(f"blk.{layer}.{part}.{kind}", "") for part in parts]
                if joined_name in model.tensors and all(names):
                    _join(places, names, joined_name)


def _join(places: dict[str, Place], names: list[str], joined_name: str) -> None:
    total_height = sum(places[name].height for name in names)
    first_row = 0
    for name in names:
        place = places[name]
        rows = first_row + place.file_rows(np.arange(place.height))
        places[name] = replace(place, name=joined_name, rows=rows, file_height=total_height)
        first_row += place.height


def _check_all_used(model: GgufModel, layout: Layout, used: set[str]) -> None:
    """A tensor that nothing reads is a sign that the model computes something that we would leave out."""
    unread = {DIVISORS, *LONGROPE_FACTORS.values()}  # they are part of the config
    num_blocks = model.under(model.architecture_name).size("block_count")
    for name in model.tensors:
        if name not in used and name not in unread and not _is_skippable(name, layout, num_blocks):
            raise NybbleError(
                f"{model.path} holds the tensor {name[:200]!r}, which its model has no place for in nybble.",
                f"It may be a variant of {model.architecture_name} that is not supported. Use another model.",
            )


def _is_skippable(name: str, layout: Layout, num_blocks: int) -> bool:
    """The rest of any draft heads, an expansion that is there in halves too, and keys and values that are borrowed."""
    match = re.fullmatch(r"blk\.([0-9]{1,6})\.(.*)", name)
    if match is None:
        return False
    if int(match[1]) >= layout.spec.num_layers:
        return int(match[1]) < num_blocks
    if match[2] == "attn_kv_b.weight":
        return True
    mixers = (sublayer.mixer for sublayer in layout.spec.layers[int(match[1])].sublayers)
    borrows = any(isinstance(mixer, AttentionSpec) and mixer.cache_owner is not None for mixer in mixers)
    return borrows and match[2].startswith(("attn_k", "attn_v"))
