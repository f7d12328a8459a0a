"""Times the CPU kernels, and gives the share of this machine's measured roofline that each reaches."""

import sys
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import NamedTuple

import harness
import torch
from torch import Tensor

from nybble_kernels.backend import Draw
from nybble_kernels.batch import KV_BLOCK, make_batch
from nybble_kernels.cpu.backend import CpuBackend, PanelLayer
from nybble_kernels.doctor import inputs, timing
from nybble_kernels.doctor.checks import scaled_error, tolerance
from nybble_kernels.doctor.shapes import MODELS, ModelShape
from nybble_kernels.reference.backend import ReferenceBackend
from nybble_kernels.transform import InputTransform
from nybble_kernels.weights import Weight

SHAPES = {"7b": MODELS["7b"], "135m": ModelShape(576, 1536, 9, 3, 30, 49152)}  # the second is SmolLM2-135M
COLUMNS = f"{'Tokens':>6}{'Time, us':>11}{'GB/s':>8}{'GOP/s':>8}{'Roofline':>10}"
NUM_DISTINCT_ROWS = 64  # of a weight; speed does not depend on the values
MAX_PRODUCTS = 2e10  # in a lap. More would only repeat work that arithmetic bounds, and not memory


class Kind(NamedTuple):
    make: Callable[..., Weight]
    group_size: int | None = None  # None: the usual one for the model
    hadamard: int = 1
    gathers: bool = False


def affine(bits: int, zeros: bool = False) -> Callable[..., Weight]:
    return partial(inputs.random_affine, bits=bits, zeros=zeros)


KINDS = {
    "4": Kind(affine(4)),
    "4-rotated": Kind(affine(4), hadamard=64),
    "4-act-order": Kind(affine(4, zeros=True), 128, gathers=True),
    **{str(bits): Kind(affine(bits)) for bits in (2, 3, 5, 6, 8)},
    "nf4": Kind(partial(inputs.random_codebook, bits=4), 64),
    **{
        f"higgs-{bits}": Kind(partial(inputs.random_codebook, bits=2 * bits, pairs=True), 256, 512)
        for bits in (2, 3, 4)
    },
}


class Roofline(NamedTuple):
    bytes_per_s: float
    operations_per_s: float

    def cells(self, seconds: float, nbytes: float, operations: float) -> str:
        share = max(nbytes / self.bytes_per_s, operations / self.operations_per_s) / seconds
        return f"{seconds * 1e6:11.1f}{nbytes / seconds / 1e9:8.1f}{operations / seconds / 1e9:8.0f}{share:10.0%}"


def measure_roofline(ops: CpuBackend, num_threads: int) -> Roofline:
    torch.set_num_threads(num_threads)
    timing.memory_bandwidth.cache_clear()
    bandwidth = timing.memory_bandwidth(ops.device)
    torch.set_num_threads(1)  # torch's pool would fight the native one
    return Roofline(bandwidth, timing.rate(ops.multiply_in_registers))


def project(ops: CpuBackend, x: Tensor, transform: InputTransform | None, layer: PanelLayer) -> Tensor:
    return ops.linear(ops.prepare(x, transform) if transform else x, layer)


def load_block(ops: CpuBackend, model: ModelShape, kind: Kind, counts: list[int]) -> tuple[int, Callable[[int], float]]:
    """The bytes of a block's four projections, and what times them for a count of tokens, transforms included."""
    projections = []
    group_size = kind.group_size or (64 if model.hidden_size < 2048 else 128)  # as the quantizer chooses
    reference = ReferenceBackend(int8_activations=ops.int8_activations)
    for num_outputs, num_inputs in model.linears():
        transform = None
        if kind.gathers or kind.hadamard > 1:
            transform = inputs.random_transform(num_inputs, permute=kind.gathers, hadamard=kind.hadamard)
        width = transform.width(num_inputs) if transform else num_inputs
        few = kind.make(NUM_DISTINCT_ROWS, width, group_size=group_size)
        for x in (inputs.randn(num_tokens, few.shape[1]) for num_tokens in counts):
            error = scaled_error(ops.linear(x, ops.load(few)), reference.linear(x, reference.load(few)))
            assert error <= tolerance(x.dtype), f"a matmul of {len(x)} tokens is wrong by {error}"
        projections.append((num_inputs, transform, few.rows(torch.arange(num_outputs) % NUM_DISTINCT_ROWS)))

    nbytes, num_weights = sum(weight.nbytes for *_, weight in projections), sum(n * k for n, k in model.linears())
    blocks = [[ops.load(weight) for *_, weight in projections] for _ in range(timing.num_copies(ops.device, nbytes))]

    def seconds(num_tokens: int) -> float:
        starts = [partial(project, ops, inputs.randn(num_tokens, k), transform) for k, transform, _ in projections]
        used = blocks[: max(1, int(MAX_PRODUCTS / num_weights / num_tokens))]
        calls = [partial(start, layer) for block in used for start, layer in zip(starts, block, strict=True)]
        return len(starts) * timing.time_ops(ops, calls, num_tokens)

    return nbytes, seconds


