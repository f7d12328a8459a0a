"""What the compiler makes of the kernels, for cards that need not be present. variants.py lists the cases."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")

ARCHS = ["sm_80", "sm_89", "sm_90"]
KERNELS = {
    *("_matmul", "_add_splits", "_rows", "_norm", "_activate", "_rotate", "_sample"),
    *("_write_cache", "_attend", "_attend_parts", "_merge", "_round_block"),
}


@pytest.fixture(scope="module")
def binaries(pytestconfig):
    """The sample, shared out between the targets, and the decode loops for each."""

    def build(arguments):
        result = subprocess.run(
            [sys.executable, "-m", "tests.kernels.triton.binaries", *map(str, arguments)],
            env=os.environ | {"TRITON_INTERPRET": "0"},
            cwd=pytestconfig.rootpath,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr  # which includes spills and too much shared memory
        return [json.loads(line) for line in result.stdout.splitlines()]

    jobs = [[arch, "--share", i, len(ARCHS)] for i, arch in enumerate(ARCHS)] + [[*ARCHS, "--cases", "loops"]]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return [binary for found in pool.map(build, jobs) for binary in found]


@pytest.fixture
def loops(binaries):
    found = [binary for binary in binaries if "loop_opcodes" in binary]
    assert {binary["arch"] for binary in found} == set(ARCHS)
    return found


def uses(binary, *names):
    return [opcode for opcode in binary["loop_opcodes"] if opcode.split(".")[0] in names]


def test_every_kernel_fits_its_card_without_spills(binaries):
    assert {binary["kernel"] for binary in binaries} == KERNELS


def test_products_run_on_tensor_cores(binaries):
    assert not [b for b in binaries if b["kernel"] in ("_matmul", "_attend", "_attend_parts") and not b["tensor_cores"]]


def test_nothing_is_atomic(binaries):
    assert not [b for b in binaries if b["atomics"]]


def test_weights_are_copied_wide_and_decoded_in_registers(loops):
    for binary in loops:
        assert any(opcode.endswith(".128") for opcode in uses(binary, "LDGSTS")), binary
        assert uses(binary, "HMMA", "HGMMA") and not uses(binary, "I2F", "I2FP"), binary
        assert not uses(binary, "STS", "STSM"), binary  # only asynchronous copies of packed words enter shared memory


def test_decoding_keeps_subnormal_numbers(loops):
    assert not [opcode for b in loops for opcode in uses(b, "HFMA2", "HADD2", "HMUL2") if "FTZ" in opcode]


def test_instructions_per_weight(loops):
    # Above 4.7 a loop of 4-bit weights cannot saturate an H100's memory.
    for binary in loops:
        _, _, kind, bits, group_size, _ = binary["case"].split()
        ceiling = 2.7 if (bits, group_size) == ("4", "128") else 4
        if kind == "pairs":
            ceiling = 5.5
        assert 1 < binary["instructions_per_weight"] <= ceiling, binary
