"""Runs `nybble serve` on loopback, for the benchmarks that need a whole server."""

import contextlib
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

import psutil

_GREETING = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
_SAVE_MODEL = """import json, sys; from pathlib import Path; from tests.models import save_model
save_model(Path(sys.argv[1]), **json.loads(sys.argv[2]))"""


def save_random_model(folder: Path, **sizes: int) -> Path:
    """Write the tests' random Llama with these sizes. Another process does it, so that this one imports no torch."""
    root = Path(__file__).resolve().parents[1]
    subprocess.run([sys.executable, "-c", _SAVE_MODEL, folder, json.dumps(sizes)], cwd=root, check=True)
    return folder


@dataclass(frozen=True)
class LocalServer:
    """A running server."""

    port: int
    pid: int

    def post(self, route: str, body: dict[str, object], *, is_lazy: bool = False) -> None:
        """Send a request and read its answer.

        A lazy client sleeps until the answer is whole, so it takes no more of these cores than a remote one would.
        """
        with contextlib.closing(HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("POST", f"/v1/{route}", json.dumps(body), {"Connection": "close"})
            if is_lazy:
                connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1 << 20)
            response = connection.getresponse()
            if not response.read() or response.status != 200:
                raise OSError(f"The server answered {response.status}.")

    def memory_mb(self, field: str) -> float:
        """A field of Linux's /proc/PID/status, such as VmRSS, summed over the server's processes."""
        root = psutil.Process(self.pid)
        kilobytes = 0
        for process in (root, *root.children(recursive=True)):
            words = Path(f"/proc/{process.pid}/status").read_text().split()
            kilobytes += int(words[words.index(f"{field}:") + 1])
        return kilobytes * 1024 / 1e6


@contextlib.contextmanager
def serving(model: Path, *flags: str, show_log: bool = False) -> Iterator[LocalServer]:
    """A server that has given its first answer."""
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    command = [sys.executable, "-m", "nybble", "serve", str(model), *flags, "--port", str(port)]
    with subprocess.Popen(command, stderr=None if show_log else subprocess.DEVNULL) as process:
        server = LocalServer(port, process.pid)
        try:
            while not _answers(server):
                if process.poll() is not None:
                    sys.exit("Error: the server ended. Run it by itself to see why.")
                time.sleep(0.05)
            yield server
        finally:
            process.terminate()


def _answers(server: LocalServer) -> bool:
    try:
        server.post("chat/completions", _GREETING)
    except OSError:
        return False
    return True
