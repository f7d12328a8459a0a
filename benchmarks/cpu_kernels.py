"""Times the CPU kernels, and gives the share of this machine's measured roofline that each reaches."""

import sys
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import mean, median
from typing import NamedTuple

import harness
import torch
from hybrid_rows import hybrid_rows
from kernel_row import COLUMNS, FLOAT_COST, Row
from torch import Tensor

from nybble_kernels.backend import Draw, Experts
from nybble_kernels.batch import KV_BLOCK, make_batch
from nybble_kernels.cpu.backend import CpuBackend
from nybble_kernels.cpu.panels import PanelLayer
from nybble_kernels.doctor import inputs, timing
from nybble_kernels.doctor.checks import scaled_error, tolerance
from nybble_kernels.doctor.roofline import CpuGauge
from nybble_kernels.doctor.shapes import MODELS, ModelShape
from nybble_kernels.packing import ceil_div
from nybble_kernels.reference.backend import ReferenceBackend
from nybble_kernels.transform import InputTransform
from nybble_kernels.trellis import CODES
from nybble_kernels.weight_format import SUPERBLOCK, SUPERBLOCK_FORMATS
from nybble_kernels.weights import Weight

SHAPES = {"7b": MODELS["7b"], "135m": ModelShape(576, 1536, 9, 3, 30, 49152)}  # the second is SmolLM2-135M
NUM_DISTINCT_ROWS = 64  # of a weight; speed does not depend on the values
MAX_PRODUCTS = 1e10  # in a lap. More would only repeat work that arithmetic bounds, and not memory


class Mixture(NamedTuple):
    """The shapes of a layer's experts."""

    hidden_size: int
    inner_size: int
    num_experts: int
    top_k: int


MIXTURES = {"qwen3-30b-a3b": Mixture(2048, 768, 128, 8), "granite-1b-a400m": Mixture(1024, 512, 32, 8)}


class WeightKind(NamedTuple):
    """A weight format, with the input transform that it comes with."""

    make: Callable[..., Weight]
    group_size: int | None = None  # None: the usual one for the model
    hadamard: int = 1
    gathers: bool = False
    input_step: int = 1  # of which a weight's number of inputs must be a multiple


def affine(bits: int, zeros: bool = False) -> Callable[..., Weight]:
    """Makes random affine weights."""
    return partial(inputs.random_affine, bits=bits, zeros=zeros)


def higgs(bits: int) -> WeightKind:
    """A codebook of pairs, at that many bits a weight."""
    return WeightKind(partial(inputs.random_codebook, bits=2 * bits, pairs=True), group_size=256, hadamard=512)


def superblocks(name: str) -> WeightKind:
    """One of GGUF's block types with two levels of scales."""

    def make(num_outputs: int, num_inputs: int, group_size: int) -> Weight:
        return inputs.random_superblocks(num_outputs, num_inputs, name)

    return WeightKind(make, input_step=SUPERBLOCK)


def fp8(num_outputs: int, num_inputs: int, group_size: int) -> Weight:
    """A random FP8 weight, with the table that the readers of such checkpoints give it."""
    table = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num(0) / 256
    # Codes drawn evenly would be subnormal far more often than real ones are, which slows the products.
    codes = (100 * inputs.randn(num_outputs, num_inputs)).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    weight = inputs.random_codebook(num_outputs, num_inputs, 8, group_size)
    return replace(weight, codes=codes, table=table[:, None])


KINDS = {
    "4": WeightKind(affine(4)),
    "4-rotated": WeightKind(affine(4), hadamard=64),
    "4-act-order": WeightKind(affine(4, zeros=True), group_size=128, gathers=True),
    **{str(bits): WeightKind(affine(bits)) for bits in (2, 3, 5, 6, 8)},
    **{f"{bits}-groups-16": WeightKind(affine(bits), group_size=16) for bits in (4, 6)},
    **{f"trellis-{bits}": WeightKind(partial(inputs.random_trellis, bits=bits), group_size=256) for bits in CODES},
    "Q4_0": WeightKind(affine(4), group_size=32),
    **{name: superblocks(name) for name in SUPERBLOCK_FORMATS},
    "fp8": WeightKind(fp8, group_size=128),
    "nf4": WeightKind(partial(inputs.random_codebook, bits=4), group_size=64),
    **{f"higgs-{bits}": higgs(bits) for bits in (2, 3, 4)},
}


