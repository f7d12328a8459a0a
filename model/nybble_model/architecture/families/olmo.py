"""OLMo 2, which norms each sublayer's output and not its input, and OLMo 3, which adds a window in most layers."""

from dataclasses import replace

from nybble_model.architecture.config import Config
from nybble_model.architecture.families import llama
from nybble_model.architecture.family import Family
from nybble_model.architecture.layout import Layout
from nybble_model.architecture.rope import Rope, read_ropes_by_layer_type
from nybble_model.architecture.spec import LayerSpec, SublayerSpec

_KEYS = llama.KEYS | {"attention_bias": False, "rms_norm_eps": 1e-5}
_OLMO3_THETA = 500_000.0


def _layer(config: Config, name: str, rope: Rope, window: int | None) -> LayerSpec:
    attention = llama.with_wide_norms(config, replace(llama.attention(config, name, rope), window=window))
    sublayers = (
        SublayerSpec(attention, norm_after=llama.norm(config, f"{name}.post_attention_layernorm")),
        SublayerSpec(llama.mlp(config, name), norm_after=llama.norm(config, f"{name}.post_feedforward_layernorm")),
    )
    return LayerSpec(name, sublayers)


def _build_olmo2(config: Config) -> Layout:
    rope = llama.rope(config)
    layers = [_layer(config, name, rope, window=None) for name in llama.layer_names(config)]
    return Layout(llama.model(config, layers, rope.context_length), llama.NAMES)


def _build_olmo3(config: Config) -> Layout:
    # transformers gives a top-level rope_theta to the layers of full attention alone.
    ropes = read_ropes_by_layer_type(config, full_theta=config.number("rope_theta"), sliding_theta=_OLMO3_THETA)
    layers = []
    for name, layer_type in zip(llama.layer_names(config), llama.periodic_layer_types(config, period=4), strict=True):
        layers.append(_layer(config, name, ropes[layer_type], llama.window(config, layer_type)))
    return Layout(llama.model(config, layers, ropes["full_attention"].context_length), llama.NAMES)


OLMO2 = Family(build=_build_olmo2, reads=_KEYS)
OLMO3 = Family(
    build=_build_olmo3,
    reads=_KEYS | {"rope_theta": _OLMO3_THETA, "sliding_window": 4096, "layer_types": None},
    has_ropes_by_layer_type=True,
)
