"""Times nybble's 4-bit matmuls beside torch's dense and 4-bit ones."""

from argparse import ArgumentTypeError
from collections.abc import Callable
from functools import partial
from typing import Any

import harness
import torch
from torch import Tensor
from torch.nn.functional import linear

from nybble_kernels.backend import Backend
from nybble_kernels.doctor.checks import scaled_error, tolerance
from nybble_kernels.doctor.inputs import randn, random_affine, random_codebook
from nybble_kernels.doctor.shapes import GROUP_SIZE, LINEARS
from nybble_kernels.doctor.timing import num_copies, time_calls, time_ops
from nybble_kernels.reference.backend import ReferenceBackend
from nybble_kernels.weights import AffineWeight, Weight

TARGET_SHAPE, TARGET_MAX_TOKENS = (8192, 8192), 16
TARGET = "H100 targets: affine 2.2x, pairs 1.8x"
Matmul = Callable[[Tensor], Tensor]


def int4pack(weight: AffineWeight, device: torch.device) -> Callable[[], Matmul]:
    """Makes copies of the weight for `torch._weight_int4pack_mm`, where w = (code - 8) * scale + offset."""
    assert weight.bits == 4 and weight.zeros is not None
    codes, scales = weight.to(device).unpack(), weight.scales.float()
    groups = torch.stack([scales.T, (scales * (8 - weight.zeros.float())).T], dim=2)  # [G, N, 2]
    groups = groups.to(device, torch.bfloat16).contiguous()
    if device.type == "cpu":
        packed, multiply = torch._convert_weight_to_int4pack_for_cpu(codes.int(), 8), torch._weight_int4pack_mm_for_cpu
    else:  # two codes a byte, the first in the high half; 8 inner tiles give the widest loads
        packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
        multiply = torch._weight_int4pack_mm
    return lambda: partial(lambda w, g, x: multiply(x, w, weight.group_size, g), packed.clone(), groups.clone())


def compare(ops: Backend[Any], shape: tuple[int, int], counts: list[int], dtype: torch.dtype, bandwidth: float) -> None:
    device = ops.device
    affine, pairs = random_affine(*shape, 4, GROUP_SIZE), random_codebook(*shape, 8, GROUP_SIZE, pairs=True)
    dense = affine.to(device).dequantize()

    def measure(weight: Weight, nbytes: int, copy: Callable[[], Matmul], x_dtype: torch.dtype | None) -> list[float]:
        """Seconds for each count of tokens, once the result is known to be right. Ours has no `x_dtype`."""
        copies = [copy() for _ in range(num_copies(device, nbytes))]
        reference = ReferenceBackend(device, int8_activations=ops.int8_activations and not x_dtype)
        times = []
        for num_tokens in counts:
            x = randn(num_tokens, shape[1]).to(device, x_dtype or ops.dtype)
            error = scaled_error(copies[0](x), reference.linear(x, reference.load(weight)))
            assert error <= tolerance(x.dtype), f"a matmul of {num_tokens} tokens is wrong by {error}"
            calls = [partial(matmul, x) for matmul in copies]
            times.append(time_calls(device, calls) if x_dtype else time_ops(ops, calls, num_tokens))
        return times

    def plain(dtype: torch.dtype) -> list[float]:
        nbytes = dense.numel() * dtype.itemsize
        return measure(affine, nbytes, lambda: partial(linear, weight=dense.to(dtype, copy=True)), dtype)

    def ours(weight: Weight) -> list[float]:
        return measure(weight, weight.nbytes, lambda: partial(ops.linear, layer=ops.load(weight)), None)

    # Many CPUs have no 16-bit arithmetic, so there the dense peer gets the faster of that and fp32.
    baseline = list(map(min, plain(dtype), plain(torch.float32))) if device.type == "cpu" else plain(dtype)
    columns = [measure(affine, affine.nbytes, int4pack(affine, device), torch.bfloat16), ours(affine), ours(pairs)]

    print(f"\nN = {shape[0]}, K = {shape[1]}: microseconds, and speed-up over dense")
    print(f"{'tokens':>6}{'dense':>10}{'torch int4':>18}{'nybble affine':>18}{'nybble pairs':>18}  affine bandwidth")
    for num_tokens, dense_s, *times in zip(counts, baseline, *columns, strict=True):
        cells = "".join(f"{seconds * 1e6:11.1f}{dense_s / seconds:6.2f}x" for seconds in times)
        target = f"  {TARGET}" if shape == TARGET_SHAPE and num_tokens <= TARGET_MAX_TOKENS else ""
        print(f"{num_tokens:6}{dense_s * 1e6:10.1f}{cells}{affine.nbytes / times[1] / bandwidth:18.0%}{target}")


def shape(text: str) -> tuple[int, int]:
    num_outputs, num_inputs = map(harness.positive, text.split("x"))
    if num_outputs % 16 or num_inputs % GROUP_SIZE:
        raise ArgumentTypeError(f"torch's 4-bit matmul needs N a multiple of 16 and K of {GROUP_SIZE}, not {text}")
    return num_outputs, num_inputs


def main() -> None:
    parser = harness.new_parser(__doc__)
    parser.add_argument("--shapes", type=shape, nargs="+", default=[TARGET_SHAPE, *LINEARS], help="each as NxK")
    parser.add_argument("--tokens", type=harness.positive, nargs="+", default=[2**p for p in range(11)], help="M")
    args = parser.parse_args()
    ops, bandwidth = harness.start(args)
    for each in args.shapes:
        compare(ops, each, args.tokens, getattr(torch, args.dtype), bandwidth)


if __name__ == "__main__":
    main()
