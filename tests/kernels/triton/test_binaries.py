"""What the compiler makes of the kernels, for cards that need not be present. binaries.py lists the cases."""

import json
import os
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")

SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}  # the most that one program may use


@pytest.fixture(scope="module", params=SHARED_BYTES, ids="sm_{}".format)
def binaries(request, pytestconfig):
    result = subprocess.run(
        [sys.executable, "-m", "tests.kernels.triton.binaries", str(request.param)],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    found = [json.loads(line) for line in result.stdout.splitlines()]
    assert {binary["kernel"] for binary in found} == {"_matmul", "_sum_splits", "_embed", "_store", "_attend"}
    return found


def uses(opcodes, *names):
    return any(opcode.split(".")[0] in names for opcode in opcodes)


def test_shared_memory_fits_the_card(binaries):
    assert not [b for b in binaries if b["shared_bytes"] > SHARED_BYTES[b["arch"]]]


def test_no_registers_spill(binaries):
    assert not [b for b in binaries if b["stack_bytes"]]


def test_products_run_on_tensor_cores(binaries):
    products = [b for b in binaries if b["kernel"] in ("_matmul", "_attend")]
    assert not [b for b in products if not uses(b["loop_opcodes"], "HMMA", "HGMMA")]


def test_nothing_is_atomic(binaries):
    assert not [b for b in binaries if b["atomics"]]


def test_4_bit_weights_are_copied_wide_and_decoded_in_registers(binaries):
    matmuls = [b for b in binaries if b["kernel"] == "_matmul" and b["case"].startswith("4-bit")]
    assert matmuls
    for binary in matmuls:
        copies = {opcode for opcode in binary["loop_opcodes"] if opcode.startswith("LDGSTS")}
        assert any(opcode.endswith(".128") for opcode in copies), binary
        assert not uses(binary["loop_opcodes"], "I2F", "I2FP", "STS"), binary


def test_the_size_of_a_batch_chooses_only_between_two_forms(binaries):
    for (case, kernel), count in Counter((b["case"], b["kernel"]) for b in binaries).items():
        assert count == (2 if kernel in ("_matmul", "_attend") else 1), (case, kernel)
