"""Where each tensor of a layout lies in a GGUF file, and how llama.cpp's converter has changed it.

To write a tensor, `file[place.file_rows(all_rows)] = place.to_file(ours)`. Reading is the reverse. The rows of a
vector are its elements, and a stack of experts has the rows of all of them.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from nybble_model.architecture.attention import AttentionSpec
from nybble_model.architecture.delta_net import DeltaNetSpec
from nybble_model.architecture.layout import DraftHeadLayout, Layout
from nybble_model.architecture.norm import NormSpec
from nybble_model.architecture.spec import LayerSpec
from nybble_model.errors import NybbleError
from nybble_model.storage.gguf.architectures import Architecture

Indices = NDArray[np.int64]


@dataclass(frozen=True, slots=True, kw_only=True)
class Place:
    """One of our tensors in a file."""

    name: str  # in the file
    shape: tuple[int, ...]  # ours: (N, K) for a matrix, with the rows of all experts
    num_experts: int | None = None  # if the file's tensor has them as its first axis
    rows: Indices | None = None  # the file's row behind each of ours, within one expert; None if they are the same
    file_height: int | None = None  # the rows of one expert in the file, if it has more than ours
    columns: Indices | None = None  # the file's column behind each of ours, likewise
    offset: float = 0.0  # what the file has added to each value
    is_negated_exp: bool = False  # the file has -exp(value)

    @property
    def height(self) -> int:
        """Our rows, of one expert."""
        return self.shape[0] // (self.num_experts or 1)

    @property
    def file_shape(self) -> tuple[int, ...]:
        """The shape in the file, the slowest axis first."""
        shape = (self.file_height or self.height, *self.shape[1:][-1:])  # a convolution loses its middle axis
        return shape if self.num_experts is None else (self.num_experts, *shape)

    def file_rows(self, rows: Indices) -> Indices:
        """The file's row behind each of these."""
        if self.rows is None:
            return rows
        experts, own_rows = np.divmod(rows, self.height)
        file_rows: Indices = experts * (self.file_height or self.height) + self.rows[own_rows]
        return file_rows

    @property
    def changes_values(self) -> bool:
        """Whether `to_file` does anything. It never does to a matrix."""
        return self.offset != 0 or self.is_negated_exp

    def to_file(self, values: NDArray[np.float32]) -> NDArray[np.float32]:
        """Our values as the file has them."""
        return -np.exp(values) if self.is_negated_exp else values + np.float32(self.offset)

    def from_file(self, values: NDArray[np.float32]) -> NDArray[np.float32]:
        """The inverse of `to_file`."""
        return np.log(-values) if self.is_negated_exp else values - np.float32(self.offset)


def tensor_places(architecture: Architecture, layout: Layout) -> dict[str, Place]:
    """The place of each of a layout's tensors, by its name, which for a matrix is its module's and `.weight`."""
    places = _plain_places(architecture, _shapes(layout, None), "", "")
    _mark_offsets(places, [layout.spec.final_norm])
    for index in range(layout.spec.num_layers):
        places |= _layer_places(architecture, layout, index, block=index)
    return places


def draft_head_places(architecture: Architecture, layout: Layout) -> dict[str, Place]:
    """Likewise for the layout's `draft_head`, which is the block after the model's last."""
    head_layout = DraftHeadLayout.of(layout)
    head = head_layout.own
    block = layout.spec.num_layers
    places = _layer_places(architecture, head_layout, 0, block=block)
    shapes = _shapes(head_layout, None)
    norms = {"enorm": head.embedding_norm, "hnorm": head.hidden_norm, "shared_head_norm": head.final_norm}
    modules = {"eh_proj": head.projection} | {name: norm.module for name, norm in norms.items()}
    for name, module in modules.items():
        places[f"{module}.weight"] = Place(name=f"blk.{block}.nextn.{name}.weight", shape=shapes[f"{module}.weight"])
    _mark_offsets(places, norms.values())
    return places


def _layer_places(architecture: Architecture, layout: Layout, index: int, *, block: int) -> dict[str, Place]:
    layer = layout.spec.layers[index]
    places = _plain_places(architecture, _shapes(layout, index), f"{layer.name}.", f"blk.{block}.")
    _mark_experts(places, layer)
    for sublayer in layer.sublayers:
        _mark_offsets(places, sublayer.norms)
        if isinstance(sublayer.mixer, AttentionSpec):
            _place_attention(places, sublayer.mixer, architecture)
        elif isinstance(sublayer.mixer, DeltaNetSpec):
            _place_delta_net(places, sublayer.mixer, architecture)
    return places


