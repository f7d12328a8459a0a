"""Runs the check_*.py files in a process of their own: Triton chooses its mode once, when imported."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")

CHECKS = sorted(Path(__file__).parent.glob("check_*.py"))
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def run(checks, root, *, interpret):
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", checks],
        env=os.environ | {"TRITON_INTERPRET": str(int(interpret))},
        cwd=root,
        capture_output=True,
        text=True,
    )
    if result.returncode != 0:
        pytest.fail(result.stdout + result.stderr, pytrace=False)


@pytest.mark.parametrize("mode", ["interpreter", pytest.param("gpu", marks=needs_gpu)])
@pytest.mark.parametrize("checks", CHECKS, ids=lambda path: path.stem)
@pytest.mark.timeout(1800)  # on a GPU, nearly every check compiles a kernel
def test_kernels_match_the_reference(checks, mode, pytestconfig):
    run(checks, pytestconfig.rootpath, interpret=mode == "interpreter")


def test_steps_on_the_meta_device(pytestconfig):
    run(Path(__file__).with_name("meta_steps.py"), pytestconfig.rootpath, interpret=False)