def time_attention(ops: CpuBackend, model: ModelShape, span: range) -> tuple[int, float]:
    """The bytes of one layer's cache up to the end of `span`, and the seconds to attend from its positions."""
    head_dim, num_kv_heads = model.hidden_size // model.num_attention_heads, model.num_key_value_heads
    tables, num_blocks = inputs.shuffled_tables([span.stop])
    pages = make_batch([range(KV_BLOCK)] * num_blocks, [[block] for block in range(num_blocks)])
    filled, kv = (
        ops.new_kv_cache(num_blocks, num_kv_heads, head_dim),
        inputs.randn(num_blocks * KV_BLOCK, num_kv_heads * head_dim),
    )
    ops.attention(kv, kv, kv, filled, pages, group=0, scale=1.0, window=None)
    q, new, batch = inputs.randn(len(span), model.hidden_size), kv[: len(span)], make_batch([span], tables)
    calls = []
    for _ in range(timing.num_copies(ops.device, filled.nbytes) if len(span) == 1 else 1):
        cache = ops.new_kv_cache(num_blocks, num_kv_heads, head_dim)
        cache.keys.copy_(filled.keys), cache.values.copy_(filled.values)
        calls.append(partial(ops.attention, q, new, new, cache, batch, group=0, scale=head_dim**-0.5, window=None))
    return filled.nbytes, timing.time_ops(ops, calls, len(span))


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", choices=SHAPES, default="7b", help="whose shapes")
    parser.add_argument("--kinds", choices=KINDS, nargs="*", default=list(KINDS), help="a number is an affine width")
    parser.add_argument("--tokens", type=harness.positive, nargs="+", default=[1, 16, 256], help="in a step")
    parser.add_argument("--context", type=harness.positive, default=2048, help="positions before the attending tokens")
    parser.add_argument("--activations", choices=["int8", "float"], default="int8", help="of packed layers")
    parser.add_argument("--rounds", type=harness.positive, default=5, help="in each of which every kind has a turn")
    parser.add_argument("--threads", type=harness.positive, default=torch.get_num_threads(), help="to compute on")
    args = parser.parse_args()
    model = SHAPES[args.model]
    new_backend = partial(CpuBackend, num_threads=args.threads, int8_activations=args.activations == "int8")
    try:
        ops = new_backend()
    except ImportError:
        sys.exit("Error: the native CPU kernels are not built. Run `make install`, and use .venv/bin/python.")
    print(f"{ops.detail}, {args.threads} threads, {args.activations} activations, {args.model} shapes", flush=True)
    blocks = {name: load_block(ops, model, KINDS[name], args.tokens) for name in args.kinds}
    roofs, times = [], {(name, num_tokens): [] for name in blocks for num_tokens in args.tokens}
    for _ in range(args.rounds):  # a shared machine's limits drift from one second to the next
        roofs.append(measure_roofline(ops, args.threads))
        for (name, num_tokens), laps in times.items():
            laps.append(blocks[name][1](num_tokens))
    roof = Roofline(*map(median, zip(*roofs, strict=True)))
    print(f"Roofline: {roof.bytes_per_s / 1e9:.1f} GB/s of memory, {roof.operations_per_s / 1e9:.0f} GOP/s on bytes")

    print(f"\n{'Projections of a block':24}{COLUMNS}  Speed against the first")
    for (name, num_tokens), laps in times.items():
        cells = roof.cells(median(laps), blocks[name][0], 2 * num_tokens * sum(n * k for n, k in model.linears()))
        speed = median(first / own for first, own in zip(times[args.kinds[0], num_tokens], laps, strict=True))
        print(f"{name:24}{num_tokens:6}{cells}{speed:7.2f}x", flush=True)

    print(f"\n{f'Attention after {args.context}':24}{COLUMNS}")
    in_floats = roof._replace(operations_per_s=roof.operations_per_s / 4)  # a vector has a quarter as many
    for kv_dtype in (torch.float16, torch.int8):
        for span in (range(args.context, args.context + num_tokens) for num_tokens in args.tokens):
            nbytes, seconds = time_attention(new_backend(kv_dtype=kv_dtype), model, span)
            cells = in_floats.cells(seconds, nbytes, 4 * model.hidden_size * sum(p + 1 for p in span))
            print(f"{str(kv_dtype).removeprefix('torch.'):24}{len(span):6}{cells}", flush=True)

    print(f"\n{f'Sampling from {model.vocab_size}':30}{'Time, us':>11}")
    logits = 2 * inputs.randn(1, model.vocab_size)  # flatter than a model's, so the nucleus is large
    for name, draw in {
        "greedy": Draw(0, 0, 1, 0, 0.5),
        "temperature 0.8, top-p 0.95": Draw(0.8, 0, 0.95, 0, 0.5),
    }.items():
        print(f"{name:30}{timing.time_on_host(partial(ops.sample, logits, [draw])) * 1e6:11.1f}")


if __name__ == "__main__":
    main()
