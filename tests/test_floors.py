"""The oldest versions that pyproject.toml allows can be installed together, and nybble works with them."""

import json
import site
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests import processes
from tests.processes import request, run_cli, serving

pytestmark = pytest.mark.index

TOO_LARGE = ("torch", "triton")  # the installed ones are used


def floors():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    requirements = [Requirement(text) for text in project["dependencies"]]
    return {
        each.name: next(bound.version for bound in each.specifier if bound.operator == ">=")
        for each in requirements
        if each.name not in TOO_LARGE
    }


def output(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


@pytest.fixture
def oldest_python(tmp_path):
    """An environment that has the floors, and behind them all that this one has."""
    venv.create(tmp_path / "venv", symlinks=True)
    python = tmp_path / "venv/bin/python"
    own_packages = Path(output(python, "-c", "import site; print(site.getsitepackages()[0])").strip())
    links = [f"import site; site.addsitedir({folder!r})\n" for folder in site.getsitepackages()]
    (own_packages / "outer.pth").write_text("".join(links))
    pins = [f"{name}=={version}" for name, version in floors().items()]
    output(python, "-m", "pip", "install", "--disable-pip-version-check", "--no-compile", "--only-binary=:all:", *pins)
    return python


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="some floors are older than this Python")
def test_nybble_quantizes_serves_and_load_tests_with_the_oldest_versions(oldest_python, tiny, tmp_path, monkeypatch):
    show_versions = "import importlib.metadata as m, sys; print(*map(m.version, sys.argv[1:]))"
    installed = output(oldest_python, "-c", show_versions, *floors()).split()
    assert list(map(Version, installed)) == list(map(Version, floors().values()))
    monkeypatch.setattr(processes, "COMMAND", [oldest_python, "-m", "nybble"])

    def nybble(*arguments):
        done = run_cli(*arguments)
        assert done.returncode == 0, done.stderr

    packed, prompts = tmp_path / "packed", tmp_path / "prompts.parquet"
    nybble("quantize", tiny, "-o", packed, "--samples=0")
    with serving(packed, "--device=cpu", "--threads=1", '--allowed-origins=["https://a.example"]') as server:
        schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": ["yes"]}}}
        messages = [{"role": "user", "content": "Hello"}]
        reply = server.client.chat.completions.create(model=server.name, messages=messages, response_format=schema)
        assert json.loads(reply.choices[0].message.content) == "yes"
        assert b"<em>a</em>" in request(f"{server.url}/markdown", b"*a*")[1]
        assert {server.request(path)[0] for path in ("/", "/swagger-ui.js", "/openapi.json", "/metrics")} == {200}

        pq.write_table(pa.table({"text": ["One", "Two"]}), prompts)
        load = ["--requests=2", "--prompts", prompts, "--output-len=32", "--plot", tmp_path / "plot.svg"]
        nybble("bench", "--url", server.url, *load)
        assert "Traceback" not in server.log
