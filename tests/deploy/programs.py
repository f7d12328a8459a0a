"""Runs Helm and the other programs that check the deployment files. Servers listen on loopback."""

import contextlib
import json
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/nybble"


def needs(*programs):
    absent = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(absent), reason=f"needs {', '.join(absent)} on PATH")


def run(*command, **options):
    return subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=300, cwd=ROOT, **options)


def output(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def render(**values):
    """The chart's objects, by kind."""
    text = output("helm", "template", "nybble", CHART, "--namespace=default", "--values=-", input=json.dumps(values))
    return {each["kind"]: each for each in yaml.safe_load_all(text) if each}


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def running(command, log_path, **options):
    with log_path.open("w") as log:
        process = subprocess.Popen([*map(str, command)], stdout=log, stderr=log, **options)
    try:
        yield process
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(20)
        process.kill()
        process.wait()
