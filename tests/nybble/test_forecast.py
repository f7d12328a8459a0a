"""`inspect --bits` foretells, from a config alone, what `quantize` then writes and takes."""

import shutil

import pytest
import torch
from typer.testing import CliRunner

import nybble
from nybble import NybbleError
from nybble.cli import app
from nybble_quantize.job import forecast, memory
from tests.mock_hub import MockHub
from tests.models import save_model

FEW = {"samples": 2, "seq_len": 32}


@pytest.mark.parametrize(
    ("family", "settings", "tolerance"),
    [
        ("llama", {"bits": 3.5, **FEW}, 0.01),
        ("gemma3_text", {"bits": 4, "method": "higgs"}, 0.01),
        ("gpt2", {"bits": 3, "method": "hqq", "group_size": 32, "overrides": ["c_fc=dense"]}, 0),
        ("qwen2", {"bits": 4, "method": "awq", "target": "awq", **FEW}, 0),
    ],
)
def test_the_forecast_is_what_quantize_writes(tmp_path, monkeypatch, family, settings, tolerance):
    monkeypatch.setattr("nybble_quantize.quality.evidence.MAX_TOKENS", 256)
    monkeypatch.setattr(forecast, "MAX_TOKENS", 256)
    sizes = {} if family == "gpt2" else {"hidden_size": 64, "intermediate_size": 192}
    source = save_model(tmp_path / "source", family, dtype=torch.bfloat16, **sizes)
    (tmp_path / "bare").mkdir()
    expected = nybble.inspect(shutil.copy(source / "config.json", tmp_path / "bare"), device_memory="1GB", **settings)

    needs = []
    monkeypatch.setattr(
        "nybble_quantize.job.pipeline.check_memory",
        lambda model, recipe, texts, _: needs.append(memory.memory_needs(model, recipe, texts, on_gpu=False)),
    )
    packed = nybble.quantize(source, tmp_path / "packed", progress=False, **settings)
    actual = nybble.inspect(packed, device_memory="1GB")
    for read in (
        lambda summary: summary["memory"]["weights_bytes"],
        lambda summary: summary["bits_per_weight"],
        lambda summary: summary["plan"]["ranks"][0]["weights_bytes"],
        lambda summary: summary["plan"]["kv_tokens"],
    ):
        assert read(expected) == pytest.approx(read(actual), rel=tolerance, abs=0)
    # test_memory.py holds these needs against what torch allocates.
    assert expected["quantizer"]["cpu_bytes"] == forecast._PROCESS_BYTES + needs[0].host_bytes + needs[0].device_bytes


def test_the_command_downloads_no_weights(tiny, tmp_path, monkeypatch):
    with MockHub() as hub:
        hub.use_in_this_process(monkeypatch, tmp_path)
        hub.add_repo("org/tiny", tiny)
        result = CliRunner().invoke(app, ["inspect", "org/tiny", "--bits", "4"])
    assert all(words in result.stdout for words in ("bits each", "of RAM on a CPU", "KV of a context")), result.output
    assert not any("safetensors" in path for _, path in hub.requests)


def test_what_cannot_be_forecast_is_refused(tiny, packed):
    for model, settings, message in [
        (packed, {"bits": 4}, "already quantized"),
        (tiny, {"bits": 4, "samples": 10**12}, "--samples cannot be"),
        (tiny, {"bits": 9}, "from 1.5 to 8"),
        (tiny, {"method": "rtn"}, "--method describes a quantization.*Add --bits"),
    ]:
        with pytest.raises(NybbleError, match=message):
            nybble.inspect(model, **settings)
