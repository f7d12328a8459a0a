"""GPT-NeoX, which includes Pythia."""

from nybble_model.architecture.attention import AttentionSpec
from nybble_model.architecture.config import Config
from nybble_model.architecture.family import Family
from nybble_model.architecture.layout import Layout, Names
from nybble_model.architecture.mlp import MlpSpec, read_activation
from nybble_model.architecture.norm import NormSpec
from nybble_model.architecture.rope import ROPE_KEYS, Rope, read_rope
from nybble_model.architecture.sites import Linear
from nybble_model.architecture.spec import LayerSpec, ModelSpec, SublayerSpec
from nybble_model.architecture.splits import HeadSplit

_NAMES = Names(
    prefix="gpt_neox.",
    embedding="gpt_neox.embed_in",
    head="embed_out",
    skippable=("*.attention.bias", "*.attention.masked_bias", "*.rotary_emb.inv_freq"),
)


def _norm(config: Config, module: str) -> NormSpec:
    return NormSpec(module, config.size("hidden_size"), config.number("layer_norm_eps"), center=True)


def _layer(config: Config, name: str, rope: Rope) -> LayerSpec:
    hidden_size = config.size("hidden_size")
    num_heads = config.size("num_attention_heads")
    head_dim = config.size("head_dim", hidden_size // num_heads)
    bias = config.flag("attention_bias")
    fused = Linear(f"{name}.attention.query_key_value", bias, num_row_groups=num_heads)
    attention = AttentionSpec(
        name=f"{name}.attention",
        hidden_size=hidden_size,
        heads=HeadSplit(num_heads=num_heads, num_kv_heads=num_heads, head_dim=head_dim),
        query=fused,
        key=fused,
        value=fused,
        output=Linear(f"{name}.attention.dense", bias),
        score_scale=head_dim**-0.5,
        rotary=rope.rotary(head_dim, may_be_partial=True),
    )
    mlp = MlpSpec(
        hidden_size=hidden_size,
        intermediate_size=config.size("intermediate_size"),
        activation=read_activation(config, "hidden_act"),
        up=Linear(f"{name}.mlp.dense_h_to_4h", bias=True),
        down=Linear(f"{name}.mlp.dense_4h_to_h", bias=True),
    )
    is_parallel = config.flag("use_parallel_residual")
    sublayers = (
        SublayerSpec(attention, _norm(config, f"{name}.input_layernorm")),
        SublayerSpec(mlp, _norm(config, f"{name}.post_attention_layernorm"), parallel=is_parallel),
    )
    return LayerSpec(name, sublayers)


def _build(config: Config) -> Layout:
    rope = read_rope(
        config, rope_theta=config.number("rotary_emb_base"), partial_rotary_factor=config.number("rotary_pct")
    )
    indices = range(config.num_layers("num_hidden_layers"))
    spec = ModelSpec(
        vocab_size=config.size("vocab_size"),
        hidden_size=config.size("hidden_size"),
        max_position_embeddings=rope.context_length,
        layers=tuple(_layer(config, f"gpt_neox.layers.{index}", rope) for index in indices),
        final_norm=_norm(config, "gpt_neox.final_layer_norm"),
        tie_word_embeddings=config.flag("tie_word_embeddings"),
        fragile_keys=True,  # Pythia's queries reach 900: fp16 keys move its log-probabilities by 0.04
    )
    return Layout(spec, _NAMES)


GPT_NEOX = Family(
    build=_build,
    reads={
        **ROPE_KEYS,
        "vocab_size": None,
        "hidden_size": None,
        "intermediate_size": None,
        "num_hidden_layers": None,
        "num_attention_heads": None,
        "head_dim": None,
        "max_position_embeddings": 2048,
        "rotary_emb_base": 10_000.0,
        "rotary_pct": 0.25,
        "attention_bias": True,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-5,
        "use_parallel_residual": True,
        "tie_word_embeddings": False,
    },
    # transformers takes the rotary fraction from rotary_pct, even where partial_rotary_factor stands beside it.
    harmless=("classifier_dropout", "hidden_dropout", "is_decoder", "partial_rotary_factor"),
)