class Projection(NamedTuple):
    """One of a layer's matmuls, before it is loaded."""

    num_inputs: int
    transform: InputTransform | None
    weight: Weight


def make_projection(ops: CpuBackend, shape: tuple[int, int], kind: WeightKind, counts: list[int]) -> Projection:
    """A random projection, whose product has been checked against the reference at each count of tokens."""
    num_outputs, num_inputs = shape
    transform, width = None, num_inputs
    if kind.gathers or kind.hadamard > 1:
        transform = inputs.random_transform(num_inputs, permute=kind.gathers, hadamard=kind.hadamard)
        width = transform.width(num_inputs)
    few_rows = kind.make(NUM_DISTINCT_ROWS, width, group_size=kind.group_size)

    reference = ReferenceBackend(int8_activations=ops.int8_activations)
    for num_tokens in counts:
        x = inputs.randn(num_tokens, width)
        error = scaled_error(ops.linear(x, ops.load(few_rows)), reference.linear(x, reference.load(few_rows)))
        assert error <= tolerance(x.dtype), f"a matmul of {num_tokens} tokens is wrong by {error}"
    return Projection(num_inputs, transform, few_rows.rows(torch.arange(num_outputs) % NUM_DISTINCT_ROWS))


def project(ops: CpuBackend, x: Tensor, transform: InputTransform | None, layer: PanelLayer) -> Tensor:
    """A matmul with its input transform."""
    if transform is not None:
        x = ops.prepare(x, transform)
    return ops.linear(x, layer)


def sized_kind(name: str, hidden_size: int) -> WeightKind:
    """A kind of weight, with the group size that the quantizer chooses unless it has its own."""
    kind = KINDS[name]
    return kind._replace(group_size=kind.group_size or (64 if hidden_size < 2048 else 128))


def projection_rows(ops: CpuBackend, model: ModelShape, name: str, counts: list[int]) -> list[Row]:
    """A layer's four projections in one kind of weight, at each count of tokens."""
    kind = sized_kind(name, model.hidden_size)
    projections = [make_projection(ops, shape, kind, counts) for shape in model.linears()]
    nbytes = sum(projection.weight.nbytes for projection in projections)
    num_weights = sum(num_outputs * num_inputs for num_outputs, num_inputs in model.linears())
    copies = []
    for _ in range(timing.num_copies(ops.device, nbytes)):
        copies.append([ops.load(projection.weight) for projection in projections])

    rows = []
    for num_tokens in counts:
        activations = [inputs.randn(num_tokens, projection.num_inputs) for projection in projections]
        used_copies = copies[: max(1, int(MAX_PRODUCTS / num_weights / num_tokens))]
        calls = []
        for layers in used_copies:
            for x, projection, layer in zip(activations, projections, layers, strict=True):
                calls.append(partial(project, ops, x, projection.transform, layer))
        row = Row(
            name=name,
            num_tokens=num_tokens,
            run=timing.capture_calls(ops, calls, num_tokens),
            num_copies=len(used_copies),
            nbytes=nbytes,
            operations=2 * num_tokens * num_weights,
        )
        rows.append(row)
    return rows


def run_experts(ops: CpuBackend, x: Tensor, layer: list[Experts[PanelLayer]], routes: Tensor) -> Tensor:
    """A layer's three grouped products, with the activation between them."""
    gate, up, down = layer
    gates, ups = ops.expert_linear(x, gate, routes), ops.expert_linear(x, up, routes)
    return ops.expert_linear(ops.activate(gates, "silu", ups), down, routes)


