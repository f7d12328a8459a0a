"""Paged attention, one sequence at a time.

Pages are [block, KV head, KV_BLOCK, head_dim]. In int8 the last two axes are one, which ends in KV_BLOCK fp32 scales.
"""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from nybble_kernels.backend import KVCache, page_size
from nybble_kernels.batch import KV_BLOCK, Batch
from nybble_kernels.packing import ceil_div


def new_kv_cache(
    num_blocks: int, num_kv_heads: int, head_dim: int, dtype: torch.dtype, device: torch.device
) -> KVCache:
    """Unwritten pages in the layout above."""
    page_shape = (page_size(head_dim, dtype),) if dtype == torch.int8 else (KV_BLOCK, head_dim)
    shape = (num_blocks, num_kv_heads, *page_shape)
    keys = torch.empty(shape, dtype=dtype, device=device)
    values = torch.empty(shape, dtype=dtype, device=device)
    return KVCache(keys=keys, values=values, head_dim=head_dim)


def split_pages(pages: Tensor, head_dim: int) -> tuple[Tensor, Tensor]:
    """Views of int8 pages: [block, KV head, KV_BLOCK, head_dim] integers and [block, KV head, KV_BLOCK, 1] scales."""
    integers, scales = pages.tensor_split([KV_BLOCK * head_dim], dim=2)
    return integers.unflatten(2, (KV_BLOCK, head_dim)), scales.view(torch.float32)[..., None]


def write_pages(pages: Tensor, slots: Tensor, x: Tensor) -> None:
    """Store keys or values, [num_tokens, KV heads, head_dim], in their slots."""
    places = slots.long() // KV_BLOCK, slice(None), slots.long() % KV_BLOCK
    if pages.dtype == torch.int8:
        pages, scales = split_pages(pages, x.shape[2])
        largest = x.float().abs().amax(2, keepdim=True).clamp_min(1e-30)
        scales[places] = largest / 127
        gain = torch.full_like(largest, 127) / largest  # a true division, as in the kernels
        x = (x.float() * gain).round()
    pages[places] = x.to(pages.dtype)


def read_pages(pages: Tensor, head_dim: int) -> Tensor:
    """The contents of pages, as [block, KV head, KV_BLOCK, head_dim] fp32."""
    if pages.dtype != torch.int8:
        return pages.float()
    integers, scales = split_pages(pages, head_dim)
    return integers * scales


def _read_positions(pages: Tensor, block_table: Tensor, span: range, head_dim: int) -> Tensor:
    """[1, KV heads, len(span), head_dim] fp32: one sequence's keys or values. No other page is read."""
    blocks = block_table[span.start // KV_BLOCK : ceil_div(span.stop, KV_BLOCK)].long()
    by_head = read_pages(pages[blocks], head_dim).transpose(0, 1).flatten(1, 2)
    skipped = span.start % KV_BLOCK
    return by_head[None, :, skipped : skipped + len(span)]


def paged_attention(
    q: Tensor, k: Tensor, v: Tensor, cache: KVCache, batch: Batch, *, group: int, scale: float, window: int | None
) -> Tensor:
    """`Backend.attention`, with an fp32 result."""
    page_table = batch.page_tables[group]
    q, k, v = (x.unflatten(1, (-1, cache.head_dim)) for x in (q, k, v))  # [num_tokens, heads, head_dim]
    write_pages(cache.keys, page_table.slots, k)
    write_pages(cache.values, page_table.slots, v)

    outputs = []
    for block_table, (start, end) in zip(page_table.block_tables, pairwise(batch.seq_starts.tolist()), strict=True):
        positions = batch.positions[start:end]
        length = int(positions[-1]) + 1
        reach = window or length
        span = range(max(0, int(positions[0]) + 1 - reach), length)  # what any of the new tokens can see
        keys = _read_positions(cache.keys, block_table, span, cache.head_dim)
        values = _read_positions(cache.values, block_table, span, cache.head_dim)
        age = positions[:, None] - torch.arange(span.start, span.stop, device=q.device)
        visible = (age >= 0) & (age < reach)
        queries = q[start:end].transpose(0, 1)[None].float()
        out = scaled_dot_product_attention(queries, keys, values, visible, scale=scale, enable_gqa=True)
        outputs.append(out[0].transpose(0, 1).flatten(1))
    return torch.cat(outputs)
