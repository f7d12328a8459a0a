"""The start-up checks on a mixture of experts: they find one wrong expert, and forgive a router's near ties."""

import logging
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Barrier

import msgspec
import pytest
import torch
from safetensors.torch import load_file, save_file

from nybble import LLM, NybbleError
from nybble_kernels.cpu.backend import CpuBackend
from nybble_kernels.reference.backend import ReferenceBackend
from nybble_kernels.routing import Routing, split_routes
from nybble_model.checkpoint import Checkpoint
from nybble_model.nn.decoder import Decoder
from nybble_model.planning.sharding import Shard, make_shard
from nybble_model.storage.folder import ModelFolder
from nybble_model.storage.manifest import write_manifest
from nybble_model.storage.tensor_store import checksum
from nybble_quantize.job.pipeline import quantize_model
from nybble_quantize.job.recipe import Recipe
from nybble_server.worker.expert_check import check_experts
from nybble_server.worker.kernel_check import check_kernels
from nybble_server.worker.near_ties import is_near_tie
from nybble_server.worker.rounding_survey import RoundingSurvey
from tests.builders import randn
from tests.models import save_model
from tests.server.worker.stand_ins import SoundKernels, use_backend

EXPERTS = "model.layers.1.mlp.experts"
IDLE = 5  # the expert that no token chooses


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Its router's bias keeps every token from one expert."""
    folder = save_model(tmp_path_factory.mktemp("glm"), "glm4_moe", first_k_dense_replace=0, n_group=1, topk_group=1)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.1.mlp.gate.e_score_correction_bias"][IDLE] = -10
    save_file(tensors, folder / "model.safetensors")
    return folder


def quantize(source, output, bits):
    recipe = Recipe(method="rtn", bits=bits, group_size=32, measures_loss=False)
    quantize_model(ModelFolder(path=source, name="tiny"), output, recipe, quiet=True)
    return output


@pytest.fixture(scope="module")
def quantized(source, tmp_path_factory):
    return quantize(source, tmp_path_factory.mktemp("quantized"), bits=4)


def with_a_wrong_expert(quantized, folder, module):
    """The idle expert gets its neighbour's codes, and the checksums are made to agree."""
    shutil.copytree(quantized, folder)
    name = f"{EXPERTS}.{module}.codes"
    (path,) = (path for path in folder.glob("*.safetensors") if name in load_file(path))
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    by_expert = tensors[name].unflatten(0, (6, -1))
    by_expert[IDLE] = by_expert[IDLE - 1]
    save_file(tensors, path)
    manifest = Checkpoint(quantized).manifest
    checksums = manifest.checksums | {name: checksum([tensors[name]])}
    write_manifest(folder, msgspec.structs.replace(manifest, checksums=checksums))
    return folder


@pytest.mark.parametrize("module", ["gate_proj", "up_proj", "down_proj"])
def test_one_wrong_expert_that_no_token_chooses_stops_the_server(quantized, tmp_path, module):
    wrong = with_a_wrong_expert(quantized, tmp_path / "wrong", module)
    with pytest.raises(NybbleError, match=f"expert {IDLE} of {EXPERTS} differs from the quantizer's by [0-9]+%\\. "):
        LLM(wrong, device="cpu")


def test_a_sound_model_passes_and_the_probes_text_alone_would_miss_the_wrong_expert(quantized, tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        sound = LLM(quantized, device="cpu")
    assert "All 12 experts match the probe" in caplog.text
    wrong = LLM(with_a_wrong_expert(quantized, tmp_path / "wrong", "down_proj"), device="cpu", verify=False)
    probe, options = Checkpoint(quantized).manifest.probe.token_ids, {"max_tokens": 0, "echo": True, "logprobs": 0}
    assert wrong.generate(probe, **options).logprobs == sound.generate(probe, **options).logprobs


class WrongForOneExpert(SoundKernels):
    def expert_linear(self, x, experts, routes):
        chosen, weights = split_routes(routes)
        return super().expert_linear(x, experts, torch.cat([chosen.clamp_max(IDLE - 1).float(), weights], dim=1))


def test_a_gpu_kernel_that_reads_the_wrong_expert_stops_the_server(quantized, monkeypatch):
    settings = {"backend": "reference", "device": "cpu", "threads": 1, "dtype": "bfloat16", "max_model_len": 48}
    use_backend(monkeypatch, SoundKernels)
    LLM(quantized, **settings)
    use_backend(monkeypatch, WrongForOneExpert)
    with pytest.raises(NybbleError, match=f"expert {IDLE} of"):
        LLM(quantized, **settings)


def test_tensor_ranks_check_their_experts_together(quantized, tmp_path):
    barrier, parts = Barrier(2, timeout=60), {}

    def verdict(folder, rank):
        def all_reduce(x):
            parts[rank] = x.clone()
            barrier.wait()
            x.copy_(parts[0] + parts[1])
            barrier.wait()

        checkpoint, ops = Checkpoint(folder), CpuBackend(num_threads=1, int8_activations=True)
        decoder = Decoder(ops, checkpoint, make_shard(checkpoint.spec, 2, [0, 2], rank), all_reduce)
        try:
            return check_experts(ops, decoder, checkpoint.manifest.probe)
        except NybbleError as error:
            return error.cause

    wrong = with_a_wrong_expert(quantized, tmp_path / "wrong", "up_proj")
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(verdict, [quantized] * 2, range(2))) == [None, None]
        first, second = pool.map(verdict, [wrong] * 2, range(2))
    assert first == second and f"expert {IDLE} of" in first


