"""Turns a conversation into a prompt with a model's chat template, which runs in a process of its own."""

import contextlib
import json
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


class _Process:
    def __init__(self) -> None:
        self._child = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("template_process.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # out of Ctrl-C's reach; it ends when its input does
        )
        self.close = weakref.finalize(self, _end, self._child)

    @property
    def is_alive(self) -> bool:
        return self._child.poll() is None

    def ask(self, question: bytes) -> dict[str, Any]:
        assert self._child.stdin and self._child.stdout
        line = b""
        try:
            with contextlib.suppress(BrokenPipeError):
                self._child.stdin.write(question)
                self._child.stdin.flush()
                line = self._child.stdout.readline()
        finally:
            if not (is_whole := line.endswith(b"\n")):  # also after Ctrl-C, or the next caller would get this answer
                self.close()
        if not is_whole and self._child.returncode != -signal.SIGPROF:
            raise RuntimeError(f"The chat template's process ended with status {self._child.returncode}.")
        return json.loads(line) if is_whole else {"runaway": True}


def _end(child: subprocess.Popen[bytes]) -> None:
    child.kill()
    with contextlib.suppress(BrokenPipeError), child:
        pass


class ChatTemplate:
    """Safe to share between threads. `sources` are by name: a few models have a second template for tools."""

    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, Any]) -> None:
        self._sources, self._special_tokens = sources, special_tokens
        self._process: _Process | None = None
        self._lock = threading.Lock()

    def source(self, *, with_tools: bool = False) -> str:
        named = self._sources.get("tool_use" if with_tools else "default") or self._sources.get("default")
        return named or next(iter(self._sources.values()))

    def render(self, messages: Sequence[Any], **variables: Any) -> str:
        source = self.source(with_tools=bool(variables.get("tools")))
        turns = [_for_template(message, knows_developer="developer" in source) for message in messages]
        if not turns:
            raise NybbleError("The conversation is empty.", "Give at least one message.")
        if continues := variables.pop("continue_final_message", False):
            if variables.get("add_generation_prompt") or not isinstance(turns[-1].get("content"), str):
                cause = "continue_final_message needs a last message with text, and no add_generation_prompt."
                raise NybbleError(cause, "Use one or the other.")
            turns[-1]["content"] += _CUT_HERE
        defaults = {"tools": None, "documents": None, "add_generation_prompt": False, **self._special_tokens}
        text = self._run(source, defaults | variables | {"messages": turns})
        if not continues:
            return text
        kept, found, rest = text.rpartition(_CUT_HERE.strip())
        if not found:
            raise NybbleError("The chat template leaves out the last message.", "Do not set continue_final_message.")
        return kept if rest.startswith(" ") else kept.rstrip()  # as the template trims, so must we

    def _run(self, source: str, variables: dict[str, Any]) -> str:
        question = json.dumps([source, variables], default=_plain).encode() + b"\n"
        if self._lock.acquire(timeout=_PATIENCE_S):
            try:
                if self._process is None or not self._process.is_alive:
                    self._process = _Process()
                answer = self._process.ask(question)
            finally:
                self._lock.release()
        else:
            answer = _Process().ask(question)
        match answer:
            case {"text": str(text)}:
                return text
            case {"line": line, "error": error}:
                raise TemplateFault(f"The chat template has a fault in line {line}: {_short(error)}.", "Correct it.")
            case {"error": error}:
                cause = f"The chat template refused the messages: {_short(error)}."
                raise NybbleError(cause, "Check their roles, order and content.")
        cause = "The chat template ran past its limit of time or memory."
        raise TemplateFault(cause, "Send fewer messages, or serve another template with --chat-template.")


def _for_template(message: Any, *, knows_developer: bool) -> dict[str, Any]:
    fields = {name: value for name, value in _plain(message).items() if value is not None}
    if fields.get("role") == "developer" and not knows_developer:
        fields["role"] = "system"
    for name in ("reasoning_content", "thinking", "reasoning"):  # templates disagree on the name
        if name in fields:
            return {"thinking": fields[name], **fields, "reasoning_content": fields[name]}
    return fields


def _plain(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "model_dump"):  # a message from the OpenAI client
        return dict(value.model_dump())
    raise NybbleError(f"A chat template cannot be given a {type(value).__name__} here.", "Use dicts and JSON's types.")


def _short(error: str) -> str:
    return error.strip().partition("\n")[0].rstrip(".")
