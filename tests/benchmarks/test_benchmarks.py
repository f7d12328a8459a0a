"""The benchmarks at toy size on the CPU. Those for a GPU run without the packages that a bare GPU machine lacks."""

import importlib
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode

from nybble_kernels.doctor import roofline, timing
from nybble_kernels.doctor.inputs import random_affine
from tests.models import save_model
from tests.processes import serving

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
LAUNCHER = """
import runpy, sys
sys.modules.update(dict.fromkeys(["msgspec", "psutil", "fastapi", "uvicorn", "nybble", "nybble_server"]))
sys.path[0], sys.argv = sys.argv[1], sys.argv[2:]
runpy.run_path(f"{sys.path[0]}/{sys.argv[0]}", run_name="__main__")
"""


def run_bare(command):
    arguments = [sys.executable, "-c", LAUNCHER, BENCHMARKS, *command.split(), "--device", "cpu"]
    run = subprocess.run(arguments, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    return run.stdout.splitlines()


def test_matmul_prints_a_row_for_each_count_of_tokens():
    *_, header, one, three = run_bare("matmul.py --shapes 1024x2048 --tokens 1 3")
    assert "torch int4" in header and (one.split()[0], three.split()[0]) == ("1", "3") and three.count("x") == 3


def test_decode_prints_a_row_for_each_engine():
    rows = run_bare("decode.py --model toy --batch 2 --prompt 14 --steps 4")[-3:]
    assert [row.split("  ")[0] for row in rows] == ["nybble, 4 bits", "transformers", "transformers, static cache"]


def test_kernels_prints_a_share_of_the_roofline_for_each_row(monkeypatch, capsys):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setattr(timing, "uncached_bytes", lambda device: 1 << 20)
    monkeypatch.setattr(timing, "_MAX_LAPS", 1)
    monkeypatch.setattr(roofline, "_NUM_LAPS", 1)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    flags = "--model 135m --kinds 4 4-act-order higgs-2 --tokens 1 3 --context 20 --threads 1 --rounds 2"
    monkeypatch.setattr(sys, "argv", ["cpu_kernels.py", *flags.split()])
    runpy.run_path(str(BENCHMARKS / "cpu_kernels.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    rows = [tuple(line.split()[:2]) for line in lines if "%" in line]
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


def test_the_gpu_call_of_torch_int4_has_the_shapes_that_torch_expects(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    int4pack = runpy.run_path(str(BENCHMARKS / "matmul.py"))["int4pack"]
    weight = random_affine(64, 256, 4, 128)
    with FakeTensorMode(allow_non_fake_inputs=True):
        matmul = int4pack(weight, torch.device("meta"))()
        assert matmul(torch.empty(3, 256, dtype=torch.bfloat16, device="meta")).shape == (3, 64)
