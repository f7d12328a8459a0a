"""Times the first start of `nybble serve MODEL --bits N`, which quantizes the model, stage by stage.

The model is downloaded beforehand, and nybble's own cache is empty. The stages are those that /readyz names.
"""

import argparse
import json
import os
import re
import resource
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from typing import IO

import harness  # noqa: F401 (makes the checkout importable)

from nybble_model.storage.hub import resolve_model

_POLL_INTERVAL_S = 0.2
_STAGE = re.compile(r"still loading\. ([^:]+):")


def current_stage(port: int) -> str | None:
    """The stage that the server's 503 names, or None once it is ready."""
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/readyz"):
            return None
    except urllib.error.HTTPError as reply:
        named = _STAGE.search(json.load(reply)["error"]["message"])
        return named[1] if named else "Failing"
    except OSError:
        return "Opening the port"


def echo_log(log: IO[str], line_times_s: list[float]) -> None:
    """Pass the server's log on, and note when each line came."""
    for line in log:
        line_times_s.append(time.monotonic())
        sys.stderr.write(line)


def time_start(model: str, bits: str, cache: str) -> tuple[dict[str, float], float]:
    """The seconds in each stage, and the longest time without a line in the log."""
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    command = [sys.executable, "-m", "nybble", "serve", model, "--bits", bits, "--port", str(port)]
    environment = os.environ | {"NYBBLE_CACHE_DIR": cache}
    stage_seconds: dict[str, float] = defaultdict(float)
    polled_s = time.monotonic()
    line_times_s = [polled_s]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        reader = threading.Thread(target=echo_log, args=(server.stderr, line_times_s))
        reader.start()
        try:
            while stage := current_stage(port):
                if server.poll() is not None:
                    sys.exit("Error: the server ended.")
                time.sleep(_POLL_INTERVAL_S)
                now_s = time.monotonic()
                stage_seconds[stage] += now_s - polled_s
                polled_s = now_s
        finally:
            server.terminate()
            reader.join()
    return stage_seconds, max(later - earlier for earlier, later in pairwise(line_times_s))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--bits", default="4")
    parser.add_argument("--cache-dir", type=Path, help="a new folder for nybble's cache, which is then kept")
    arguments = parser.parse_args()
    if arguments.cache_dir and arguments.cache_dir.exists():
        parser.error(f"{arguments.cache_dir} exists, so this might not be a first start.")

    resolve_model(arguments.model)
    with tempfile.TemporaryDirectory() as scratch:
        cache = str(arguments.cache_dir or scratch)
        stage_seconds, silence_s = time_start(arguments.model, arguments.bits, cache)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print("| Stage | Seconds |\n| --- | --- |")
    for stage, seconds in stage_seconds.items():
        print(f"| {stage} | {seconds:.1f} |")
    print(f"| Until ready | {sum(stage_seconds.values()):.1f} |")
    print(f"| CPU time | {usage.ru_utime + usage.ru_stime:.1f} |")
    print(f"| Longest silence in the log | {silence_s:.1f} |")


if __name__ == "__main__":
    main()
