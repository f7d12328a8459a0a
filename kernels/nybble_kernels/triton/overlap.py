"""Lets a kernel start while the one before it runs: programmatic dependent launch, on sm_90 and later."""

# A decode step alternates between matmuls, which are bound by memory, and short kernels that
# leave it idle. Launched early, a kernel has its programs in place when its inputs are ready, and a matmul
# spends the wait fetching its weights into the L2 cache.
#
#   norm     ... wait | work |
#   matmul            | prefetch, wait | work        |
#   activate                           | wait        | work |
#
# The rule: every program of every kernel calls `wait_for_inputs`. Before that it writes nothing, and reads nothing
# that the kernel just before it may write. It releases the next kernel only after its own wait, so at most two
# kernels run at once, and all earlier ones have finished. The exception is a matmul that joins another: the inputs
# of both were ready when the first stopped waiting, so it waits only at its end. On other cards all this does nothing.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

from functools import cache

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from nybble_kernels.triton.numerics import INTERPRETED

_MAX_THREADS = tl.constexpr(512)  # of any program
_PREFETCH = tl.constexpr(
    "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }"
)


def launch_options() -> dict[str, bool]:
    """The options that every kernel is launched with."""
    options = {"enable_fp_fusion": True}
    if not INTERPRETED and _can_overlap(triton.runtime.driver.active.get_current_device()):
        options["launch_pdl"] = True
    return options


@cache
def _can_overlap(current_device: int) -> bool:
    return bool(cuda_capability_geq(9, 0))


@triton.jit
def wait_for_inputs():
    """Waits until the kernel before this one has finished, and then lets the next one start."""
    if not INTERPRETED and cuda_capability_geq(9, 0):
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def release_next():
    """Lets the next kernel start, without waiting."""
    if not INTERPRETED and cuda_capability_geq(9, 0):
        gdc_launch_dependents()


@triton.jit
def prefetch(starts_ptr, length, live):
    """Asks for `length` elements from each `live` address to be brought into the L2 cache.

    With fewer addresses than the program has threads, several threads would ask for the same.
    """
    if not INTERPRETED and cuda_capability_geq(9, 0):
        num_bytes = length * (starts_ptr.dtype.element_ty.primitive_bitwidth // 8)
        # The instruction takes whole units of 16 bytes.
        addresses = starts_ptr.to(tl.int64) & -16
        sizes = tl.where(live, num_bytes & -16, 0)
        tl.inline_asm_elementwise(_PREFETCH, "=r,l,r", [addresses, sizes], tl.int32, False, 1)


@triton.jit
def prefetch_vector(vector_ptr, length):
    """`prefetch` for one run of memory."""
    lane = tl.arange(0, _MAX_THREADS)
    prefetch(vector_ptr + lane, length, lane == 0)
