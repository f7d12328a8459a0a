"""The benchmarks at toy size on the CPU."""

import importlib
import json
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import nybble
from nybble_kernels.doctor import roofline, timing
from tests.models import logprob_gap, random_ids, save_model
from tests.processes import serving

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def run_cpu_kernels(monkeypatch, capsys, flags):
    """The lines that the script prints, and the kind and the tokens of each row that has a share of the roofline."""
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setattr(timing, "uncached_bytes", lambda device: 1 << 20)
    monkeypatch.setattr(timing, "_MAX_LAPS", 1)
    monkeypatch.setattr(roofline, "_NUM_LAPS", 1)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr(sys, "argv", ["cpu_kernels.py", *flags.split()])
    runpy.run_path(str(BENCHMARKS / "cpu_kernels.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    return lines, [tuple(line.split()[:2]) for line in lines if "%" in line]


def test_kernels_times_a_layers_experts(monkeypatch, capsys):
    flags = "--experts granite-1b-a400m --kinds trellis-3 --tokens 1 5 --threads 1 --rounds 1"
    assert run_cpu_kernels(monkeypatch, capsys, flags)[1] == [("trellis-3", "1"), ("trellis-3", "5")]


def test_kernels_times_the_ops_of_hybrid_models(monkeypatch, capsys):
    rows = run_cpu_kernels(monkeypatch, capsys, "--hybrid --tokens 1 3 --context 20 --threads 1 --rounds 1")[1]
    assert rows == [(name, count) for count in "13" for name in ("convolution", "delta-rule", "latent-attention")]


def test_kernels_prints_a_share_of_the_roofline_for_each_row(monkeypatch, capsys):
    flags = "--model 135m --kinds 4 4-act-order higgs-2 --tokens 1 3 --context 20 --threads 1 --rounds 2"
    lines, rows = run_cpu_kernels(monkeypatch, capsys, flags)
    assert rows == [(name, count) for name in ("4", "4-act-order", "higgs-2", "float16", "int8") for count in "13"]
    assert lines[-1].startswith("temperature 0.8, top-p 0.95")


def test_servers_saves_every_round_and_refuses_a_server_that_does_less_work(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(BENCHMARKS)
    servers, saved = importlib.import_module("servers"), tmp_path / "rounds.json"
    monkeypatch.setattr(servers, "TOKEN_IDS", range(10, 300))
    monkeypatch.setattr(servers, "REST_S", 0)
    with serving(tiny, "--threads", 1, "--max-model-len", 128) as server:
        flags = ["servers.py", "run", "--ours", server.url, "--peer", server.url, "--rounds", "2", "--save", str(saved)]
        monkeypatch.setattr(sys, "argv", [*flags, "--workloads", "16 streams"])
        servers.main()
        assert capsys.readouterr().out.splitlines()[-1].startswith("| 16 × 64 → 64 |")
        assert [len(pair) for pair in json.loads(saved.read_text())["16 streams"]] == [2, 2]
        monkeypatch.setattr(sys, "argv", [*flags, "--workloads", "decoding"])
        with pytest.raises(SystemExit, match=r"reports \(16, 112\) tokens"):
            servers.main()


def test_engine_prints_the_figures_that_are_asked_for(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(BENCHMARKS)
    engine = importlib.import_module("engine")
    monkeypatch.setattr(engine, "TOKEN_IDS", range(10, 300))
    model = save_model(tmp_path, max_position_embeddings=2048)
    monkeypatch.setattr(sys, "argv", ["engine.py", str(model), "prefix", "steps", "--text", __file__, "--rounds", "1"])
    engine.main()
    prefix, steps = capsys.readouterr().out.splitlines()
    assert prefix.startswith("first token of 2,000: ")
    assert re.findall(r"(\d+): ", steps) == ["1", "2", "3", "4", "6", "8", "16"]


def test_random_experts_writes_a_model_to_serve_and_one_that_transformers_reads(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    script = importlib.import_module("random_experts")
    real = script.qwen3_moe_config
    (tmp_path / "config.json").write_text(json.dumps(real(48)))
    summary = nybble.inspect(tmp_path / "config.json")
    # The 30B and the A3B of its name.
    assert (summary["num_parameters"] // 10**8, summary["num_active_parameters"] // 10**8) == (305, 33)

    small = {"hidden_size": 128, "moe_intermediate_size": 128, "num_attention_heads": 4, "head_dim": 32}
    monkeypatch.setattr(script, "qwen3_moe_config", lambda *counts: real(*counts) | small)
    for weights in ("plain", "dense"):
        flags = f"--weights {weights} --layers 1 --experts 9 --vocab-size 400"
        monkeypatch.setattr(sys, "argv", ["random_experts.py", str(tmp_path / weights), *flags.split()])
        script.main()
    llm = nybble.LLM(tmp_path / "plain", device="cpu", max_model_len=64)
    assert len(llm.generate([5], max_tokens=3, ignore_eos=True).token_ids) == 3
    dense = nybble.LLM(tmp_path / "dense", device="cpu", dtype="float32", max_model_len=64)
    assert logprob_gap(dense, tmp_path / "dense", random_ids(20)) < 1e-3


def test_random_hybrid_writes_a_model_to_serve_and_one_that_transformers_reads(tiny, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    script = importlib.import_module("random_hybrid")
    real = script.qwen3_5_config
    (tmp_path / "config.json").write_text(json.dumps(real(32)))
    assert nybble.inspect(tmp_path / "config.json")["num_parameters"] // 10**8 == 42

    small = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 16}
    small |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    monkeypatch.setattr(script, "qwen3_5_config", lambda num_layers: real(num_layers) | small)
    for name, flags in {"packed": "--weights plain --vocab-size 400", "dense": f"--tokenizer {tiny}"}.items():
        monkeypatch.setattr(sys, "argv", ["random_hybrid.py", str(tmp_path / name), *flags.split()])
        script.main()
    llm = nybble.LLM(tmp_path / "packed", device="cpu", max_model_len=64)
    assert len(llm.generate([5], max_tokens=3, ignore_eos=True).token_ids) == 3
    dense = nybble.LLM(tmp_path / "dense", device="cpu", dtype="float32", max_model_len=64)
    assert logprob_gap(dense, tmp_path / "dense", list(range(20, 40))) < 1e-3
