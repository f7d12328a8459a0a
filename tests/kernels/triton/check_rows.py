"""The ops that work on each row by itself, against the reference. Run by test_kernels.py."""

from typing import get_args

import pytest
import torch

from nybble_kernels.backend import Activation, ClampedSwiglu
from nybble_kernels.reference.backend import ReferenceBackend
from tests.builders import randn, random_transform

REFERENCE = ReferenceBackend()


def assert_rounded_once(actual, expected, dtype):
    assert actual.dtype == dtype
    torch.testing.assert_close(actual.float().cpu(), expected, rtol=0.51 * torch.finfo(dtype).eps, atol=1e-5)


@pytest.mark.parametrize(
    ("num_inputs", "hadamard"), [(1, 1), (70, 1), (70, 2), (577, 64), (1536, 512), (14336, 2048), (5000, 4096)]
)
@pytest.mark.parametrize(("permute", "scale"), [(True, True), (False, False), (False, True)])
def test_inputs_are_gathered_scaled_and_rotated(backend, dtype, guarded, num_inputs, hadamard, permute, scale):
    x = randn(2, num_inputs).to(dtype)
    transform = random_transform(num_inputs, permute=permute, scale=scale, hadamard=hadamard)
    y = backend.prepare(guarded(x, margin=3), transform.to(backend.device))
    assert_rounded_once(y, REFERENCE.prepare(x, transform), dtype)


@pytest.mark.parametrize(("num_runs", "width"), [(1, 1), (1, 80), (1, 5120), (9, 128), (11, 96)])
@pytest.mark.parametrize("center", [False, True], ids=["rms", "layer"])
def test_norms_of_rows_and_of_heads(backend, dtype, guarded, num_runs, width, center):
    x = (300 + 300 * randn(3, num_runs * width)).to(dtype)  # its squares overflow fp16
    weight, bias = randn(width, seed=1), randn(width, seed=2) if center else None
    y = backend.norm(guarded(x, margin=3), guarded(weight), guarded(bias) if center else None, eps=1e-5, center=center)
    assert_rounded_once(y, REFERENCE.norm(x, weight, bias, eps=1e-5, center=center), dtype)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("kind", get_args(Activation))
def test_activations(backend, dtype, guarded, kind, gated):
    x = (3 * randn(2, 2 * 1100)).to(dtype)
    x[0, :2] = torch.tensor([-2000, 2000])
    (gate, up), (our_gate, our_up) = x.chunk(2, dim=1), guarded(x, margin=3).chunk(2, dim=1)
    y = backend.activate(our_gate, kind, our_up if gated else None)
    assert_rounded_once(y, REFERENCE.activate(gate, kind, up if gated else None), dtype)


def test_clamped_swiglu(backend, dtype, guarded):
    x, kind = (5 * randn(2, 2 * 70)).to(dtype), ClampedSwiglu(alpha=1.702, limit=7.0)
    (gate, up), (our_gate, our_up) = x.chunk(2, dim=1), guarded(x, margin=3).chunk(2, dim=1)
    assert_rounded_once(backend.activate(our_gate, kind, our_up), REFERENCE.activate(gate, kind, up), dtype)


SMALL_OPS = {
    "clamp": lambda ops, x, y: ops.clamp(x, 0.75),
    "multiply": lambda ops, x, y: ops.multiply(x, y),
    "soft_cap": lambda ops, x, y: ops.soft_cap(x, 2.5),
    "concat": lambda ops, x, y: ops.concat(x[:, :1000], y[:, :77]),
    "split_norm": lambda ops, x, y: ops.split_norm(x, ops.mean_square(y, 3000), y[0].float(), eps=0.1),
}


@pytest.mark.parametrize("name", SMALL_OPS)
def test_small_ops(backend, dtype, guarded, name):
    x = (3 * randn(2, 2 * 1100)).to(dtype)
    y = SMALL_OPS[name](backend, *guarded(x, margin=3).chunk(2, dim=1))
    assert_rounded_once(y, SMALL_OPS[name](REFERENCE, *x.float().chunk(2, dim=1)), dtype)


def test_queries_are_scaled_by_their_position(backend, dtype, guarded):
    x, positions = randn(4, 70).to(dtype), torch.tensor([0, 15, 16, 100_000], dtype=torch.int32)
    y = backend.scale_by_position(guarded(x, margin=3), guarded(positions, margin=1), beta=0.1, period=16)
    assert_rounded_once(y, REFERENCE.scale_by_position(x, positions, beta=0.1, period=16), dtype)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_capped_logits_keep_fp32_precision_and_limits_keep_nan(backend, dtype, guarded):
    sizes = torch.cat([torch.logspace(-6, 4, 200), torch.tensor([0, torch.inf, torch.nan])])
    x = torch.stack([sizes, -sizes])
    capped, clamped = backend.soft_cap(guarded(x), 30), backend.clamp(guarded(x.to(dtype)), 0.3)
    torch.testing.assert_close(capped.cpu(), REFERENCE.soft_cap(x, 30), rtol=2e-6, atol=0, equal_nan=True)
    torch.testing.assert_close(clamped.cpu(), REFERENCE.clamp(x.to(dtype), 0.3), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("num_heads", "head_dim", "num_pairs"), [(1, 2, 1), (5, 80, 10), (13, 96, 48), (32, 128, 64)])
def test_whole_and_partial_rotation(backend, dtype, guarded, num_heads, head_dim, num_pairs):
    x = randn(3, num_heads * head_dim).to(dtype)
    angles = REFERENCE.rotary_angles(torch.tensor([0, 7, 100_000]), randn(num_pairs).abs(), 1.2)
    y = backend.rotate(guarded(x, margin=3), guarded(angles), head_dim)
    assert_rounded_once(y, REFERENCE.rotate(x, angles, head_dim), dtype)


def test_scaling_rounds_the_product_and_not_the_factor(backend, dtype, guarded):
    x = randn(3, 70).to(dtype)
    assert_rounded_once(backend.scale(guarded(x, margin=3), 0.22), x.float() * 0.22, dtype)


def test_no_tokens_give_no_rows(backend, dtype, device):
    x, vector = torch.zeros(0, 8, dtype=dtype, device=device), torch.ones(8, device=device)
    assert backend.prepare(x, random_transform(8).to(device)).shape == (0, 8)
    assert backend.norm(x, vector, None, eps=1e-5, center=False).shape == (0, 8)
    assert backend.concat(x, x).shape == (0, 16) and backend.mean_square(x, 8).shape == (0, 1)
    assert backend.activate(x, "silu", x).shape == backend.rotate(x, x.float(), 8).shape == (0, 8)
