"""Gemma 4's text models: Gemma 3 with plain norms, normed values, and wider heads in the layers without a window.

The small models add per-layer embeddings and shared caches, and one has experts beside each MLP.
"""

from dataclasses import replace

from nybble_model.architecture.attention import AttentionSpec
from nybble_model.architecture.config import Config
from nybble_model.architecture.expert_storage import fused, per_expert
from nybble_model.architecture.experts import ExpertsSpec, RouterSpec, read_num_experts
from nybble_model.architecture.families import gemma2, llama
from nybble_model.architecture.family import Family
from nybble_model.architecture.layer_embedding import EmbeddingGateSpec, LayerEmbeddingSpec
from nybble_model.architecture.layout import Layout
from nybble_model.architecture.mlp import read_activation
from nybble_model.architecture.rope import Rope, make_rope
from nybble_model.architecture.sites import Linear
from nybble_model.architecture.spec import LayerSpec, SublayerSpec

_USUAL_ROPES = {
    "sliding_attention": {"rope_theta": 10_000.0},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000.0},
}
_PER_LAYER_KEYS = {"head_dim", "num_key_value_heads"}


def _rope(config: Config, layer_type: str) -> Rope:
    by_type = Config(config.get("rope_parameters", dict, _USUAL_ROPES))
    if layer_type not in by_type.fields:
        config.reject("rope_parameters", "it must have one set for each layer type")
    return make_rope(config, by_type.child(layer_type).fields)


def _layer_configs(config: Config, types: list[str]) -> list[Config]:
    """The config with each layer's own heads. Published files state them by type, and transformers by layer."""
    if "per_layer_config" not in config.fields:
        own = {"head_dim": config.size("global_head_dim")}
        if config.flag("attention_k_eq_v") and "num_global_key_value_heads" in config.fields:
            own["num_key_value_heads"] = config.size("num_global_key_value_heads")
        return [Config({**config.fields, **own}) if kind == "full_attention" else config for kind in types]

    by_layer = config.child("per_layer_config")
    configs = {str(index): config for index in range(len(types))}
    for key in by_layer.fields:
        index = str(key).lstrip("0") or "0"
        if index not in configs:
            config.reject("per_layer_config", f"the model has {len(types)} layers")
        changes = by_layer.child(key)
        for name in changes.fields.keys() - _PER_LAYER_KEYS:
            changes.unsupported(name)
        configs[index] = Config({**config.fields, **changes.fields})
    return list(configs.values())


def _attention(config: Config, name: str, layer_type: str) -> AttentionSpec:
    own = llama.with_head_norms(config, llama.attention(config, name, _rope(config, layer_type)))
    takes_keys_as_values = config.flag("attention_k_eq_v") and layer_type == "full_attention"
    return replace(
        own,
        value=None if takes_keys_as_values else own.value,
        value_norm=replace(llama.norm(config, f"{own.name}.v_norm", own.heads.head_dim), weight_field=None),
        score_scale=1.0,
        window=llama.window(config, layer_type),
    )


def _attentions(config: Config, names: list[str]) -> list[AttentionSpec]:
    """The last `num_kv_shared_layers` each read the cache of the last layer of their type before them all."""
    types = [*llama.periodic_layer_types(config, period=6)[:-1], "full_attention"]  # as transformers forces it
    num_owners = len(names) - config.get("num_kv_shared_layers", int, 0)
    if not 0 < num_owners <= len(names) or set(types[:num_owners]) != set(types):
        config.reject("num_kv_shared_layers", "a layer of each type must keep its own keys and values")
    owners: dict[str, AttentionSpec] = {}
    attentions: list[AttentionSpec] = []
    for name, layer_type, layer_config in zip(names, types, _layer_configs(config, types), strict=True):
        own = _attention(layer_config, name, layer_type)
        if len(attentions) < num_owners:
            owners[layer_type] = own
        elif own.heads != owners[layer_type].heads:
            config.reject("per_layer_config", "layers that share keys and values must have the same heads")
        else:
            own = replace(
                own, key=None, value=None, key_norm=None, value_norm=None, cache_owner=owners[layer_type].name
            )
        attentions.append(own)
    return attentions


def _experts(config: Config, layer: str) -> ExpertsSpec:
    name = f"{layer}.experts"
    hidden_size = config.size("hidden_size")
    num_experts = read_num_experts(config, "num_experts")
    router = RouterSpec(
        linear=Linear(f"{layer}.router.proj"),
        num_experts=num_experts,
        top_k=config.size("top_k_experts", at_most=num_experts),
        normalize=True,
        expert_scales=f"{layer}.router.per_expert_scale",
    )
    return ExpertsSpec(
        name=name,
        hidden_size=hidden_size,
        intermediate_size=config.size("moe_intermediate_size"),
        activation=read_activation(config, "hidden_activation"),
        router=router,
        storages=(fused(name), per_expert(name)),
        router_norm=replace(llama.norm(config, f"{layer}.router"), weight_field="scale", gain=hidden_size**-0.5),
        input_norm=llama.norm(config, f"{layer}.pre_feedforward_layernorm_2"),
    )


