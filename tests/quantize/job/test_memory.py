"""The quantizer's memory budget is true, and what it took is given back."""

from itertools import accumulate

import pytest
import torch

import nybble
from nybble.locate import locate_model
from nybble_kernels.transform import InputTransform
from nybble_model.checkpoint import Checkpoint
from nybble_model.compute import ComputeConfig
from nybble_model.storage.weight_files import SafetensorsFile
from nybble_quantize.calibration.rotation import transform_inputs
from nybble_quantize.calibration.statistics import StatisticsAccumulator
from nybble_quantize.job import memory
from nybble_quantize.methods.solver import sample_rows
from nybble_server.config import ModelConfig
from tests.builders import randn
from tests.models import save_model


def peak_bytes(function):
    """The most that torch's allocator held at once, with the temporaries inside its ops."""
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def statistics(width):
    sums = StatisticsAccumulator(width, torch.device("cpu"))
    sums.add(randn(50, width))
    return sums.finish()


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(("width", "hadamard"), [(96, 32), (640, 128), (300, 1)])
def test_statistics_are_transformed_and_factored_in_strips_as_they_would_be_whole(width, hadamard, in_place):
    transform = InputTransform(scale=randn(width, seed=3).exp(), hadamard=hadamard)
    matrix = transform_inputs(torch.eye(width), transform).double()
    before, given = statistics(width), statistics(width)
    after = given.transformed(transform, in_place=in_place)
    hessian = matrix.T @ before.hessian.double() @ matrix
    unit = hessian.diagonal().mean()
    torch.testing.assert_close(after.hessian, (hessian / unit).float(), atol=1e-3, rtol=1e-3)
    assert torch.equal(given.hessian, before.hessian) != in_place

    order = after.factor.order
    damped = after.hessian[order][:, order] + after.damping * torch.eye(width)
    lower = after.factor.lower
    torch.testing.assert_close(lower.T * after.factor.variances @ lower, damped, atol=1e-3, rtol=1e-4)


def test_transforming_and_factoring_a_hessian_takes_room_for_two_more():
    inputs = statistics(2048)
    transform = InputTransform(scale=torch.ones(2048), hadamard=128)
    assert peak_bytes(lambda: inputs.transformed(transform, in_place=True).factor) < 2.1 * inputs.hessian.nbytes


@pytest.mark.parametrize(
    ("family", "sizes", "settings"),
    [
        ("llama", (64, 1536), {"samples": 1, "seq_len": 32, "allocation": "uniform"}),  # the Hessians lead
        ("gemma3_text", (64, 1536), {"samples": 1, "seq_len": 32, "allocation": "uniform"}),
        ("llama", (128, 384), {"samples": 8, "seq_len": 256, "method": "rtn", "allocation": "measured"}),  # autograd
        ("mixtral", (128, 384), {"samples": 8, "seq_len": 256, "method": "gptq", "allocation": "measured"}),
    ],
)
def test_the_budget_covers_the_peak_and_is_not_far_above_it(tmp_path, monkeypatch, family, sizes, settings):
    source = save_model(tmp_path / "s", family, hidden_size=sizes[0], intermediate_size=sizes[1], num_hidden_layers=1)
    needs = []

    def watched(checkpoint, recipe, texts, device):
        needs.append(memory.memory_needs(checkpoint, recipe, texts, on_gpu=False))

    monkeypatch.setattr("nybble_quantize.job.pipeline.check_memory", watched)
    monkeypatch.setattr("nybble_quantize.quality.evidence.MAX_TOKENS", 256)
    monkeypatch.setattr(memory, "_VOCABULARY_SCAN_BYTES", 0)  # it would dwarf so small a model
    peak = peak_bytes(lambda: nybble.quantize(source, tmp_path / "q", progress=False, **settings))
    assert peak <= needs[0].host_bytes + needs[0].device_bytes <= 1.5 * peak


def test_sampling_a_large_head_reads_only_the_sampled_rows(tmp_path, monkeypatch):
    head = Checkpoint(save_model(tmp_path, vocab_size=20_000)).matrices["lm_head"]
    expected, read_runs, sizes = head.read().dequantize()[:: 20_000 // 256], SafetensorsFile._read_runs, []

    def watched(file, values, offsets):
        sizes.append(values.nbytes)
        return read_runs(file, values, offsets)

    monkeypatch.setattr(SafetensorsFile, "_read_runs", watched)
    assert torch.equal(sample_rows(head, torch.device("cpu")), expected) and sizes == [expected.nbytes]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_quantizing_at_load_gives_the_gpus_memory_back(tiny_copy, tmp_path, monkeypatch):
    monkeypatch.setenv("NYBBLE_CACHE_DIR", str(tmp_path / "cache"))
    before = torch.cuda.memory_reserved()
    torch.cuda.reset_peak_memory_stats()
    locate_model(tiny_copy, ModelConfig(bits=4), ComputeConfig(device="cuda"))
    assert torch.cuda.max_memory_allocated() > 0 and torch.cuda.memory_reserved() <= before
