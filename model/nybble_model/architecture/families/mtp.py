"""The two ways in which families store a multi-token-prediction head. Of several layers, only the first is read."""

from collections.abc import Callable
from dataclasses import replace

from nybble_model.architecture.config import Config
from nybble_model.architecture.draft_head import DraftHeadSpec
from nybble_model.architecture.layout import Layout
from nybble_model.architecture.spec import LayerSpec

KEYS = {"num_nextn_predict_layers": None, "num_mtp_layers": 1}  # that `with_next_layer` reads

_MOST_LAYERS = 64  # far above any model


def with_next_layer(config: Config, layout: Layout, build_layer: Callable[[str], LayerSpec]) -> Layout:
    """DeepSeek's and GLM's way: the head is stored as a layer after the last. `build_layer` is given its name."""
    key = "num_nextn_predict_layers" if "num_nextn_predict_layers" in config.fields else "num_mtp_layers"
    count = config.get(key, int, 0)
    if not 0 <= count <= _MOST_LAYERS:
        config.reject(key, f"it must be from 0 to {_MOST_LAYERS}")
    if count == 0:
        return layout
    names = [f"model.layers.{layout.spec.num_layers + index}" for index in range(count)]
    name = names[0]
    norm = layout.spec.final_norm
    head = DraftHeadSpec(
        prefix=f"{name}.",
        embedding_norm=replace(norm, module=f"{name}.enorm"),
        hidden_norm=replace(norm, module=f"{name}.hnorm"),
        projection=f"{name}.eh_proj",
        layer=build_layer(name),
        final_norm=replace(norm, module=f"{name}.shared_head.norm"),
        skippable=(f"{name}.embed_tokens.*", f"{name}.shared_head.head.*"),  # copies of the model's own
    )
    return _with_head(layout, head, [f"{each}.*" for each in names])


def with_mtp_module(layout: Layout, build_layer: Callable[[str], LayerSpec]) -> Layout:
    """Qwen's way: the head is a module of its own, which the config need not mention."""
    norm = layout.spec.final_norm
    head = DraftHeadSpec(
        prefix="mtp.",
        embedding_norm=replace(norm, module="mtp.pre_fc_norm_embedding"),
        hidden_norm=replace(norm, module="mtp.pre_fc_norm_hidden"),
        projection="mtp.fc",
        layer=build_layer("mtp.layers.0"),
        final_norm=replace(norm, module="mtp.norm"),
        skippable=("mtp.layers.[1-9]*",),
    )
    return _with_head(layout, head, ["mtp.*"])


def _with_head(layout: Layout, head: DraftHeadSpec, patterns: list[str]) -> Layout:
    """Plain decoding reads none of the head's tensors, and the files may lack them."""
    names = replace(layout.names, skippable=(*layout.names.skippable, *patterns))
    return replace(layout, names=names, draft_head=head)
