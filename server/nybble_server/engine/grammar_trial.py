"""Converts and tries a grammar in a process of its own, before the engine compiles it.

llguidance bounds the work of a mask, but not that of compiling: a long chain of references overflows its stack,
which ends the process, and others take any time or memory.
"""

import contextlib
import graphlib
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import llguidance
from llguidance import gbnf_to_lark

from nybble_server.engine import json_schemas

MAX_BYTES = 1 << 30
_STACK_BYTES = 1 << 20  # less than any thread of the engine has
_POLL_S = 0.05


class OutOfTime(Exception):
    """Compiling the grammar takes more CPU time than the trial had."""


class TooComplex(Exception):
    """Compiling the grammar overflows the stack or takes too much memory."""


class Abandoned(Exception):
    """Nobody waits for the grammar any longer."""


def try_grammar(grammar: str, max_cpu_s: float, is_wanted: Callable[[], bool]) -> str:
    """The grammar as llguidance takes it, if compiling that ends with a matcher or with an orderly refusal.

    GBNF is converted to Lark. Raises one of this module's exceptions, or ValueError for a grammar that is not valid.
    """
    if not is_wanted():
        raise Abandoned
    command = [sys.executable, "-P", "-m", __name__, str(max_cpu_s)]
    pipe = subprocess.PIPE
    # A session of its own keeps the terminal's Ctrl-C from it.
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True) as trial:
        try:
            assert trial.stdin is not None
            with contextlib.suppress(BrokenPipeError):  # its status says why
                trial.stdin.write(grammar.encode())
            output, errors = _wait(trial, is_wanted)
        finally:
            trial.kill()
    if trial.returncode == -signal.SIGPROF:
        raise OutOfTime
    if trial.returncode < 0:
        raise TooComplex
    if trial.returncode > 0:
        raise ValueError(errors.decode(errors="replace").strip().rpartition("\n")[2])
    return output.decode()


def _wait(trial: subprocess.Popen[bytes], is_wanted: Callable[[], bool]) -> tuple[bytes, bytes]:
    while is_wanted():
        with contextlib.suppress(subprocess.TimeoutExpired):
            return trial.communicate(timeout=_POLL_S)
    raise Abandoned


def _as_lark(grammar: str) -> str:
    is_llguidance_json = grammar.startswith("{")
    if is_llguidance_json or gbnf_to_lark.is_lark_syntax(grammar):
        return grammar
    rules = _leaves_first(gbnf_to_lark.GrammarParser().parse(grammar))
    gbnf_to_lark.resolve(rules)
    return "\n".join(["%llguidance {}", *map(str, rules.values())])


def _leaves_first(rules: dict[str, gbnf_to_lark.RuleNode]) -> dict[str, gbnf_to_lark.RuleNode]:
    """Put each rule after those it refers to, and recursive ones last.

    The converter passes over all rules until it finds no new terminal. In this order that takes two passes, and in
    the order in which people write, one for each link of the longest chain.
    """
    sorter = graphlib.TopologicalSorter({name: set(_references(rule)) for name, rule in rules.items()})
    with contextlib.suppress(graphlib.CycleError):  # it still gives the rules that lead to no cycle
        sorter.prepare()
    names: list[str] = []
    while sorter.is_active():
        ready = sorted(sorter.get_ready())
        names += ready
        sorter.done(*ready)
    return {name: rules[name] for name in names if name in rules} | rules


def _references(node: gbnf_to_lark.ASTNode) -> Iterator[str]:
    if isinstance(node, gbnf_to_lark.RuleRefNode):
        yield node.name
    for child in node.children():
        yield from _references(child)


def _compile(lark: str) -> str:
    """Compile a grammar. If it is refused, return it without what its loose schemas can spare."""
    find_error = llguidance.LLMatcher.validate_grammar
    if not find_error(lark):
        return lark
    relaxed = json_schemas.relax(lark, find_error)
    find_error(relaxed)  # the engine must not be the first to compile all of it
    return relaxed


def _main() -> None:
    """Read a grammar, and write it as Lark. A limit ends the process by a signal."""
    for kind, limit in {resource.RLIMIT_AS: MAX_BYTES, resource.RLIMIT_CORE: 0}.items():
        with contextlib.suppress(ValueError):  # a lower limit holds already
            resource.setrlimit(kind, (limit, limit))
    signal.setitimer(signal.ITIMER_PROF, float(sys.argv[1]))
    try:
        lark = _as_lark(sys.stdin.buffer.read().decode())
    except Exception as error:  # the converter raises plain Exception
        sys.exit(f"it is neither Lark nor valid GBNF: {error}")
    threading.stack_size(_STACK_BYTES)
    try:
        lark = ThreadPoolExecutor(1).submit(_compile, lark).result()
    except json_schemas.SchemaError as error:
        sys.exit(str(error))
    sys.stdout.buffer.write(lark.encode())


if __name__ == "__main__":
    _main()
