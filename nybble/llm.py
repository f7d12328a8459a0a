"""`LLM`, which runs the server's engine in the caller's process."""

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
from nybble_server.text.request_builder import GenerationOptions, ServedModel

Messages = str | Sequence[Mapping[str, Any]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Completion:
    """The model's whole answer to one prompt."""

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
        engine_config = build_config(EngineConfig, settings)
        folder = locate_model(model, model_config, engine_config.compute)
        from nybble_server.worker.startup.loader import start_engine  # imports torch

        tokenizer_folder = resolve_tokenizer(model_config.tokenizer) if model_config.tokenizer else folder
        self.tokenizer = Tokenizer(tokenizer_folder, model_config.chat_template)
        self._engine, ready = start_engine(folder, engine_config)
        self._close = weakref.finalize(self, self._engine.workers.close)
        self._model = ServedModel(folder, self.tokenizer, ready)
        self._lock = threading.RLock()  # the garbage collector may close an abandoned stream during a step
        self._inboxes: dict[int, list[Output]] = {}  # by request id; the requests of one call share a list

    def close(self) -> None:
        """End the processes of a model on several ranks. Dropping the last reference does the same."""
        self._close()

    @overload
    def generate(self, prompt: str | list[int], **options: Any) -> Completion: ...

    @overload
    def generate(self, prompt: list[str] | list[list[int]], **options: Any) -> list[Completion]: ...

    def generate(self, prompt: Any, **options: Any) -> Completion | list[Completion]:
        """Continue a text or a list of token ids. A list of either runs as one batch and gives a list."""
        is_single = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
        prompts = [prompt] if is_single else prompt
        choices = self._choices(prompts, options, add_special_tokens=True)
        completions = self._complete(choices)
        return completions[0] if is_single else completions

    def chat(self, messages: Messages, *, template: Mapping[str, Any] | None = None, **options: Any) -> Completion:
        """Answer a user's text, or a list of {"role": ..., "content": ...}. `template` holds its variables."""
        choices = self._chat_choices(messages, template, options)
        return self._complete(choices)[0]

    def stream_chat(
        self, messages: Messages, *, template: Mapping[str, Any] | None = None, **options: Any
    ) -> Generator[str, None, None]:
        """Answer as `chat` does, and yield the text piece by piece."""
        choices = self._chat_choices(messages, template, options)
        return (delta.text for delta in self._run(choices) if delta.text)

    def _chat_choices(
        self, messages: Messages, template: Mapping[str, Any] | None, options: dict[str, Any]
    ) -> list[Choice]:
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        variables = dict(template or {})
        variables.setdefault("add_generation_prompt", not variables.get("continue_final_message"))
        prompt = self.tokenizer.render_chat(turns, **variables)
        return self._choices([prompt], options, add_special_tokens=False)

    def _choices(self, prompts: list[Any], options: dict[str, Any], *, add_special_tokens: bool) -> list[Choice]:
        if options.get("n", 1) != 1:
            raise NybbleError("The Python API gives one completion for each prompt.", "Repeat the prompt in a list.")
        return self._model.make_choices(prompts, GenerationOptions(**options), add_special_tokens=add_special_tokens)

    def _complete(self, choices: list[Choice]) -> list[Completion]:
        deltas_by_choice: list[list[Delta]] = [[] for _ in choices]
        for delta in self._run(choices):
            deltas_by_choice[delta.index].append(delta)
        with_logprobs = choices[0].request.params.logprobs is not None
        return [_completion(Delta.join(deltas), with_logprobs) for deltas in deltas_by_choice]

    def _run(self, choices: list[Choice]) -> Iterator[Delta]:
        """Submit the choices and yield their deltas. Closing the iterator aborts those that have not finished."""
        open_choices = {choice.request.id: choice for choice in choices}
        inbox: list[Output] = []
        with self._lock:
            for choice in choices:
                self._inboxes[choice.request.id] = inbox
                self._engine.receive(choice.request)
        try:
            while open_choices:
                for output in self._take_outputs(inbox):
                    if output.id not in open_choices:
                        continue  # a stop string ended it earlier in this step
                    if output.failure:
                        raise NybbleError(output.failure.cause, output.failure.remedy)
                    delta = open_choices[output.id].advance(output)
                    if delta.finish_reason:
                        self._end(open_choices.pop(output.id))
                    yield delta
        finally:
            for choice in open_choices.values():
                self._end(choice)

    def _take_outputs(self, inbox: list[Output]) -> list[Output]:
        """Empty an inbox, after a step of the engine if it holds nothing yet.

        Calls may overlap, from threads or unfinished streams. Whichever steps the engine fills the inboxes of all.
        """
        with self._lock:
            if not inbox:
                for output in self._engine.step().outputs:
                    self._inboxes.get(output.id, []).append(output)
            outputs = inbox.copy()
            inbox.clear()
        return outputs

    def _end(self, choice: Choice) -> None:
        with self._lock:
            self._engine.receive(Abort(choice.request.id))
            del self._inboxes[choice.request.id]


def _completion(answer: Delta, with_logprobs: bool) -> Completion:
    logprobs = None
    top_logprobs = None
    if with_logprobs:
        scores = [token.score for token in answer.tokens]
        logprobs = [score.logprob if score else None for score in scores]
        top_logprobs = [dict(score.alternatives) if score else {} for score in scores]
    return Completion(
        text=answer.text,
        token_ids=[token.id for token in answer.tokens],
        logprobs=logprobs,
        top_logprobs=top_logprobs,
        finish_reason=str(answer.finish_reason),
    )
