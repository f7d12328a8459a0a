"""Llama, and the parts that its many descendants reuse."""

from collections.abc import Iterable
from dataclasses import replace

from nybble_model.architecture.attention import AttentionSpec
from nybble_model.architecture.config import Config
from nybble_model.architecture.family import Family
from nybble_model.architecture.layout import Layout, Names
from nybble_model.architecture.mlp import MlpSpec, read_activation
from nybble_model.architecture.norm import NormSpec
from nybble_model.architecture.rope import ROPE_KEYS, Rope, read_rope
from nybble_model.architecture.sites import Linear
from nybble_model.architecture.spec import LayerSpec, MixerSpec, ModelSpec, SublayerSpec
from nybble_model.architecture.splits import HeadSplit
from nybble_model.errors import NybbleError

NAMES = Names(prefix="model.", embedding="model.embed_tokens", head="lm_head", skippable=("*.rotary_emb.inv_freq",))

# What the functions below read in every descendant. Where a family has them, they also read
# attention_bias, mlp_bias and partial_rotary_factor.
KEYS = ROPE_KEYS | {
    "vocab_size": None,
    "hidden_size": None,
    "intermediate_size": None,
    "num_hidden_layers": None,
    "num_attention_heads": None,
    "num_key_value_heads": None,
    "head_dim": None,
    "max_position_embeddings": 2048,
    "rope_theta": 10_000.0,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}


def layer_names(config: Config) -> list[str]:
    """The module of each layer."""
    return [f"model.layers.{index}" for index in range(config.num_layers("num_hidden_layers"))]


def rope(config: Config) -> Rope:
    """The RoPE parameters of a model whose layers all share them."""
    return read_rope(
        config,
        rope_theta=config.number("rope_theta"),
        partial_rotary_factor=config.number("partial_rotary_factor", 1.0),
    )


def norm(config: Config, module: str, width: int | None = None) -> NormSpec:
    """An RMSNorm, by default over the hidden size."""
    return NormSpec(module, width or config.size("hidden_size"), config.number("rms_norm_eps"))


