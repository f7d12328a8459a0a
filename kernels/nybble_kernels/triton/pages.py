"""Writing and reading the pages of a KV cache inside a kernel."""

# Layout: [num_blocks, kv_heads, PAGE, D], keys and values alike. In int8 each page ends in PAGE fp32 scales.
# A page's number counts the heads too: block * kv_heads + head. D is padded in registers to a power of two.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

import triton
import triton.language as tl

from nybble_kernels.batch import KV_BLOCK
from nybble_kernels.triton import overlap
from nybble_kernels.triton.numerics import narrow

PAGE = tl.constexpr(KV_BLOCK)


@triton.jit
def _locate(pages_ptr, page, offset, D: tl.constexpr):
    """Where a position's vector starts, and where its scale lies if the pages are int8."""
    page_ptr = pages_ptr + page * (PAGE * (D + 4 if pages_ptr.dtype.element_ty.is_int8() else D))
    return page_ptr + offset * D, (page_ptr + PAGE * D).to(tl.pointer_type(tl.float32)) + offset


@triton.jit
def store_vector(pages_ptr, page, offset, x, D: tl.constexpr):
    """Writes one head's key or value to its slot, rounded if the pages are int8. x is zero from D on."""
    d = tl.arange(0, x.shape[0])
    vector_ptr, scale_ptr = _locate(pages_ptr, page, offset, D)
    if pages_ptr.dtype.element_ty.is_int8():
        x = x.to(tl.float32)
        # Compared as integers, among which NaN is the largest and so reaches the output.
        largest = tl.max(tl.maximum(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0x0DA24260), 0)  # at least 1e-30
        largest = largest.to(tl.float32, bitcast=True)
        tl.store(scale_ptr, tl.div_rn(largest, 127.0))
        # Adding 1.5 * 2^23 rounds a float to an integer, which then stands in the low bits of the sum.
        x = (x * tl.div_rn(127.0, largest) + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
    tl.store(vector_ptr + d, x, d < D)


@triton.jit
def load_vectors(pages_ptr, page, offset, live, DTYPE: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr):
    """A tile of cached keys or values, [len(page), BLOCK_D] DTYPE, with zeros where not `live`."""
    d = tl.arange(0, BLOCK_D)[None, :]
    vector_ptr, scale_ptr = _locate(pages_ptr, page, offset, D)
    x = tl.load(vector_ptr[:, None] + d, live[:, None] & (d < D), other=0.0)
    if pages_ptr.dtype.element_ty.is_int8():
        x = narrow(x.to(tl.float32) * tl.load(scale_ptr, live, other=0.0)[:, None], DTYPE)
    return x


@triton.jit
def prefetch_pages(pages_ptr, page, live, D: tl.constexpr):
    """Asks for the vectors of the `live` pages to be brought into the L2 cache."""
    vectors_ptr, _ = _locate(pages_ptr, page, 0, D)
    overlap.prefetch(vectors_ptr, PAGE * D, live)