@pytest.mark.parametrize(("error", "passes"), [(0.07, True), (0.9, False)])
def test_coarse_activations_are_forgiven_up_to_a_point(quantized, error, passes):
    class Coarse(CpuBackend):
        def expert_linear(self, x, experts, routes):
            y = super().expert_linear(x, experts, routes)
            is_rounded = experts.stacked is not self.without_rounding(experts.stacked)
            return y * (1 + error) if is_rounded else y

    checkpoint, ops = Checkpoint(quantized), Coarse(num_threads=1, int8_activations=True)
    decoder = Decoder(ops, checkpoint, Shard.whole(checkpoint.spec))
    if passes:
        check_experts(ops, decoder, checkpoint.manifest.probe)
    else:
        with pytest.raises(NybbleError, match="5 more of that layer differ too"):
            check_experts(ops, decoder, checkpoint.manifest.probe)


def test_a_probe_without_signatures_is_refused(quantized):
    checkpoint, ops = Checkpoint(quantized), ReferenceBackend()
    decoder = Decoder(ops, checkpoint, Shard.whole(checkpoint.spec))
    with pytest.raises(NybbleError, match="lacks the signatures of model.layers.0"):
        check_experts(ops, decoder, msgspec.structs.replace(checkpoint.manifest.probe, experts={}))


def test_overrides_that_change_the_experts_skip_their_check(quantized, caplog):
    with caplog.at_level(logging.INFO):
        LLM(quantized, device="cpu", hf_overrides={"hidden_act": "relu"})
    assert "experts match" not in caplog.text and "its probe is not replayed" in caplog.text


@pytest.mark.parametrize("groups", [{}, {"num_groups": 8, "top_groups": 3}])
def test_no_token_whose_experts_rounding_changes_is_missed(groups):
    routing = Routing(scoring="sigmoid", top_k=8, normalize=True, selection_bias=0.05 * randn(128, seed=3), **groups)
    exact = randn(2000, 128)
    rounded, actual = (exact + 0.003 * randn(2000, 128, seed=seed) for seed in (1, 2))
    expected, chosen = (split_routes(ReferenceBackend().route(x, routing))[0].sort().values for x in (exact, actual))
    is_changed = (expected != chosen).any(1)
    is_tie = is_near_tie(exact, rounded, routing, 4)
    assert is_changed.sum() > 20 and is_tie[is_changed].all() and is_tie.float().mean() < 0.5


class BreaksTiesOtherwise(SoundKernels):
    def route(self, logits, routing):
        return super().route(logits + 1e-4 * torch.arange(logits.shape[1]), routing)


class DoesNotNormalize(SoundKernels):
    def route(self, logits, routing):
        return super().route(logits, replace(routing, normalize=False))


def test_the_kernel_check_forgives_ties_but_not_a_wrong_router(tmp_path):
    path = save_model(tmp_path, "mixtral") / "model.safetensors"
    tensors = load_file(path)
    router = tensors["model.layers.1.block_sparse_moe.gate.weight"]
    router[1] = router[0]
    save_file(tensors, path)
    checkpoint = Checkpoint(tmp_path)

    def check(kernels):
        ops = kernels(dtype=torch.float16, kv_dtype=torch.float16)
        check_kernels(ops, checkpoint, Shard.whole(checkpoint.spec), 256, 512)

    check(BreaksTiesOtherwise)
    with pytest.raises(NybbleError, match="computes model.layers.1 wrongly"):
        check(DoesNotNormalize)


def survey(folder):
    checkpoint, ops = Checkpoint(folder), CpuBackend(num_threads=1, int8_activations=True)
    shard = Shard.whole(checkpoint.spec)
    return RoundingSurvey(ops, checkpoint, Decoder(ops, checkpoint, shard), shard, None).run(may_widen_cache=True)


def test_experts_are_spared_8_bit_activations_for_an_outlier_and_not_for_a_changed_choice(tmp_path):
    """Among this many experts some token's one choice changes, and with it all of its log-probabilities."""
    source = save_model(tmp_path / "source", "mixtral", num_local_experts=64, num_experts_per_tok=1)
    report = survey(quantize(source, tmp_path / "sound", bits=8))
    assert max(report.token_errors) > 0.3 and not report.spared and not report.widens_cache

    tensors = load_file(source / "model.safetensors")
    experts = "model.layers.1.block_sparse_moe.experts"
    for expert in range(64):
        tensors[f"{experts}.{expert}.w3.weight"][5] *= 1000
        tensors[f"{experts}.{expert}.w2.weight"][:, 5] = 0
    save_file(tensors, source / "model.safetensors")
    assert survey(quantize(source, tmp_path / "outlier", bits=8)).spared == [f"{experts}.down_proj"]
