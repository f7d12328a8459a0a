"""`sample` against the reference. Run by test_kernels.py."""

import math
import random

import pytest
import torch

from nybble_kernels.backend import Draw
from nybble_kernels.reference.backend import ReferenceBackend
from nybble_kernels.triton import sampling
from nybble_kernels.triton.backend import TritonBackend
from tests.builders import randn

GREEDY = Draw(temperature=0.0, top_k=0, top_p=1.0, min_p=0.0, uniform=0.0)


@pytest.fixture
def sample(device, guarded, monkeypatch):
    monkeypatch.setattr(sampling, "_BLOCK", 512)  # so that a small vocabulary has several blocks
    backend = TritonBackend(device, dtype=torch.float16)
    return lambda logits, draws: backend.sample(guarded(logits, margin=4), draws)


def random_draw(rng):
    return Draw(
        temperature=rng.choice([0.0, 1e-35, 0.3, 1.0, 5.0]),
        top_k=rng.choice([0, 0, 1, 7, 200, 10**9]),
        top_p=rng.choice([1.0, 1.0, 0.95, 0.4, 1e-9]),
        min_p=rng.choice([0.0, 0.0, 0.05, 1.0]),
        uniform=rng.random(),
    )


@pytest.mark.parametrize("vocab_size", [1, 37, 1300])
@pytest.mark.parametrize("has_ties", [False, True])
def test_any_filters_draw_the_references_token(sample, vocab_size, has_ties):
    rng = random.Random(vocab_size)
    draws = [random_draw(rng) for _ in range(40)]
    logits = 3 * randn(len(draws), vocab_size)
    logits = logits.round() if has_ties else logits
    logits[::3, 1::2] = -math.inf  # as under a grammar
    assert sample(logits, draws) == ReferenceBackend().sample(logits, draws)


@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-53])
def test_the_ends_of_the_range_draw_a_kept_token(sample, uniform):
    logits = torch.full((1, 1300), -math.inf)
    logits[0, [600, 601, 900]] = randn(3)
    assert sample(logits, [GREEDY._replace(temperature=1.0, uniform=uniform)]) == [900 if uniform else 600]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_row_that_is_not_finite_has_no_token(sample, temperature):
    logits = randn(4, 1300)
    logits[0, 1299], logits[1, 5], logits[2] = math.nan, math.inf, -math.inf
    draws = [GREEDY._replace(temperature=temperature, top_p=0.9)] * 4
    assert sample(logits, draws)[:3] == [-1, -1, -1]


def test_greedy_takes_the_first_of_equals(sample):
    logits = torch.zeros(1, 1300)
    logits[0, [1030, 700, 513]] = 1
    assert sample(logits, [GREEDY]) == [513]
