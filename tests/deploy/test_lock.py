"""The image's lock files hold what pyproject.toml asks for. `make lock` brings them up to date."""

import re
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.deploy.programs import ROOT, output

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
RUNTIME = PYPROJECT["project"]["dependencies"] + PYPROJECT["project"]["optional-dependencies"]["otel"]


def pins(text):
    """Each package's version. Every line that is not a comment must be part of a pin that has hashes."""
    entries = [line for line in text.replace("\\\n", "").splitlines() if not line.startswith("#")]
    return dict(re.fullmatch(r"(\S+)==(\S+)(?: +--hash=sha256:\w{64})+", entry).groups() for entry in entries)


@pytest.mark.parametrize(("name", "wanted"), [("runtime", RUNTIME), ("build", PYPROJECT["build-system"]["requires"])])
def test_the_lock_meets_every_requirement(name, wanted):
    locked = pins((ROOT / f"deploy/image/{name}.lock").read_text())
    for requirement in map(Requirement, wanted):
        assert locked[canonicalize_name(requirement.name)] in requirement.specifier


def test_the_cpu_image_leaves_out_only_torch_and_cuda():
    script = re.search(r"RUN sed -E '(.*)'", (ROOT / "Dockerfile").read_text())[1]
    lock = ROOT / "deploy/image/runtime.lock"
    left_out = pins(lock.read_text()).keys() - pins(output("sed", "-E", script, lock)).keys()
    assert {name.partition("-")[0] for name in left_out} == {"torch", "nvidia", "cuda"}
