"""Phi-3, which includes Phi-4: Llama with fused projections, perhaps a partial RoPE, and perhaps LongRoPE."""

import math
from dataclasses import replace

from nybble_model.architecture.config import Config
from nybble_model.architecture.families import llama
from nybble_model.architecture.family import Family
from nybble_model.architecture.layout import Layout
from nybble_model.architecture.rope import Rope, Rotary
from nybble_model.architecture.sites import Linear
from nybble_model.architecture.spec import LayerSpec

_LONGROPE = ("longrope", "su", "yarn")  # early files have the last two names for it


def _factors(parameters: Config, key: str, count: int) -> list[float]:
    factors: list[float] = parameters.get(key, list, [])
    if len(factors) != count or not all(type(factor) in (int, float) and 0 < factor < 1e30 for factor in factors):
        parameters.reject(key, f"it must be a list of {count} positive numbers")
    return factors


def _longrope(rope: Rope, plain: Rotary) -> tuple[Rotary, int]:
    """The rotation of short sequences, and the context within which it holds (Ding et al., "LongRoPE", 2024).

    Past the original length all positions change to `long_factor`, so every cached key and value would be stale.
    """
    parameters = rope.parameters
    original = parameters.size("original_max_position_embeddings")
    short = _factors(parameters, "short_factor", len(plain.frequencies))
    long = _factors(parameters, "long_factor", len(plain.frequencies))
    stretch = max(1.0, parameters.number("factor", rope.stated_context / original))
    gain = parameters.number("attention_factor", math.sqrt(1 + math.log(stretch) / math.log(max(original, 2))))
    frequencies = tuple(frequency / factor for frequency, factor in zip(plain.frequencies, short, strict=True))
    context_length = rope.stated_context if short == long else min(original, rope.stated_context)
    return Rotary(frequencies=frequencies, gain=gain), context_length


def _build(config: Config) -> Layout:
    rope = llama.rope(config)
    if rope.kind not in ("default", *_LONGROPE):
        rope.refuse_kind()
    context_length = rope.stated_context
    layers = []
    for name in llama.layer_names(config):
        attention = llama.attention(config, name, rope.unscaled(), may_be_partial=True)
        rotary = attention.rotary
        if rotary is not None and rope.kind in _LONGROPE:
            rotary, context_length = _longrope(rope, rotary)
        fused = Linear(f"{attention.name}.qkv_proj")
        window = llama.window(config, "sliding_attention")
        if window is not None and window >= context_length:  # the long-context models state one that no text fills
            window = None
        attention = replace(attention, query=fused, key=fused, value=fused, rotary=rotary, window=window)
        first, second = llama.layer(config, name, attention).sublayers
        layers.append(LayerSpec(name, (first, replace(second, mixer=llama.fused_mlp(config, name)))))
    return Layout(llama.model(config, layers, context_length), llama.NAMES)


PHI3 = Family(
    build=_build,
    reads={
        **llama.KEYS,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "partial_rotary_factor": 1.0,
        "sliding_window": None,
        "rms_norm_eps": 1e-5,
    },
    harmless=("embd_pdrop", "resid_pdrop"),
    requires={"layer_types": None},
    own_class="modeling_phi3.Phi3ForCausalLM",
)