def attention(config: Config, layer: str, layer_rope: Rope, *, may_be_partial: bool = False) -> AttentionSpec:
    """Grouped-query attention over the whole context. `may_be_partial` lets RoPE turn only a part of each head."""
    name = f"{layer}.self_attn"
    hidden_size = config.size("hidden_size")
    num_heads = config.size("num_attention_heads")
    num_kv_heads = config.size("num_key_value_heads", num_heads)
    head_dim = config.size("head_dim", hidden_size // num_heads)
    bias = config.flag("attention_bias", False)
    return AttentionSpec(
        name=name,
        hidden_size=hidden_size,
        heads=HeadSplit(num_heads=num_heads, num_kv_heads=num_kv_heads, head_dim=head_dim),
        query=Linear(f"{name}.q_proj", bias),
        key=Linear(f"{name}.k_proj", bias),
        value=Linear(f"{name}.v_proj", bias),
        output=Linear(f"{name}.o_proj", bias),
        score_scale=head_dim**-0.5,
        rotary=layer_rope.rotary(head_dim, may_be_partial=may_be_partial),
    )


def with_qkv_biases(own: AttentionSpec) -> AttentionSpec:
    """The attention, with biases on its queries, keys and values."""
    assert own.key is not None and own.value is not None
    query, key, value = (replace(linear, bias=True) for linear in (own.query, own.key, own.value))
    return replace(own, query=query, key=key, value=value)


def with_head_norms(config: Config, own: AttentionSpec) -> AttentionSpec:
    """The attention, with an RMSNorm within each head of its queries and keys."""
    return replace(
        own,
        query_norm=norm(config, f"{own.name}.q_norm", own.heads.head_dim),
        key_norm=norm(config, f"{own.name}.k_norm", own.heads.head_dim),
    )


def with_wide_norms(config: Config, own: AttentionSpec) -> AttentionSpec:
    """The attention, with one RMSNorm across all heads of its queries, and one across those of its keys."""
    return replace(
        own,
        query_norm=norm(config, f"{own.name}.q_norm", own.heads.width),
        key_norm=norm(config, f"{own.name}.k_norm", replace(own.heads, of_kv=True).width),
        has_wide_norms=True,
    )


def mlp(config: Config, layer: str, activation_key: str = "hidden_act") -> MlpSpec:
    """A gated MLP."""
    bias = config.flag("mlp_bias", False)
    return MlpSpec(
        hidden_size=config.size("hidden_size"),
        intermediate_size=config.size("intermediate_size"),
        activation=read_activation(config, activation_key),
        gate=Linear(f"{layer}.mlp.gate_proj", bias),
        up=Linear(f"{layer}.mlp.up_proj", bias),
        down=Linear(f"{layer}.mlp.down_proj", bias),
    )


def fused_mlp(config: Config, layer: str) -> MlpSpec:
    """A gated MLP whose gate and up projections are one module, the gate first."""
    fused = Linear(f"{layer}.mlp.gate_up_proj")
    return replace(mlp(config, layer), gate=fused, up=fused)


def layer(config: Config, name: str, own_attention: MixerSpec, residual_scale: float = 1.0) -> LayerSpec:
    """Attention and then an MLP, each after a norm."""
    attention_norm = norm(config, f"{name}.input_layernorm")
    mlp_norm = norm(config, f"{name}.post_attention_layernorm")
    sublayers = (
        SublayerSpec(own_attention, attention_norm, residual_scale=residual_scale),
        SublayerSpec(mlp(config, name), mlp_norm, residual_scale=residual_scale),
    )
    return LayerSpec(name, sublayers)


def model(config: Config, layers: Iterable[LayerSpec], context_length: int) -> ModelSpec:
    """The layers, between an embedding and a norm with a head."""
    return ModelSpec(
        vocab_size=config.size("vocab_size"),
        hidden_size=config.size("hidden_size"),
        max_position_embeddings=context_length,
        layers=tuple(layers),
        final_norm=norm(config, "model.norm"),
        tie_word_embeddings=config.flag("tie_word_embeddings"),
    )


def layer_types(config: Config, default: list[str], other_type: str = "sliding_attention") -> list[str]:
    """Each layer's type, which is "full_attention" or the family's other one."""
    types = config.get("layer_types", list, default)
    if len(types) != len(default):
        config.reject("layer_types", f"the model has {len(default)} layers")
    if any(kind not in ("full_attention", other_type) for kind in types):
        config.unsupported("layer_types")
    return types


def hybrid_layer_types(config: Config, default: list[str], recurrent_type: str) -> list[str]:
    """`layer_types` of a model with recurrent layers. The engine keeps their state beside pages, so one must attend."""
    types = layer_types(config, default, recurrent_type)
    if "full_attention" not in types:
        cause = f"Every layer in config.json is of type {recurrent_type}, which nybble does not implement."
        raise NybbleError(cause, "Use a model with at least one full_attention layer.")
    return types


def periodic_layer_types(config: Config, *, period: int) -> list[str]:
    """`layer_types` of a model in which, unless its config lists them, only every `period`-th layer has no window."""
    numbers = range(1, config.num_layers("num_hidden_layers") + 1)
    return layer_types(config, ["sliding_attention" if number % period else "full_attention" for number in numbers])


def window(config: Config, layer_type: str) -> int | None:
    """The window of a layer of that type. A null `sliding_window` turns windows off."""
    if layer_type == "full_attention" or config.fields.get("sliding_window") is None:
        return None
    return config.size("sliding_window")


def _build(config: Config) -> Layout:
    shared_rope = rope(config)
    layers = [layer(config, name, attention(config, name, shared_rope)) for name in layer_names(config)]
    return Layout(model(config, layers, shared_rope.context_length), NAMES)


LLAMA = Family(build=_build, reads=KEYS | {"attention_bias": False, "mlp_bias": False}, harmless=("pretraining_tp",))