def _feed_forward(config: Config, name: str, *, is_doubled: bool) -> list[SublayerSpec]:
    """The MLP, and the experts beside it if there are any."""
    mlp = llama.mlp(config, name, activation_key="hidden_activation")
    if is_doubled:
        mlp = replace(mlp, intermediate_size=2 * mlp.intermediate_size)
    before = llama.norm(config, f"{name}.pre_feedforward_layernorm")
    after = llama.norm(config, f"{name}.post_feedforward_layernorm")
    if not config.flag("enable_moe_block"):
        return [SublayerSpec(mlp, before, after)]
    after_mlp, after_experts = (llama.norm(config, f"{after.module}_{branch}") for branch in (1, 2))
    return [
        SublayerSpec(mlp, before, after_mlp, starts_sum=True),
        SublayerSpec(_experts(config, name), norm_after=after_experts, parallel=True, norm_of_sum=after),
    ]


def _layer_embedding(config: Config, num_layers: int) -> LayerEmbeddingSpec | None:
    if not config.get("hidden_size_per_layer_input", int, 0):
        return None
    if config.size("vocab_size_per_layer_input") != config.size("vocab_size"):
        config.reject("vocab_size_per_layer_input", "it must equal vocab_size")
    width = config.size("hidden_size_per_layer_input")
    norm = llama.norm(config, "model.per_layer_projection_norm", width)
    # The model divides the projection by the root of the hidden size, which to a norm is the same as a larger epsilon.
    # It divides the sum of the two parts by the root of 2.
    return LayerEmbeddingSpec(
        table="model.embed_tokens_per_layer",
        projection="model.per_layer_model_projection",
        width=width,
        num_layers=num_layers,
        table_scale=(width / 2) ** 0.5,
        norm=replace(norm, eps=norm.eps * config.size("hidden_size"), gain=2**-0.5),
    )


def _embedding_gate(config: Config, name: str, index: int, width: int) -> SublayerSpec:
    mixer = EmbeddingGateSpec(
        layer=index,
        hidden_size=config.size("hidden_size"),
        width=width,
        activation=read_activation(config, "hidden_activation"),
        gate=Linear(f"{name}.per_layer_input_gate"),
        output=Linear(f"{name}.per_layer_projection"),
    )
    return SublayerSpec(mixer, norm_after=llama.norm(config, f"{name}.post_per_layer_input_norm"))


def _build(config: Config) -> Layout:
    config.choice("use_bidirectional_attention", ["vision"], None)  # among the tokens of an image alone
    names = llama.layer_names(config)
    layer_embedding = _layer_embedding(config, len(names))
    layers = []
    skippable = list(llama.NAMES.skippable)
    for index, (name, attention) in enumerate(zip(names, _attentions(config, names), strict=True)):
        borrows_cache = attention.cache_owner is not None
        if borrows_cache:  # published files hold these even so
            skippable.append(f"{attention.name}.[kv]_*")
        before, after = (llama.norm(config, f"{name}.{norm}_layernorm") for norm in ("input", "post_attention"))
        sublayers = [SublayerSpec(attention, before, after)]
        sublayers += _feed_forward(config, name, is_doubled=borrows_cache and config.flag("use_double_wide_mlp"))
        if layer_embedding is not None:
            sublayers.append(_embedding_gate(config, name, index, layer_embedding.width))
        sublayers[-1] = replace(sublayers[-1], stream_scale=f"{name}.layer_scalar")
        layers.append(LayerSpec(name, tuple(sublayers)))
    spec = replace(
        llama.model(config, layers, _rope(config, "full_attention").context_length),
        embedding_scale=config.size("hidden_size") ** 0.5,
        layer_embedding=layer_embedding,
        logit_cap=config.optional_number("final_logit_softcapping"),
    )
    return Layout(spec, replace(llama.NAMES, skippable=tuple(skippable)))


GEMMA4_UNIFIED_TEXT = Family(
    build=_build,
    reads={
        **gemma2.KEYS,
        "vocab_size": 262144,
        "num_hidden_layers": 30,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "rope_parameters": None,
        "global_head_dim": 512,
        "num_global_key_value_heads": None,
        "per_layer_config": None,
        "attention_k_eq_v": False,
        "num_kv_shared_layers": 0,
        "use_double_wide_mlp": False,
        "final_logit_softcapping": None,
        "use_bidirectional_attention": None,
    },
    requires={"rope_scaling": None},
    has_ropes_by_layer_type=True,
)
GEMMA4_TEXT = replace(
    GEMMA4_UNIFIED_TEXT,
    reads={
        **GEMMA4_UNIFIED_TEXT.reads,
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262144,
        "enable_moe_block": False,
        "num_experts": None,
        "top_k_experts": None,
        "moe_intermediate_size": None,
    },
)
