"""`LLM`, which runs the server's engine in the caller's process."""

import contextlib
import weakref
from collections.abc import Generator, Iterable, Mapping, Sequence
from pathlib import Path
from queue import SimpleQueue
from typing import Any, overload

from nybble.completion import Completion, parse_completion, plain_completion
from nybble.engine_thread import EngineThread, Inbox
from nybble.locate import locate_model
from nybble.options import check_type, parse_options, parse_prompts
from nybble_model.errors import NybbleError
from nybble_model.settings import build_config, settings_of, with_keywords
from nybble_model.storage.hub import resolve_tokenizer
from nybble_model.text.tokenizer import Tokenizer
from nybble_server.config import EngineConfig, HttpConfig, ModelConfig
from nybble_server.text.answer_parser import AnswerParser
from nybble_server.text.chat_processor import ChatProcessor, PreparedChat
from nybble_server.text.conventions import check_parser_names, choose_conventions
from nybble_server.text.conversation import Conversation
from nybble_server.text.detokenizer import Choice, Delta
from nybble_server.text.request_builder import GenerationOptions, ServedModel

Messages = str | Sequence[Mapping[str, Any]]

_STREAM_KEYWORDS = ("reasoning_effort", "template")
_CHAT_KEYWORDS = ("tools", "tool_choice", "parallel_tool_calls", *_STREAM_KEYWORDS)


class LLM:
    """A model that runs in this process. Its keywords are the flags of `nybble serve` that need no HTTP server.

    The `options` of `generate` and `chat` mirror a request's fields: `max_tokens`, `temperature`, `stop`,
    `seed`, `logprobs` and so on. With no `max_tokens`, an answer may fill the context.

    Calls may overlap, from several threads. Ctrl-C or a mistake in one of them ends only that one.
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
        self._engine_thread = EngineThread(self._engine)
        self._close = weakref.finalize(self, self._engine_thread.close)
        self._model = ServedModel(folder, self.tokenizer, ready)
        self._chat_processor = ChatProcessor(self._model, choose_conventions(self.tokenizer, *parser_names))

    def close(self) -> None:
        """End the engine, and the processes of a model on several ranks. Dropping the last reference does the same."""
        self._close()

    @overload
    def generate(self, prompt: str | list[int], **options: Any) -> Completion: ...

    @overload
    def generate(self, prompt: list[str] | list[list[int]], **options: Any) -> list[Completion]: ...

    def generate(self, prompt: Any, **options: Any) -> Completion | list[Completion]:
        """Continue a text or a list of token ids. A list of either runs as one batch and gives a list."""
        prompts, is_single = parse_prompts(prompt)
        choices = self._model.make_choices(prompts, parse_options("generate", options), add_special_tokens=True)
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
        _check_chat_keywords(reasoning_effort, template)
        parallel_tool_calls = check_type("parallel_tool_calls", parallel_tool_calls, bool | None)
        if tools is not None and not isinstance(tools, Iterable):
            raise NybbleError("tools is not a list.", "Give a list of tools in OpenAI's form.")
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
        chat = self._prepare_chat(conversation, parse_options("chat", options, _CHAT_KEYWORDS))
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
        _check_chat_keywords(reasoning_effort, template)
        conversation = Conversation.from_openai(
            _as_turns(messages), reasoning_effort=reasoning_effort, template_variables=template or {}
        )
        chat = self._prepare_chat(conversation, parse_options("stream_chat", options, _STREAM_KEYWORDS))
        return self._stream_text(chat)

    def _prepare_chat(self, conversation: Conversation, options: GenerationOptions) -> PreparedChat:
        return self._chat_processor.prepare(conversation, options, options.answer_format())

    def _stream_text(self, chat: PreparedChat) -> Generator[str, None, None]:
        parser = AnswerParser(chat.syntax)
        with contextlib.closing(self._run(chat.choices)) as deltas:
            for delta in deltas:
                is_cut = delta.finish_reason == "length"
                for part in parser.feed(delta.text, final=delta.finish_reason is not None, is_cut=is_cut):
                    if part.kind == "text":
                        yield part.text

    def _complete(self, choices: list[Choice]) -> list[Completion]:
        with_logprobs = choices[0].request.params.logprobs is not None
        with contextlib.closing(self._run(choices)) as deltas:  # at once, though a traceback may keep them
            answers = Delta.join_by_choice(deltas)
        return [plain_completion(answer, with_logprobs=with_logprobs) for answer in answers]

    def _run(self, choices: list[Choice]) -> Generator[Delta, None, None]:
        """Submit the choices and yield their deltas. Closing the generator aborts those that have not finished."""
        open_choices = {choice.request.id: choice for choice in choices}
        inbox: Inbox = SimpleQueue()
        try:
            self._engine_thread.submit([choice.request for choice in choices], inbox)
            while open_choices:
                for output in self._engine_thread.take(inbox):
                    if output.id not in open_choices:
                        continue  # a stop string has ended it
                    if output.failure:
                        raise NybbleError(output.failure.cause, output.failure.remedy)
                    delta = open_choices[output.id].advance(output)
                    if delta.finish_reason:
                        self._engine_thread.abort([output.id])
                        del open_choices[output.id]
                    yield delta
        finally:
            self._engine_thread.abort(open_choices)


def _as_turns(messages: Messages) -> Sequence[Mapping[str, Any]]:
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    if isinstance(messages, Mapping) or not isinstance(messages, Iterable):
        raise NybbleError("messages is neither a text nor a list.", 'Write it as [{"role": ..., "content": ...}].')
    return messages


def _check_chat_keywords(reasoning_effort: object, template: object) -> None:
    check_type("reasoning_effort", reasoning_effort, str | None)
    if template is not None and not isinstance(template, Mapping):
        raise NybbleError("template is not a dict of variables.", "For another template, use LLM(chat_template=FILE).")
