"""Every binary that the back end can launch, as calls on meta tensors.

Left open are a model's own head width and grouping, of which each padded width has examples, and whether
sizes divide by 16, for which each kernel has a ragged case.
"""

import random
from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import cycle, product
from typing import get_args

import torch
import triton

from nybble_kernels.backend import Activation, ClampedSwiglu, Draw, Experts
from nybble_kernels.doctor.hybrid_cases import ConvShape, DeltaShape
from nybble_kernels.doctor.inputs import random_trellis
from nybble_kernels.lora import LoraShape
from nybble_kernels.packing import WIDTHS
from nybble_kernels.routing import Routing
from nybble_kernels.trellis import CODES
from nybble_kernels.triton.backend import TritonBackend
from nybble_kernels.triton.fusion import fuse_for_gpu
from nybble_kernels.triton.gptq import round_block
from nybble_kernels.triton.sampling import sample as sample_tokens
from nybble_kernels.triton.tiles import H100, STEP_SIZES, TILES, Plan, Tiling, by_rule
from nybble_kernels.triton.trellis_search import search_lane
from nybble_kernels.weights import DenseWeight
from nybble_quantize.methods.steps import PATH_COUNTS
from tests.builders import make_batch, random_affine, random_codebook, random_transform

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
GROUP_SIZES = [16, 32, 64, 128]
TRELLIS_FORMATS = [("trellis", bits, 128) for bits in CODES]
LONG_TABLE = [0] * 512  # so that a context can have all its parts
SHORT_TABLE = [0] * 4  # a merge of 64 parts takes seconds to compile, so only `whole_attention` has one
HEADS = [(4, 4, 16), (4, 2, 20), (9, 3, 64), (32, 32, 80), (28, 4, 128), (32, 8, 128), (32, 1, 128), (8, 4, 256)]
HEADS += [(16, 2, 512)]
DELTA_HEADS = [(16, 32, 128, 128), (2, 6, 128, 128), (2, 4, 16, 24)]  # key heads, value heads and the width of each
LATENT_HEADS = [(16, 512, 64), (20, 512, 64), (128, 512, 64), (4, 40, 8)]  # their number, the latent, the rotary key
EXPERT_STEPS = [1, 64, 1024, 2048]  # with 8 of 128 experts: unsorted, and sorted into each height of tile


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def load(ops, kind, bits, group_size, shape):
    if kind == "dense":
        return ops.load(DenseWeight(meta(*shape)), meta(shape[0]))
    if kind in ("singles", "pairs"):
        return ops.load(random_codebook(*shape, bits, group_size, pairs=kind == "pairs"))
    if kind == "trellis":
        return ops.load(random_trellis(*shape, bits, group_size))
    return ops.load(random_affine(*shape, bits, group_size, zeros=kind == "affine"))


def tiled(layer, tile, splits):
    return replace(layer, tiling=Tiling((Plan(tile, splits),) * len(STEP_SIZES)))


def target_card():
    """The card of the target that is being compiled for. By itself, the meta device takes an H100."""
    return H100._replace(is_hopper=triton.runtime.driver.active.arch == "sm_90")


def linear(ops, kind, bits, group_size, tile, shape=(16, 1024)):
    layer = tiled(load(ops, kind, bits, group_size, shape), tile, 2)
    if TILES[tile].fits(target_card(), layer.weight):
        ops.linear(meta(TILES[tile].tokens, shape[1], dtype=ops.dtype), layer)


def decode_for_cublas(ops, kind, bits, group_size):
    ops.linear(meta(STEP_SIZES[-1] + 1, 1024, dtype=ops.dtype), load(ops, kind, bits, group_size, (16, 1024)))


def embed(ops, kind, bits, group_size, shape=(16, 1024)):
    ops.embed(meta(5, dtype=torch.int32), load(ops, kind, bits, group_size, shape))


def attention(ops, num_heads, num_kv_heads, head_dim, num_tokens):
    widths = [heads * head_dim for heads in (num_heads, num_kv_heads, num_kv_heads)]
    q, k, v = meta(num_tokens, sum(widths), dtype=ops.dtype).split(widths, dim=1)
    batch = make_batch([range(num_tokens)], [SHORT_TABLE], device="meta")
    ops.attention(q, k, v, ops.new_kv_cache(1, num_kv_heads, head_dim), batch, group=0, scale=0.1, window=None)


