"""Latent attention: the write to its cache, and then the kernels of attention.py."""

# Reference: reference/attention.py. To those kernels it is attention with one KV head, whose values are also the
# first part of its keys. So a tile of latents is read once, for the scores and for the result.
#
# Layout: latent [M, L] and k_rope [M, R], with any row stride; the cache as in pages.py.
# Work of the write: one program owns a token. A padding token has slot -1.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor

from nybble_kernels.oplist import ops
from nybble_kernels.triton import overlap
from nybble_kernels.triton.attention import paged_attention
from nybble_kernels.triton.pages import PAGE, store_vector


@triton.jit
def _copy_vector(x_ptr, pages_ptr, slot, D: tl.constexpr, BLOCK_D: tl.constexpr):
    d = tl.arange(0, BLOCK_D)
    store_vector(pages_ptr, slot // PAGE, slot % PAGE, tl.load(x_ptr + d, d < D, other=0.0), D)


@triton.jit(do_not_specialize_on_alignment=["slots_ptr"])
def _write_latents(
    latent_ptr, rope_ptr, slots_ptr, keys_ptr, values_ptr, stride_latent, stride_rope,
    L: tl.constexpr, R: tl.constexpr, BLOCK_L: tl.constexpr, BLOCK_R: tl.constexpr,
):  # fmt: skip
    overlap.wait_for_inputs()
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots_ptr + token).to(tl.int64)
    if slot >= 0:
        _copy_vector(rope_ptr + token * stride_rope, keys_ptr, slot, R, BLOCK_R)
        _copy_vector(latent_ptr + token * stride_latent, values_ptr, slot, L, BLOCK_L)


def latent_attention(op: ops.LatentAttention) -> Tensor:
    """The result of an op whose arguments are real, with adjacent columns."""
    (num_tokens, L), R = op.latent.shape, op.k_rope.shape[1]
    if num_tokens > 0:
        # An int8 cache must round its product and its sum apart, as the reference does.
        options = overlap.launch_options() | {"enable_fp_fusion": False}
        _write_latents[(num_tokens,)](
            op.latent, op.k_rope, op.batch.page_tables[op.group].slots, op.cache.keys, op.cache.values,
            op.latent.stride(0), op.k_rope.stride(0),
            L=L, R=R, BLOCK_L=triton.next_power_of_2(L), BLOCK_R=triton.next_power_of_2(R), num_warps=2, **options,
        )  # fmt: skip
    over_cache = ops.Attention(op.q_latent, None, None, op.cache, op.batch, op.group, op.scale, None, out=op.out)
    return paged_attention(op.q_latent, over_cache, None, q_rope=op.q_rope)
