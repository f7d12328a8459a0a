"""The NEON kernels, cross-compiled and run under qemu. On an Arm machine test_cpu.py runs them natively."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from nybble_kernels.backend import Draw
from nybble_kernels.cpu.native import load_module
from nybble_kernels.doctor.inputs import random_superblocks, random_trellis
from nybble_kernels.packing import WIDTHS
from nybble_kernels.reference.backend import ReferenceBackend
from nybble_kernels.routing import Routing
from nybble_kernels.slots import conv_slot_size, delta_slot_size
from nybble_kernels.tables import round_table
from nybble_kernels.transform import InputTransform
from nybble_kernels.trellis import CODES
from nybble_kernels.weight_format import SUPERBLOCK_FORMATS
from nybble_kernels.weights import AffineWeight, DenseWeight, SuperblockWeight, TrellisWeight
from tests.builders import make_batch, randn, random_affine, random_codebook, relative_error

COMPILER, QEMU = "aarch64-linux-gnu-g++", "qemu-aarch64"
FORMATS = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.int8: "int8"}
ROUNDING = 5e-5

pytestmark = pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which(QEMU)),
    reason="needs a cross compiler and qemu (apt-get install g++-aarch64-linux-gnu qemu-user)",
)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    here, program = Path(__file__).parent, tmp_path_factory.mktemp("neon") / "driver"
    flags = "-std=c++17 -O1 -ffp-contract=off -march=armv8.2-a+dotprod -DNYBBLE_NEON -DNYBBLE_MODULE=neon -static"
    flags += " -DNYBBLE_NO_UNROLLING"
    sources = [f"-I{here.parents[1] / 'kernels/csrc'}", here / "neon_driver.cpp"]
    subprocess.run([COMPILER, *flags.split(), "-pthread", *sources, "-o", program], check=True)
    return program


@pytest.fixture
def run(driver):
    def run(op, x, width, numbers=(), tensors=()):
        data = [b"" if t is None else t.contiguous().view(torch.uint8).numpy().tobytes() for t in (x, *tensors)]
        command = [QEMU, "-cpu", "neoverse-n1", driver, op, *map(str, (len(x), width, x.shape[1], *numbers))]
        stream = b"".join(len(part).to_bytes(8, "little") + part for part in data)
        output = subprocess.run(command, input=stream, stdout=subprocess.PIPE, check=True).stdout
        return torch.frombuffer(bytearray(output), dtype=torch.float32).view(len(x), width)

    return run


def format_number(name):
    return load_module("portable").Format[name].value


def linear(run, x, weight, int8):
    if isinstance(weight, DenseWeight):
        numbers, tensors = (format_number(FORMATS[weight.values.dtype]), 0, 0, 0, 1, 0), [weight.values]
    elif isinstance(weight, AffineWeight):
        numbers = format_number("affine"), weight.bits, weight.group_size, int(weight.zeros is not None), 1, int(int8)
        tensors = [weight.codes, weight.scales, weight.zeros]
    elif isinstance(weight, TrellisWeight):
        numbers = format_number("trellis"), weight.bits, weight.group_size, 0, 1, int(int8)
        tables = torch.tensor([weight.code.first, weight.code.second], dtype=torch.uint8)
        tensors = [weight.codes, weight.scales, None, tables, weight.history]
    elif isinstance(weight, SuperblockWeight):
        integers, *grid = (None,) if weight.table is None else round_table(weight.table)
        layout = weight.bits, weight.group_size, int(weight.format.has_zeros), 1
        numbers = format_number(weight.format.type), *layout, int(int8), *grid
        levels = [weight.scales, weight.min_scales, weight.multipliers, weight.min_multipliers]
        tensors = [weight.codes, *levels, weight.table, integers]
    else:
        integers, *grid = round_table(weight.table)
        layout = weight.bits, weight.group_size, 0, weight.weights_per_code
        numbers = format_number("codebook"), *layout, int(int8), *grid
        tensors = [weight.codes, weight.scales, None, weight.table, integers]
    return run("linear", x, weight.shape[0], numbers, tensors)


@pytest.mark.parametrize(("cpu", "isa"), [("neoverse-n1", b"neon"), ("cortex-a72", b"portable")])
def test_neon_is_chosen_only_where_there_are_dot_instructions(driver, cpu, isa):
    assert subprocess.check_output([QEMU, "-cpu", cpu, driver, "isa"]) == isa


@pytest.mark.parametrize("bits", WIDTHS)
def test_packed_matmuls_match_and_ignore_the_batch(run, bits):
    weights = [random_affine(21, 200, bits, 64, zeros=zeros) for zeros in (False, True)]
    weights += [random_codebook(21, 200, bits, 128, pairs=pairs) for pairs in (False, True)]
    weights += [random_affine(21, 200, bits, 16), random_affine(21, 200, bits, 48, zeros=False)]
    weights += [random_codebook(21, 200, bits, 16)]
    if bits in CODES:
        weights += [random_trellis(21, 200, bits, 128, history=bits % 2 == 0)]
    x = randn(27, 200)
    for weight in weights:
        for int8 in (False, True):
            reference, y = ReferenceBackend(int8_activations=int8), linear(run, x, weight, int8)
            assert relative_error(y, reference.linear(x, reference.load(weight))) < ROUNDING
        assert all(torch.equal(linear(run, x[:count], weight, True), y[:count]) for count in (1, 6))


@pytest.mark.parametrize("name", SUPERBLOCK_FORMATS)
def test_superblocks_with_tiny_scales_match_and_ignore_the_batch(run, name):
    weight, x = random_superblocks(21, 512, name), 1e-3 * randn(27, 512)
    assert weight.scales.abs().min() < 2**-14  # subnormal, so a product of two scales in fp16 would vanish
    for int8 in (False, True):
        reference, y = ReferenceBackend(int8_activations=int8), linear(run, x, weight, int8)
        assert relative_error(y, reference.linear(x, reference.load(weight))) < ROUNDING
    assert all(torch.equal(linear(run, x[:count], weight, True), y[:count]) for count in (1, 6))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_dense_matmul(run, dtype):
    x, values = randn(11, 301), randn(21, 301, seed=1).to(dtype)
    assert relative_error(linear(run, x, DenseWeight(values), False), x @ values.float().T) < ROUNDING


@pytest.mark.parametrize("kv_dtype", FORMATS)
def test_attention(run, kv_dtype):
    q, k, v = randn(270, 96).split([48, 24, 24], dim=1)
    reference, batch = ReferenceBackend(kv_dtype=kv_dtype), make_batch([range(270)], [list(range(17))])
    expected = reference.attention(q, k, v, reference.new_kv_cache(17, 1, 24), batch, group=0, scale=0.2, window=None)
    actual = run("attention", q, 48, (24, 24, format_number(FORMATS[kv_dtype])), (k, v))
    assert relative_error(actual, expected) < ROUNDING


def test_attention_with_sinks_and_a_soft_cap(run):
    q, k, v = randn(20, 96).split([48, 24, 24], dim=1)
    reference, batch, sinks = ReferenceBackend(), make_batch([range(20)], [[0, 1]]), randn(2)
    cache = reference.new_kv_cache(2, 1, 24)
    expected = reference.attention(q, k, v, cache, batch, group=0, scale=0.2, window=None, sinks=sinks, soft_cap=2.0)
    actual = run("attention", q, 48, (24, 24, format_number("fp32"), 2.0), (k, v, sinks))
    assert relative_error(actual, expected) < ROUNDING


def test_latent_attention(run):
    q_latent, q_rope, latent, k_rope = randn(20, 104).split([60, 18, 20, 6], dim=1)
    reference, batch = ReferenceBackend(kv_dtype=torch.float16), make_batch([range(20)], [[0, 1]])
    cache = reference.new_latent_cache(2, 20, 6)
    expected = reference.latent_attention(q_latent, q_rope, latent, k_rope, cache, batch, group=0, scale=0.2)
    assert relative_error(run("latent", q_latent, 60, (18, 20, 6), (q_rope, latent, k_rope)), expected) < ROUNDING


def test_recurrent_ops(run):
    reference, batch = ReferenceBackend(), make_batch([range(20)], [[0, 1]])
    x, taps = randn(20, 70), randn(4, 70, seed=1)
    expected = reference.causal_conv(x, taps, reference.new_slot_cache(1, conv_slot_size(70, 4, 0), 0), batch)
    assert relative_error(run("conv", x, 70, [4], [taps]), expected) < ROUNDING

    q, *others = x.split([11, 11, 44, 2, 2], dim=1)
    others += [torch.tensor([0.02, 1.0]), randn(2)]
    cache = reference.new_slot_cache(1, delta_slot_size(2, 11, 22, 0), 0)
    expected = reference.delta_rule(q, *others, cache, batch, key_dim=11)
    assert relative_error(run("delta", q, 44, (11, 44, 2, 2), others), expected) < ROUNDING


def test_routing(run):
    logits = randn(9, 30)
    expected = ReferenceBackend().route(logits, Routing(scoring="softmax", top_k=4, normalize=True))
    torch.testing.assert_close(run("route", logits, 8), expected)


def test_rowwise_ops_and_sampling(run):
    reference, x, scale = ReferenceBackend(), 3 * randn(9, 512), randn(512, seed=1)
    for size in (2, 8, 16, 512):
        expected = reference.prepare(x, InputTransform(scale=scale, hadamard=size))
        assert relative_error(run("prepare", x, 512, [size], [scale]), expected) < 1e-5
    assert (
        relative_error(run("norm", x, 512, [], [scale]), reference.norm(x, scale, None, eps=1e-5, center=True)) < 1e-5
    )
    assert relative_error(run("silu", x, 512), reference.activate(x, "silu")) < 1e-5
    assert run("sample", x, 1).flatten().tolist() == reference.sample(x, [Draw(1, 0, 0.9, 0, 0.4)] * 9)
