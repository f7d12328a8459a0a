"""`load`, `linear` and `embed` against the reference. Run by test_kernels.py."""

from dataclasses import replace

import pytest
import torch

from nybble_kernels.doctor.inputs import random_superblocks, random_trellis
from nybble_kernels.packing import WIDTHS, pack_codes
from nybble_kernels.reference.backend import ReferenceBackend
from nybble_kernels.trellis import CODES
from nybble_kernels.triton import layout
from nybble_kernels.triton.backend import TritonBackend
from nybble_kernels.triton.tiles import MAX_SMALL_BATCH, STEP_SIZES, TILES, Plan, Tiling
from nybble_kernels.weight_format import SUPERBLOCK_FORMATS
from nybble_kernels.weight_parts import read_part
from nybble_kernels.weights import AffineWeight, DenseWeight
from tests.builders import randn, random_affine, random_codebook, relative_error

REFERENCE = ReferenceBackend()
both_forms = pytest.mark.parametrize("num_tokens", [3, MAX_SMALL_BATCH + 3], ids=["small batch", "prefill"])


def assert_rows_close(actual, expected):
    """Within the roundings of a scale, an offset and the result, of eps / 2 each. A wrong code is far more."""
    bound = 1.5 * torch.finfo(actual.dtype).eps * expected.abs().amax(1, keepdim=True)
    assert ((actual.cpu().float() - expected).abs() <= bound).all()


@pytest.fixture
def check_linear(backend, dtype, guarded):
    def check(x, weight, bias=None, *, float32=False, margin=16):
        x = x.to(dtype)
        layer = backend.load(weight, None if bias is None else guarded(bias))
        y = backend.linear(guarded(x, margin), layer, float32=float32)
        assert y.dtype == (torch.float32 if float32 else dtype)
        # The scale, the offset, each weight and the result are rounded by up to eps / 2. A result's usual size is
        # that of its row of weights times that of x, and the worst of many errors is several times the usual one.
        expected = REFERENCE.linear(x, REFERENCE.load(weight, bias))
        row_sizes = weight.dequantize().norm(dim=1)
        if x.shape[1] == 1 and isinstance(weight, AffineWeight):  # a lone weight may be far smaller than its offset
            row_sizes = weight.scales[:, 0].abs() * 2**weight.bits
        usual = row_sizes * x.float().square().mean().sqrt()
        bound = 3 * torch.finfo(dtype).eps * (expected.abs() + usual) + 2**-24
        assert ((y.cpu().float() - expected).abs() <= bound).all()
        return relative_error(y, expected)

    return check


@both_forms
@pytest.mark.parametrize("zeros", [True, False], ids=["zeros", "symmetric"])
@pytest.mark.parametrize("bits", WIDTHS)
def test_every_width_multiplies(check_linear, bits, zeros, num_tokens):
    check_linear(randn(num_tokens, 250), random_affine(37, 250, bits, 128, zeros=zeros), randn(37))


@both_forms
@pytest.mark.parametrize("pairs", [False, True], ids=["singles", "pairs"])
@pytest.mark.parametrize("bits", WIDTHS)
def test_every_codebook_multiplies(check_linear, bits, pairs, num_tokens):
    check_linear(randn(num_tokens, 251), random_codebook(37, 251, bits, 128, pairs=pairs), randn(37))


@pytest.mark.parametrize(
    ("name", "bits"), [("Q2_K", 4), ("Q3_K", 4), ("Q4_K", 5), ("Q5_K", 6), ("Q6_K", 7), ("IQ4_XS", 4.5)]
)
def test_superblocks_are_widened_to_one_level_of_scales(backend, check_linear, name, bits):
    weight = random_superblocks(19, 512, name)
    factors = torch.logspace(-4, 0, 19)[:, None]  # down to subnormal scales
    weight = replace(weight, scales=(weight.scales * factors).half())
    if SUPERBLOCK_FORMATS[name].has_zeros:
        weight = replace(weight, min_scales=(weight.min_scales * factors).half())
        weight.multipliers[-1] = 0  # which leaves the row its minimums
    check_linear(16 * randn(3, 512), weight)
    planar = backend.load(weight).weight
    assert sum(part.nbytes for part in (planar.low, planar.high, planar.groups) if part is not None) == 19 * 64 * bits
    assert weight.format.widened.nbytes((1 << 20, 512)) // (1 << 20) == 64 * bits  # as the memory plan counts it


