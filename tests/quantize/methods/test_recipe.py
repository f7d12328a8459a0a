"""The parts of the recipe that keep it from fitting one token, or one text."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from nybble_model.checkpoint import Checkpoint
from nybble_model.nn.layer import DecoderLayer
from nybble_quantize.calibration.backends import ExactBackend
from nybble_quantize.calibration.drift import DriftAccumulator, drift_shares, with_sample_first
from nybble_quantize.calibration.sinks import FirstTokens, with_sink
from nybble_quantize.calibration.statistics import InputStatistics
from nybble_quantize.calibration.stream import Stream
from nybble_quantize.calibration.token_weights import token_factors
from nybble_quantize.job.recipe import METHODS
from tests.builders import randn, relative_error
from tests.quantize.methods.test_methods import inputs_of, rounded


def topic(num_tokens, seed):
    """Inputs with some strong directions of their own."""
    return randn(num_tokens, 96, seed=seed) @ randn(96, 128, seed=seed + 1) + randn(num_tokens, 128, seed=seed + 2)


def output_error(x, weight, result):
    return float((x @ (result - weight).T).square().mean())


@pytest.mark.parametrize("size", [1e-3, 1e4])
def test_a_first_token_has_the_same_weight_whatever_its_size(size):
    x = randn(400, 16)
    positions = torch.arange(400) % 200
    x[positions == 0] *= size
    x[7] = 0
    expected = torch.ones(400).masked_fill(positions == 0, 20)
    expected[7] = 0
    torch.testing.assert_close((x * token_factors(x, positions)).square().sum(1), expected)


def test_a_direction_that_all_tokens_share_does_not_raise_the_damping_of_the_others():
    x = randn(4000, 128)
    shifted = x + 3 * randn(1, 128, seed=1)
    plain, biased = (inputs_of(each).damping * float(each.square().mean()) for each in (x, shifted))
    assert biased == pytest.approx(plain, rel=0.05)


@pytest.mark.parametrize("method", ["auto", "trellis"])
def test_feedback_gains_on_like_text_and_loses_little_on_unlike_text(method):
    weight, like, unlike = randn(64, 128, seed=9), topic(4000, seed=1), topic(4000, seed=4)
    inputs = inputs_of(like[:2000])
    without = rounded(weight, METHODS[method], 4, InputStatistics(energy=inputs.energy.clone()), group_size=128)
    result = rounded(weight, METHODS[method], 4, inputs, group_size=128)
    assert output_error(like[2000:], weight, result) < 0.85 * output_error(like[2000:], weight, without)
    assert output_error(unlike, weight, result) < 1.4 * output_error(unlike, weight, without)


@pytest.mark.parametrize(("method", "bits"), [("gptq", 8), ("auto", 8), ("trellis", 6)])
def test_half_of_the_drift_in_a_sample_is_made_up_for(method, bits):
    x, weight, lacking = randn(12000, 128), randn(16, 128, seed=1), randn(16, 128, seed=2)
    weight /= weight.norm(dim=0)
    sums = DriftAccumulator(weight.shape, x.device)
    sums.add(x[:8000], x[:8000] @ lacking.T)
    inputs = replace(inputs_of(x), drift=sums.finish())
    expected = 0.5 / (1 + inputs.damping) * lacking
    moved = rounded(weight, METHODS[method], bits, inputs, group_size=128) - weight
    assert (moved - expected).norm() < 0.12 * expected.norm()


def test_the_drift_of_massive_tokens_does_not_move_the_weights_for_all():
    x, residual, drift = randn(2000, 64), randn(2000, 16, seed=1), 0.05 * randn(2000, 16, seed=2)
    x[5::20] = x[5]  # a delimiter, whose residual is huge and off by the same 2% each time
    residual[5::20] = 100 * residual[5]
    drift[5::20] = 0.02 * residual[5]
    drift[7] *= 1000  # and one ordinary token that went astray
    sums = DriftAccumulator((16, 64), x.device)
    sums.add(x, drift * drift_shares(residual, torch.arange(2000) % 500))
    assert (x @ sums.finish().T).norm(dim=1).median() < 0.15 * drift.norm(dim=1).median()  # chance gives 0.09


@pytest.mark.parametrize(("count", "length"), [(1, 5), (64, 512), (17, 512), (100, 300), (5, 10000)])
def test_the_sample_for_the_drift_is_spread_over_the_text(count, length):
    windows = [[index] * length for index in range(count)]
    ordered, size = with_sample_first(windows)
    assert sorted(ordered) == windows and size * length <= max(8192, length)
    assert size == 1 or ordered[:size][-1][0] >= (count - 1) // 2


def test_the_short_last_window_may_begin_a_batch_once_the_sample_comes_first(tiny, monkeypatch):
    monkeypatch.setattr("nybble_quantize.calibration.stream.BATCH_TOKENS", 200)
    monkeypatch.setattr("nybble_quantize.calibration.drift.MOST_TOKENS", 200)
    windows, _ = with_sample_first([*([index] * 100 for index in range(4)), [9] * 5])
    assert [len(window) for window in windows] == [100, 100, 5, 100, 100]  # in batches of two
    checkpoint, ops = Checkpoint(tiny), ExactBackend(torch.device("cpu"))
    together, *apart = (Stream(each, checkpoint, ops) for each in (windows, *([window] for window in windows)))
    for stream in (together, *apart):
        stream.advance(DecoderLayer(ops, checkpoint, checkpoint.spec.layers[0]))
    assert relative_error(together.hidden, torch.cat([stream.hidden for stream in apart])) < 1e-5


def test_first_tokens_have_the_inputs_that_transformers_computes(tiny):
    checkpoint, model, seen = Checkpoint(tiny), AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32), {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, arguments, name=name: seen.update({name: arguments[0][:, 0]}))
    token_ids = [0, *(2**power for power in range(20) if 2**power < checkpoint.spec.vocab_size)]
    with torch.no_grad():
        model(torch.tensor(token_ids)[:, None])
    first_tokens = FirstTokens(checkpoint, ExactBackend(torch.device("cpu")))
    for layer in checkpoint.spec.layers:
        for site, energy in first_tokens.advance(layer).items():
            square = seen[next(iter(site.modules))].square()
            assert relative_error(energy, (square / square.sum(1, keepdim=True)).sum(0)) < 0.01


def test_without_text_a_known_sink_loses_far_less_and_other_tokens_little_more():
    weight, others, sink = randn(64, 1024), randn(200, 1024, seed=1), randn(1, 1024, seed=2)
    sink[0, 77] = 3000
    energies = [torch.ones(1024), with_sink(torch.ones(1024), sink[0].square())]
    blind, knowing = (rounded(weight, METHODS["auto"], 4, InputStatistics(energy=each)) for each in energies)
    assert output_error(sink, weight, knowing) < 0.1 * output_error(sink, weight, blind)
    assert output_error(others, weight, knowing) < 1.1 * output_error(others, weight, blind)
