"""GPT-NeoX, which includes Pythia."""

from nybble_model.architecture.config import Config
from nybble_model.architecture.layout import Layout, Names
from nybble_model.architecture.rope import context_length, read_rotary
from nybble_model.architecture.spec import ModelSpec

NAMES = Names(
    prefix="gpt_neox.",
    embedding="gpt_neox.embed_in",
    final_norm="gpt_neox.final_layer_norm",
    head="embed_out",
    block="gpt_neox.layers.{}",
    attention_norm="input_layernorm",
    mlp_norm="post_attention_layernorm",
    linears={
        "qkv": ("attention.query_key_value",),
        "out": ("attention.dense",),
        "up": ("mlp.dense_h_to_4h",),
        "down": ("mlp.dense_4h_to_h",),
    },
    qkv_per_head=True,
    skippable=("*.attention.bias", "*.attention.masked_bias", "*.rotary_emb.inv_freq"),
)


def gpt_neox(config: Config) -> Layout:
    num_heads, num_layers = config.size("num_attention_heads"), config.num_layers("num_hidden_layers")
    head_dim = config.size("head_dim", config.size("hidden_size") // num_heads)
    theta, fraction = config.number("rotary_emb_base", 10_000.0), config.number("rotary_pct", 0.25)
    bias = config.flag("attention_bias", True)
    spec = ModelSpec(
        vocab_size=config.size("vocab_size"),
        hidden_size=config.size("hidden_size"),
        intermediate_size=config.size("intermediate_size"),
        num_attention_heads=num_heads,
        num_key_value_heads=num_heads,
        head_dim=head_dim,
        max_position_embeddings=context_length(config, 2048),
        sliding_windows=(None,) * num_layers,
        attention_scales=(head_dim**-0.5,) * num_layers,
        rotary=read_rotary(config, head_dim, theta=theta, fraction=fraction),
        activation=config.activation("hidden_act", "gelu"),
        norm_eps=config.number("layer_norm_eps", 1e-5),
        tie_word_embeddings=config.flag("tie_word_embeddings", False),
        layer_norm=True,
        qkv_bias=bias,
        out_bias=bias,
        mlp_bias=True,
        fragile_keys=True,  # Pythia's queries reach 900: fp16 keys move its log-probabilities by 0.04
        parallel_residual=config.flag("use_parallel_residual", True),
    )
    return Layout(spec, NAMES)
