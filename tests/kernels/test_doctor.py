"""`nybble doctor`, on the CPU."""

import json
from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from typer.testing import CliRunner

from nybble import NybbleError
from nybble.cli import app
from nybble_kernels.backend import Backend
from nybble_kernels.cpu.backend import CpuBackend
from nybble_kernels.doctor import cases, checks, roofline, timing
from nybble_kernels.doctor.fused_cases import fused_cases
from nybble_kernels.reference.backend import ReferenceBackend


@pytest.fixture(autouse=True)
def _small_and_quick(monkeypatch):
    monkeypatch.setattr(checks, "cases", lambda width: cases.cases(256))
    monkeypatch.setattr(timing, "uncached_bytes", lambda device: 1 << 20)
    monkeypatch.setattr(timing, "_MAX_LAPS", 1)
    num_threads = torch.get_num_threads()
    yield
    torch.set_num_threads(num_threads)
    roofline.memory_bandwidth.cache_clear()


def doctor(*arguments):
    return CliRunner().invoke(app, ["doctor", "--device", "cpu", *arguments], catch_exceptions=False)


def failures(ops):
    return {r.op: r.failure for r in checks.check_backend(ops, width=256, bandwidth=None) if r.failure}


def names_with(word):
    return {case.name for case in cases.cases(256) if word in case.name}


def test_this_cpu_passes_in_both_modes_and_reports_as_json():
    run = doctor("--json", "--threads", "1")
    report = json.loads(run.stdout)
    assert run.exit_code == 0 and report["passed"] and report["tuned"] == []
    modes = [(b["device"], b["backend"], b["activations"], b["threads"]) for b in report["backends"]]
    assert modes == [("cpu", "cpu", "int8", 1), ("cpu", "cpu", "float32", 1)]
    for backend in report["backends"]:
        rows = backend["results"]
        assert backend["bandwidth_bytes_per_s"] > 0 and rows[0]["bandwidth_share"] > 0
        assert all(row["passed"] and row["error"] <= row["tolerance"] and row["seconds"] > 0 for row in rows)
        assert " ".join(rows[0]) == "op num_tokens error tolerance failure seconds bandwidth_share passed"


def test_kernels_that_are_wrong_or_raise_are_failed_rows(monkeypatch):
    def raises(*_):
        raise RuntimeError("no kernel image")

    add = CpuBackend.add
    monkeypatch.setattr(CpuBackend, "add", lambda self, x, y: add(self, x, self.scale(y, 1.001)))
    monkeypatch.setattr(CpuBackend, "rotate", lambda self, x, *_: x * torch.nan)
    monkeypatch.setattr(CpuBackend, "prepare", raises)
    run = doctor()
    failed = {
        line[:30].strip(): line.partition("FAILED: ")[2] for line in run.stdout.splitlines() if "FAILED: " in line
    }
    assert failed == {
        "add": "differs from the reference",
        "rotary": "NaN or infinity",
        "prepare": "RuntimeError: no kernel image",
        **{case.name: "RuntimeError: no kernel image" for case in fused_cases(256)},
    }
    assert run.exit_code == 1 and run.stdout.splitlines()[-1].startswith("30 of ")


def test_every_op_of_the_interface_is_run():
    ops, interface = ReferenceBackend(), Backend.__abstractmethods__ - {"create"}
    for op in interface:
        setattr(ops, op, Mock(wraps=getattr(ops, op)))
    for case in cases.cases(128):
        case.bind(ops, case.num_tokens).run()
    assert {op for op in interface if not getattr(ops, op).called} == set()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_rounding_passes_but_a_dropped_input_does_not(dtype):
    ops = ReferenceBackend(dtype=dtype, kv_dtype=dtype)
    assert not failures(ops)
    linear = ops.linear
    ops.linear = lambda x, layer, **options: linear(x.index_fill(1, torch.tensor([7]), 0), layer, **options)
    assert set(failures(ops)) == names_with("linear") | names_with("experts")


@pytest.mark.parametrize(
    ("op", "mistake", "word"),
    [
        ("attention", lambda call, *args, sinks=None, **options: call(*args, **options), "sinks"),
        ("attention", lambda call, *args, soft_cap=None, **options: call(*args, **options), ", soft cap"),
        ("route", lambda call, logits, rule: call(logits, replace(rule, scale=rule.scale * 1.001)), "route "),
        ("route", lambda call, logits, rule: call(logits, replace(rule, num_groups=1, top_groups=1)), "groups"),
        ("linear", lambda call, x, layer, float32: call(x, layer), "router"),
        ("load_experts", lambda call, weight, bias, count: call(weight, None, count), "codebook 4-bit, g32"),
    ],
)
def test_an_option_that_is_ignored_fails_even_in_16_bits(op, mistake, word):
    ops = ReferenceBackend(dtype=torch.bfloat16, kv_dtype=torch.bfloat16)
    setattr(ops, op, partial(mistake, getattr(ops, op)))
    results = [checks.check_case(ops, case, bandwidth=None) for case in cases.cases(256) if word in case.name]
    assert {result.failure for result in results} == {"differs from the reference"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tune"], "needs a GPU.*leave out --tune"),
        (["--threads", "0"], "--threads cannot be 0"),
        (["--backend", "cpu", "--device", "cuda"], "cannot run on --device cuda"),
    ],
)
def test_impossible_settings_are_refused(arguments, message):
    with pytest.raises(NybbleError, match=message):
        doctor(*arguments)
