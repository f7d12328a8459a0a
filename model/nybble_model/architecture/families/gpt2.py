"""GPT-2."""

from nybble_model.architecture.config import Config
from nybble_model.architecture.layout import Layout, Names
from nybble_model.architecture.spec import ModelSpec

NAMES = Names(
    prefix="transformer.",
    embedding="transformer.wte",
    position_embedding="transformer.wpe",
    final_norm="transformer.ln_f",
    head="lm_head",
    block="transformer.h.{}",
    attention_norm="ln_1",
    mlp_norm="ln_2",
    linears={"qkv": ("attn.c_attn",), "out": ("attn.c_proj",), "up": ("mlp.c_fc",), "down": ("mlp.c_proj",)},
    transposed=True,
    skippable=("*.attn.bias", "*.attn.masked_bias"),
)


def gpt2(config: Config) -> Layout:
    config.require("add_cross_attention", False)
    hidden_size, num_heads, num_layers = config.size("n_embd"), config.size("n_head"), config.num_layers("n_layer")
    head_dim = config.size("head_dim", hidden_size // num_heads)
    scale = head_dim**-0.5 if config.flag("scale_attn_weights", True) else 1.0
    by_layer = config.flag("scale_attn_by_inverse_layer_idx", False)
    spec = ModelSpec(
        vocab_size=config.size("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=config.size("n_inner", 4 * hidden_size),
        num_attention_heads=num_heads,
        num_key_value_heads=num_heads,
        head_dim=head_dim,
        max_position_embeddings=config.size("n_positions", 1024),
        sliding_windows=(None,) * num_layers,
        attention_scales=tuple(scale / (layer + 1 if by_layer else 1) for layer in range(num_layers)),
        rotary=None,
        activation=config.activation("activation_function", "gelu_new"),
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        tie_word_embeddings=config.flag("tie_word_embeddings", True),
        layer_norm=True,
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
    )
    return Layout(spec, NAMES)
