"""Paged attention, one sequence at a time. Pages are [block, KV head, KV_BLOCK, head_dim]."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from nybble_kernels.backend import KVCache
from nybble_kernels.batch import KV_BLOCK, Batch
from nybble_kernels.packing import ceil_div


def paged_attention(
    q: Tensor, k: Tensor, v: Tensor, cache: KVCache, batch: Batch, *, scale: float, window: int | None
) -> Tensor:
    q, k, v = (x.unflatten(1, (-1, cache.head_dim)) for x in (q, k, v))  # [num_tokens, heads, head_dim]
    slots = batch.slots.long()
    for pages, new in ((cache.keys, k), (cache.values, v)):
        pages[slots // KV_BLOCK, :, slots % KV_BLOCK] = new.to(pages.dtype)

    outputs = []
    for table, (start, end) in zip(batch.block_tables, pairwise(batch.seq_starts.tolist()), strict=True):
        positions = batch.positions[start:end]
        length = int(positions[-1]) + 1
        blocks = table[: ceil_div(length, KV_BLOCK)].long()
        keys, values = (
            pages[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length].float()  # [1, KV heads, length, head_dim]
            for pages in (cache.keys, cache.values)
        )
        age = positions[:, None] - torch.arange(length, device=q.device)
        visible = (age >= 0) & (age < (window or length))
        queries = q[start:end].transpose(0, 1)[None].float()
        out = scaled_dot_product_attention(queries, keys, values, visible, scale=scale, enable_gqa=True)
        outputs.append(out[0].transpose(0, 1).flatten(1))
    return torch.cat(outputs)
