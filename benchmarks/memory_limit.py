"""Runs a server under a memory limit, with its weights on disk at first, and prints a row of its speeds.

    python benchmarks/memory_limit.py granite-4bit --limit 900m -- --max-model-len 512
    python benchmarks/memory_limit.py granite.gguf --limit 900m --llama-server llama-server -- -c 512 --no-repack

Flags after -- go to the server. It runs in a new control group, which needs Linux and the right to make one. Runs whose
answers have the same digest gave the same tokens, and with nybble the same log-probabilities.
"""

import argparse
import contextlib
import hashlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import harness  # noqa: F401 (makes the checkout importable)
import psutil

from nybble_kernels.cache import cache_root
from nybble_model.spellings import parse_count

# Real text, since the experts that neighbouring tokens share decide how much is read.
_OPENINGS = [
    "The history of the printing press begins",
    "def merge_sorted(left, right):\n",
    "To make a good vegetable soup, first",
]
_DOCUMENT = Path(__file__).parents[1] / "docs/architecture.md"
_PROMPT_CHARACTERS = 1000


def own_group() -> Path:
    """This process's memory cgroup, in either version of the hierarchy."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    paths = {controllers: path.lstrip("/") for _, controllers, path in lines}
    if "memory" in paths:
        return Path("/sys/fs/cgroup/memory", paths["memory"])
    return Path("/sys/fs/cgroup", paths[""])


@contextlib.contextmanager
def limited_group(parent: Path, nbytes: int) -> Iterator[Path]:
    """A new cgroup with that limit, which is removed afterwards."""
    group = parent / f"nybble-benchmark-{os.getpid()}"
    group.mkdir()
    try:
        is_version_1 = (group / "memory.limit_in_bytes").exists()
        (group / ("memory.limit_in_bytes" if is_version_1 else "memory.max")).write_text(str(nbytes))
        yield group
    finally:
        while (group / "cgroup.procs").read_text():  # the server's own children are ending
            time.sleep(0.1)
        group.rmdir()


def drop_cached_pages(paths: list[Path]) -> None:
    """Pages that another group has read would not count against the limit."""
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Server:
    """A server's processes, and its API."""

    def __init__(self, process: subprocess.Popen[bytes], port: int) -> None:
        self._process = process
        self._url = f"http://127.0.0.1:{port}"

    def wait_until_ready(self) -> None:
        while self._process.poll() is None:
            with contextlib.suppress(OSError), urllib.request.urlopen(f"{self._url}/health"):
                return
            time.sleep(0.1)
        sys.exit("Error: the server ended.")

    def complete(self, prompt: str, max_tokens: int, **fields: object) -> dict[str, Any]:
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, **fields}
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self._url}/v1/completions", json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request) as response:
            reply = json.load(response)
        if reply["usage"]["completion_tokens"] != max_tokens:
            sys.exit("Error: the server gave fewer tokens than were asked for.")
        return reply

    def bytes_read(self) -> int:
        return sum(process.io_counters().read_bytes for process in self._processes())

    def private_bytes(self) -> int:
        """The memory that is not mapped from files, and so cannot be dropped."""
        return sum(process.memory_info().rss - process.memory_info().shared for process in self._processes())

    def _processes(self) -> list[psutil.Process]:
        root = psutil.Process(self._process.pid)
        return [root, *root.children(recursive=True)]


def measure(server: Server, num_tokens: int, fields: dict[str, object]) -> dict[str, str]:
    started_s = time.perf_counter()
    server.wait_until_ready()
    ready_s = time.perf_counter()
    prompt = _DOCUMENT.read_text()[:_PROMPT_CHARACTERS]
    server.complete(prompt[::-1], 1)  # so that all the experts that fit are in memory

    prompt_started_s = time.perf_counter()
    num_prompt_tokens = server.complete(prompt, 1)["usage"]["prompt_tokens"]
    decode_started_s = time.perf_counter()
    bytes_before = server.bytes_read()
    choices = [server.complete(opening, num_tokens, **fields)["choices"][0] for opening in _OPENINGS]
    decode_s = time.perf_counter() - decode_started_s
    num_decoded = num_tokens * len(_OPENINGS)
    answers = json.dumps([(choice["text"], choice.get("logprobs")) for choice in choices])
    return {
        "Start, s": f"{ready_s - started_s:.1f}",
        "Prompt, tokens/s": f"{num_prompt_tokens / (decode_started_s - prompt_started_s):.0f}",
        "Decoding, tokens/s": f"{num_decoded / decode_s:.1f}",
        "Read, MB a token": f"{(server.bytes_read() - bytes_before) / num_decoded / 1e6:.1f}",
        "Private memory, MB": f"{server.private_bytes() / 1e6:.0f}",
        "Digest": hashlib.sha256(answers.encode()).hexdigest()[:8],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--limit", help="bytes, such as 900m. Default: none")
    parser.add_argument("--cgroup", type=Path, help="the group to make the new one in. Default: this process's")
    parser.add_argument("--llama-server", metavar="PROGRAM", help="run llama.cpp in place of nybble")
    parser.add_argument("--tokens", type=int, default=48, help="of each answer")
    parser.add_argument("flags", nargs="*")
    args = parser.parse_intermixed_args()

    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    if args.llama_server:
        command = [args.llama_server, "-m", str(args.model)]
        drop_cached_pages([args.model])
    else:
        command = [sys.executable, "-m", "nybble", "serve", str(args.model), "--num-speculative-tokens", "0"]
        drop_cached_pages(list(cache_root().glob("weights-*/*.weights")))
    command += ["--host", "127.0.0.1", "--port", str(port), *args.flags]

    with contextlib.ExitStack() as stack:
        if args.limit:
            try:
                group = stack.enter_context(
                    limited_group(args.cgroup or own_group(), parse_count("--limit", args.limit))
                )
            except OSError as error:
                sys.exit(f"Error: cannot make a group with a memory limit ({error}). Name a parent with --cgroup.")
            command = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(group / "cgroup.procs"), *command]
        process = stack.enter_context(subprocess.Popen(command))
        stack.callback(process.terminate)
        row = measure(Server(process, port), args.tokens, {} if args.llama_server else {"logprobs": 0})
    print(f"| {' | '.join(row)} |\n|{' --- |' * len(row)}\n| {' | '.join(row.values())} |")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # unwinding stops the server and removes its group
    main()