def _shapes(layout: Layout, part: int | None) -> dict[str, tuple[int, ...]]:
    matrices = {f"{module}.weight": shape for module, shape in layout.matrices(part).items()}
    return {**matrices, **layout.vector_shapes(part)}


def _plain_places(
    architecture: Architecture, shapes: dict[str, tuple[int, ...]], our_prefix: str, file_prefix: str
) -> dict[str, Place]:
    places = {}
    for name, shape in shapes.items():
        file_name = architecture.tensor_name(name.removeprefix(our_prefix))
        if file_name is None:
            raise NybbleError(f"GGUF's {architecture.name} has no place for {name}.", "Use another format.")
        places[name] = Place(name=file_prefix + file_name, shape=shape)
    return places


def _mark_offsets(places: dict[str, Place], norms: Iterable[NormSpec]) -> None:
    for norm in norms:
        if norm.offset:
            _change_module(places, norm.module, offset=norm.offset)


def _change_module(places: dict[str, Place], module: str, **changes: object) -> None:
    """Change the places of a module's weight and bias alike, or that of one tensor."""
    for name in (module, f"{module}.weight", f"{module}.bias"):
        if name in places:
            places[name] = replace(places[name], **changes)  # type: ignore[arg-type]


def _mark_experts(places: dict[str, Place], layer: LayerSpec) -> None:
    for site in layer.sites:
        if site.is_routed:
            for module in site.modules:
                _change_module(places, module, num_experts=site.num_experts)


def _place_attention(places: dict[str, Place], attention: AttentionSpec, architecture: Architecture) -> None:
    heads = attention.heads
    if architecture.interleaves_heads:
        assert attention.key is not None
        _change_module(places, attention.query.module, rows=_swapped(heads.num_heads, heads.head_dim // 2, 2))
        _change_module(places, attention.key.module, rows=_swapped(heads.num_kv_heads, heads.head_dim // 2, 2))
    if attention.query == attention.key and attention.query.num_row_groups > 1:
        # GPT-NeoX has q, k and v by head, and the file all of q first.
        _change_module(places, attention.query.module, rows=_swapped(1, 3, heads.num_heads, heads.head_dim))


def _place_delta_net(places: dict[str, Place], net: DeltaNetSpec, architecture: Architecture) -> None:
    _change_module(places, net.log_decay_rates, is_negated_exp=True)
    heads = net.value_heads
    per_key_head = heads.num_heads // heads.num_kv_heads
    if net.a != net.b and places[f"{net.a.module}.weight"].name == places[f"{net.b.module}.weight"].name:
        # One tensor holds b and then a for each key head.
        by_key_head = np.arange(2 * heads.num_heads).reshape(heads.num_kv_heads, 2, per_key_head)
        for index, linear in enumerate((net.b, net.a)):
            _change_module(places, linear.module, rows=by_key_head[:, index].flatten(), file_height=by_key_head.size)
    if not architecture.cycles_value_heads or 1 in (per_key_head, heads.num_kv_heads):
        return

    by_head = _swapped(1, per_key_head, heads.num_kv_heads)
    by_channel = _swapped(1, per_key_head, heads.num_kv_heads, heads.head_dim)
    num_before_values = 2 * net.key_heads.width
    for module in (net.a.module, net.b.module, net.log_decay_rates, net.dt_bias):
        _change_module(places, module, rows=by_head)
    for module in (net.qkv.module, net.conv.name):
        _change_module(places, module, rows=np.append(np.arange(num_before_values), num_before_values + by_channel))
    _change_module(places, net.z.module, rows=by_channel)
    _change_module(places, net.output.module, columns=by_channel)


def _swapped(outer: int, first: int, second: int, inner: int = 1) -> Indices:
    """The file's row behind each of ours, if its rows are [outer, first, second, inner] and ours swap the middle."""
    rows = np.arange(outer * first * second * inner, dtype=np.int64)
    return rows.reshape(outer, first, second, inner).swapaxes(1, 2).flatten()
