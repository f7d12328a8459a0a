"""What the compiler makes of the kernels, for cards that need not be present. variants.py lists the cases."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")

ARCHS = ["sm_80", "sm_89", "sm_90"]
KERNELS = {
    *("_lora_shrink", "_lora_expand"),
    *("_matmul", "_add_splits", "_rows", "_norm", "_activate", "_rotate", "_sample"),
    *("_write_cache", "_attend", "_attend_parts", "_merge", "_round_block", "_search_window"),
    *("_router_matmul", "_route", "_sort_choices", "_grouped_matmul", "_combine", "_elementwise", "_mean_square"),
    *("_convolve_rows", "_convolve_entries", "_delta_tokens", "_delta_solve", "_delta_scan"),
    *("_write_latents", "_head_matmul"),
}


def build(root, arguments, **environment):
    result = subprocess.run(
        [sys.executable, "-m", "tests.kernels.triton.binaries", *map(str, arguments)],
        env=os.environ | {"TRITON_INTERPRET": "0"} | environment,
        cwd=root,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr  # which includes spills, races and too much shared memory
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.fixture(scope="module")
def binaries(pytestconfig):
    """The sample, shared out between the targets, and the decode loops for each."""
    jobs = [[arch, "--share", i, len(ARCHS)] for i, arch in enumerate(ARCHS)]
    # The default recipe's groups. sm_89's loops are nearly sm_80's.
    formats = {"sm_80": " . (64|128) ", "sm_89": " 4 (64|128) ", "sm_90": " . (64|128) "}
    trellis_bits = {"sm_80": 6, "sm_89": 4, "sm_90": 5}  # the longest loops
    for arch in ARCHS:
        jobs.append([arch, "--cases", "loops", "--match", f"(?<!trellis){formats[arch]}|trellis {trellis_bits[arch]}"])
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return [binary for found in pool.map(partial(build, pytestconfig.rootpath), jobs) for binary in found]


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
    products = ["_matmul", "_grouped_matmul", "_router_matmul", "_head_matmul", "_attend", "_attend_parts"]
    products += ["_delta_solve", "_delta_scan", "_lora_shrink", "_lora_expand"]
    assert not [b for b in binaries if b["kernel"] in products and not b["tensor_cores"]]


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
        if kind == "trellis":
            ceiling = 5
        assert 1 < binary["instructions_per_weight"] <= ceiling, binary


@pytest.mark.index
def test_the_oldest_triton_neither_races_nor_sends_weights_through_shared_memory(pytestconfig, tmp_path):
    install = ["install", "--quiet", "--no-deps", "--no-compile", "--target", tmp_path, "triton==3.6.0"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    arguments = ["sm_80", "sm_90", "--cases", "loops", "--match", "symmetric [345] 128|affine 6 64"]
    found = build(pytestconfig.rootpath, arguments, PYTHONPATH=str(tmp_path))
    shutil.rmtree(tmp_path)  # it is large
    loops = [binary for binary in found if "loop_opcodes" in binary]
    assert [(binary["triton"], binary["races"]) for binary in loops] == [("3.6.0", 0)] * 12
    assert not [binary for binary in loops if uses(binary, "STS", "STSM")]
