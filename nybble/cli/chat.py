"""`nybble chat`."""

import contextlib
import io
import os
import re
import sys
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

from nybble.cli.flags import ModelArgument, with_flags
from nybble.llm import LLM, Messages
from nybble_model.compute import ComputeConfig
from nybble_model.errors import NybbleError, check_positive
from nybble_model.settings import build_config, check_settings, setting, settings_of
from nybble_server.config import EngineConfig, ModelConfig
from nybble_server.engine.sampling_params import SamplingParams
from nybble_server.text.answer_parts import AnswerPart
from nybble_server.text.reasoning import THINK

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model's text must not drive the terminal


def _check_temperature(flag: str, temperature: float) -> None:
    SamplingParams(temperature=temperature)  # the engine's own check, made before the model loads


@dataclass(frozen=True, slots=True, kw_only=True)
class ChatConfig:
    """The settings of `chat` that `serve` does not have."""

    system: str | None = setting(None, "A system prompt.")
    temperature: float | None = setting(None, "Default: the model's own, or 1.", check=_check_temperature)
    max_tokens: int | None = setting(None, "The longest answer.", check=check_positive)
    seed: int | None = setting(None, "Makes the answers repeatable.")

    def __post_init__(self) -> None:
        check_settings(self)


class _ChatModel(LLM):
    """An `LLM` whose stream has the reasoning too, which `stream_chat` leaves out."""

    def stream_with_reasoning(self, messages: Messages, **options: Any) -> Generator[AnswerPart, None, None]:
        return self._stream_parts(self._prepare_stream(messages, options))


_LLM_SETTINGS = [
    *settings_of(ModelConfig),
    *settings_of(ComputeConfig),
    *settings_of(EngineConfig, "max_model_len", "tensor_parallel_size", "pipeline_parallel_size", "verify"),
    *settings_of(EngineConfig, "weight_cache", "weight_cache_bytes"),
]


@with_flags(*settings_of(ChatConfig), *_LLM_SETTINGS)
def chat(model: ModelArgument, **settings: Any) -> None:
    """Chat in the terminal, one line a turn, with no server."""
    config = build_config(ChatConfig, settings)
    keywords = {each.name: settings[each.name] for each in _LLM_SETTINGS}
    llm = _ChatModel(model, max_num_seqs=1, **keywords)
    if not llm.tokenizer.has_chat_template:
        raise NybbleError(f"{model} has no chat template.", "Pass --chat-template FILE.")

    # All of the conversation is UTF-8, whatever the locale: the input, the output and the argument.
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")
    opening = []
    if config.system:
        opening.append({"role": "system", "content": os.fsencode(config.system).decode(errors="replace")})

    interactive = sys.stdin.isatty()
    history = opening
    for line in _user_lines(interactive):
        if line == "/clear":
            history = opening
            continue
        messages = [*history, {"role": "user", "content": line}]
        try:
            parts = llm.stream_with_reasoning(
                messages, temperature=config.temperature, max_tokens=config.max_tokens, seed=config.seed
            )
        except NybbleError as error:
            if not interactive:
                raise
            print(f"{error} /clear starts over.", file=sys.stderr)
            continue
        answer = _print_answer(parts)
        history = [*messages, {"role": "assistant", "content": answer}]


def _user_lines(interactive: bool) -> Iterator[str]:
    """Each line that is not blank, until /exit or the end of the input."""
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives input() line editing)
        print("/clear starts over, /exit or Ctrl-D leaves, and Ctrl-C cuts an answer short.")
    prompt = "> " if interactive else ""
    while True:
        try:
            line = input(prompt).strip()
        except EOFError:
            return
        if line == "/exit":
            return
        if line:
            yield line


def _print_answer(parts: Generator[AnswerPart, None, None]) -> str:
    """Print an answer as it comes, with its reasoning between <think> tags, whatever the model's own markup is.

    Returns its text, without the reasoning, as far as that came before any Ctrl-C.
    """
    answer = ""
    is_reasoning = False
    has_reasoned = False
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(parts):
        for kind, text in parts:
            if kind == "reasoning" and not is_reasoning:
                print(THINK.opener, end="")
            elif kind == "text" and is_reasoning:
                print(THINK.closer, end="\n\n")
            is_reasoning = kind == "reasoning"
            has_reasoned |= is_reasoning
            if kind == "text":
                if has_reasoned and not answer:
                    text = text.lstrip("\n")  # some models set the two apart themselves
                answer += text
            print(_CONTROL.sub("", text), end="", flush=True)
    print(THINK.closer if is_reasoning else "", flush=True)
    return answer
