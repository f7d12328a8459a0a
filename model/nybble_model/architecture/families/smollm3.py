"""SmolLM3: Llama with no RoPE in some layers, which may have a window instead."""

from dataclasses import replace

from nybble_model.architecture.config import Config
from nybble_model.architecture.families import llama
from nybble_model.architecture.family import Family
from nybble_model.architecture.layout import Layout


def _layers_with_rope(config: Config, num_layers: int) -> list[bool]:
    """In spite of its name, `no_rope_layers` has a 1 for each layer that has RoPE. It may be longer than the model."""
    interval = config.size("no_rope_layer_interval")
    flags = config.get("no_rope_layers", list, [(index + 1) % interval != 0 for index in range(num_layers)])
    if len(flags) < num_layers or any(flag not in (0, 1) for flag in flags):
        config.reject("no_rope_layers", f"it must have a 0 or a 1 for each of the {num_layers} layers")
    return [bool(flag) for flag in flags[:num_layers]]


def _build(config: Config) -> Layout:
    rope = llama.rope(config)
    names = llama.layer_names(config)
    with_rope = _layers_with_rope(config, len(names))
    has_windows = config.flag("use_sliding_window")
    usual_types = ["sliding_attention" if has_windows and not has_rope else "full_attention" for has_rope in with_rope]
    types = llama.layer_types(config, usual_types)
    if "sliding_attention" in types and not has_windows:  # transformers' attention functions then disagree
        config.reject("layer_types", "use_sliding_window is false")
    layers = []
    for name, layer_type, has_rope in zip(names, types, with_rope, strict=True):
        attention = replace(llama.attention(config, name, rope), window=llama.window(config, layer_type))
        layers.append(llama.layer(config, name, attention if has_rope else replace(attention, rotary=None)))
    return Layout(llama.model(config, layers, rope.context_length), llama.NAMES)


SMOLLM3 = Family(
    build=_build,
    reads={
        **llama.LLAMA.reads,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2_000_000.0,
        "no_rope_layers": None,
        "no_rope_layer_interval": 4,
        "use_sliding_window": False,
        "sliding_window": None,
        "layer_types": None,
        "tie_word_embeddings": True,
    },
)
