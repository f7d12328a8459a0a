"""Turns a conversation into a prompt with a model's chat template, which runs in a process of its own."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nybble_model.errors import NybbleError

_PATIENCE_S = 0.5  # with another thread's turn, before starting a process of one's own
_CUT_HERE = "NYBBLE_CONTINUES_HERE "


class TemplateFault(NybbleError):
    """The template is at fault, whatever the messages are."""


class _TemplateProcess:
    """A running template_process.py. It exchanges JSON and never pickles, which would let it run code here."""

    def __init__(self) -> None:
        self._connection, childs_end = multiprocessing.Pipe()
        with childs_end:
            self._child = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("template_process.py")],
                stdin=childs_end.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # out of Ctrl-C's reach; it ends when the connection does
            )
        self.close = weakref.finalize(self, _kill, self._child)

    @property
    def is_alive(self) -> bool:
        return self._child.poll() is None

    def ask(self, request: bytes) -> dict[str, Any]:
        try:
            self._connection.send_bytes(request)
            answer: dict[str, Any] = json.loads(self._connection.recv_bytes())
            return answer
        except (EOFError, OSError):
            self.close()
            if self._child.returncode == -signal.SIGPROF:  # its limit of CPU time
                return {"runaway": True}
            raise RuntimeError(f"The chat template's process ended with status {self._child.returncode}.") from None
        except BaseException:  # such as Ctrl-C, after which the next caller would get this answer
            self.close()
            raise


def _kill(child: subprocess.Popen[bytes]) -> None:
    child.kill()
    child.wait()


class _SharedProcess:
    """The template process that the threads of one process take turns at. It starts with the first request."""

    def __init__(self) -> None:
        self._process: _TemplateProcess | None = None
        self._lock = threading.Lock()

    def ask(self, request: bytes) -> dict[str, Any]:
        """Ask the shared process, or a new one if another thread's template is holding that one up."""
        if not self._lock.acquire(timeout=_PATIENCE_S):
            return _TemplateProcess().ask(request)
        try:
            if self._process is None or not self._process.is_alive:
                self._process = _TemplateProcess()
            return self._process.ask(request)
        finally:
            self._lock.release()


class ChatTemplate:
    """A model's Jinja chat template. It is safe to share between threads.

    `sources` are by name, because a few models have a second template for tools.
    """

    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, Any]) -> None:
        self._sources = sources
        self._special_tokens = special_tokens
        self._processes: dict[int, _SharedProcess] = {}  # by process id, since a fork must not use its parent's

    def source(self, *, with_tools: bool = False) -> str:
        """The Jinja text that renders a conversation with tools, or one without."""
        names = ["tool_use", "default"] if with_tools else ["default"]
        for name in names:
            if self._sources.get(name):
                return self._sources[name]
        return next(iter(self._sources.values()))

    def render(self, messages: Sequence[Any], **variables: Any) -> str:
        """The prompt for a conversation. `variables` are as in transformers' `apply_chat_template`."""
        source = self.source(with_tools=bool(variables.get("tools")))
        turns = [_for_template(message, knows_developer="developer" in source) for message in messages]
        if not turns:
            raise NybbleError("The conversation is empty.", "Give at least one message.")
        continues = variables.pop("continue_final_message", False)
        if continues:
            if variables.get("add_generation_prompt") or not isinstance(turns[-1].get("content"), str):
                cause = "continue_final_message needs a last message with text, and no add_generation_prompt."
                raise NybbleError(cause, "Use one or the other.")
            turns[-1]["content"] += _CUT_HERE
        defaults = {"tools": None, "documents": None, "add_generation_prompt": False, **self._special_tokens}
        text = self._run(source, defaults | variables | {"messages": turns})
        if "messages" not in source:  # every conversation would get the same answer
            raise TemplateFault("The chat template never reads the messages.", "Serve another with --chat-template.")
        return _cut_after_last_message(text) if continues else text

    def _run(self, source: str, variables: dict[str, Any]) -> str:
        request = json.dumps([source, variables], default=_as_dict).encode()
        process = self._processes.setdefault(os.getpid(), _SharedProcess())
        match process.ask(request):
            case {"text": str(text)}:
                return text
            case {"line": line, "error": error}:
                raise TemplateFault(f"The chat template has a fault in line {line}: {_short(error)}.", "Correct it.")
            case {"error": error}:
                cause = f"The chat template refused the messages: {_short(error)}."
                raise NybbleError(cause, "Check their roles, order and content.")
        cause = "The chat template ran past its limit of time or memory."
        raise TemplateFault(cause, "Send fewer messages, or serve another template with --chat-template.")


def _cut_after_last_message(text: str) -> str:
    kept, found, rest = text.rpartition(_CUT_HERE.strip())
    if not found:
        raise NybbleError("The chat template leaves out the last message.", "Do not set continue_final_message.")
    template_trims = not rest.startswith(" ")  # the marker ends with a space
    return kept.rstrip() if template_trims else kept


def _for_template(message: Any, *, knows_developer: bool) -> dict[str, Any]:
    """A message as a plain dict, with its role and its reasoning under the names that templates read."""
    fields = {name: value for name, value in _as_dict(message).items() if value is not None}
    if fields.get("role") == "developer" and not knows_developer:
        fields["role"] = "system"
    for name in ("reasoning_content", "thinking", "reasoning"):  # templates disagree on the name
        if name in fields:
            return {"thinking": fields[name], **fields, "reasoning_content": fields[name]}
    return fields


def _as_dict(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "model_dump"):  # a message from the OpenAI client
        return dict(value.model_dump())
    raise NybbleError(f"A chat template cannot be given a {type(value).__name__} here.", "Use dicts and JSON's types.")


def _short(error: str) -> str:
    return error.strip().partition("\n")[0].rstrip(".")
