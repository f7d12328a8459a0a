"""nn.MultiheadAttention, with projections that are layers and can therefore be swapped."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class UnfusedAttention(nn.Module):
    # torch's transformer layers read these to choose a fused path, which would need dense weights.
    _qkv_same_embed_dim = False
    in_proj_weight = in_proj_bias = None

    def __init__(self, source: nn.MultiheadAttention) -> None:
        super().__init__()
        self.embed_dim, self.num_heads, self.head_dim = source.embed_dim, source.num_heads, source.head_dim
        self.batch_first, self.dropout, self.add_zero_attn = source.batch_first, source.dropout, source.add_zero_attn
        self.bias_k, self.bias_v = source.bias_k, source.bias_v
        separate = (source.q_proj_weight, source.k_proj_weight, source.v_proj_weight)
        weights = separate if source.in_proj_weight is None else source.in_proj_weight.chunk(3)
        biases = [None] * 3 if source.in_proj_bias is None else source.in_proj_bias.chunk(3)
        self.q_proj, self.k_proj, self.v_proj = map(plain_linear, weights, biases)
        self.out_proj = plain_linear(source.out_proj.weight, source.out_proj.bias)
        self.train(source.training)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if is_causal and attn_mask is None:
            raise ValueError("is_causal only describes attn_mask, which must be given too.")
        batched = query.dim() == 3
        q, k, v = (  # [batch, length, embed_dim]
            (x if self.batch_first else x.transpose(0, 1)) if batched else x[None]
            for x in (self.q_proj(query), self.k_proj(key), self.v_proj(value))
        )
        mask = None if attn_mask is None else _additive(attn_mask, q)
        if mask is not None and mask.dim() == 3:
            mask = mask.unflatten(0, (-1, self.num_heads))
        if key_padding_mask is not None:
            mask = _additive(key_padding_mask, q).view(len(q), 1, 1, -1) + (0 if mask is None else mask)
        extras = [] if self.bias_k is None or self.bias_v is None else [(self.bias_k, self.bias_v)]
        for pair in extras + [(q.new_zeros(1), q.new_zeros(1))] * self.add_zero_attn:
            k, v = (torch.cat([x, more.expand_as(x[:, :1])], dim=1) for x, more in zip((k, v), pair, strict=True))
            mask = None if mask is None else F.pad(mask, (0, 1))

        q, k, v = (x.unflatten(2, (self.num_heads, -1)).transpose(1, 2) for x in (q, k, v))
        dropout, weights = self.dropout * self.training, None
        if need_weights:
            scores = q @ k.transpose(2, 3) * self.head_dim**-0.5
            weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
            heads = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
        else:
            heads = F.scaled_dot_product_attention(q, k, v, mask, dropout)
        out = self.out_proj(heads.transpose(1, 2).flatten(2))
        if not batched:
            return out[0], None if weights is None else weights[0]
        return out if self.batch_first else out.transpose(0, 1), weights


def plain_linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=bias is not None, device="meta")
    layer.weight = nn.Parameter(weight.detach(), weight.requires_grad)
    if bias is not None:
        layer.bias = nn.Parameter(bias.detach().clone(), bias.requires_grad)
    return layer


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    """True means hidden."""
    return like.new_zeros(mask.shape).masked_fill(mask, -torch.inf) if mask.dtype == torch.bool else mask.to(like.dtype)
