"""A family: the keys of config.json that a model type has, and the function that turns them into a layout.

No key that transformers acts on may pass unnoticed, since the model would then answer wrongly without a sign.
A test compares each family's lists with transformers' own classes. Keys that transformers ignores are ignored.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from nybble_model.architecture.config import Config
from nybble_model.architecture.layout import Layout

# Settings of training, of tokenizing, and of how transformers computes the same result.
HARMLESS_EVERYWHERE = (
    "attention_dropout",
    "bos_token_id",
    "eos_token_id",
    "initializer_range",
    "pad_token_id",
    "use_cache",
)

# Keys that change the arithmetic of any model that acts on them, with the value that changes nothing.
REQUIRED_EVERYWHERE: dict[str, object] = {
    "attention_chunk_size": None,
    "configuration_files": [],  # other files that stand in for config.json
    "is_causal": True,
    "is_encoder_decoder": False,
    "kv_sharing_modes": None,
    "partial_rotary_factor": 1,
    "per_layer_config": {},
    "rope_interleaved": False,
}

# For these, null is a value of its own. For any other key it stands for the default.
_NULLABLE = (
    "attn_logit_softcapping",
    "block_ffn_dim_multiplier",
    "final_logit_softcapping",
    "num_key_value_heads",
    "per_layer_config",
    "q_lora_rank",
    "rope_interleave",
    "sliding_window",
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Family:
    """The models of one `model_type`."""

    build: Callable[[Config], Layout]  # sees only the keys in `reads`
    reads: Mapping[str, object]  # each key with transformers' default, or None
    harmless: tuple[str, ...] = ()  # keys that do not change the logits
    requires: Mapping[str, object] = field(default_factory=dict)  # keys of which only this value is implemented
    has_ropes_by_layer_type: bool = False  # whether `rope_parameters` has a set for each
    own_class: str | None = None  # what published files name in auto_map, if transformers has taken that code in

    def layout(self, config: Config) -> Layout:
        """Raises NybbleError, naming the key, for a setting that the family does not implement."""
        for key, value in {**REQUIRED_EVERYWHERE, **self.requires}.items():
            if key not in self.reads and key not in self.harmless:
                config.require(key, value)
        if config.fields.get("is_causal", True) is None:  # transformers takes this null for false
            config.unsupported("is_causal")
        layout = self.build(self.keys_read(config))
        if "sliding_window" not in self.reads:
            _refuse_windows(config, layout.spec.max_position_embeddings, reads_layer_types="layer_types" in self.reads)
        return layout

    def keys_read(self, config: Config) -> Config:
        """The keys that the family reads, with its defaults filled in."""
        fields = {key: default for key, default in self.reads.items() if default is not None}
        for key in self.reads.keys() & config.fields.keys():
            if config.fields[key] is not None or key in _NULLABLE:
                fields[key] = config.fields[key]
        return Config(fields)


def _refuse_windows(config: Config, context: int, *, reads_layer_types: bool) -> None:
    """In a family without windows, transformers' cache drops old keys while its attention mask does not."""
    if config.child("quantization_config").fields.get("quant_method") == "nybble":
        return  # it was measured without a window, as transformers' forward pass has none, and is served so
    if config.size("sliding_window", context, at_most=2**63) < context:
        config.unsupported("sliding_window")
    if not reads_layer_types and set(config.strings("layer_types")) - {"full_attention"}:
        config.unsupported("layer_types")
