"""A mixture of experts through every method, --fit, resuming, `sensitivity` and `compare`."""

import errno
import shutil
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

import nybble
from nybble import LLM, NybbleError
from nybble.comparison.measurements import Speed, measure_speed
from nybble.comparison.row_process import RowProcess
from nybble_kernels.routing import split_routes
from nybble_model.checkpoint import Checkpoint
from nybble_model.export.dense import dense_matrix
from nybble_model.storage import writer
from nybble_quantize.calibration import calibrator
from nybble_quantize.calibration.experts import ExpertInputs
from nybble_quantize.calibration.statistics import StatisticsAccumulator
from nybble_quantize.job.recipe import METHODS
from tests.builders import randn, relative_error
from tests.models import random_ids, save_model, transformers_logprobs

FEW = {"samples": 4, "seq_len": 64, "progress": False}
EXPERTS = "model.layers.1.mlp.experts"
ROUTER = "model.layers.1.mlp.gate"
UNREACHED = 4


@pytest.fixture(autouse=True)
def _little_evidence(monkeypatch):
    monkeypatch.setattr("nybble_quantize.quality.evidence.MAX_TOKENS", 256)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A dense layer, and then a shared expert beside six others. The router never chooses one of those."""
    sizes = {"hidden_size": 64, "intermediate_size": 32, "moe_intermediate_size": 32, "n_shared_experts": 1}
    folder = save_model(tmp_path_factory.mktemp("glm"), "glm4_moe", n_group=1, topk_group=1, head_dim=16, **sizes)
    tensors = load_file(folder / "model.safetensors")
    tensors[f"{ROUTER}.e_score_correction_bias"] = -10.0 * (torch.arange(6) == UNREACHED)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def shards(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


@pytest.mark.parametrize(
    ("method", "reads_text"), [*((name, steps.calibrates) for name, steps in METHODS.items()), ("auto", False)]
)
def test_every_method_rounds_every_expert_and_keeps_the_router(source, tmp_path, method, reads_text):
    settings = FEW if reads_text else {"samples": 0, "progress": False}
    folder = nybble.quantize(source, tmp_path, method=method, allocation="uniform", bits=4, **settings)
    original, quantized = Checkpoint(source), Checkpoint(folder)
    assert torch.equal(quantized.matrices[ROUTER].read().values, original.matrices[ROUTER].read().values)
    for module in (f"{EXPERTS}.{name}_proj" for name in ("gate", "up", "down")):
        weights, rounded = (
            dense_matrix(each.matrices[module], torch.float32).view(6, -1) for each in (original, quantized)
        )
        errors = (rounded - weights).norm(dim=1) / weights.norm(dim=1)
        assert errors.min() > 0.03 and errors.max() < 0.16, module  # 4 bits lose about 0.1

    notes = " ".join(quantized.manifest.cost.notes)
    assert ("No calibration token went to 1 of the 6 experts" in notes) == reads_text
    assert quantized.manifest.probe.experts.keys() == {EXPERTS}
    LLM(folder, device="cpu", max_num_seqs=1).close()  # which replays the probe


def test_an_expert_is_fitted_to_its_own_tokens_by_their_weights_and_an_unreached_one_to_the_pool():
    x = randn(200, 8) * torch.arange(1, 9)
    chosen = torch.tensor([[0, 1], [1, 2]]).repeat(100, 1)
    routes = torch.cat([chosen, randn(200, 2, seed=1).sigmoid()], dim=1)
    sums, experts = StatisticsAccumulator(8, x.device), ExpertInputs(4)
    sums.add(x)
    pooled = sums.finish()
    for half in (slice(0, 120), slice(120, None)):
        experts.add(x[half], torch.ones(len(x[half]), 1), routes[half])

    own = x[1::2] * split_routes(routes)[1][1::2, 1:]
    hessian = own.T @ own / own.square().sum(0).mean()
    expected = (100 * hessian + 4 * pooled.hessian) / 104
    assert relative_error(experts.statistics(2, None, pooled).hessian, expected) < 1e-4
    assert experts.num_unreached == 1 and torch.equal(experts.statistics(3, None, pooled).hessian, pooled.hessian)


def test_only_one_experts_hessian_and_one_copy_of_a_sublayer_are_held(source, tmp_path, monkeypatch):
    def one_at_a_time(make):
        def watched(*arguments):
            assert all(reference() is None for reference in made)
            result = make(*arguments)
            made.append(weakref.ref(result))
            return result

        made = []
        return watched

    monkeypatch.setattr(ExpertInputs, "statistics", one_at_a_time(ExpertInputs.statistics))
    monkeypatch.setattr(calibrator, "Sublayer", one_at_a_time(calibrator.Sublayer))
    nybble.quantize(source, tmp_path, method="gptq", allocation="uniform", **FEW)


def test_a_huge_weight_in_a_router_is_no_obstacle(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "source")
    tensors = load_file(source / "model.safetensors")
    tensors[f"{ROUTER}.weight"] = tensors[f"{ROUTER}.weight"].index_fill(1, torch.tensor([3]), 3000)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    quantized = Checkpoint(nybble.quantize(folder, tmp_path / "q", method="rtn", allocation="uniform", progress=False))
    assert torch.equal(quantized.matrices[ROUTER].read().values, tensors[f"{ROUTER}.weight"])


def test_a_stopped_run_resumes_to_the_same_bytes_probe_and_notes(source, tmp_path, monkeypatch):
    settings = FEW | {"bits": 3.5, "search_paths": 2, "overrides": ["mlp.experts.up_proj=dense"]}
    whole, save = nybble.quantize(source, tmp_path / "whole", **settings), writer.save_file

    def full_disk(tensors, path, **options):
        if "model-00004" in path.name:  # the head's, after the layer of experts
            raise OSError(errno.ENOSPC, "No space left on device")
        save(tensors, path, **options)

    with monkeypatch.context() as patch, pytest.raises(NybbleError, match="No space left.*resumes"):
        patch.setattr(writer, "save_file", full_disk)
        nybble.quantize(source, tmp_path / "q", **settings)
    resumed = nybble.quantize(source, tmp_path / "q", **settings)
    assert shards(resumed) == shards(whole)
    ours, theirs = Checkpoint(resumed).manifest, Checkpoint(whole).manifest
    assert ours.probe == theirs.probe and ours.cost.notes == theirs.cost.notes
    assert f"{EXPERTS}.up_proj" not in ours.layers and f"{EXPERTS}.gate_proj" in ours.layers


def test_fit_gives_a_checkpoint_with_which_a_server_holds_the_load(source, tmp_path, monkeypatch):
    load = {"max_model_len": 256, "max_num_seqs": 4}
    at_4_bits = nybble.inspect(source, bits=4, samples=0, device="cpu", **load)["plan"]["ranks"][0]
    needed_bytes = at_4_bits["weights_bytes"] + at_4_bits["working_bytes"] + 4 * at_4_bits["kv_bytes_per_context"]
    device_bytes = round(needed_bytes / 0.9)
    settings = {"fit": f"{500 + device_bytes / 1e6}MB", "samples": 0, "search_paths": 0, "progress": False}
    folder = nybble.quantize(source, tmp_path, **settings, **load)
    assert 3 < nybble.inspect(folder)["layers"][f"{EXPERTS}.down_proj"]["bits_per_weight"] < 7
    monkeypatch.setattr("nybble_server.worker.memory_meter.free_memory_bytes", lambda **_: device_bytes)
    limits = LLM(folder, device="cpu", **load)._engine.workers.limits
    assert limits.num_blocks * limits.block_size >= 4 * 256


@pytest.mark.parametrize("module", [f"{EXPERTS}.up_proj", f"{EXPERTS}.down_proj"])
def test_sensitivity_predicts_the_kl_divergence_that_transformers_measures(source, tmp_path, module):
    windows = [random_ids(128, seed) for seed in range(4)]
    settings = {"method": "rtn", "bits": 5, "group_size": 32, "progress": False}
    rows = nybble.sensitivity(source, calibration=windows, samples=4, seq_len=128, **settings)
    by_name = {row["name"]: row["kl"] for row in rows}
    assert ROUTER not in by_name and "mlp.experts.down_proj" in repr(rows)
    packed = nybble.quantize(source, tmp_path / "packed", overrides=["*=dense", f"{module}=5"], **settings)
    dense = nybble.export(packed, tmp_path / "dense")
    p, q = (torch.cat([transformers_logprobs(model, ids) for ids in windows]) for model in (source, dense))
    assert by_name[module] == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=0.3)


def test_compare_scores_mixtures_of_experts(source, tmp_path, monkeypatch):
    def in_this_process(self, function, *arguments):
        return Speed(50.0) if function is measure_speed else function(*arguments)

    monkeypatch.setattr(RowProcess, "call", in_this_process)
    monkeypatch.setattr("nybble.comparison.table.Comparison.plot", lambda self, path: None)
    rows = nybble.compare(
        source, tmp_path, methods=["rtn"], bits=[3, 8], text=random_ids(96), seq_len=32, progress=False
    )
    coarse, fine = (row["kl"] for row in rows if row["kl"])
    assert 0 < 10 * fine < coarse
