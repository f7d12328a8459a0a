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
    """Whether compiling it ends within the limits, with a matcher or with an orderly refusal."""
    command = [sys.executable, "-P", "-m", __name__]
    # A session of its own keeps the terminal's Ctrl-C from it.
    done = subprocess.run(command, input=grammar.encode(), capture_output=True, start_new_session=True, check=False)
    if done.returncode > 0:  # a limit ends it by a signal
        raise OSError(done.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    return done.returncode == 0


def _compile_from_stdin() -> None:
    limits = {resource.RLIMIT_CPU: MAX_CPU_S, resource.RLIMIT_AS: MAX_BYTES, resource.RLIMIT_CORE: 0}
    for kind, limit in limits.items():
        with contextlib.suppress(ValueError):  # a lower limit holds already
            resource.setrlimit(kind, (limit, limit))
    grammar = sys.stdin.buffer.read().decode()
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=llguidance.LLMatcher.validate_grammar, args=(grammar,)).start()


if __name__ == "__main__":
    _compile_from_stdin()
