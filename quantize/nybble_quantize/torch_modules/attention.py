"""An equal of nn.MultiheadAttention whose projections are nn.Linear layers, which can therefore be swapped."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class UnfusedAttention(nn.Module):
    """Multi-head attention with separate q, k, v and output projections, and the parameters of `source`."""

    # torch's transformer layers read these to choose a fused path, which would need dense weights.
    _qkv_same_embed_dim = False
    in_proj_weight = in_proj_bias = None

    def __init__(self, source: nn.MultiheadAttention) -> None:
        super().__init__()
        self.embed_dim, self.num_heads, self.head_dim = source.embed_dim, source.num_heads, source.head_dim
        self.batch_first, self.dropout, self.add_zero_attn = source.batch_first, source.dropout, source.add_zero_attn
        self.bias_k, self.bias_v = source.bias_k, source.bias_v
        separate_weights = (source.q_proj_weight, source.k_proj_weight, source.v_proj_weight)
        weights = separate_weights if source.in_proj_weight is None else source.in_proj_weight.chunk(3)
        biases = (None, None, None) if source.in_proj_bias is None else source.in_proj_bias.chunk(3)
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
        """Takes and returns what nn.MultiheadAttention does."""
        if is_causal and attn_mask is None:
            raise ValueError("is_causal only describes attn_mask, which must be given too.")
        q = self._batch_first(self.q_proj(query))  # [batch, length, embed_dim]
        k = self._batch_first(self.k_proj(key))
        v = self._batch_first(self.v_proj(value))
        mask = self._merge_masks(attn_mask, key_padding_mask, q)
        if self.bias_k is not None and self.bias_v is not None:
            k, v, mask = _append_position(k, v, mask, self.bias_k, self.bias_v)
        if self.add_zero_attn:
            k, v, mask = _append_position(k, v, mask, k.new_zeros(1), v.new_zeros(1))

        q, k, v = self._split_heads(q), self._split_heads(k), self._split_heads(v)
        dropout = self.dropout if self.training else 0.0
        weights = None
        if need_weights:
            scores = q @ k.transpose(2, 3) * self.head_dim**-0.5
            if mask is not None:
                scores = scores + mask
            weights = F.dropout(scores.softmax(-1), dropout)
            heads = weights @ v
            if average_attn_weights:
                weights = weights.mean(1)
        else:
            heads = F.scaled_dot_product_attention(q, k, v, mask, dropout)
        output = self.out_proj(heads.transpose(1, 2).flatten(2))

        if query.dim() == 2:  # it had no batch axis
            return output[0], None if weights is None else weights[0]
        if not self.batch_first:
            output = output.transpose(0, 1)
        return output, weights

    def _batch_first(self, x: Tensor) -> Tensor:
        if x.dim() == 2:
            return x[None]
        return x if self.batch_first else x.transpose(0, 1)

    def _split_heads(self, x: Tensor) -> Tensor:
        """[batch, length, embed_dim] -> [batch, num_heads, length, head_dim]."""
        return torch.unflatten(x, 2, (self.num_heads, -1)).transpose(1, 2)

    def _merge_masks(self, attn_mask: Tensor | None, key_padding_mask: Tensor | None, q: Tensor) -> Tensor | None:
        """One mask to add to the scores, which broadcasts to [batch, num_heads, queries, keys]."""
        mask = None
        if attn_mask is not None:
            mask = _additive(attn_mask, q)
            if mask.dim() == 3:
                mask = torch.unflatten(mask, 0, (-1, self.num_heads))
        if key_padding_mask is None:
            return mask
        padding = _additive(key_padding_mask, q).view(len(q), 1, 1, -1)
        return padding if mask is None else padding + mask


def plain_linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    """An nn.Linear that shares this [N, K] weight, and has a copy of this bias."""
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=bias is not None, device="meta")
    layer.weight = nn.Parameter(weight.detach(), weight.requires_grad)
    if bias is not None:
        layer.bias = nn.Parameter(bias.detach().clone(), bias.requires_grad)
    return layer


def _append_position(
    k: Tensor, v: Tensor, mask: Tensor | None, extra_key: Tensor, extra_value: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Give every sequence one more key and value, which no mask hides."""
    k = torch.cat([k, extra_key.expand_as(k[:, :1])], dim=1)
    v = torch.cat([v, extra_value.expand_as(v[:, :1])], dim=1)
    return k, v, None if mask is None else F.pad(mask, (0, 1))


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    """A mask as numbers to add to the scores. In a boolean one, True means hidden."""
    if mask.dtype == torch.bool:
        return like.new_zeros(mask.shape).masked_fill(mask, -torch.inf)
    return mask.to(like.dtype)