@pytest.mark.parametrize(("num_inputs", "group_size"), [(1, 64), (130, 64), (400, 192), (1100, 1024)])
@pytest.mark.parametrize(("bits", "pairs"), [(3, False), (5, False), (3, True)])
def test_codebook_groups_may_end_short(check_linear, bits, pairs, num_inputs, group_size):
    check_linear(randn(3, num_inputs), random_codebook(21, num_inputs, bits, group_size, pairs=pairs), margin=3)


@pytest.mark.parametrize(
    ("num_tokens", "weight"),
    [
        (1, lambda: random_affine(256, 4096, 4, 128)),
        (20, lambda: random_codebook(128, 14336, 8, 1024, pairs=True)),
        (130, lambda: random_affine(576, 1536, 4, 128, zeros=False)),
    ],
    ids=["keys of Llama 8B on four ranks", "rows of Llama 8B down", "SmolLM2 down"],
)
def test_real_shapes(check_linear, num_tokens, weight):
    weight = weight()
    check_linear(randn(num_tokens, weight.shape[1]), weight)


@pytest.mark.parametrize("name", TILES)
def test_every_tile_multiplies(backend, dtype, guarded, name):
    weight, x = random_affine(144, 640, 4, 128), randn(TILES[name].tokens - 1, 640).to(dtype)
    layer = backend.load(weight)
    if not TILES[name].fits(backend.card, layer.weight):
        pytest.skip("this card never gets that tile")
    tiling = Tiling((Plan(name, 2),) * len(STEP_SIZES))
    y = backend.linear(guarded(x), replace(layer, tiling=tiling))
    assert relative_error(y, REFERENCE.linear(x, REFERENCE.load(weight))) < 8 * torch.finfo(dtype).eps


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("weight", [random_affine(37, 250, 3, 64), random_codebook(37, 250, 8, 128, pairs=True)])
def test_a_long_prompt_decodes_the_weight_for_cublas(check_linear, weight, bias):
    check_linear(randn(STEP_SIZES[-1] + 1, 250), weight, randn(37) if bias else None)


@both_forms
def test_scales_far_apart_keep_their_precision(check_linear, num_tokens):
    weight = random_affine(16, 512, 4, 64, zeros=False)
    for factors in (torch.logspace(-3, 3, 16)[:, None], torch.logspace(-2, 1, 8)):  # between rows, and within one
        scaled = replace(weight, scales=(weight.scales * factors).half())
        check_linear(randn(num_tokens, 512) / factors.flatten()[-1], scaled)


@both_forms
@pytest.mark.parametrize(
    ("num_inputs", "group_size"),
    [(1, 32), (150, 16), (150, 48), (70, 32), (192, 64), (200, 96), (320, 128), (384, 256), (100, 4096)],
)
def test_groups_of_any_size_may_end_short(check_linear, num_inputs, group_size, num_tokens):
    check_linear(randn(num_tokens, num_inputs), random_affine(21, num_inputs, 3, group_size), margin=3)


@pytest.mark.parametrize(("num_tokens", "num_outputs"), [(1, 1), (17, 65), (MAX_SMALL_BATCH, 64), (129, 131)])
def test_edges_of_output_tiles(check_linear, num_tokens, num_outputs):
    check_linear(randn(num_tokens, 64), random_affine(num_outputs, 64, 4, 64), randn(num_outputs), margin=0)


@pytest.mark.parametrize("float32", [False, True])
def test_split_inputs_add_the_bias_once(check_linear, float32):
    check_linear(randn(5, 1650), random_affine(19, 1650, 4, 256), 10 * randn(19), float32=float32)