def newer_attention(ops, num_heads, num_kv_heads, head_dim, num_tokens):
    """With sinks and a soft cap, on another layer's cache."""
    q, cache = meta(num_tokens, num_heads * head_dim, dtype=ops.dtype), ops.new_kv_cache(1, num_kv_heads, head_dim)
    batch = make_batch([range(num_tokens)], [SHORT_TABLE], device="meta")
    ops.attention(q, None, None, cache, batch, group=0, scale=0.1, window=None, sinks=meta(num_heads), soft_cap=50.0)


def latent_attention(ops, num_heads, latent_dim, rope_dim, num_tokens, is_int8):
    widths = [num_heads * latent_dim, num_heads * rope_dim, latent_dim, rope_dim]
    inputs = meta(num_tokens, sum(widths), dtype=ops.dtype).split(widths, dim=1)
    cache = ops.with_kv_dtype(torch.int8 if is_int8 else ops.dtype).new_latent_cache(1, latent_dim, rope_dim)
    ops.latent_attention(
        *inputs, cache, make_batch([range(num_tokens)], [SHORT_TABLE], device="meta"), group=0, scale=1
    )


def head_linear(ops, num_outputs, num_inputs, num_tokens):
    heads = ops.load_experts(DenseWeight(meta(20 * num_outputs, num_inputs)), None, 20)
    ops.head_linear(meta(num_tokens, 20 * num_inputs, dtype=ops.dtype), heads)


def convolution(ops, num_channels, kernel_size, kind):
    cache = ops.new_slot_cache(1, ConvShape(num_channels=num_channels, kernel_size=kernel_size).slot_size(3), 3)
    x, taps = meta(2, num_channels, dtype=ops.dtype), meta(kernel_size, num_channels)

    def forward(batch):
        y = ops.causal_conv(x, taps, cache, batch)
        return y if kind is None else ops.activate(y, kind)

    run_fused(ops, forward)


def delta_rule(ops, num_key_heads, num_heads, key_dim, value_dim, max_drafts):
    """A step with a prompt, which launches the kernel for decoding too."""
    shape = DeltaShape(num_key_heads=num_key_heads, num_value_heads=num_heads, key_dim=key_dim, value_dim=value_dim)
    q, k, v = meta(64, sum(shape.widths[:3]), dtype=ops.dtype).split(shape.widths[:3], dim=1)
    gates, vector = meta(64, 2 * num_heads).chunk(2, dim=1), meta(num_heads)
    cache = ops.new_slot_cache(1, shape.slot_size(max_drafts), max_drafts)
    batch = make_batch([range(64)], [SHORT_TABLE], device="meta")
    ops.delta_rule(q, k, v, *gates, vector, vector, cache, batch, key_dim=key_dim)


def expert_linear(ops, kind, bits, group_size, num_tokens, shape=(16, 512), num_experts=128, top_k=8):
    """The kernel reads the number of stacked rows from its arguments, so one expert's weight stands for all."""
    ops.card = target_card()
    experts = Experts(stacked=load(ops, kind, bits, group_size, shape), num_experts=num_experts, shape=shape)
    ops.expert_linear(meta(num_tokens, shape[1], dtype=ops.dtype), experts, meta(num_tokens, 2 * top_k))


