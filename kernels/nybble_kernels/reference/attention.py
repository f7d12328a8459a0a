"""Paged attention, one sequence at a time.

Pages are [block, KV head, KV_BLOCK, head_dim]. In int8 the last two axes are one, which ends in KV_BLOCK fp32 scales.
"""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from nybble_kernels.backend import KVCache, page_size
from nybble_kernels.batch import KV_BLOCK, Batch, PageTable
from nybble_kernels.packing import ceil_div, row_chunks

_CHUNK_SCORES = 1 << 22  # made at a time, which bounds the scratch memory of a long prompt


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


def write_cache(cache: KVCache, slots: Tensor, k: Tensor, v: Tensor) -> None:
    """Store keys and values, each [num_tokens, KV heads * head_dim], in their slots."""
    write_pages(cache.keys, slots, torch.unflatten(k, 1, (-1, cache.head_dim)))
    write_pages(cache.values, slots, torch.unflatten(v, 1, (-1, cache.head_dim)))


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor,
    *,
    scale: float,
    sinks: Tensor | None = None,
    soft_cap: float | None = None,
) -> Tensor:
    """Attention on [sequences, heads, positions, head_dim] tensors, under a [queries, keys] mask."""
    if sinks is None and soft_cap is None:
        return scaled_dot_product_attention(queries, keys, values, visible, scale=scale, enable_gqa=True)

    def attend_chunk(rows: slice) -> Tensor:
        grouped = torch.unflatten(queries[:, :, rows], 1, (keys.shape[1], -1))  # by KV head
        scores = torch.einsum("skgqd,skpd->skgqp", grouped, keys) * scale
        if soft_cap is not None:
            scores = soft_cap * torch.tanh(scores / soft_cap)
        scores = scores.masked_fill(~visible[rows], -torch.inf)
        if sinks is not None:
            sink_scores = sinks.view(keys.shape[1], -1, 1, 1).expand(*scores.shape[:-1], 1)
            scores = torch.cat([scores, sink_scores], dim=-1)
        weights = scores.softmax(-1)[..., : keys.shape[2]]
        return torch.einsum("skgqp,skpd->skgqd", weights, values).flatten(1, 2)

    # torch's fused attention has neither option, so the scores are made here, for a chunk of queries at a time.
    # A gradient makes them again.
    num_seqs, num_heads, num_queries, _ = queries.shape
    chunks = row_chunks((num_queries, num_seqs * num_heads * keys.shape[2]), _CHUNK_SCORES)
    if torch.is_grad_enabled() and any(x.requires_grad for x in (queries, keys, values)):
        return torch.cat([checkpoint(attend_chunk, rows, use_reentrant=False) for rows in chunks], dim=2)
    return torch.cat([attend_chunk(rows) for rows in chunks], dim=2)


def paged_attention(
    q: Tensor,
    cache: KVCache,
    batch: Batch,
    page_table: PageTable,
    *,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
    soft_cap: float | None,
) -> Tensor:
    """`Backend.attention` over a cache that holds this step's keys and values, with an fp32 result."""
    q = torch.unflatten(q, 1, (-1, cache.head_dim))  # [num_tokens, heads, head_dim]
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
        out = attend(queries, keys, values, visible, scale=scale, sinks=sinks, soft_cap=soft_cap)
        outputs.append(out[0].transpose(0, 1).flatten(1))
    return torch.cat(outputs)


def latent_attention(
    q_latent: Tensor,
    q_rope: Tensor,
    latent: Tensor,
    k_rope: Tensor,
    cache: KVCache,
    batch: Batch,
    page_table: PageTable,
    *,
    scale: float,
) -> Tensor:
    """`Backend.latent_attention`, with an fp32 result."""
    latent_dim, rope_dim = latent.shape[1], k_rope.shape[1]
    write_pages(cache.keys, page_table.slots, k_rope[:, None])
    write_pages(cache.values, page_table.slots, latent[:, None])
    halves = torch.unflatten(q_latent, 1, (-1, latent_dim)), torch.unflatten(q_rope, 1, (-1, rope_dim))
    q = torch.cat(halves, dim=2).float()  # [num_tokens, heads, latent_dim + rope_dim]
    outputs = []
    for block_table, (start, end) in zip(page_table.block_tables, pairwise(batch.seq_starts.tolist()), strict=True):
        positions = batch.positions[start:end]
        span = range(int(positions[-1]) + 1)
        latents = _read_positions(cache.values, block_table, span, latent_dim)
        keys = torch.cat([latents, _read_positions(cache.keys, block_table, span, rope_dim)], dim=3)
        visible = positions[:, None] >= torch.arange(len(span), device=q.device)
        # The keys stand in as values too, since torch's fused attention needs both of one width.
        out = attend(q[start:end].transpose(0, 1)[None], keys, keys, visible, scale=scale)
        outputs.append(out[0, :, :, :latent_dim].transpose(0, 1).flatten(1))
    return torch.cat(outputs)