def test_a_token_gets_the_same_bits_in_any_small_batch(backend, dtype, guarded):
    layer = backend.load(random_affine(19, 1024, 4, 128))
    x = guarded(randn(MAX_SMALL_BATCH, 1024).to(dtype))
    together = backend.linear(x, layer, float32=True)
    for rows in (slice(0, 1), slice(37, 38), slice(5, 24)):
        assert torch.equal(backend.linear(x[rows], layer, float32=True), together[rows])


@both_forms
def test_activations_in_the_thousands_do_not_overflow(check_linear, num_tokens):
    weight = random_affine(16, 256, 8, 128)
    check_linear(8000 * randn(num_tokens, 256), replace(weight, scales=weight.scales / 32))


@both_forms
def test_a_large_mean_does_not_cancel_against_the_zero(check_linear, dtype, num_tokens):
    # Each row's weights nearly cancel, so an error that a whole group shares would show.
    halves = (40 * randn(16, 128)).round().clamp(-120, 120)
    codes = (130 + torch.stack([halves, -halves], dim=2).flatten(1)).to(torch.uint8)
    weight = random_affine(16, 256, 8, 128)
    weight = replace(weight, codes=pack_codes(codes, 8), zeros=torch.full_like(weight.zeros, 133.375))
    assert check_linear(1000 + 10 * randn(num_tokens, 256), weight) < 8 * torch.finfo(dtype).eps


@both_forms
@pytest.mark.parametrize("bits", [*WIDTHS, "dense"])
def test_float32_results_of_integers_are_exact(backend, dtype, guarded, bits, num_tokens):
    # Every sum fits fp32 but few fit 16 bits, so this sees one wrong code or one rounding on the way.
    weight = random_affine(16, 192, 8 if bits == "dense" else bits, 64, zeros=False)
    weight = replace(weight, scales=torch.ones_like(weight.scales))
    weight = DenseWeight(weight.dequantize()) if bits == "dense" else weight
    x = (100 * randn(num_tokens, 192, seed=1)).round().to(dtype)
    y = backend.linear(guarded(x), backend.load(weight), float32=True)
    assert torch.equal(y.cpu(), REFERENCE.linear(x, REFERENCE.load(weight)))


@pytest.mark.parametrize("bias", [False, True])
def test_dense_layers_multiply(check_linear, bias):
    check_linear(randn(5, 70), DenseWeight(randn(33, 70, seed=1)), randn(33) if bias else None)


def test_columns_need_not_be_adjacent(backend, dtype, guarded):
    layer = backend.load(random_affine(8, 64, 4, 32))
    x = guarded(randn(64, 3).to(dtype)).T
    assert torch.equal(backend.linear(x, layer), backend.linear(x.contiguous(), layer))


def test_no_tokens_give_no_rows(backend, dtype, device):
    for weight in (random_affine(8, 64, 4, 32), DenseWeight(randn(8, 64))):
        layer = backend.load(weight, randn(8))
        assert backend.linear(torch.zeros(0, 64, dtype=dtype, device=device), layer, float32=True).shape == (0, 8)
        assert backend.embed(torch.zeros(0, dtype=torch.int32, device=device), layer).shape == (0, 64)


@pytest.mark.parametrize(("group_size", "zeros"), [(16, False), (32, True), (64, False), (128, True)])
@pytest.mark.parametrize("bits", WIDTHS)
def test_embedding_rows(backend, dtype, guarded, monkeypatch, bits, group_size, zeros):
    monkeypatch.setattr(layout, "_CHUNK_WEIGHTS", 7 * 128)  # so that the table is repacked in several chunks
    weight = random_affine(30, 123, bits, group_size, zeros=zeros)
    ids = torch.tensor([29, 0, 7, 7, *range(28, 13, -1)], dtype=torch.int32)
    assert_rows_close(backend.embed(guarded(ids), backend.load(weight)), weight.dequantize()[ids])


@pytest.mark.parametrize(("pairs", "group_size"), [(False, 16), (False, 128), (True, 64)])
@pytest.mark.parametrize("bits", WIDTHS)
def test_codebook_embedding_rows(backend, dtype, guarded, bits, pairs, group_size):
    weight = random_codebook(30, 123, bits, group_size, pairs=pairs)
    ids = torch.tensor([29, 0, 7, 7], dtype=torch.int32)
    assert_rows_close(backend.embed(guarded(ids), backend.load(weight)), weight.dequantize()[ids])