def router(ops, num_experts, top_k, num_groups, width=2048):
    layer, x = load(ops, "dense", 16, 1, (num_experts, width)), meta(2, width, dtype=ops.dtype)
    routing = Routing(scoring="softmax", top_k=top_k, normalize=True)
    if num_groups > 1:
        vectors = {"selection_bias": meta(num_experts), "expert_scales": meta(num_experts)}
        routing = replace(routing, scoring="sigmoid", num_groups=num_groups, top_groups=num_groups // 2, **vectors)
    run_fused(ops, lambda _: ops.route(ops.linear(x, layer, float32=True), routing))


def combine(ops, top_k, splits):
    project, routes = splitting(ops, top_k * 2048, splits), meta(2, 2 * top_k)
    run_fused(ops, lambda _: ops.combine(project(), routes))


def lora(ops, num_inputs, splits):
    widths = (4096, 1024) if num_inputs % 16 == 0 else (1001, 5)
    slots = ops.new_lora(LoraShape(2, 16, num_inputs, widths), beside_packed=True)
    x, project = meta(2, num_inputs, dtype=ops.dtype), splitting(ops, sum(widths), splits)
    run_fused(ops, lambda _: ops.add_lora(x, project().split(widths, dim=1), slots, meta(2, dtype=torch.int32)))


def small_ops(ops, width):
    x = meta(2, width, dtype=ops.dtype)
    ops.activate(x, ClampedSwiglu(alpha=1.702, limit=7.0), x)
    ops.concat(ops.clamp(x, 8.0), ops.split_norm(x, ops.mean_square(x, width), meta(width), eps=1e-5))
    ops.scale_by_position(x, meta(2, dtype=torch.int32), beta=0.1, period=16384)
    ops.soft_cap(meta(2, width), 30.0)
    ops.multiply(x, x)


def attention_int8(ops, *arguments):
    attention(TritonBackend("meta", dtype=ops.dtype, kv_dtype=torch.int8), *arguments)


def prepare(ops, hadamard, permute, scale, width=4096):
    transform = random_transform(width, permute=permute, scale=scale, hadamard=hadamard)
    ops.prepare(meta(2, width, dtype=ops.dtype), transform.to(ops.device))


def norm(ops, width, center, bias):
    ops.norm(meta(2, width, dtype=ops.dtype), meta(width), meta(width) if bias else None, eps=1e-5, center=center)


def run_fused(ops, forward, num_tokens=2):
    """Launches a forward pass that must fuse into one op."""
    batch = make_batch([range(num_tokens)], [LONG_TABLE], device="meta")
    op_list = fuse_for_gpu(ops.record(forward, batch))
    assert len(op_list.ops) == 1
    ops.replay(op_list, batch)


def add_norm(ops, width, center, bias):
    x, weight = meta(2, width, dtype=ops.dtype), meta(width)
    run_fused(ops, lambda _: ops.norm(ops.add(x, x), weight, weight if bias else None, eps=1e-5, center=center))


def splitting(ops, num_outputs, splits):
    """A function that gives two rows of activations in that many splits."""
    layer = load(ops, "affine", 4, 128, (16, 1024))
    wide = replace(layer.weight, low=meta(8, num_outputs, 32, dtype=torch.int16))
    x = meta(2, 1024, dtype=ops.dtype)
    return lambda rows=2: ops.linear(x[:rows], tiled(replace(layer, weight=wide), "16x128", splits))


def sum_norm_prepare(ops, width, splits):
    x, weight, project = meta(2, width, dtype=ops.dtype), meta(width), splitting(ops, width, splits)
    transform = random_transform(width, permute=False, hadamard=128).to(ops.device)
    run_fused(
        ops, lambda _: ops.prepare(ops.norm(ops.add(x, project()), weight, None, eps=1e-5, center=False), transform)
    )


def whole_attention(ops, num_heads, num_kv_heads, head_dim, num_tokens, splits):
    widths = [heads * head_dim for heads in (num_heads, num_kv_heads, num_kv_heads)]
    project, angles = splitting(ops, sum(widths), splits), meta(num_tokens, head_dim)
    transform = random_transform(widths[0], permute=False, hadamard=128).to(ops.device)
    cache = ops.new_kv_cache(1, num_kv_heads, head_dim)
    sinks = meta(num_heads) if head_dim == 64 else None  # as in gpt-oss

    def forward(batch):
        q, k, v = project(num_tokens).split(widths, dim=1)
        q, k = ops.rotate(q, angles, head_dim), ops.rotate(k, angles, head_dim)
        return ops.prepare(
            ops.attention(q, k, v, cache, batch, group=0, scale=0.1, window=None, sinks=sinks), transform
        )

    run_fused(ops, forward, num_tokens)


def draw(ops, vocab_size):
    sample_tokens(meta(2, vocab_size), [Draw(1.0, 0, 1.0, 0.0, 0.5)] * 2)


def gptq_block(ops, num_channels, num_outputs):
    pending, grid = meta(num_channels, num_outputs), meta(4, num_outputs)
    codes, groups = meta(*pending.shape, dtype=torch.uint8), meta(num_channels, dtype=torch.int64)
    round_block(pending, codes, meta(4096, 4096)[:num_channels, :num_channels], groups, grid, grid, 15)


def trellis_search(ops, num_paths, feedback):
    lane = meta(512, 1001)
    search_lane(lane, lane, lane, meta(4096, 4096)[:512, :512] if feedback else None, meta(512), CODES[4], num_paths)


def activate_prepare(ops, kind, gated, hadamard, permute, scale, width=4096):
    x = meta(2, width, dtype=ops.dtype)
    transform = random_transform(width, permute=permute, scale=scale, hadamard=hadamard).to(ops.device)
    run_fused(ops, lambda _: ops.prepare(ops.activate(x, kind, x if gated else None), transform))


def activate(ops, kind, gated, width=4096):
    x = meta(2, width, dtype=ops.dtype)
    ops.activate(x, kind, x if gated else None)


def rotate(ops, head_dim):
    ops.rotate(meta(2, 5 * head_dim, dtype=ops.dtype), meta(2, head_dim), head_dim)


def formats():
    """Singles of up to 4 bits are read as pairs."""
    yield from product(["symmetric", "affine"], WIDTHS, GROUP_SIZES)
    yield from product(["pairs"], WIDTHS, [64, 128])
    yield from product(["singles"], [2, 3, 4], GROUP_SIZES)
    yield from product(["singles"], [5, 6, 8], GROUP_SIZES)


def calls():
    """(cell, function, arguments). The sample takes one call of each cell."""
    both = (False, True)
    for kind, bits, group_size in formats():
        family = kind if kind in ("singles", "pairs") else "affine"
        yield (family, bits), embed, (kind, bits, group_size)
        yield family, decode_for_cublas, (kind, bits, group_size)
        for tile in TILES:
            yield (family, bits, TILES[tile].tokens == 16), linear, (kind, bits, group_size, tile)
    for format_ in TRELLIS_FORMATS:  # which share cells with affine ones where `decode_loops` covers them
        yield "trellis", embed, format_
        yield "affine", decode_for_cublas, format_
        for tile in TILES:
            yield ("affine", 4, True) if TILES[tile].tokens == 16 else "trellis", linear, (*format_, tile)
    for format_, num_tokens in product([*formats(), *TRELLIS_FORMATS, ("dense", 16, 1)], EXPERT_STEPS):
        yield "dense" if format_[0] == "dense" else num_tokens, expert_linear, (*format_, num_tokens)
    for num_experts, top_k, num_groups in [(8, 2, 1), (40, 8, 1), (128, 8, 1), (512, 10, 1), (160, 8, 4), (256, 8, 8)]:
        yield num_groups > 1, router, (num_experts, top_k, num_groups)
    for top_k, splits in product((2, 8), (1, 8)):
        yield "any", combine, (top_k, splits)
    for num_inputs, splits in product((512, 4096, 1020), (1, 8)):
        yield "any", lora, (num_inputs, splits)
    for width in (4096, 1001):
        yield "any", small_ops, (width,)
    for heads, num_tokens in product(HEADS, (1, 5)):
        yield num_tokens, newer_attention, (*heads, num_tokens)
        yield (heads[2], num_tokens), attention, (*heads, num_tokens)
        yield num_tokens, attention_int8, (*heads, num_tokens)
        has_most_parts = num_tokens == 1 and heads[1] <= 4
        yield (num_tokens, has_most_parts), whole_attention, (*heads, min(2, num_tokens), 8)
    for heads, num_tokens, is_int8 in product(LATENT_HEADS, (1, 5), both):
        yield num_tokens, latent_attention, (*heads, num_tokens, is_int8)
    for shape, num_tokens in product([(512, 128), (512, 192), (256, 512), (44, 20)], (1, 65)):
        yield "any", head_linear, (*shape, num_tokens)
    for arguments in [(8192, 4, "silu"), (2048, 3, None), (1001, 4, "silu")]:
        yield "any", convolution, arguments
    for heads, max_drafts in product(DELTA_HEADS, (0, 3)):
        yield "any", delta_rule, (*heads, max_drafts)
    for width, splits in product((4096, 5120, 8192, 16384), (2, 8)):
        yield width > 8192, sum_norm_prepare, (width, splits)
    for vocab_size in (32768, 50257):
        yield "any", draw, (vocab_size,)
    for power, permute, scale in product(range(13), both, both):
        yield power, prepare, (2**power, permute, scale)
    for power, center, bias in product(range(4, 15), both, both):
        yield power, norm, (2**power, center, bias)
        yield power >= 13, add_norm, (2**power, center, bias)  # the widest rows have a limit on their registers
    for kind, gated in product(get_args(Activation), both):
        yield kind, activate, (kind, gated)
        for power, permute, scale in product(range(13), both, both):
            yield kind, activate_prepare, (kind, gated, 2**power, permute, scale)
    yield "whole", gptq_block, (64, 4096)
    yield "whole", gptq_block, (64, 1001)
    for num_paths, feedback in product(PATH_COUNTS, both):
        yield "any", trellis_search, (num_paths, feedback)
    yield "whole", rotate, (128,)

    for (kind, bits), tile in product([("affine", 4), ("symmetric", 3), ("pairs", 8), ("trellis", 6)], TILES):
        yield ("ragged", TILES[tile].tokens == 16), linear, (kind, bits, 128, tile, (1001, 1020))
    for format_, num_tokens in product([("affine", 4, 128), ("singles", 4, 32), ("dense", 16, 1)], EXPERT_STEPS):
        yield "ragged", expert_linear, (*format_, num_tokens, (1001, 1020), 60, 6)
    yield "ragged", embed, ("affine", 8, 128, (1001, 1020))
    yield "ragged", prepare, (4, True, True, 1020)
    yield "ragged", norm, (9001, True, True)
    yield "ragged", add_norm, (9001, True, True)
    yield "ragged", activate_prepare, ("gelu", True, 4, True, True, 1020)
    yield "ragged", activate, ("gelu", True, 1001)
    yield "ragged", rotate, (20,)


def case(dtype, function, arguments):
    """A name, and the call."""
    name = " ".join(map(str, (function.__name__, dtype, *arguments)))
    return name, partial(function, TritonBackend("meta", dtype=DTYPES[dtype]), *arguments)


def every():
    return dict(case(dtype, function, arguments) for dtype in DTYPES for _, function, arguments in calls())


def sample(seed):
    cells, rng = defaultdict(list), random.Random(seed)
    for dtype in DTYPES:
        for cell, function, arguments in calls():
            cells[function, cell].append((dtype, function, arguments))
    return dict(case(*rng.choice(members)) for members in cells.values())


def decode_loops():
    """The cases whose instructions are counted, at the tile that the rule picks for a wide layer.

    They are every format that a recipe may choose, in alternating dtypes, HIGGS's pairs, and 4-bit experts.
    """
    layer = load(TritonBackend("meta", dtype=torch.float16), "affine", 4, 128, (16, 4096))
    wide = replace(layer.weight, low=meta(32, 28672, 32, dtype=torch.int16))
    tile = by_rule(wide, H100).plans[0].tile
    cases = [("bf16", linear, ("pairs", 8, 128, tile))]
    cases += [(dtype, expert_linear, ("symmetric", 4, 128, count)) for dtype, count in (("fp16", 1), ("bf16", 64))]
    for dtype, format_ in zip(cycle(DTYPES), product(["symmetric", "affine"], WIDTHS, [32, 64, 128])):
        cases.append((dtype, linear, (*format_, tile)))
    for dtype, format_ in zip(cycle(DTYPES), TRELLIS_FORMATS):
        cases.append((dtype, linear, (*format_, tile)))
    return dict(case(*c) for c in cases)
