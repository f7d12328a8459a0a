"""Each instruction set of the native back end against the reference."""

import random
import time
from dataclasses import replace
from functools import partial, reduce

import pytest
import torch

from nybble_kernels.backend import ClampedSwiglu, Draw, kv_head_bytes
from nybble_kernels.batch import KV_BLOCK, BatchSize
from nybble_kernels.cpu.backend import CpuBackend
from nybble_kernels.packing import WIDTHS, pack_codes
from nybble_kernels.reference.backend import ReferenceBackend
from nybble_kernels.tables import round_table
from nybble_kernels.weights import AffineWeight, DenseWeight
from tests.builders import (
    as_second_group,
    make_batch,
    randn,
    random_affine,
    random_codebook,
    random_transform,
    relative_error,
    shuffled_tables,
    without_pages_before_window,
)

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
ROUNDING = 5e-5  # fp32 sums in another order
SINGLE_WEIGHT_KINDS = {
    "zeros": random_affine,
    "symmetric": partial(random_affine, zeros=False),
    "codebook": random_codebook,
}


def backends(native, **settings):
    settings = {"kv_dtype": torch.float32, "int8_activations": False} | settings
    return CpuBackend(num_threads=3, native=native, **settings), ReferenceBackend(**settings)


def among_nans(x):
    """x as a column slice, so that any read past its edges spoils the result."""
    return torch.nn.functional.pad(x, (3, 70), value=torch.nan)[:, 3:-70]


def linear_error(pair, x, weight, bias=None):
    return relative_error(*(ops.linear(among_nans(x), ops.load(weight, bias)) for ops in pair))


@pytest.mark.parametrize("int8", [True, False])
@pytest.mark.parametrize("bits", WIDTHS)
def test_affine_matmul_at_ragged_shapes(native, bits, int8):
    pair, rng = backends(native, int8_activations=int8), random.Random(bits)
    for seed, num_tokens in enumerate([1, 1, 1, 2, 3, 4, 5, 6, 7, 13, 50, 51, 52, 53, 54, 55]):
        n, k = rng.choice([3, 16, 70, 131]), rng.choice([20, 32, 100, 192, 330])
        weight = random_affine(n, k, bits, rng.choice([32, 64, 96, 128, 512]), zeros=seed % 2 == 0, seed=seed)
        bias = randn(n) if seed % 3 else None
        assert linear_error(pair, randn(num_tokens, k, seed=seed), weight, bias) < ROUNDING, (num_tokens, n, k)


@pytest.mark.parametrize("int8", [True, False])
@pytest.mark.parametrize("kind", SINGLE_WEIGHT_KINDS)
@pytest.mark.parametrize("bits", WIDTHS)
def test_groups_that_split_blocks_match_and_ignore_the_batch(native, bits, kind, int8):
    pair = ours, _ = backends(native, int8_activations=int8)
    # Rows end in either group of a pair, in either half of a block, and within their only group.
    for k, group_size in [(9, 16), (17, 16), (304, 16), (330, 48), (290, 48), (130, 80), (112, 112)]:
        weight = SINGLE_WEIGHT_KINDS[kind](37, k, bits, group_size)
        x, bias = randn(49, k, seed=k), randn(37)
        assert linear_error(pair, x, weight, bias) < ROUNDING, (k, group_size)
        layer = ours.load(weight, bias)
        together = ours.linear(x, layer)
        for count in (1, 2, 3, 5, 10):
            assert torch.equal(ours.linear(x[-count:], layer), together[-count:]), (k, group_size, count)


@pytest.mark.parametrize("group_size", [16, 48, 64])
@pytest.mark.parametrize("zeros", [False, True])
def test_a_loaded_weight_takes_the_size_of_its_format(native, group_size, zeros):
    ours, _ = backends(native)
    weight = random_affine(64, 384, 3, group_size, zeros=zeros)
    assert ours.load(weight).nbytes == weight.nbytes


