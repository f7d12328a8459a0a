"""How allocation chooses between trellis codes and the formats that decode faster."""

import itertools
import random

import pytest

import nybble
from nybble import NybbleError
from nybble_model.checkpoint import Checkpoint
from nybble_quantize.allocation.allocator import Allocator
from nybble_quantize.allocation.knapsack import allocate, allocate_in_time, total_of
from nybble_quantize.allocation.sensitivity import prior_sensitivities, typical_error
from nybble_quantize.allocation.speed import time_per_weight, weights_read
from nybble_quantize.job.recipe import Recipe, quick_recipe
from tests.models import save_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 3}
    return Checkpoint(save_model(tmp_path_factory.mktemp("wider"), tie_word_embeddings=False, **sizes))


def plan(model, recipe):
    """The schemes, and their bytes, decoding time and predicted loss."""
    recipe = recipe.resolved(model.spec)
    allocator, priors, counts = Allocator(model, recipe), prior_sensitivities(model.layout), weights_read(model.layout)
    schemes = allocator.allocated(priors)
    nbytes = sum(matrix.nbytes for matrix in allocator.paper(schemes).matrices.values())
    time = sum(count * time_per_weight(schemes[name]) for name, count in counts.items())
    loss = sum(priors[name] * typical_error(scheme, recipe.steps) for name, scheme in schemes.items())
    return schemes, nbytes, time, loss


@pytest.mark.parametrize("bits", [2.5, 4])
def test_auto_keeps_its_speed_and_trellis_loses_least(model, bits):
    settings = [{"search_paths": 0}, {}, {"method": "trellis"}]
    schemes, sizes, times, losses = zip(*(plan(model, Recipe(bits=bits, **each)) for each in settings), strict=True)
    assert max(sizes) < 1.02 * min(sizes)
    assert times[0] / times[1] >= 0.85 > times[0] / times[2]
    assert losses[0] > losses[1] > losses[2]
    assert {scheme.type for scheme in schemes[0].values()} == {"affine"}
    assert schemes[1]["model.embed_tokens"].type == "trellis"  # which decoding hardly reads


def test_the_copy_for_serving_needs_no_search(model):
    schemes, *_ = plan(model, quick_recipe(4, "cpu", None))
    assert {scheme.type for scheme in schemes.values()} == {"affine"}


def test_bits_go_below_two_as_far_as_the_model_allows(model):
    assert plan(model, Recipe(bits=1.8))[1] < plan(model, Recipe(bits=2))[1]
    with pytest.raises(NybbleError, match=r"as small as --bits 1.5. Use 2 or more"):
        plan(model, Recipe(bits=1.5, method="hqq", group_size=16, overrides=("embed_tokens=8", "lm_head=8")))


@pytest.mark.parametrize("seed", range(10))
def test_an_allocation_keeps_its_time_limit_and_is_near_the_best(seed):
    rng = random.Random(seed)
    kinds = [(bits, gain, time) for bits in (3, 4) for gain, time in ((1, bits), (0.6, 2 * bits))]
    weights = [rng.uniform(0.3, 3) for _ in range(6)]
    choices = [[(bits, weight * gain * 4.0**-bits) for bits, gain, _ in kinds] for weight in weights]
    times = [[time for *_, time in kinds]] * len(weights)
    sizes, losses = ([[option[part] for option in options] for options in choices] for part in (0, 1))
    budget = rng.uniform(18, 24)
    fast = [2 * index for index in allocate([options[::2] for options in choices], budget)]
    limit = rng.uniform(1, 1.8) * total_of(times, fast)

    def is_allowed(picks):
        return total_of(sizes, picks) <= budget and total_of(times, picks) <= limit

    chosen = allocate_in_time(choices, times, budget, limit, known=fast)
    least = min(total_of(losses, picks) for picks in filter(is_allowed, itertools.product(range(4), repeat=6)))
    assert is_allowed(chosen) and total_of(losses, chosen) <= 1.25 * least


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"search_paths": 3}, "search_paths cannot be 3"),
        ({"method": "trellis", "search_paths": 0}, "needs a search"),
        ({"method": "trellis", "group_size": 64}, "cannot have groups of 64"),
        ({"method": "trellis", "target": "gptq"}, "needs a rotation"),
        ({"method": "gptq", "search_paths": 8}, "--method gptq uses no trellis codes"),
        ({"target": "gptq", "search_paths": 8}, "--target gptq uses no trellis codes"),
        ({"allocation": "uniform", "search_paths": 8}, "at one width uses no trellis codes"),
    ],
)
def test_a_search_that_would_not_happen_is_refused(tiny, tmp_path, settings, message):
    with pytest.raises(NybbleError, match=message):
        nybble.quantize(tiny, tmp_path / "packed", **settings)
