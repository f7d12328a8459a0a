"""The shape and arithmetic of a decoder, free of any family's spelling."""

from dataclasses import dataclass
from typing import Literal

from nybble_model.errors import NybbleError


@dataclass(frozen=True, slots=True, kw_only=True)
class Rotary:
    frequencies: tuple[float, ...]  # radians per position, for each rotated pair of channels
    gain: float = 1.0  # multiplies queries and keys alike


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    sliding_windows: tuple[int | None, ...]  # one for each layer; None sees the whole context
    attention_scales: tuple[float, ...]  # one for each layer
    rotary: Rotary | None  # None means learned positions
    activation: Literal["silu", "gelu", "gelu_tanh", "relu"]
    norm_eps: float
    tie_word_embeddings: bool
    layer_norm: bool = False  # LayerNorm with a bias; otherwise RMSNorm
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    parallel_residual: bool = False
    fragile_keys: bool = False  # attention scores hang on differences between keys that 16 bits round away

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.num_key_value_heads:
            raise NybbleError(
                f"config.json has {self.num_attention_heads} attention heads, which "
                f"{self.num_key_value_heads} key-value heads cannot share evenly.",
                "Restore the model's original config.json.",
            )

    @property
    def num_layers(self) -> int:
        return len(self.sliding_windows)
