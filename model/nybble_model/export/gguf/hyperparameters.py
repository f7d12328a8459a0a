"""The metadata that describes a model's architecture to llama.cpp, and the refusal of what it would run differently.

llama.cpp builds much into each architecture, such as the activation, and ignores keys that would say otherwise.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from nybble_model.architecture.attention import AttentionSpec
from nybble_model.architecture.config import Config
from nybble_model.architecture.delta_net import DeltaNetSpec
from nybble_model.architecture.experts import experts_of
from nybble_model.architecture.families import FAMILIES, llama
from nybble_model.architecture.rope import Rope
from nybble_model.architecture.spec import ModelSpec
from nybble_model.errors import NybbleError
from nybble_model.storage.gguf.architectures import Architecture, architecture_of
from nybble_model.storage.gguf.rope import DIVISORS, LONGROPE_FACTORS

USE_ANOTHER_FORMAT = "Use another --target or --format."

_NO_BIASES: dict[str, object] = {"attention_bias": False, "mlp_bias": False}
# The families that can be written, each with the only values of some keys that llama.cpp computes.
_REQUIRED: dict[str, dict[str, object]] = {
    "llama": {},
    "mistral": {},
    "mixtral": {},
    "qwen2": {},
    "qwen3": _NO_BIASES,
    "qwen3_moe": _NO_BIASES | {"norm_topk_prob": True},
    "qwen3_5_text": _NO_BIASES,
    "qwen3_5_moe_text": _NO_BIASES,
    "granite": {},
    "granitemoe": {},
    "smollm3": _NO_BIASES,
    "phi3": {},
    "olmo2": _NO_BIASES | {"tie_word_embeddings": False},
    "olmoe": _NO_BIASES | {"tie_word_embeddings": False, "norm_topk_prob": False, "clip_qkv": None},
}
_TAKES_DIVISORS = ("llama", "granite", "granitemoe")  # the architectures that read Llama 3's scaling
_DIVIDES_HIDDEN_SIZE = ("qwen2", "olmo2", "olmoe", "phi3")  # those whose heads together must be as wide as that
_HAS_ROPE_AXES = ("qwen35", "qwen35moe")
_SMOLLM3_ROPE_PERIOD = 4
_PLAIN_YARN_KEYS = (
    "rope_type",
    "type",
    "rope_theta",
    "partial_rotary_factor",
    "factor",
    "original_max_position_embeddings",
)

Value = int | float | str | list[int]


@dataclass(slots=True)
class Hyperparameters:
    """What a GGUF file says of a model, beside its weights and its tokenizer."""

    architecture: Architecture
    metadata: dict[str, Value]  # by key, after the architecture's name
    tensors: dict[str, list[float]] = field(default_factory=dict)  # RoPE's factors, by name
    notes: list[str] = field(default_factory=list)


def describe_model(fields: Mapping[str, Any], spec: ModelSpec) -> Hyperparameters:
    """Those of the model with that config.json. Raises NybbleError, naming the cause, if GGUF cannot hold it."""
    model_type = fields["model_type"]
    architecture = architecture_of(model_type)
    if architecture is None or model_type not in _REQUIRED:
        remedy = f"{USE_ANOTHER_FORMAT} These types can be: {', '.join(_REQUIRED)}."
        raise NybbleError(f"A {model_type} model cannot be written as GGUF.", remedy)
    config = FAMILIES[model_type].keys_read(Config(fields))
    _check_arithmetic(architecture, config, spec, _REQUIRED[model_type])

    described = Hyperparameters(architecture, _sizes(architecture, config, spec))
    rope = llama.rope(config)
    _add_rope(described, rope, _attentions(spec)[0])
    _add_context(described, rope.stated_context if architecture.name == "phi3" else rope.context_length, spec)
    if spec.is_recurrent:
        _add_delta_nets(described, spec)
    return described


def _refuse(architecture: Architecture, setting: str) -> NoReturn:
    raise NybbleError(f"GGUF's {architecture.name} cannot hold a model with {setting}.", USE_ANOTHER_FORMAT)


def _attentions(spec: ModelSpec) -> list[AttentionSpec]:
    mixers = (sublayer.mixer for layer in spec.layers for sublayer in layer.sublayers)
    return [mixer for mixer in mixers if isinstance(mixer, AttentionSpec)]


def _check_arithmetic(
    architecture: Architecture, config: Config, spec: ModelSpec, required: Mapping[str, object]
) -> None:
    for key, value in required.items():
        if config.fields.get(key, value) != value:
            _refuse(architecture, f"{key} = {config.fields[key]!r}")
    if config.fields["hidden_act"] not in ("silu", "swish"):
        _refuse(architecture, f"hidden_act = {config.fields['hidden_act']!r}")
    if len({len(experts_of(layer)) for layer in spec.layers}) > 1:
        _refuse(architecture, "experts in only some layers (mlp_only_layers or decoder_sparse_step)")
    if architecture.name == "qwen3moe" and not experts_of(spec.layers[0]):
        _refuse(architecture, "no layer of experts")

    attentions = _attentions(spec)
    if not attentions:
        _refuse(architecture, "no layer of attention")
    heads = attentions[0].heads
    if architecture.name in _DIVIDES_HIDDEN_SIZE and heads.width != spec.hidden_size:
        _refuse(architecture, f"head_dim = {heads.head_dim}, which is not hidden_size over num_attention_heads")
    if architecture.name == "olmoe" and heads.num_kv_heads != heads.num_heads:
        _refuse(architecture, "fewer num_key_value_heads than num_attention_heads")
    if architecture.name == "smollm3":
        for number, attention in enumerate(attentions, start=1):
            if (attention.rotary is None) != (number % _SMOLLM3_ROPE_PERIOD == 0):
                _refuse(architecture, "no_rope_layers other than every fourth")


def _sizes(architecture: Architecture, config: Config, spec: ModelSpec) -> dict[str, Value]:
    """The keys that config.json has too. Those that it may leave out or spell in two ways come from the spec."""
    heads = _attentions(spec)[0].heads
    fields = {**config.fields, "num_key_value_heads": heads.num_kv_heads, "head_dim": heads.head_dim}
    for experts in experts_of(spec.layers[0]):
        fields["num_local_experts"] = experts.router.num_experts
        fields.setdefault("intermediate_size", experts.intermediate_size)
    fields["sliding_window"] = None
    metadata: dict[str, Value] = {"vocab_size": spec.vocab_size, "attention.value_length": heads.head_dim}
    for key, name in architecture.keys.items():
        if fields.get(name) is not None:
            is_real = key.endswith(("epsilon", "scale"))  # JSON may have 12 for 12.0, and llama.cpp checks the type
            metadata[key] = float(fields[name]) if is_real else fields[name]
    return metadata


def _add_context(described: Hyperparameters, context: int, spec: ModelSpec) -> None:
    """llama.cpp gives these architectures no window. That changes nothing in a context no longer than the window."""
    window = min((attention.window or context for attention in _attentions(spec)), default=context)
    described.metadata["context_length"] = min(context, window)
    if window < context:
        described.notes.append(
            f"llama.cpp runs {described.architecture.name} without a sliding window, so the GGUF file states a "
            f"context of {window} tokens, where the model has {context}."
        )


def _add_delta_nets(described: Hyperparameters, spec: ModelSpec) -> None:
    mixers = [layer.sublayers[0].mixer for layer in spec.layers]
    numbers = [number for number, mixer in enumerate(mixers, start=1) if isinstance(mixer, AttentionSpec)]
    interval = numbers[0]
    if numbers != list(range(interval, len(mixers) + 1, interval)):
        _refuse(described.architecture, "layer_types in which attention does not come at a fixed interval")
    net = next(mixer for mixer in mixers if isinstance(mixer, DeltaNetSpec))
    if net.key_dim != net.value_heads.head_dim:
        _refuse(described.architecture, "a linear_key_head_dim other than its linear_value_head_dim")
    described.metadata["full_attention_interval"] = interval
    described.metadata["ssm.inner_size"] = net.value_heads.width


def _add_rope(described: Hyperparameters, rope: Rope, attention: AttentionSpec) -> None:
    architecture, metadata = described.architecture, described.metadata
    assert attention.rotary is not None
    rotary = attention.rotary
    metadata["rope.freq_base"] = rope.parameters.number("rope_theta")
    metadata["rope.dimension_count"] = 2 * len(rotary.frequencies)
    if architecture.name in _HAS_ROPE_AXES:  # its pairs take turns among three axes, which in text are all the same
        num_pairs = len(rotary.frequencies)
        metadata["rope.dimension_sections"] = [*(len(range(axis, num_pairs, 3)) for axis in range(3)), 0]
    if rope.kind in ("default", "dynamic"):  # dynamic scaling starts only past the stated context
        return
    if architecture.name == "phi3":  # LongRoPE, under any of its names
        metadata["rope.scaling.original_context_length"] = rope.original_context
        metadata["rope.scaling.attn_factor"] = rotary.gain
        for key, name in LONGROPE_FACTORS.items():
            described.tensors[name] = rope.parameters.fields[key]
    elif rope.kind == "linear":
        metadata["rope.scaling.type"] = "linear"
        metadata["rope.scaling.factor"] = rope.parameters.number("factor")
    elif rope.kind == "yarn":
        _check_plain_yarn(architecture, rope, attention)
        metadata["rope.scaling.type"] = "yarn"
        metadata["rope.scaling.factor"] = rope.parameters.number("factor", rope.stated_context / rope.original_context)
        metadata["rope.scaling.original_context_length"] = rope.original_context
    elif rope.kind == "llama3" and architecture.name in _TAKES_DIVISORS:
        plain = rope.unscaled().rotary(attention.heads.head_dim)
        pairs = zip(plain.frequencies, rotary.frequencies, strict=True)
        described.tensors[DIVISORS] = [unscaled / scaled for unscaled, scaled in pairs]
    else:
        _refuse(architecture, f"{rope.kind} RoPE scaling")


def _check_plain_yarn(architecture: Architecture, rope: Rope, attention: AttentionSpec) -> None:
    """For these architectures, llama.cpp reads YaRN's factor and original length, and fixes the rest."""
    given = rope.parameters.fields
    plain_fields = {key: given[key] for key in _PLAIN_YARN_KEYS if key in given}
    plain = Rope(Config(plain_fields), rope.stated_context).rotary(attention.heads.head_dim, may_be_partial=True)
    own = rope.rotary(attention.heads.head_dim, may_be_partial=True)
    if own.frequencies != plain.frequencies or not math.isclose(own.gain, plain.gain, rel_tol=1e-4):
        others = sorted(given.keys() - _PLAIN_YARN_KEYS)
        _refuse(architecture, f"YaRN's {', '.join(f'{key} = {given[key]!r}' for key in others)}")