def expert_rows(ops: CpuBackend, mixture: Mixture, name: str, counts: list[int]) -> list[Row]:
    """A layer's experts in one kind of weight, without its input transform. Only the chosen experts' bytes count."""
    hidden_size, inner_size, num_experts, top_k = mixture
    kind = sized_kind(name, hidden_size)._replace(hadamard=1, gathers=False)
    up = make_projection(ops, (num_experts * inner_size, hidden_size), kind, counts).weight
    down = make_projection(ops, (num_experts * hidden_size, inner_size), kind, counts).weight
    layer_bytes = 2 * up.nbytes + down.nbytes
    copies = []
    for _ in range(timing.num_copies(ops.device, layer_bytes)):
        copies.append([ops.load_experts(weight, None, num_experts) for weight in (up, up, down)])

    rows = []
    for num_tokens in counts:
        x = inputs.randn(num_tokens, hidden_size)
        orders = inputs.randn(num_tokens, num_experts).argsort(1)
        # Few tokens take several steps on a copy, each with the next experts in their orders.
        steps = orders.split(top_k, dim=1)[: ceil_div(num_experts, num_tokens * top_k)]
        products = 3 * hidden_size * inner_size * top_k * num_tokens
        calls = []
        for chosen in steps:
            routes = torch.cat([chosen.float(), torch.ones(num_tokens, top_k)], dim=1)
            calls += [partial(run_experts, ops, x, layer, routes) for layer in copies]
        calls = calls[: max(1, int(MAX_PRODUCTS / products))]
        row = Row(
            name=name,
            num_tokens=num_tokens,
            run=timing.capture_calls(ops, calls, num_tokens),
            num_copies=len(calls),
            nbytes=int(mean(len(chosen.unique()) for chosen in steps) * layer_bytes / num_experts),
            operations=2 * products,
        )
        rows.append(row)
    return rows


def attention_row(ops: CpuBackend, model: ModelShape, span: range) -> Row:
    """One layer's attention from the positions of `span`, over a cache that is full up to its end."""
    head_dim, num_kv_heads = model.hidden_size // model.num_attention_heads, model.num_key_value_heads
    tables, num_blocks = inputs.shuffled_tables([span.stop])
    filled = ops.new_kv_cache(num_blocks, num_kv_heads, head_dim)
    contents = inputs.randn(num_blocks * KV_BLOCK, num_kv_heads * head_dim)
    each_page = make_batch([range(KV_BLOCK)] * num_blocks, [[block] for block in range(num_blocks)])
    ops.attention(contents, contents, contents, filled, each_page, group=0, scale=1.0, window=None)

    q = inputs.randn(len(span), model.hidden_size)
    kv = contents[: len(span)]
    batch = make_batch([span], tables)
    num_copies = timing.num_copies(ops.device, filled.nbytes) if len(span) == 1 else 1
    calls = []
    for _ in range(num_copies):
        cache = ops.new_kv_cache(num_blocks, num_kv_heads, head_dim)
        cache.keys.copy_(filled.keys)
        cache.values.copy_(filled.values)
        calls.append(partial(ops.attention, q, kv, kv, cache, batch, group=0, scale=head_dim**-0.5, window=None))
    return Row(
        name=str(ops.kv_dtype).removeprefix("torch."),
        num_tokens=len(span),
        run=timing.capture_calls(ops, calls, len(span)),
        num_copies=num_copies,
        nbytes=filled.nbytes,
        operations=4 * model.hidden_size * sum(position + 1 for position in span),
        operation_cost=FLOAT_COST,
    )


def report_products(title: str, rows: list[Row], gauge: CpuGauge, args: Namespace) -> None:
    """Print the roofline and a table of matmuls."""
    rooflines = []
    for _ in range(args.rounds):  # the kinds take turns, so that a drift in the machine's speed hits them all
        for row in rows:
            row.measure(gauge)
            rooflines.append(row.rooflines[-1])

    bandwidths = [roofline.bytes_per_s / 1e9 for roofline in rooflines]
    peak = median(roofline.operations_per_s / 1e9 for roofline in rooflines)
    memory = f"{median(bandwidths):.1f} GB/s of memory ({min(bandwidths):.1f} to {max(bandwidths):.1f})"
    print(f"\nRoofline: {memory}, {peak:.0f} GOP/s on bytes")

    print(f"{title:24}{COLUMNS}  Speed against the first")
    firsts = {row.num_tokens: row for row in rows if row.name == args.kinds[0]}
    for row in rows:
        pairs = zip(firsts[row.num_tokens].seconds, row.seconds, strict=True)
        print(f"{row}{median(first_s / own_s for first_s, own_s in pairs):7.2f}x", flush=True)


def report_attention(ops: CpuBackend, gauge: CpuGauge, args: Namespace) -> None:
    """Print the table of attention, for a 16-bit and an 8-bit KV cache."""
    print(f"\n{f'Attention after {args.context}':24}{COLUMNS}")
    for kv_dtype in (torch.float16, torch.int8):
        ops.kv_dtype = kv_dtype  # which only `new_kv_cache` reads
        for num_tokens in args.tokens:
            row = attention_row(ops, SHAPES[args.model], range(args.context, args.context + num_tokens))
            for _ in range(args.rounds):
                row.measure(gauge)
            print(row, flush=True)


