"""Tries a grammar in a process of its own before the engine compiles it.

llguidance bounds the work of a mask, but not that of compiling: a long chain of references overflows its stack,
which ends the process, and others take any time or memory.
"""

import contextlib
import resource
import subprocess
import sys
import threading

import llguidance

MAX_CPU_S = 3
MAX_BYTES = 1 << 30
_STACK_BYTES = 1 << 20  # less than any thread of the engine has


def compiles_within_limits(grammar: str) -> bool:
    """True also for a grammar that is refused in an orderly way."""
    command = [sys.executable, "-P", "-m", __name__]
    # A session of its own keeps the terminal's Ctrl-C from it.
    done = subprocess.run(command, input=grammar.encode(), capture_output=True, start_new_session=True, check=False)
    if done.returncode > 0:  # a limit ends it by a signal
        raise OSError(done.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    return done.returncode == 0


if __name__ == "__main__":
    for kind, limit in ((resource.RLIMIT_CPU, MAX_CPU_S), (resource.RLIMIT_AS, MAX_BYTES), (resource.RLIMIT_CORE, 0)):
        with contextlib.suppress(ValueError):  # a lower limit holds already
            resource.setrlimit(kind, (limit, limit))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=llguidance.LLMatcher.validate_grammar, args=(sys.stdin.buffer.read().decode(),)).start()
