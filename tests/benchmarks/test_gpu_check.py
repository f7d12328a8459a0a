"""gpu_check.py: its rehearsal, what it does when a stage goes wrong, and the parts that only a card would reach."""

import importlib
import json
import subprocess
import sys
import tomllib
from pathlib import Path

import psutil
import pytest
import torch
from packaging.requirements import Requirement
from torch._subclasses import FakeTensorMode

from nybble_kernels.doctor.inputs import random_affine
from tests.processes import has_ended

CHECKOUT = Path(__file__).parents[2]
BENCHMARKS = CHECKOUT / "benchmarks"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


def gpu_check(out, *flags):
    command = [sys.executable, BENCHMARKS / "gpu_check.py", "--out", out, *flags]
    return subprocess.run(command, capture_output=True, text=True, cwd=out.parent)


def test_the_rehearsal_passes_every_stage(tmp_path, load):
    out = tmp_path / "out"
    run = gpu_check(out, "--rehearse", "--budget", "850")
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout == (out / "report.md").read_text() and "the times mean nothing" in run.stdout
    assert {path.name for path in out.iterdir()} == {
        "report.md",
        "results.jsonl",
        "log.txt",
        "tiles.json",
        "trace.json",
    }
    records = load("gpu_stages.records").read_records(out)
    with_results = {record["stage"] for record in records if record["kind"] in ("check", "figure")}
    assert with_results == set(load("gpu_stages.stages").STAGES)
    layers = [record["layer"] for record in records if "layer" in record]
    assert layers and all(layers)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_without_a_gpu_the_report_says_so(tmp_path):
    run = gpu_check(tmp_path / "out", "--stages", "kernels")
    assert run.returncode == 1 and "sees no GPU. Check the driver, or pass --rehearse." in run.stdout


FAKE_JOB = """
import json, os, signal, subprocess, sys, time
from pathlib import Path
fields = json.loads(sys.argv[2])
sys.stdin.readline()
if fields["stage"] == "crashes":
    print("an illegal instruction", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
if fields["stage"] == "hangs":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    child = subprocess.Popen(["sleep", "600"])
    print(f"waiting for {child.pid}", flush=True)
    time.sleep(600)
"""


def test_a_crash_or_a_hang_costs_one_stage_and_leaves_no_process(tmp_path, load, monkeypatch):
    runner, stage = load("gpu_stages.runner"), load("gpu_stages.stages").Stage
    package = tmp_path / "benchmarks" / "gpu_stages"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "job.py").write_text(FAKE_JOB)
    stages = {
        "crashes": stage(prepare_deadline_s=100),
        "hangs": stage(measure_deadline_s=3),
        "works": stage(prepare_deadline_s=100, measure_deadline_s=100),
    }
    monkeypatch.setattr(runner, "CHECKOUT", tmp_path)
    monkeypatch.setattr(runner, "STAGES", stages)
    out = tmp_path / "out"
    settings = {"out": out, "stages": list(stages), "dtype": "float16", "wheels": None, "is_rehearsal": True}

    def failures(budget_s):
        runner.Runner(runner.Settings(budget_s=budget_s, **settings)).run()
        return {
            (each["stage"], each["function"]): each["failure"] for each in load("gpu_stages.records").read_records(out)
        }

    found = failures(300)
    assert found["crashes", "prepare"] == "ended with SIGKILL: an illegal instruction"
    assert found["works", "prepare"] is None and found["works", "measure"] is None
    cause, _, pid = found["hangs", "measure"].rpartition(" ")
    assert cause.startswith("out of time") and cause.endswith("waiting for")
    assert not psutil.pid_exists(int(pid)) or has_ended(psutil.Process(int(pid)))
    assert set(failures(1).values()) == {"not run: the budget was spent"}


def test_a_report_of_many_failures_fits_a_page_and_has_each_stages_first(load):
    stages = list(load("gpu_stages.stages").STAGES)
    records = [
        {
            "stage": stage,
            "kind": "check",
            "name": f"case {index}",
            "failure": f"{stage} fault {index} " + "x" * 99 * index,
        }
        for stage in stages
        for index in range(50)
    ]
    records += [
        {"stage": "matmul", "kind": "figure", "table": "T", "row": f"row {i}", "column": "1", "text": "2.00"}
        for i in range(999)
    ]
    report = load("gpu_stages.report").render(records, stages)
    assert len(report) < 8000 and "|row 0|2.00|" in report and report.endswith("The rest is in results.jsonl.\n")
    assert all(f"- {stage}, case 0: {stage} fault 0" in report for stage in stages)


def test_a_trace_gives_the_last_steps_launches_with_gaps_and_overlaps(tmp_path, load):
    def kernel(name, start, duration):
        return {"cat": "kernel", "name": name, "ts": start, "dur": duration, "args": {"grid": [8, 1, 1]}}

    steps = [{"cat": "user_annotation", "name": "step", "ts": start, "dur": 100} for start in (0, 50_000)]
    events = [kernel("early", 5, 9), kernel("c", 50_032, 4), kernel("a", 50_010, 20), kernel("b", 50_015, 5), *steps]
    (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": [*events, {"ph": "M"}]}))
    launches = load("gpu_stages.profile").read_launches(tmp_path / "trace.json", ("kernel",))
    assert [launch[:4] for launch in launches] == [("a", 0, 20, 0), ("b", 5, 5, -15), ("c", 22, 4, 2)]


def test_the_gpu_call_of_torch_int4_has_the_shapes_that_torch_expects(load):
    int4pack = load("gpu_stages.matmul").int4pack
    weight = random_affine(64, 256, 4, 128)
    with FakeTensorMode(allow_non_fake_inputs=True):
        matmul = int4pack(weight.to(torch.device("meta")))
        assert matmul(torch.empty(3, 256, dtype=torch.bfloat16, device="meta")).shape == (3, 64)


def test_the_wheels_are_the_projects_dependencies_and_theirs(load):
    gather = load("gather_wheels")
    names = {pin.partition("==")[0] for pin in gather.pinned_requirements(gather.USUAL, "3.12", "x86_64")}
    declared = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {Requirement(text).name for text in declared} - names == set(gather.USUAL)
    assert "pydantic-core" in names and not names & {"sympy", "pytest"}
