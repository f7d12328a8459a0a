"""GPT-2."""

from nybble_model.architecture.attention import AttentionSpec
from nybble_model.architecture.config import Config
from nybble_model.architecture.family import Family
from nybble_model.architecture.layout import Layout, Names
from nybble_model.architecture.mlp import MlpSpec, read_activation
from nybble_model.architecture.norm import NormSpec
from nybble_model.architecture.sites import Linear
from nybble_model.architecture.spec import LayerSpec, ModelSpec, SublayerSpec
from nybble_model.architecture.splits import HeadSplit

_NAMES = Names(
    prefix="transformer.",
    embedding="transformer.wte",
    position_embedding="transformer.wpe",
    head="lm_head",
    transposed=True,
    skippable=("*.attn.bias", "*.attn.masked_bias"),
)

# transformers also takes the usual names for these keys, and prefers them.
_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


def _norm(config: Config, module: str) -> NormSpec:
    return NormSpec(module, config.size("n_embd"), config.number("layer_norm_epsilon"), center=True)


def _layer(config: Config, index: int) -> LayerSpec:
    name = f"transformer.h.{index}"
    hidden_size = config.size("n_embd")
    num_heads = config.size("n_head")
    if hidden_size % num_heads:
        config.reject("n_head", f"it must divide n_embd, which is {hidden_size}")
    head_dim = hidden_size // num_heads
    score_scale = head_dim**-0.5 if config.flag("scale_attn_weights") else 1.0
    if config.flag("scale_attn_by_inverse_layer_idx"):
        score_scale /= index + 1
    fused = Linear(f"{name}.attn.c_attn", bias=True)
    attention = AttentionSpec(
        name=f"{name}.attn",
        hidden_size=hidden_size,
        heads=HeadSplit(num_heads=num_heads, num_kv_heads=num_heads, head_dim=head_dim),
        query=fused,
        key=fused,
        value=fused,
        output=Linear(f"{name}.attn.c_proj", bias=True),
        score_scale=score_scale,
        rotary=None,
    )
    mlp = MlpSpec(
        hidden_size=hidden_size,
        intermediate_size=config.size("n_inner", 4 * hidden_size),
        activation=read_activation(config, "activation_function"),
        up=Linear(f"{name}.mlp.c_fc", bias=True),
        down=Linear(f"{name}.mlp.c_proj", bias=True),
    )
    sublayers = (
        SublayerSpec(attention, _norm(config, f"{name}.ln_1")),
        SublayerSpec(mlp, _norm(config, f"{name}.ln_2")),
    )
    return LayerSpec(name, sublayers)


def _build(config: Config) -> Layout:
    aliased = {key: config.fields[alias] for alias, key in _ALIASES.items() if alias in config.fields}
    config = Config({**config.fields, **aliased})
    spec = ModelSpec(
        vocab_size=config.size("vocab_size"),
        hidden_size=config.size("n_embd"),
        max_position_embeddings=config.size("n_positions"),
        layers=tuple(_layer(config, index) for index in range(config.num_layers("n_layer"))),
        final_norm=_norm(config, "transformer.ln_f"),
        tie_word_embeddings=config.flag("tie_word_embeddings"),
    )
    return Layout(spec, _NAMES)


GPT2 = Family(
    build=_build,
    reads={
        **dict.fromkeys(_ALIASES),
        "vocab_size": None,
        "n_embd": None,
        "n_inner": None,
        "n_layer": None,
        "n_head": None,
        "n_positions": 1024,
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
    },
    harmless=(
        "attn_pdrop",
        "classifier_dropout",
        "embd_pdrop",
        "hidden_dropout",
        "reorder_and_upcast_attn",
        "resid_pdrop",
        "summary_activation",
        "summary_first_dropout",
        "summary_last_dropout",
        "summary_proj_to_labels",
        "summary_type",
        "summary_use_proj",
    ),
    requires={"add_cross_attention": False},
)
