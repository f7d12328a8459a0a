"""Runs a model in this process, with no server."""

import threading
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

from nybble.locate import locate_model
from nybble_model.errors import NybbleError
from nybble_model.settings import build_config, settings_of, with_keywords
from nybble_model.storage.hub import resolve_tokenizer
from nybble_model.text.tokenizer import Tokenizer
from nybble_server.config import EngineConfig, ModelConfig
from nybble_server.engine.messages import Abort, Output
from nybble_server.text.detokenizer import Choice, Delta
from nybble_server.text.request_builder import Options, ServedModel

Messages = str | Sequence[Mapping[str, Any]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Completion:
    text: str
    token_ids: list[int]  # with `echo`, the prompt's come first
    logprobs: list[float | None] | None  # one for each token, if asked for; None for a prompt's first
    top_logprobs: list[dict[int, float]] | None  # the likeliest token ids at each place
    finish_reason: str

    def __str__(self) -> str:
        return self.text


class LLM:
    """A model that runs in this process. Its keywords are the flags of `nybble serve` that need no HTTP server.

    The `options` of `generate` and `chat` mirror a request's fields: `max_tokens`, `temperature`, `stop`,
    `seed`, `logprobs` and so on. With no `max_tokens`, an answer may fill the context.
    """

    @with_keywords(*settings_of(ModelConfig), *settings_of(EngineConfig))
    def __init__(self, model: str | Path, **settings: Any) -> None:
        """Load a folder or a Hub id."""
        model_config = build_config(ModelConfig, settings)
        config = build_config(EngineConfig, settings)
        folder = locate_model(model, model_config, config.compute)
        from nybble_server.worker.startup.loader import start_engine

        tokenizer_folder = resolve_tokenizer(model_config.tokenizer) if model_config.tokenizer else folder
        self.tokenizer = Tokenizer(tokenizer_folder, model_config.chat_template)
        self._engine, ready = start_engine(folder, config)
        self._close = weakref.finalize(self, self._engine.workers.close)
        self._model = ServedModel(folder, self.tokenizer, ready)
        self._lock = threading.RLock()  # the garbage collector may close an abandoned stream during a step
        self._inboxes: dict[int, list[Output]] = {}

    def close(self) -> None:
        """End the processes of a model on several ranks. Dropping the last reference does the same."""
        self._close()

    @overload
    def generate(self, prompt: str | list[int], **options: Any) -> Completion: ...

    @overload
    def generate(self, prompt: list[str] | list[list[int]], **options: Any) -> list[Completion]: ...

    def generate(self, prompt: Any, **options: Any) -> Completion | list[Completion]:
        """Continue a text or a list of token ids. A list of either runs as one batch and gives a list."""
        is_one = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
        completions = self._complete(self._choices([prompt] if is_one else prompt, options, add_special_tokens=True))
        return completions[0] if is_one else completions

    def chat(self, messages: Messages, *, template: Mapping[str, Any] | None = None, **options: Any) -> Completion:
        """Answer a user's text, or a list of {"role": ..., "content": ...}. `template` holds its variables."""
        return self._complete(self._chat_choices(messages, template, options))[0]

    def stream_chat(
        self, messages: Messages, *, template: Mapping[str, Any] | None = None, **options: Any
    ) -> Generator[str, None, None]:
        """Like `chat`, but gives the text piece by piece."""
        return (delta.text for delta in self._run(self._chat_choices(messages, template, options)) if delta.text)

    def _chat_choices(
        self, messages: Messages, template: Mapping[str, Any] | None, options: dict[str, Any]
    ) -> list[Choice]:
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self._choices([self._model.render_chat(turns, **(template or {}))], options, add_special_tokens=False)

    def _choices(self, prompts: list[Any], options: dict[str, Any], *, add_special_tokens: bool) -> list[Choice]:
        if options.get("n", 1) != 1:
            raise NybbleError("The Python API gives one completion for each prompt.", "Repeat the prompt in a list.")
        return self._model.make_choices(prompts, Options(**options), add_special_tokens=add_special_tokens)

    def _complete(self, choices: list[Choice]) -> list[Completion]:
        by_choice: list[list[Delta]] = [[] for _ in choices]
        for delta in self._run(choices):
            by_choice[delta.index].append(delta)
        scored = choices[0].request.params.logprobs is not None
        return [
            Completion(
                text=whole.text,
                token_ids=[token.id for token in whole.tokens],
                logprobs=[token.score.logprob if token.score else None for token in whole.tokens] if scored else None,
                top_logprobs=[dict(t.score.alternatives if t.score else ()) for t in whole.tokens] if scored else None,
                finish_reason=str(whole.finish_reason),
            )
            for whole in map(Delta.join, by_choice)
        ]

    def _run(self, choices: list[Choice]) -> Iterator[Delta]:
        """Calls may overlap, from threads or unfinished streams: whichever steps the engine steps it for all."""
        open_choices = {choice.request.id: choice for choice in choices}
        inbox: list[Output] = []
        with self._lock:
            for choice in choices:
                self._inboxes[choice.request.id] = inbox
                self._engine.receive(choice.request)
        try:
            while open_choices:
                with self._lock:
                    for output in [] if inbox else self._engine.step().outputs:
                        self._inboxes.get(output.id, []).append(output)
                    outputs, inbox[:] = inbox[:], []
                for output in outputs:
                    if output.failure and output.id in open_choices:
                        raise NybbleError(output.failure.cause, output.failure.remedy)
                    if output.id in open_choices:
                        delta = open_choices[output.id].advance(output)
                        if delta.finish_reason:
                            self._end(open_choices.pop(output.id))
                        yield delta
        finally:
            for choice in open_choices.values():
                self._end(choice)

    def _end(self, choice: Choice) -> None:
        with self._lock:
            self._engine.receive(Abort(choice.request.id))
            del self._inboxes[choice.request.id]
