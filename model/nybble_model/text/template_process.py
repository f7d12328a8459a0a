"""Renders chat templates in a process of its own: one JSON answer to each JSON request.

A template comes with a model, so it is a stranger's program. Jinja's sandbox keeps it away from Python's objects,
but not from looping for ever or asking for terabytes. The limits of this process do that. It is run as a script and
imports only Jinja, so that it starts in a moment. The environment is the one that transformers gives to templates.
"""

import contextlib
import functools
import importlib
import json
import os
import resource
import signal
import sys
import time
from datetime import datetime
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import jinja2.ext
import jinja2.sandbox
import jinja2.utils

MAX_CPU_S = 2
MAX_MEMORY_BYTES = 1 << 30
MAX_OUTPUT_CHARS = 32 << 20


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks the assistant's part for training. Here it only passes its body on."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Namespace(jinja2.utils.Namespace):
    """Python and Jinja give a meaning to names with an underscore, so a template may not set them."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.exceptions.SecurityError(f"setting {name!r} is unsafe")
        super().__setitem__(name, value)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes for HTML and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_refuse,
        strftime_now=lambda layout: datetime.now().strftime(layout),
        namespace=_Namespace,
        dict=lambda *args, **kwargs: dict(*args, **kwargs),  # the class's own methods could change any dict
    )
    return environment.from_string(source)


def _answer(request: bytes) -> dict[str, Any]:
    """Render a request of [source, variables]. The answer holds `text`, `error` or `runaway`."""
    try:
        source, variables = json.loads(request)
        if "fixed_date" in variables:  # for text that must be the same on every day
            date = datetime.fromisoformat(variables.pop("fixed_date"))
            variables["strftime_now"] = lambda layout: date.strftime(layout)
        text = _compile(source).render(variables)
        return {"text": text} if len(text) <= MAX_OUTPUT_CHARS else {"runaway": True}
    except jinja2.TemplateSyntaxError as error:
        return {"error": str(error), "line": error.lineno}
    except MemoryError:
        return {"runaway": True}
    except Exception as error:  # a template may raise anything
        return {"error": str(error)[:1000] or type(error).__name__}


def _confine() -> None:
    """Give up the environment, new files and sockets, new processes, and all but a little memory."""
    for module in ("encodings.unicode_escape", "html", "pprint", "textwrap", "jinja2.constants", "jinja2.debug"):
        importlib.import_module(module)  # Jinja waits until it needs them, and by then no file can be opened
    time.localtime()
    os.environ.clear()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a draining server still needs it; it ends with its input
    limits = {resource.RLIMIT_AS: MAX_MEMORY_BYTES, resource.RLIMIT_NOFILE: 0, resource.RLIMIT_NPROC: 0}
    for kind, most in limits.items():
        with contextlib.suppress(ValueError, OSError):  # it is lower already, or macOS does not have it
            resource.setrlimit(kind, (most, most))


def main() -> None:
    """Answer requests until the connection, which is this process's standard input, closes."""
    connection = Connection(sys.stdin.fileno())
    _confine()
    with contextlib.suppress(EOFError):
        while True:
            request = connection.recv_bytes()
            # The signal ends the process even in the middle of one long operation. Waiting for a core does not count.
            signal.setitimer(signal.ITIMER_PROF, MAX_CPU_S)
            connection.send_bytes(json.dumps(_answer(request)).encode())


if __name__ == "__main__":
    main()
