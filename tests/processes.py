"""Runs the real command, and servers on loopback."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

COMMAND = [sys.executable, "-m", "nybble"]


def run_cli(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)


def wait_for(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def request(url, data=None, headers=None):
    try:
        with urllib.request.urlopen(urllib.request.Request(url, data, headers or {}), timeout=120) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


class Server:
    def __init__(self, process, log_path):
        self.process, self._log_path = process, log_path
        found = wait_for(lambda: re.search(r"Ready: serving (.*) at (\S+)/v1", self.log) or process.poll() is not None)
        assert process.poll() is None, self.log
        self.name, self.url = found.groups()
        self.port = int(self.url.rpartition(":")[2])
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)

    @property
    def log(self):
        return self._log_path.read_text()

    def request(self, path, data=None):
        return request(self.url + path, data)

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        return self.metrics([name], **labels)[name]

    def metrics(self, names, **labels):
        lines = [line for line in self.request("/metrics")[1].decode().splitlines() if line.startswith(tuple(names))]
        samples = [sample for family in text_string_to_metric_families("\n".join(lines)) for sample in family.samples]
        assert {sample.name for sample in samples} >= set(names)
        chosen = [sample for sample in samples if labels.items() <= sample.labels.items()]
        return {name: sum(sample.value for sample in chosen if sample.name == name) for name in names}

    def wait_until_idle(self):
        gauges = ("nybble_requests_running", "nybble_requests_waiting", "nybble_kv_cache_usage_ratio")
        wait_for(lambda: not any(self.metrics(gauges).values()))


@contextlib.contextmanager
def serving(*arguments, env=None, prefix=()):
    """A value of None in `env` unsets the variable. `prefix` is a command that becomes the server."""
    env = {name: value for name, value in (os.environ | (env or {})).items() if value is not None}
    with tempfile.NamedTemporaryFile() as log:
        command = [*prefix, *COMMAND, "serve", *map(str, arguments), "--port", "0"]
        process = subprocess.Popen(command, stdout=log, stderr=log, env=env)
        try:
            yield Server(process, Path(log.name))
        finally:
            process.terminate()
            try:
                process.wait(40)
            finally:
                process.kill()


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def open_stream(server, max_tokens):
    options = {"max_tokens": max_tokens, "stream": True, "extra_body": {"ignore_eos": True}}
    stream = server.client.completions.create(model=server.name, prompt="a", **options)
    next(stream)
    return stream
