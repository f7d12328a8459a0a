"""Runs the check_*.py files in a process of their own: Triton chooses its mode once, when imported."""

import os
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from packaging.version import Version

pytestmark = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")

CHECKS = sorted(Path(__file__).parent.glob("check_*.py"))
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def interpreter_is_broken():
    if find_spec("triton") is None:
        return False
    return Version(version("triton")) < Version("3.7") and Version(version("numpy")) >= Version("2.4")


needs_interpreter = pytest.mark.skipif(
    interpreter_is_broken(), reason="Triton 3.6 cannot interpret loops under numpy 2.4. Install 'numpy<2.4'."
)


def run(checks, root, *, interpret):
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *checks],
        env=os.environ | {"TRITON_INTERPRET": str(int(interpret))},
        cwd=root,
        capture_output=True,
        text=True,
    )
    if result.returncode != 0:
        pytest.fail(result.stdout + result.stderr, pytrace=False)


@needs_interpreter
@pytest.mark.timeout(1800)
def test_interpreted_kernels_match_the_reference(pytestconfig):
    """The files share a process, since importing torch and transformers takes longer than most of them."""
    run(CHECKS, pytestconfig.rootpath, interpret=True)


@needs_gpu
@pytest.mark.parametrize("checks", CHECKS, ids=lambda path: path.stem)
@pytest.mark.timeout(1800)  # nearly every check compiles a kernel
def test_kernels_on_a_gpu_match_the_reference(checks, pytestconfig):
    """Each file has a process of its own, since after a CUDA fault every later call fails."""
    run([checks], pytestconfig.rootpath, interpret=False)


def test_steps_on_the_meta_device(pytestconfig):
    run([Path(__file__).with_name("meta_steps.py")], pytestconfig.rootpath, interpret=False)