@pytest.mark.parametrize(("n", "k", "group_size"), [(70, 4096, 16), (960, 576, 128), (576, 1536, 64), (64, 14336, 128)])
@pytest.mark.parametrize("num_tokens", [1, 25])
def test_affine_matmul_at_real_widths_with_outliers(native, n, k, group_size, num_tokens):
    x = randn(num_tokens, k)
    x[:, 7] = 3000
    assert linear_error(backends(native, int8_activations=True), x, random_affine(n, k, 4, group_size)) < 2e-4


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("group_size", [16, 128])
def test_extreme_codes_and_inputs_overflow_no_integer_sum(native, bits, sign, group_size):
    codes = torch.tensor([[2**bits - 1], [0]], dtype=torch.uint8).expand(2, 128)
    weight = AffineWeight(
        codes=pack_codes(codes, bits),
        scales=torch.ones(2, 128 // group_size).half(),
        zeros=None,
        bits=bits,
        group_size=group_size,
        num_inputs=128,
    )
    assert linear_error(backends(native, int8_activations=True), sign * torch.ones(2, 128), weight) < ROUNDING


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("num_tokens", [1, 5, 27])
def test_dense_matmul_never_rounds_its_inputs(native, dtype, num_tokens):
    ours, _ = backends(native, int8_activations=True)
    x, values, bias = randn(num_tokens, 301), randn(77, 301, seed=1).to(dtype), randn(77)
    actual = ours.linear(among_nans(x), ours.load(DenseWeight(values), bias))
    assert relative_error(actual, x @ values.float().T + bias) < ROUNDING


@pytest.mark.parametrize("int8", [True, False])
@pytest.mark.parametrize("bits", WIDTHS)
def test_a_token_has_the_same_bits_in_any_batch(native, bits, int8):
    ours, _ = backends(native, int8_activations=int8)
    # Groups of one or two blocks have tiles of their own, unless the last is short.
    for k, group_size, zeros in [(200, 64, True), (128, 64, True), (128, 64, False), (90, 32, True), (90, 32, False)]:
        layer, x = ours.load(random_affine(70, k, bits, group_size, zeros=zeros), randn(70)), randn(53, k)
        together = ours.linear(x, layer)
        for size in (1, 2, 7):
            assert torch.equal(ours.linear(x[:size], layer), together[:size]), (k, group_size, zeros, size)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("group_size", [16, 32])
def test_a_non_finite_input_spoils_its_own_token_only(native, poison, group_size):
    ours, _ = backends(native, int8_activations=True)
    x = randn(3, 64)
    x[0], x[1, 5] = 0, poison
    y = ours.linear(x, ours.load(random_affine(8, 64, 4, group_size)))
    assert y[0].eq(0).all() and not y[1].isfinite().any() and y[2].isfinite().all()


def test_embedding_rows_are_exact(native):
    ours, _ = backends(native)
    ids = torch.tensor([0, 49, 17, 17], dtype=torch.int32)
    tables = [random_affine(50, 100, bits, 64, zeros=bits < 8) for bits in WIDTHS]
    tables += [random_codebook(50, 101, 6, 64, pairs=pairs) for pairs in (False, True)]
    for group_size in (16, 48):
        tables += [make(50, 200, bits, group_size) for make in SINGLE_WEIGHT_KINDS.values() for bits in WIDTHS]
    for table in tables + [DenseWeight((randn(50, 100) * 1e-4).to(dtype)) for dtype in FLOATS]:
        assert torch.equal(ours.embed(ids, ours.load(table)), table.dequantize()[ids])
    for ops in backends(native):
        rows = ops.embed(torch.tensor([9, 10, 60], dtype=torch.int32), ops.load(tables[0]), first_id=10)
        assert torch.equal(rows, tables[0].dequantize()[:1] * torch.tensor([[0], [1], [0]]))


@pytest.mark.parametrize("int8", [True, False])
@pytest.mark.parametrize("pairs", [False, True])
@pytest.mark.parametrize("bits", WIDTHS)
def test_codebook_matmul(native, bits, pairs, int8):
    pair = ours, _ = backends(native, int8_activations=int8)
    for num_tokens, n, k, group_size in [(2, 70, 601, 128), (9, 5, 20, 64), (27, 9, 2270, 192)]:
        weight, x = random_codebook(n, k, bits, group_size, pairs=pairs), randn(num_tokens, k)
        assert linear_error(pair, x, weight, randn(n)) < ROUNDING
        layer = ours.load(weight)
        assert torch.equal(ours.linear(x, layer)[1:2], ours.linear(x[1:2], layer))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("entries", [(1, 1), (-1, -1), (-1, 1), (0, 0)])
def test_extreme_table_entries_overflow_no_integer_sum(native, bits, entries):
    weight = random_codebook(3, 128, bits, 128, pairs=True)
    weight = replace(weight, table=torch.tensor(entries).float().expand(2**bits, 2))
    ours, _ = backends(native, int8_activations=True)
    x = torch.tensor([[1.0, 1], [-1, -1], [1, -1]]).repeat(1, 64)
    torch.testing.assert_close(ours.linear(x, ours.load(weight)), x @ weight.dequantize().T, atol=1e-3, rtol=1e-5)


@pytest.mark.parametrize(("bits", "pairs"), [(3, False), (4, False), (4, True), (6, True), (8, True)])
def test_rounding_moves_a_gaussian_table_by_under_one_percent(bits, pairs):
    weight = random_codebook(1, 64, bits, 64, pairs=pairs)
    rounded = round_table(weight.table)
    assert rounded.integers.abs().max() <= (63 if bits <= 4 else 127)
    assert (rounded.values() - weight.table).norm() < 0.01 * weight.table.norm()


@pytest.mark.parametrize("unit", [1, 1 / 256])  # the second is computed, not looked up
@pytest.mark.parametrize("group_size", [16, 32])
def test_a_table_of_fp8_values_is_not_rounded(native, unit, group_size):
    table = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num()[:, None] * unit
    weight, x = replace(random_codebook(9, 320, 8, group_size), table=table), randn(3, 320)
    for ops in backends(native, int8_activations=True):
        assert relative_error(ops.linear(x, ops.load(weight)), x @ weight.dequantize().T) < ROUNDING
        assert torch.equal(ops.embed(torch.arange(9, dtype=torch.int32), ops.load(weight)), weight.dequantize())


@pytest.mark.parametrize(("num_inputs", "group_size"), [(320, 128), (608, 1024), (300, 128)])
@pytest.mark.parametrize("size", [1e-12, 1e8])
def test_an_fp8_product_ignores_the_batch_at_any_size_of_inputs(native, num_inputs, group_size, size):
    pair = ours, _ = backends(native)
    table = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num()[:, None] / 256
    weight, x = replace(random_codebook(70, num_inputs, 8, group_size), table=table), size * randn(15, num_inputs)
    assert linear_error(pair, x, weight, size * randn(70)) < ROUNDING
    layer = ours.load(weight)
    together = ours.linear(x, layer)
    for count in (1, 2, 3):
        assert torch.equal(ours.linear(x[-count:], layer), together[-count:])


@pytest.mark.parametrize(("bits", "group_size"), [(3, 96), (8, 96), (4, 48)])
def test_a_product_cut_up_to_fit_the_caches_has_the_bits_of_one_pass(native, bits, group_size):
    ours, _ = backends(native, int8_activations=True)
    layer, x = ours.load(random_affine(5, 4200, bits, group_size), randn(5)), randn(1203, 4200)
    rows = [0, 500, 601, 1202]
    assert torch.equal(ours.linear(x, layer)[rows], ours.linear(x[rows], layer))


@pytest.mark.parametrize(
    ("permute", "scale", "size"), [(True, False, 1), (False, True, 4), *((True, True, 2**p) for p in range(1, 10))]
)
def test_an_input_is_gathered_scaled_and_rotated(native, permute, scale, size):
    x, transform = randn(5, 100), random_transform(100, permute=permute, scale=scale, hadamard=size)
    expected = x if transform.gather is None else x[:, transform.gather] * (transform.gather >= 0)
    hadamard = torch.tensor([[(-1.0) ** (i & j).bit_count() for i in range(size)] for j in range(size)]) / size**0.5
    expected = ((expected * (transform.scale if scale else 1)).view(5, -1, size) @ hadamard).flatten(1)
    for ops in backends(native):
        assert relative_error(ops.prepare(among_nans(x), transform), expected) < 1e-5


@pytest.mark.parametrize("width", [6, 64, 102])
def test_rowwise_ops(native, width):
    x, y = among_nans(randn(300, 2 * width) * 4 + 1), among_nans(randn(300, 2 * width, seed=1))
    weight, bias = randn(width, seed=2), randn(width, seed=3)
    positions, frequencies = torch.arange(300, dtype=torch.int32) * 100, 0.5 ** torch.arange(width // 3)
    calls = [
        lambda ops: ops.add(x, y),
        lambda ops: ops.scale(x, 0.22),
        lambda ops: ops.norm(x, weight, None, eps=1e-5, center=False),
        lambda ops: ops.norm(x, weight, bias, eps=1e-2, center=True),
        lambda ops: ops.rotate(x, ops.rotary_angles(positions, frequencies, 1.2), width),
        lambda ops: ops.activate(x * 50, "silu", y),
        lambda ops: ops.activate(x, ClampedSwiglu(alpha=1.702, limit=2.0), y),
        lambda ops: ops.scale_by_position(x, positions, beta=0.1, period=700),
        lambda ops: ops.clamp(x, 3.0),
        lambda ops: ops.soft_cap(x, 3.0),
        lambda ops: ops.concat(x, y[:, :5]),
        lambda ops: ops.mean_square(x, 3 * width),
        lambda ops: ops.split_norm(x[:, :width], ops.mean_square(y, 3 * width), weight, eps=1e-2),
        *(lambda ops, kind=kind: ops.activate(x, kind) for kind in ("silu", "gelu", "gelu_tanh", "relu")),
    ]
    for number, call in enumerate(calls):
        assert relative_error(*map(call, backends(native))) < 1e-5, number


def test_limits_are_accurate_at_every_magnitude_and_keep_nan(native):
    magnitudes = torch.cat([torch.logspace(-20, 20, 401), torch.linspace(0, 30, 300), torch.tensor([torch.inf])])
    x = torch.stack([magnitudes, -magnitudes, magnitudes * torch.nan])
    calls = [
        lambda ops: ops.soft_cap(x, 30.0),
        lambda ops: ops.clamp(x, 8.0),
        lambda ops: ops.activate(x.abs(), ClampedSwiglu(alpha=1.702, limit=7.0), x.roll(1, 0)),
    ]
    for call in calls:
        torch.testing.assert_close(*map(call, backends(native)), rtol=2e-6, atol=0, equal_nan=True)


def attend_in_steps(ops, lengths, steps, heads, window, **options):
    """Each sequence's outputs, computed `steps[i][s]` tokens at a time in a cache full of NaN.

    The block after the last stays NaN. The other cache group names it, and so do the entries that left the window.
    """
    num_heads, num_kv_heads, head_dim = heads
    tables, num_blocks = shuffled_tables(lengths)
    cache = ops.new_kv_cache(num_blocks + 1, num_kv_heads, head_dim)
    for pages in (cache.keys, cache.values):
        pages.view(torch.uint8).fill_(0xFF)  # NaN in every float type
    widths = [num_heads * head_dim, num_kv_heads * head_dim, num_kv_heads * head_dim]
    inputs = [randn(length, sum(widths), seed=length) for length in lengths]
    done, outputs = [0] * len(lengths), [[] for _ in lengths]
    for counts in steps:
        spans = {s: range(done[s], done[s] + count) for s, count in enumerate(counts) if count}
        held = [without_pages_before_window(tables[s], span, window, num_blocks) for s, span in spans.items()]
        batch = as_second_group(make_batch(list(spans.values()), held), num_blocks)
        qkv = torch.cat([inputs[s][span.start : span.stop] for s, span in spans.items()]).split(widths, dim=1)
        out = ops.attention(*qkv, cache, batch, group=1, scale=head_dim**-0.5, window=window, **options)
        for (s, span), part in zip(spans.items(), out.split([len(span) for span in spans.values()]), strict=True):
            outputs[s].append(part)
            done[s] = span.stop
    return torch.cat([part for parts in outputs for part in parts])


@pytest.mark.parametrize("heads", [(9, 3, 64), (2, 2, 80), (7, 1, 24), (4, 1, 128)])
@pytest.mark.parametrize(
    ("window", "kv_dtype"), [(None, torch.float16), (5, torch.bfloat16), (21, torch.float32), (40, torch.int8)]
)
def test_paged_attention_matches_and_ignores_chunking(native, heads, window, kv_dtype):
    ours, reference = backends(native, kv_dtype=kv_dtype)
    lengths = [70, 3, 33]
    chunked = attend_in_steps(ours, lengths, [(17, 1, 0), (1, 1, 32), (50, 1, 0), (2, 0, 1)], heads, window)
    assert relative_error(chunked, attend_in_steps(reference, lengths, [lengths], heads, window)) < ROUNDING
    assert torch.equal(chunked, attend_in_steps(ours, lengths, [lengths], heads, window))


@pytest.mark.parametrize(("window", "kv_dtype"), [(None, torch.int8), (3, torch.float16), (270, torch.float16)])
def test_a_context_split_among_threads_has_the_bits_of_one_pass(native, window, kv_dtype):
    ours, reference = backends(native, kv_dtype=kv_dtype)
    lengths, heads = [530, 9], (2, 1, 16)
    steps = [(250, 1), (5, 1), (1, 1), (1, 1), (253, 1), (4, 1), (15, 2), (1, 1)]  # the short ones are split
    chunked = attend_in_steps(ours, lengths, steps, heads, window)
    assert relative_error(chunked, attend_in_steps(reference, lengths, [lengths], heads, window)) < ROUNDING
    assert torch.equal(chunked, attend_in_steps(ours, lengths, [lengths], heads, window))


@pytest.mark.parametrize(
    ("heads", "window", "kv_dtype", "sink_size", "soft_cap"),
    [
        ((8, 2, 16), 5, torch.float16, 3, None),
        ((2, 1, 16), None, torch.int8, 100, None),  # some sinks take all of the weight, and some none
        ((3, 3, 24), None, torch.bfloat16, None, 1.5),
        ((2, 1, 16), 270, torch.int8, 3, 50.0),
        ((2, 1, 512), None, torch.float16, None, None),
        ((2, 2, 256), 40, torch.int8, None, None),
    ],
)
def test_sinks_soft_caps_and_wide_heads_match_and_ignore_chunking(native, heads, window, kv_dtype, sink_size, soft_cap):
    ours, reference = backends(native, kv_dtype=kv_dtype)
    lengths, steps = [290, 9], [(250, 1), (5, 1), (1, 1), (1, 5), (33, 1)]
    sinks = None if sink_size is None else torch.linspace(-sink_size, sink_size, heads[0])
    attend = partial(attend_in_steps, heads=heads, window=window, sinks=sinks, soft_cap=soft_cap)
    chunked = attend(ours, lengths, steps)
    assert relative_error(chunked, attend(reference, lengths, [lengths])) < ROUNDING
    assert torch.equal(chunked, attend(ours, lengths, [lengths]))


def test_a_layer_without_keys_of_its_own_reads_an_earlier_layers_and_writes_nothing(native):
    q, k, v, later_q = randn(40, 192).split([64, 32, 32, 64], dim=1)
    batch = make_batch([range(33), range(7)], [[3, 0, 2], [1]])
    for ops in backends(native, kv_dtype=torch.int8):
        cache = ops.new_kv_cache(4, 2, 16)
        attend = partial(ops.attention, cache=cache, batch=batch, group=0, scale=0.25, window=20)
        attend(q, k, v)
        keys, values = cache.keys.clone(), cache.values.clone()
        shared = attend(later_q, None, None)
        assert torch.equal(cache.keys, keys) and torch.equal(cache.values, values)
        assert torch.equal(shared, attend(later_q, k, v))


@pytest.mark.parametrize("window", [1, 16, 17, 40])
@pytest.mark.parametrize("kv_dtype", [torch.float32, torch.int8])
def test_pages_that_left_the_window_do_not_reach_the_result(native, window, kv_dtype):
    lengths, heads = [300, 60], (2, 1, 16)
    steps = [(30, 47), (1, 1), (1, 1), (40, 1), (199, 9), (1, 0), (28, 1)]
    for ops in backends(native, kv_dtype=kv_dtype):
        whole = attend_in_steps(ops, lengths, [lengths], heads, window)  # in one step, no page has left
        assert relative_error(attend_in_steps(ops, lengths, steps, heads, window), whole) < ROUNDING


def test_an_8_bit_cache_has_the_stated_size_and_is_close_to_a_float_one(native):
    exact = attend_in_steps(ReferenceBackend(), [40], [[40]], (4, 2, 64), None)
    for ops in backends(native, kv_dtype=torch.int8):
        assert ops.new_kv_cache(5, 2, 64).nbytes == 5 * KV_BLOCK * 2 * kv_head_bytes(64, torch.int8) == 160 * 136
        assert 1e-3 < relative_error(attend_in_steps(ops, [40], [[40]], (4, 2, 64), None), exact) < 0.08


@pytest.mark.parametrize("spread", [0, 0.01, 1, 5])
def test_top_p_over_a_large_vocabulary_with_ties(native, spread):
    logits = (randn(12, 20_001) * spread).bfloat16().float()
    draws = [Draw(1, 0, top_p, 0, uniform) for top_p in (1e-6, 0.3, 0.9, 0.999) for uniform in (0.11, 0.52, 0.93)]
    ours, expected = (ops.sample(logits, draws) for ops in backends(native))
    assert ours == expected


def test_sampling_picks_the_reference_token(native):
    rng = random.Random(0)
    logits = randn(400, 1003) * 3
    logits[:, ::7] = -torch.inf
    draws = [
        Draw(
            rng.choice([0, 1e-9, 0.7, 2]),
            rng.choice([0, 1, 40, 5000]),
            rng.choice([0, 0.5, 0.95, 1]),
            rng.choice([0, 0.05, 1]),
            rng.choice([0, 1 - 2**-53]) if row % 2 else rng.random(),
        )
        for row in range(400)
    ]
    ours, expected = (ops.sample(among_nans(logits), draws) for ops in backends(native))
    assert ours[::2] == expected[::2]
    # At the very ends of the range, fp32 and fp64 may differ on which weights have underflowed.
    assert logits[range(400), ours].isfinite().all() and logits[range(400), expected].isfinite().all()


def test_sampling_flags_rows_without_a_distribution(native):
    logits = torch.tensor([[0, torch.nan, 1], [0, torch.inf, 1], [-torch.inf] * 3, [0, 99, 0]])
    for ops in backends(native):
        for temperature in (0, 1):
            assert ops.sample(logits, [Draw(temperature, 0, 1, 0, 0.5)] * 4) == [-1, -1, -1, 1]


@pytest.mark.parametrize("num_tokens", [1, 5, 25])
def test_recorded_layers_of_any_kinds_can_share_an_input(native, num_tokens):
    ours, _ = backends(native, int8_activations=True)
    weights = [random_affine(64, 160, 3, 32), random_codebook(64, 160, 6, 64, pairs=True)]
    weights += [random_affine(64, 160, 6, 16)]
    weights += [random_affine(64, 160, bits, 128, zeros=False) for bits in (8, 5, 4)]
    layers, x = [ours.load(weight, randn(64)) for weight in weights], randn(num_tokens, 160)

    def forward(_):
        ours.linear(x, layers[-1])  # unused, so that the next layer is given its buffer
        return reduce(ours.add, [ours.linear(x, layer) for layer in layers])

    replay = ours.capture(forward, make_batch([range(num_tokens)], [[0, 1]]))
    assert torch.equal(replay(BatchSize(num_tokens=num_tokens, num_seqs=1, num_logits=0)), forward(None))


def test_no_task_is_lost_among_more_threads_than_cores():
    many, one = CpuBackend(num_threads=9), CpuBackend(num_threads=1)
    for seed, num_outputs in enumerate([70, 300, 2000]):
        weight, x = random_affine(num_outputs, 1024, 4, 64), randn(2, 1024, seed=seed)
        layer, expected = many.load(weight), one.linear(x, one.load(weight))
        for step in range(200):
            time.sleep(0.002 * (step % 20 == 0))  # long enough for the threads to fall asleep
            assert torch.equal(many.linear(x * 2 ** (step % 2), layer), expected * 2 ** (step % 2))


def test_a_recording_replays_on_new_inputs_of_any_size(native):
    ours, _ = backends(native, int8_activations=True)
    table = ours.load(random_affine(64, 64, 4, 32))
    num_calls = 0

    def forward(batch):
        nonlocal num_calls
        num_calls += 1
        first = ours.embed(batch.token_ids, table)[:, :32]  # a slice must keep its buffer from being reused
        x = ours.embed(batch.positions, table)
        for _ in range(3):
            x = ours.add(x, ours.communicate(ours.linear(x, table), lambda part: part.mul_(0.5)))
        return ours.logit_rows(ours.add(x[:, 32:], first), batch)

    buffers = make_batch([range(9)], [[0]])
    replay = ours.capture(forward, buffers)
    for num_tokens, rows in [(9, [8, 0]), (2, [1]), (1, [])]:
        buffers.token_ids.random_(64, generator=torch.Generator().manual_seed(num_tokens))
        buffers.logit_rows[: len(rows)] = torch.tensor(rows)
        size = BatchSize(num_tokens=num_tokens, num_seqs=1, num_logits=len(rows))
        assert torch.equal(replay(size), forward(buffers.first(size)))
    assert num_calls == 1 + 3
