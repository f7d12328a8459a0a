"""Rotary frequencies from either spelling of the RoPE settings.

transformers 5 keeps them all in `rope_parameters`. Before, `rope_theta` stood at the top level
beside an optional `rope_scaling`, whose kind was under `type` and later under `rope_type`.
"""

import math

from nybble_model.architecture.config import Config
from nybble_model.architecture.spec import Rotary


def read_rotary(config: Config, head_dim: int, *, theta: float, fraction: float | None = None) -> Rotary:
    """`theta` and `fraction` (of each head that rotates) are the top-level values. None: the family has no such."""
    rope = _settings(config)
    if fraction is None:
        for level in (config, rope):
            level.require("partial_rotary_factor", 1)
    dim = int(head_dim * rope.number("partial_rotary_factor", fraction or 1.0))
    if dim % 2 or not 0 < dim <= head_dim <= 4096:
        config.reject("hidden_size", f"that gives {dim} rotary channels in heads of {head_dim}")
    theta = rope.number("rope_theta", theta)
    plain = [theta ** (-i / dim) for i in range(0, dim, 2)]

    match _kind(rope):
        case "default" | "dynamic":  # dynamic scaling starts only past max_position_embeddings, where we stop
            return Rotary(frequencies=tuple(plain))
        case "linear":
            return _slowed(plain, [1.0] * len(plain), rope.number("factor"))
        case "llama3":
            low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            turns = [frequency * _original_context(config) / math.tau for frequency in plain]
            return _slowed(plain, [(high - t) / max(high - low, 1e-9) for t in turns], rope.number("factor"))
        case "yarn":
            return _yarn(config, plain, theta)
    return rope.unsupported("rope_type" if "rope_type" in rope.fields else "type")


def context_length(config: Config, default: int) -> int:
    """YaRN is switched on by editing the RoPE settings alone, so it may reach past the stated length."""
    stated, rope = config.size("max_position_embeddings", default), _settings(config)
    if _kind(rope) != "yarn":
        return stated
    return max(stated, int(_original_context(config) * rope.number("factor", 1.0)))


def _settings(config: Config) -> Config:
    name = "rope_scaling" if config.fields.get("rope_scaling") else "rope_parameters"
    return Config(config.get(name, dict, {}))


def _kind(rope: Config) -> str:
    return rope.get("rope_type", str, rope.get("type", str, "default"))


def _original_context(config: Config) -> int:
    return _settings(config).size("original_max_position_embeddings", config.size("max_position_embeddings"))


def _slowed(plain: list[float], shares: list[float], factor: float, gain: float = 1.0) -> Rotary:
    """Move each frequency its share (clamped to 0..1) of the way to being `factor` times slower."""
    clamped = (min(1.0, max(0.0, share)) for share in shares)
    return Rotary(frequencies=tuple(f * (1 - s + s / factor) for f, s in zip(plain, clamped, strict=True)), gain=gain)


def _yarn(config: Config, plain: list[float], theta: float) -> Rotary:
    """Peng et al., "YaRN: Efficient Context Window Extension of Large Language Models" (2023)."""
    rope, context = _settings(config), _original_context(config)
    factor = rope.number("factor", config.size("max_position_embeddings") / context)

    def pair_with(turns: float) -> float:
        return len(plain) * math.log(context / (turns * math.tau)) / math.log(theta)

    def gain_for(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_with(rope.number("beta_fast", 32.0)), pair_with(rope.number("beta_slow", 1.0))
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    above, below = rope.get("mscale", float, 0.0), rope.get("mscale_all_dim", float, 0.0)
    gain = rope.number("attention_factor", gain_for(above) / gain_for(below) if above and below else gain_for(1))
    return _slowed(plain, [(i - first) / (last - first or 1e-3) for i in range(len(plain))], factor, gain)
