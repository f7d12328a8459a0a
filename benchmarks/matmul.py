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

TARGET_SHAPE = (8192, 8192)
TARGET_MAX_TOKENS = 16
TARGET = "H100 targets: affine 2.2x, pairs 1.8x"
Matmul = Callable[[Tensor], Tensor]


def int4pack(weight: AffineWeight, device: torch.device) -> Callable[[], Matmul]:
    """Makes copies of the weight for `torch._weight_int4pack_mm`, where w = (code - 8) * scale + offset."""
    assert weight.bits == 4 and weight.zeros is not None
    codes, scales = weight.to(device).unpack(), weight.scales.float()
    offsets = scales * (8 - weight.zeros.float())
    groups = torch.stack([scales.T, offsets.T], dim=2)  # [G, N, 2]
    groups = groups.to(device, torch.bfloat16).contiguous()
    if device.type == "cpu":
        packed = torch._convert_weight_to_int4pack_for_cpu(codes.int(), 8)
        multiply = torch._weight_int4pack_mm_for_cpu
    else:  # two codes a byte, the first in the high half; 8 inner tiles give the widest loads
        packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
        multiply = torch._weight_int4pack_mm

    def new_copy() -> Matmul:
        own_codes, own_groups = packed.clone(), groups.clone()
        return lambda x: multiply(x, own_codes, weight.group_size, own_groups)

    return new_copy


def checked_input(matmul: Matmul, weight: Weight, reference: ReferenceBackend, num_tokens: int) -> Tensor:
    """Random activations in the reference's dtype, for which `matmul` has given the right product."""
    x = randn(num_tokens, weight.shape[1]).to(reference.device, reference.dtype)
    expected = reference.linear(x, reference.load(weight), float32=True)
    error = scaled_error(matmul(x), expected)
    assert error <= tolerance(x.dtype), f"a matmul of {num_tokens} tokens is wrong by {error}"
    return x


def time_nybble(ops: Backend[Any], weight: Weight, counts: list[int]) -> list[float]:
    """The seconds of the back end's matmul, for each count of tokens."""
    copies = [partial(ops.linear, layer=ops.load(weight)) for _ in range(num_copies(ops.device, weight.nbytes))]
    reference = ReferenceBackend(ops.device, dtype=ops.dtype, int8_activations=ops.int8_activations)
    seconds = []
    for num_tokens in counts:
        x = checked_input(copies[0], weight, reference, num_tokens)
        seconds.append(time_ops(ops, [partial(matmul, x) for matmul in copies], num_tokens))
    return seconds


def time_torch(
    copies: list[Matmul], weight: Weight, device: torch.device, dtype: torch.dtype, counts: list[int]
) -> list[float]:
    """The seconds of one of torch's matmuls with `weight`, for each count of tokens."""
    reference = ReferenceBackend(device, dtype=dtype)
    seconds = []
    for num_tokens in counts:
        x = checked_input(copies[0], weight, reference, num_tokens)
        seconds.append(time_calls(device, [partial(matmul, x) for matmul in copies]))
    return seconds


def time_dense(weight: Weight, device: torch.device, dtype: torch.dtype, counts: list[int]) -> list[float]:
    """The seconds of a matmul with the dequantized weight."""
    dense = weight.to(device).dequantize().to(dtype)
    copies: list[Matmul] = [partial(linear, weight=dense.clone()) for _ in range(num_copies(device, dense.nbytes))]
    return time_torch(copies, weight, device, dtype, counts)


def time_int4pack(weight: AffineWeight, device: torch.device, counts: list[int]) -> list[float]:
    """The seconds of torch's 4-bit matmul."""
    new_copy = int4pack(weight, device)
    copies = [new_copy() for _ in range(num_copies(device, weight.nbytes))]
    return time_torch(copies, weight, device, torch.bfloat16, counts)


def compare(ops: Backend[Any], shape: tuple[int, int], counts: list[int], dtype: torch.dtype, bandwidth: float) -> None:
    """Print the table for one shape of weight."""
    device = ops.device
    affine = random_affine(*shape, 4, GROUP_SIZE)
    pairs = random_codebook(*shape, 8, GROUP_SIZE, pairs=True)
    baseline = time_dense(affine, device, dtype, counts)
    if device.type == "cpu":  # many have no 16-bit arithmetic, so the dense peer gets the faster of that and fp32
        in_float32 = time_dense(affine, device, torch.float32, counts)
        baseline = [min(both) for both in zip(baseline, in_float32, strict=True)]
    columns = time_int4pack(affine, device, counts), time_nybble(ops, affine, counts), time_nybble(ops, pairs, counts)

    print(f"\nN = {shape[0]}, K = {shape[1]}: microseconds, and speed-up over dense")
    print(f"{'tokens':>6}{'dense':>10}{'torch int4':>18}{'nybble affine':>18}{'nybble pairs':>18}  affine bandwidth")
    for num_tokens, dense_s, torch_s, affine_s, pairs_s in zip(counts, baseline, *columns, strict=True):
        cells = "".join(f"{seconds * 1e6:11.1f}{dense_s / seconds:6.2f}x" for seconds in (torch_s, affine_s, pairs_s))
        share = affine.nbytes / affine_s / bandwidth
        target = f"  {TARGET}" if shape == TARGET_SHAPE and num_tokens <= TARGET_MAX_TOKENS else ""
        print(f"{num_tokens:6}{dense_s * 1e6:10.1f}{cells}{share:18.0%}{target}")


def shape(text: str) -> tuple[int, int]:
    """The type of a flag that takes NxK."""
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