def report_hybrid(ops: CpuBackend, gauge: CpuGauge, args: Namespace) -> None:
    """Print the table of the ops of hybrid models."""
    print(f"\n{'Op of a layer':24}{COLUMNS}")
    for num_tokens in args.tokens:
        for row in hybrid_rows(ops, num_tokens, args.context):
            for _ in range(args.rounds):
                row.measure(gauge)
            print(row, flush=True)


def report_sampling(ops: CpuBackend, vocab_size: int) -> None:
    """Print the time to pick one token."""
    print(f"\n{f'Sampling from {vocab_size}':30}{'Time, us':>11}")
    logits = 2 * inputs.randn(1, vocab_size)  # flatter than a model's, so the nucleus is large
    greedy = Draw(temperature=0, top_k=0, top_p=1, min_p=0, uniform=0.5)
    draws = {"greedy": greedy, "temperature 0.8, top-p 0.95": greedy._replace(temperature=0.8, top_p=0.95)}
    for name, draw in draws.items():
        seconds = timing.time_on_host(partial(ops.sample, logits, [draw]))
        print(f"{name:30}{seconds * 1e6:11.1f}")


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=ArgumentDefaultsHelpFormatter)
    shapes = parser.add_mutually_exclusive_group()
    shapes.add_argument("--model", choices=SHAPES, default="7b", help="whose shapes")
    shapes.add_argument("--experts", choices=MIXTURES, help="time only a layer's experts, of this model's shapes")
    shapes.add_argument("--hybrid", action="store_true", help="time only the recurrent ops and latent attention")
    parser.add_argument("--kinds", choices=KINDS, nargs="*", help="a number is an affine width; None: all that fit")
    parser.add_argument("--tokens", type=harness.positive, nargs="+", default=[1, 16, 256], help="in a step")
    parser.add_argument("--context", type=harness.positive, default=2048, help="positions before the attending tokens")
    parser.add_argument("--activations", choices=["int8", "float"], default="int8", help="of packed layers")
    parser.add_argument("--rounds", type=harness.positive, default=5, help="in each of which every kind has a turn")
    parser.add_argument("--threads", type=harness.positive, default=torch.get_num_threads(), help="to compute on")
    args = parser.parse_args()
    widths = MIXTURES[args.experts][:2] if args.experts else SHAPES[args.model][:2]
    fitting = [name for name, kind in KINDS.items() if all(width % kind.input_step == 0 for width in widths)]
    if args.kinds is None:
        args.kinds = fitting
    for name in set(args.kinds).difference(fitting):
        parser.error(f"{name} needs widths that are multiples of {KINDS[name].input_step}, which {widths} are not")
    if args.experts and not args.kinds:
        parser.error("--experts needs at least one of --kinds")
    try:
        ops = CpuBackend(num_threads=args.threads, int8_activations=args.activations == "int8")
    except ImportError:
        sys.exit(harness.NOT_BUILT)
    torch.set_num_threads(1)  # torch's pool would fight the native one
    whose = "hybrid" if args.hybrid else args.experts or args.model
    print(f"{ops.detail}, {args.threads} threads, {args.activations} activations, {whose} shapes", flush=True)

    gauge = CpuGauge(ops)
    patterns = ", ".join(f"{pattern.num_streams} x {pattern.prefetch_bytes}" for pattern in gauge.patterns)
    print(f"Fastest reads, as streams x bytes prefetched: {patterns}", flush=True)
    if args.hybrid:
        report_hybrid(ops, gauge, args)
        return
    if args.experts:
        rows = [row for name in args.kinds for row in expert_rows(ops, MIXTURES[args.experts], name, args.tokens)]
        report_products("Experts of a layer", rows, gauge, args)
        return
    if args.kinds:
        rows = [row for name in args.kinds for row in projection_rows(ops, SHAPES[args.model], name, args.tokens)]
        report_products("Projections of a layer", rows, gauge, args)
    report_attention(ops, gauge, args)
    report_sampling(ops, SHAPES[args.model].vocab_size)


if __name__ == "__main__":
    main()
