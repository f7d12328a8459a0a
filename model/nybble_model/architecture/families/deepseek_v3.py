"""DeepSeek V3, Kimi K2 and GLM-4.7-Flash: latent attention, before the MLPs and the experts of GLM-4 MoE."""

from collections.abc import Callable
from functools import partial

from nybble_model.architecture.config import Config
from nybble_model.architecture.families import glm4_moe, llama, moe, mtp
from nybble_model.architecture.family import Family
from nybble_model.architecture.latent_attention import LatentAttentionSpec, QueryBottleneck
from nybble_model.architecture.layout import Layout
from nybble_model.architecture.norm import NormSpec
from nybble_model.architecture.rope import Rope
from nybble_model.architecture.sites import Linear
from nybble_model.architecture.spec import LayerSpec

_LATENT_EPS = 1e-6  # of the two norms inside attention, whatever rms_norm_eps says


def _attention(config: Config, layer: str, rope: Rope) -> LatentAttentionSpec:
    name = f"{layer}.self_attn"
    bias = config.flag("attention_bias")
    num_heads = config.size("num_attention_heads")
    nope_dim, rope_dim = config.size("qk_nope_head_dim"), config.size("qk_rope_head_dim")
    if config.size("head_dim", rope_dim) != rope_dim:
        config.reject("head_dim", f"qk_rope_head_dim, which means the same, is {rope_dim}")
    bottleneck = None
    if config.fields.get("q_lora_rank") is not None:
        norm = NormSpec(f"{name}.q_a_layernorm", config.size("q_lora_rank"), _LATENT_EPS)
        bottleneck = QueryBottleneck(linear=Linear(f"{name}.q_a_proj", bias), norm=norm)
    return LatentAttentionSpec(
        name=name,
        hidden_size=config.size("hidden_size"),
        num_heads=num_heads,
        nope_dim=nope_dim,
        rope_dim=rope_dim,
        value_dim=config.size("v_head_dim"),
        query_bottleneck=bottleneck,
        query=Linear(f"{name}.q_proj" if bottleneck is None else f"{name}.q_b_proj", num_row_groups=num_heads),
        compression=Linear(f"{name}.kv_a_proj_with_mqa", bias),
        latent_norm=NormSpec(f"{name}.kv_a_layernorm", config.size("kv_lora_rank"), _LATENT_EPS),
        expansion=Linear(f"{name}.kv_b_proj", num_row_groups=num_heads),
        output=Linear(f"{name}.o_proj", bias),
        score_scale=(nope_dim + rope_dim) ** -0.5 * rope.whole_head_gain**2,
        rotary=rope.rotary(rope_dim),
        rotates_adjacent_pairs=config.flag("rope_interleave"),
    )


def layer(config: Config, name: str, rope: Rope, *, has_experts: bool) -> LayerSpec:
    """Latent attention, and then an MLP, or experts beside a shared one."""
    attention = _attention(config, name, rope)
    if has_experts:
        return glm4_moe.layer_with_experts(config, name, attention)
    return llama.layer(config, name, attention)


def _after_the_first_k(config: Config, num_layers: int) -> list[bool]:
    return [index >= config.get("first_k_dense_replace", int, 0) for index in range(num_layers)]


def _as_listed(config: Config, num_layers: int) -> list[bool]:
    types = config.get("mlp_layer_types", list, ["dense"] + ["sparse"] * (num_layers - 1))
    if len(types) != num_layers or any(kind not in ("dense", "sparse") for kind in types):
        config.reject("mlp_layer_types", f"it must say dense or sparse for each of the {num_layers} layers")
    return [kind == "sparse" for kind in types]


def _build(which_have_experts: Callable[[Config, int], list[bool]], config: Config) -> Layout:
    rope = llama.rope(config)
    layer_names = llama.layer_names(config)
    have_experts = which_have_experts(config, len(layer_names))
    layers = [
        layer(config, name, rope, has_experts=has_experts)
        for name, has_experts in zip(layer_names, have_experts, strict=True)
    ]
    layout = Layout(llama.model(config, layers, rope.context_length), llama.NAMES)
    return mtp.with_next_layer(config, layout, partial(layer, config, rope=rope, has_experts=have_experts[-1]))


_KEYS = moe.KEYS | {
    "attention_bias": False,
    "rope_interleave": True,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "moe_intermediate_size": None,
    "n_routed_experts": None,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    **mtp.KEYS,
}
_HARMLESS = (*moe.HARMLESS, "pretraining_tp")
# Only the published models' own code reads these. Other values would mean another router.
_REQUIRED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}

DEEPSEEK_V3 = Family(
    build=partial(_build, _after_the_first_k),
    reads={
        **_KEYS,
        "max_position_embeddings": 4096,
        "q_lora_rank": 1536,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "first_k_dense_replace": 3,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
    },
    harmless=_HARMLESS,
    requires=_REQUIRED,
    own_class="modeling_deepseek.DeepseekV3ForCausalLM",
)
GLM4_MOE_LITE = Family(
    build=partial(_build, _as_listed),
    reads={
        **_KEYS,
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "mlp_layer_types": None,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.8,
    },
    harmless=_HARMLESS,
    requires=_REQUIRED,
)
