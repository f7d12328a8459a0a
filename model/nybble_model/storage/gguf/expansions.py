"""Puts latent attention's kv_b_proj together again, which llama.cpp's converter cuts in two.

    attn_k_b  [heads, latent, key channels]    transposed, so its blocks run along what are rows of ours
    attn_v_b  [heads, value channels, latent]

Latent attention holds this matrix dense in any case, so both are expanded.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from nybble_model.architecture.latent_attention import LatentAttentionSpec
from nybble_model.storage.gguf.places import Place
from nybble_model.storage.tensor_store import StoredTensor


def half_places(layer: int, attention: LatentAttentionSpec) -> tuple[Place, Place]:
    """The places of the keys' half and of the values'."""
    num_heads = attention.num_heads
    keys_shape = num_heads * attention.latent_dim, attention.nope_dim
    values_shape = num_heads * attention.value_dim, attention.latent_dim
    keys = Place(name=f"blk.{layer}.attn_k_b.weight", shape=keys_shape, num_experts=num_heads)
    return keys, Place(name=f"blk.{layer}.attn_v_b.weight", shape=values_shape, num_experts=num_heads)


@dataclass(frozen=True, slots=True, kw_only=True)
class JoinedExpansion(StoredTensor):
    """kv_b_proj's weight, [heads * (key channels + value channels), latent]."""

    num_heads: int
    read_halves: Callable[[], list[Tensor]]  # gives both as matrices, in the shapes of their places

    def read(self, *index: slice) -> Tensor:
        assert isinstance(self.dtype, torch.dtype)
        keys, values = (torch.unflatten(half, 0, (self.num_heads, -1)).to(self.dtype) for half in self.read_halves())
        return torch.cat([keys.mT, values], dim=1).flatten(0, 1)[index].contiguous()