def test_dense_embedding_rows_are_exact(backend, dtype, guarded):
    values, ids = randn(9, 20), torch.tensor([8, 0, 8], dtype=torch.int32)
    assert torch.equal(backend.embed(guarded(ids), backend.load(DenseWeight(values))).cpu(), values[ids].to(dtype))


@pytest.mark.parametrize("weight", [random_affine(9, 40, 4, 32), DenseWeight(randn(9, 40))], ids=["packed", "dense"])
def test_ids_outside_a_shard_give_zeros(backend, dtype, guarded, weight):
    ids = torch.tensor([0, 99, 100, 108, 109, 2**30], dtype=torch.int32)
    rows = backend.embed(guarded(ids), backend.load(weight), first_id=100)
    assert_rows_close(rows, REFERENCE.embed(ids, REFERENCE.load(weight), first_id=100))


@pytest.mark.parametrize("group_size", [16, 32, 64, 128])
def test_repacking_adds_only_a_gain_for_each_row(backend, group_size):
    for bits in WIDTHS:
        for zeros in (True, False):
            weight = random_affine(5, 640, bits, group_size, zeros=zeros)
            assert backend.load(weight).nbytes == weight.nbytes + 5 * 4


@pytest.mark.parametrize("bits", CODES)
def test_trellis_values_are_exact(backend, guarded, monkeypatch, bits):
    monkeypatch.setattr(layout, "_CHUNK_WEIGHTS", 7 * 256)  # so that the table is repacked in several chunks
    weight = random_trellis(30, 251, bits, 128, history=bits != 4)
    weight = replace(weight, scales=weight.scales.sign() * torch.tensor([2.0, 0.25]).half())
    ids = torch.tensor([30, *range(29, -2, -1)], dtype=torch.int32)  # the first and the last are outside
    rows = backend.embed(guarded(ids), backend.load(weight))
    assert torch.equal(rows.cpu().float(), REFERENCE.embed(ids, REFERENCE.load(weight)))


@pytest.mark.parametrize(
    ("bits", "num_tokens", "num_inputs", "group_size"),
    [(2, 3, 5, 128), (3, MAX_SMALL_BATCH + 3, 300, 256), (5, STEP_SIZES[-1] + 1, 130, 4096)],
)
def test_trellis_weights_multiply(check_linear, bits, num_tokens, num_inputs, group_size):
    check_linear(randn(num_tokens, num_inputs), random_trellis(21, num_inputs, bits, group_size), randn(21), margin=3)


def test_trellis_lanes_run_on_through_splits_and_ranks(device, guarded):
    # With integers every sum is exact, so one value that had lost its earlier symbols would show.
    backend = TritonBackend(device, dtype=torch.float16)
    whole = random_trellis(9, 384, 4, 128)
    whole = replace(whole, scales=torch.ones_like(whole.scales))
    x = (100 * randn(3, 384, seed=1)).round().half()
    tiling = Tiling((Plan("16x64", 2),) * len(STEP_SIZES))
    total = torch.zeros(3, 9)
    for columns in (slice(0, 128), slice(128, 384)):
        part = read_part(whole.format, lambda name, *index: whole.tensors()[name][index], whole.shape, columns=columns)
        layer = replace(backend.load(part), tiling=tiling)
        total += backend.linear(guarded(x[:, columns]), layer, float32=True).cpu()
    assert torch.equal(total, REFERENCE.linear(x, REFERENCE.load(whole)))


def test_repacking_a_trellis_weight_adds_its_history_and_offsets(backend):
    weight = random_trellis(5, 640, 3, 256)
    assert backend.load(weight).nbytes == weight.nbytes + 5 * (4 + 16 + 3 * 2)


def test_float32_is_refused(device):
    with pytest.raises(ValueError, match="Use float16 or bfloat16"):
        TritonBackend(device, dtype=torch.float32)
