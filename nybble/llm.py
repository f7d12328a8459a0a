"""`LLM`, which runs the server's engine in the caller's process."""

import threading
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

from nybble.completion import Completion, parse_completion, plain_completion
from nybble.locate import locate_model
from nybble_model.errors import NybbleError
from nybble_model.settings import build_config, settings_of, with_keywords
from nybble_model.storage.hub import resolve_tokenizer
from nybble_model.text.tokenizer import Tokenizer
from nybble_server.config import EngineConfig, HttpConfig, ModelConfig
from nybble_server.engine.messages import Abort, Output
from nybble_server.text.answer_parser import AnswerParser
from nybble_server.text.chat_processor import ChatProcessor, PreparedChat
from nybble_server.text.conventions import check_parser_names, choose_conventions
from nybble_server.text.conversation import Conversation
from nybble_server.text.detokenizer import Choice, Delta
from nybble_server.text.request_builder import GenerationOptions, ServedModel

Messages = str | Sequence[Mapping[str, Any]]


class LLM:
    """A model that runs in this process. Its keywords are the flags of `nybble serve` that need no HTTP server.

    The `options` of `generate` and `chat` mirror a request's fields: `max_tokens`, `temperature`, `stop`,
    `seed`, `logprobs` and so on. With no `max_tokens`, an answer may fill the context.
    """

    @with_keywords(
        *settings_of(ModelConfig),
        *settings_of(EngineConfig),
        *settings_of(HttpConfig, "tool_call_parser", "reasoning_parser"),
    )
    def __init__(self, model: str | Path, **settings: Any) -> None:
        """Load a folder or a Hub id."""
        model_config = build_config(ModelConfig, settings)
        engine_config = build_config(EngineConfig, settings)
        parser_names = settings["tool_call_parser"], settings["reasoning_parser"]
        check_parser_names(*parser_names)
        folder = locate_model(model, model_config, engine_config.compute, verify=engine_config.verify)
        from nybble_server.worker.startup.loader import start_engine  # imports torch

        tokenizer_folder = resolve_tokenizer(model_config.tokenizer) if model_config.tokenizer else folder
        self.tokenizer = Tokenizer(tokenizer_folder, model_config.chat_template)
        self._engine, ready = start_engine(folder, engine_config, self.tokenizer.to_json)
        self._close = weakref.finalize(self, self._engine.workers.close)
        self._model = ServedModel(folder, self.tokenizer, ready)
        self._chat_processor = ChatProcessor(self._model, choose_conventions(self.tokenizer, *parser_names))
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
        choices = self._model.make_choices(prompts, _generation_options(options), add_special_tokens=True)
        completions = self._complete(choices)
        return completions[0] if is_single else completions

    def chat(
        self,
        messages: Messages,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool | None = None,
        reasoning_effort: str | None = None,
        template: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Completion:
        """Answer a user's text, or a list of {"role": ..., "content": ...}, with text, reasoning or tool calls.

        The keywords are those of OpenAI's chat completions. `template` holds the chat template's variables.
        """
        if tools and "tools" in (template or {}):
            raise NybbleError("tools is given twice: as a keyword and in template.", "Keep the keyword.")
        conversation = Conversation.from_openai(
            _as_turns(messages),
            tools=tools or (),
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            reasoning_effort=reasoning_effort,
            template_variables=template or {},
        )
        chat = self._prepare_chat(conversation, options)
        (plain,) = self._complete(chat.choices)
        return parse_completion(plain, chat)

    def stream_chat(
        self,
        messages: Messages,
        *,
        reasoning_effort: str | None = None,
        template: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Generator[str, None, None]:
        """Answer as `chat` does without tools, and yield the answer's `text` piece by piece."""
        if "tools" in options:
            raise NybbleError("stream_chat yields only text, so it takes no tools.", "Use chat.")
        conversation = Conversation.from_openai(
            _as_turns(messages), reasoning_effort=reasoning_effort, template_variables=template or {}
        )
        return self._stream_text(self._prepare_chat(conversation, options))

    def _prepare_chat(self, conversation: Conversation, keywords: dict[str, Any]) -> PreparedChat:
        options = _generation_options(keywords)
        return self._chat_processor.prepare(conversation, options, options.answer_format())

    def _stream_text(self, chat: PreparedChat) -> Generator[str, None, None]:
        parser = AnswerParser(chat.syntax)
        for delta in self._run(chat.choices):
            for part in parser.feed(delta.text, final=delta.finish_reason is not None):
                if part.kind == "text":
                    yield part.text

    def _complete(self, choices: list[Choice]) -> list[Completion]:
        with_logprobs = choices[0].request.params.logprobs is not None
        answers = Delta.join_by_choice(self._run(choices))
        return [plain_completion(answer, with_logprobs=with_logprobs) for answer in answers]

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


def _as_turns(messages: Messages) -> Sequence[Mapping[str, Any]]:
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    return messages


def _generation_options(keywords: dict[str, Any]) -> GenerationOptions:
    if keywords.get("n", 1) != 1:
        raise NybbleError("The Python API gives one completion for each prompt.", "Repeat the prompt in a list.")
    return GenerationOptions(**keywords)
