"""Writes a step's keys and values to the cache, and can rotate its queries and keys in the same pass."""

# Layout: q [M, kv_heads * GROUP * D], k and v [M, kv_heads * D], each with any row stride or in splits;
# angles [M, 2F] fp32; the cache as in pages.py.
# Work: one program owns a token's KV head and the query heads that read it. A padding token has slot -1.
# A layer that shares another's cache has no k and v, and only its queries pass through.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble_kernels.backend import KVCache
from nybble_kernels.triton import overlap, splits
from nybble_kernels.triton.pages import PAGE, store_vector
from nybble_kernels.triton.rotary import load_rotated


@triton.jit(do_not_specialize_on_alignment=["slots_ptr"])
def _write_cache(
    q_ptr, k_ptr, v_ptr, angles_ptr, slots_ptr, queries_ptr, keys_ptr, values_ptr,
    stride_q, split_q, stride_k, split_k, stride_v, split_v,
    Q_SPLITS: tl.constexpr, K_SPLITS: tl.constexpr, V_SPLITS: tl.constexpr,
    GROUP: tl.constexpr, D: tl.constexpr, F: tl.constexpr, BLOCK_GROUP: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    DTYPE: tl.constexpr = queries_ptr.dtype.element_ty
    overlap.wait_for_inputs()
    token, kv_head, kv_heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    slot = tl.load(slots_ptr + token).to(tl.int64)
    d = tl.arange(0, BLOCK_D)
    if k_ptr is not None:
        k_ptr += token * stride_k + kv_head * D
        k = load_rotated(k_ptr, angles_ptr, token, d, d < D, split_k, K_SPLITS, F, DTYPE)
        v = load_rotated(v_ptr + token * stride_v + kv_head * D, None, token, d, d < D, split_v, V_SPLITS, F, DTYPE)
    if q_ptr is not None:
        member = tl.arange(0, BLOCK_GROUP)[:, None]
        start = (kv_head * GROUP + member) * D
        live = (member < GROUP) & (d < D)[None, :]
        q_ptr += token * stride_q
        q = load_rotated(q_ptr + start, angles_ptr, token, d[None, :], live, split_q, Q_SPLITS, F, DTYPE)
        tl.store(queries_ptr + token * kv_heads * GROUP * D + start + d[None, :], q, live)

    if k_ptr is not None and slot >= 0:
        page = slot // PAGE * kv_heads + kv_head
        store_vector(keys_ptr, page, slot % PAGE, k, D)
        store_vector(values_ptr, page, slot % PAGE, v, D)


def write_cache(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    angles: Tensor | None,
    cache: KVCache,
    slots: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    """Store any k and v, and return the queries as plain activations. With contiguous angles, q and k are rotated."""
    is_ready = angles is None and splits.count(q) == 1
    queries = q if is_ready else torch.empty(q.shape[:2], dtype=dtype, device=q.device)
    if len(q) == 0:
        return queries
    group = q.shape[1] // (cache.num_kv_heads * cache.head_dim)
    block_group, block_d = triton.next_power_of_2(group), triton.next_power_of_2(cache.head_dim)
    # An int8 cache must round its product and its sum apart, as the reference does.
    options = overlap.launch_options() | {"enable_fp_fusion": False}
    _write_cache[len(q), cache.num_kv_heads](
        None if is_ready else q, k, v, angles, slots, queries, cache.keys, cache.values,
        *splits.strides(q), *splits.strides(k), *splits.strides(v),
        Q_SPLITS=splits.count(q), K_SPLITS=splits.count(k), V_SPLITS=splits.count(v),
        GROUP=group, D=cache.head_dim, F=0 if angles is None else angles.shape[1] // 2,
        BLOCK_GROUP=block_group, BLOCK_D=block_d, num_warps=min(8, max(1, block_group * block_d // 256)), **options,
    )  # fmt: skip
    return queries
