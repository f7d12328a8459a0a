import pytest
import torch

import nybble
from nybble.locate import locate_model
from nybble_model.compute import ComputeConfig
from nybble_model.storage.manifest import read_manifest
from nybble_quantize.quality import evidence
from nybble_server.config import ModelConfig


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("length", [2, 100, 256])
def test_a_model_of_any_size_is_measured_on_2048_tokens(device, length):
    for num_parameters in (10**6, 10**9, 10**12):
        assert evidence.num_evidence_windows(num_parameters, torch.device(device), length=length) * (length - 1) >= 2048


def test_the_copy_for_serving_has_the_same_probe_but_states_no_loss(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(evidence, "_CPU_BUDGET_FLOPS", 0)  # as for a large model
    measured = read_manifest(nybble.quantize(tiny, tmp_path / "q", samples=0, search_paths=0, progress=False))
    assert 2048 <= measured.evidence.num_tokens < 2048 + 256
    assert 0 < measured.evidence.kl_stderr < measured.evidence.kl

    cached = locate_model(tiny, ModelConfig(bits=4), ComputeConfig(device="cpu"))
    probe = read_manifest(cached).probe
    assert probe.token_ids == measured.probe.token_ids
    assert probe.logprobs == pytest.approx(measured.probe.logprobs, abs=1e-3)
    assert nybble.inspect(cached)["evidence"] is None
    for page in ("README.md", "report.html"):
        assert "not measured; nybble eval" in (cached / page).read_text()
    assert nybble.evaluate(cached, windows=1, progress=False)["kl"] > 0
