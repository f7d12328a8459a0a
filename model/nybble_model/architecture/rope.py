"""Rotary position embeddings (RoPE): their frequencies, from either spelling of the settings.

transformers 5 keeps them all in `rope_parameters`. Before, `rope_theta` stood at the top level
beside an optional `rope_scaling`, whose kind was under `type` and later under `rope_type`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from nybble_model.architecture.config import Config

# The keys of config.json that `read_rope` reads, beside max_position_embeddings.
ROPE_KEYS = dict.fromkeys(("rope_parameters", "rope_scaling", "original_max_position_embeddings"))

# A kind of scaling that only a GGUF file gives: a list of `divisors`, one for each frequency.
DIVIDED = "divided"

_LAYER_TYPES = {"full_attention", "sliding_attention"}
_NO_ROTATION = 1e29  # GGUF stops a pair from turning with a divisor above this
_WIDEST_HEAD = 4096  # far above any model; a damaged width would exhaust memory


@dataclass(frozen=True, slots=True, kw_only=True)
class Rotary:
    """The rotation of queries and keys by their position."""

    frequencies: tuple[float, ...]  # radians per position, for each rotated pair of channels
    gain: float = 1.0  # multiplies queries and keys alike


@dataclass(frozen=True, slots=True)
class Rope:
    """One set of RoPE parameters."""

    parameters: Config  # spelled as in `rope_parameters`
    stated_context: int  # max_position_embeddings

    @property
    def context_length(self) -> int:
        """YaRN is switched on by editing the RoPE settings alone, so it may reach past the stated length."""
        if self.kind != "yarn":
            return self.stated_context
        return max(self.stated_context, int(self.original_context * self.parameters.number("factor", 1.0)))

    def rotary(self, head_dim: int, *, may_be_partial: bool = False) -> Rotary:
        """`may_be_partial` says whether the family can rotate only the first channels of a head."""
        parameters = self.parameters
        if self.kind == "proportional":
            return self._proportional(head_dim)
        if not may_be_partial:
            parameters.require("partial_rotary_factor", 1)
        width = int(head_dim * parameters.number("partial_rotary_factor", 1.0))
        if width % 2 or not 0 < width <= head_dim <= _WIDEST_HEAD:
            parameters.refuse(f"gives {width} rotary channels in heads of {head_dim}")
        theta = parameters.number("rope_theta")
        plain = [theta ** (-channel / width) for channel in range(0, width, 2)]

        match self.kind:
            case "default" | "dynamic":  # dynamic scaling starts only past max_position_embeddings, where we stop
                return Rotary(frequencies=tuple(plain))
            case "linear":
                return Rotary(frequencies=_slowed(plain, [1.0] * len(plain), parameters.number("factor")))
            case "llama3":
                return self._llama3(plain)
            case "yarn":
                return self._yarn(plain, theta)
            case kind if kind == DIVIDED:
                return self._divided(plain)
        return self.refuse_kind()

    def unscaled(self) -> "Rope":
        """The same base and rotated share of a head, without the scaling."""
        return replace(self, parameters=Config({**self.parameters.fields, "rope_type": "default"}))

    def refuse_kind(self) -> NoReturn:
        """Refuse its kind of scaling, by the key that names it."""
        self.parameters.unsupported("rope_type" if "rope_type" in self.parameters.fields else "type")

    @property
    def kind(self) -> str:
        """Its kind of scaling."""
        old_spelling = self.parameters.get("type", str, "default")
        return self.parameters.get("rope_type", str, old_spelling)

    @property
    def original_context(self) -> int:
        """The length on which the model was trained before it was scaled."""
        return self.parameters.size("original_max_position_embeddings", self.stated_context)

    @property
    def whole_head_gain(self) -> float:
        """What latent attention multiplies whole queries and keys by, and not only their rotated channels."""
        weight = self.parameters.get("mscale_all_dim", float, 0.0)
        if self.kind == "default" or not weight:
            return 1.0
        return _gain(self.parameters.number("factor"), weight)

    def _proportional(self, head_dim: int) -> Rotary:
        """Pairs and frequencies are those of a whole head, but only the first share of the pairs turns."""
        share = self.parameters.number("partial_rotary_factor", 1.0)
        if share > 1:
            self.parameters.reject("partial_rotary_factor", "it must be at most 1")
        whole = Rope(Config({"rope_theta": self.parameters.number("rope_theta")}), self.stated_context).rotary(head_dim)
        factor = self.parameters.number("factor", 1.0)
        turning = [frequency / factor for frequency in whole.frequencies[: int(share * head_dim // 2)]]
        return Rotary(frequencies=(*turning, *[0.0] * (head_dim // 2 - len(turning))))

    def _divided(self, plain: list[float]) -> Rotary:
        divisors: list[float] = self.parameters.get("divisors", list, [])
        if len(divisors) != len(plain) or not all(type(each) is float and each > 0 for each in divisors):
            self.parameters.reject("divisors", f"it must be a list of {len(plain)} positive numbers")
        pairs = zip(plain, divisors, strict=True)
        return Rotary(frequencies=tuple(0.0 if by > _NO_ROTATION else frequency / by for frequency, by in pairs))

    def _llama3(self, plain: list[float]) -> Rotary:
        """Pairs that turn only a few times over the original context are slowed, and fast ones are kept."""
        low = self.parameters.number("low_freq_factor")
        high = self.parameters.number("high_freq_factor")
        shares = []
        for frequency in plain:
            turns = frequency * self.original_context / math.tau
            shares.append((high - turns) / max(high - low, 1e-9))
        return Rotary(frequencies=_slowed(plain, shares, self.parameters.number("factor")))

    def _yarn(self, plain: list[float], theta: float) -> Rotary:
        """Peng et al., "YaRN: Efficient Context Window Extension of Large Language Models" (2023)."""
        parameters = self.parameters
        factor = parameters.number("factor", self.stated_context / self.original_context)

        def pair_with(turns: float) -> float:
            return len(plain) * math.log(self.original_context / (turns * math.tau)) / math.log(theta)

        first = pair_with(parameters.number("beta_fast", 32.0))
        last = pair_with(parameters.number("beta_slow", 1.0))
        if parameters.flag("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first = max(first, 0)
        last = min(last, 2 * len(plain) - 1)
        shares = [(pair - first) / (last - first or 1e-3) for pair in range(len(plain))]
        return Rotary(frequencies=_slowed(plain, shares, factor), gain=self._yarn_gain(factor))

    def _yarn_gain(self, factor: float) -> float:
        above = self.parameters.get("mscale", float, 0.0)
        below = self.parameters.get("mscale_all_dim", float, 0.0)
        derived = _gain(factor, above) / _gain(factor, below) if above and below else _gain(factor, 1)
        return self.parameters.number("attention_factor", derived)


def read_rope(config: Config, **defaults: float) -> Rope:
    """The parameters that all layers share. `defaults` are those that the old spelling has at the top level."""
    key = "rope_scaling" if config.fields.get("rope_scaling") else "rope_parameters"
    parameters = dict(config.get(key, dict, {}))
    if parameters.keys() & _LAYER_TYPES:
        config.reject(key, "a model of this type has one set for all its layers")
    if config.fields.get("original_max_position_embeddings") is not None:  # transformers prefers this one
        parameters["original_max_position_embeddings"] = config.size("original_max_position_embeddings")
    return make_rope(config, parameters, **defaults)


def read_ropes_by_layer_type(config: Config, *, full_theta: float, sliding_theta: float) -> dict[str, Rope]:
    """The parameters of each layer type, given their usual bases. `rope_scaling` applies only to full attention."""
    by_type = config.child("rope_parameters")
    has_flat_keys = bool(by_type.fields.keys() - _LAYER_TYPES)
    has_both_sets = by_type.fields.keys() >= _LAYER_TYPES
    if has_flat_keys and not has_both_sets:  # GPTQModel writes flat keys beside both, and transformers ignores them
        config.reject("rope_parameters", "it must have one set for each layer type")
    scaling: dict[str, object] = config.get("rope_scaling", dict, {})
    if "type" in scaling and "rope_type" not in scaling:
        config.reject("rope_scaling", "its type must be under rope_type, or transformers ignores it")
    full = by_type.get("full_attention", dict, {}) | scaling
    sliding = by_type.get("sliding_attention", dict, {})
    return {
        "full_attention": make_rope(config, full, rope_theta=full_theta),
        "sliding_attention": make_rope(config, sliding, rope_theta=sliding_theta),
    }


def make_rope(config: Config, parameters: Mapping[str, Any], **defaults: float) -> Rope:
    """From `parameters` as config.json has them, in which a null counts as missing."""
    given = {key: value for key, value in parameters.items() if value is not None}
    if "truncate" in parameters:
        given.setdefault("truncate", False)  # transformers takes this null for false
    return Rope(Config(defaults | given), config.size("max_position_embeddings"))


def _gain(factor: float, weight: float) -> float:
    """YaRN's gain for a context `factor` times as long."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _slowed(plain: list[float], shares: list[float], factor: float) -> tuple[float, ...]:
    """Move each frequency its share (clamped to 0..1) of the way to being `factor` times slower."""
    frequencies = []
    for frequency, share in zip(plain, shares, strict=True):
        clamped = min(1.0, max(0.0, share))
        frequencies.append(frequency * (1 - clamped + clamped / factor))
    return tuple(frequencies)
