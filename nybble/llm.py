"""`LLM`, which runs the server's engine in the caller's process."""

import contextlib
import os
import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

from nybble.completion import Completion, parse_completion, plain_completion
from nybble.engine_thread import EngineThread, Inbox
from nybble.locate import draft_locator, locate_served
from nybble.options import check_type, parse_chat_keywords, parse_embedding_options, parse_options, parse_stream_options
from nybble.prompts import Batch, Prompt, read_conversations, read_inputs, read_prompts
from nybble.vllm.keywords import with_vllm_keywords
from nybble_model.adapters.files import read_files
from nybble_model.adapters.finding import resolve_adapter
from nybble_model.errors import NybbleError
from nybble_model.progress import reporting, stage
from nybble_model.settings import build_config, settings_of
from nybble_model.storage.hub import resolve_tokenizer
from nybble_model.text.tokenizer import Tokenizer
from nybble_server.config import EngineConfig, GenerationConfig, HttpConfig, ModelConfig
from nybble_server.config.lora import check_adapter_name
from nybble_server.engine.adapter_registry import AdapterRegistry
from nybble_server.engine.messages import Ready
from nybble_server.engine.sampling_params import RequestError
from nybble_server.text.answer_parser import AnswerParser
from nybble_server.text.answer_parts import AnswerPart
from nybble_server.text.chat_processor import ChatProcessor, PreparedChat
from nybble_server.text.conventions import check_parser_names, choose_conventions
from nybble_server.text.conversation import Conversation
from nybble_server.text.detokenizer import Choice, Delta
from nybble_server.text.embedding_inputs import EmbeddingInputs
from nybble_server.text.request_builder import GenerationOptions, ServedModel

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Item = TypeVar("Item")
Prepared = TypeVar("Prepared")

Messages = str | Sequence[Mapping[str, Any]]

_STREAM_KEYWORDS = ("reasoning_effort", "template")
_CHAT_KEYWORDS = ("tools", "tool_choice", "parallel_tool_calls", *_STREAM_KEYWORDS)


class LLM:
    """A model that runs in this process. Its keywords are the flags of `nybble serve` that need no HTTP server.
    It takes those of vLLM's `LLM` as that command takes vLLM's flags.

    The `options` of `generate` and `chat` mirror a request's fields: `max_tokens`, `temperature`, `stop`,
    `seed`, `logprobs` and so on. With no `max_tokens`, an answer may fill the context. `model` names a LoRA adapter.

    Calls may overlap, from several threads. Ctrl-C or a mistake in one of them ends only that one.
    As a context manager, it is closed at the end of the `with` block.
    """

    @with_vllm_keywords(
        *settings_of(ModelConfig),
        *settings_of(EngineConfig),
        *settings_of(GenerationConfig),
        *settings_of(HttpConfig, "tool_call_parser", "reasoning_parser"),
    )
    def __init__(self, model: str | Path, *, progress: bool = True, **settings: Any) -> None:
        """Load a folder, a GGUF file or a Hub id. With `progress`, a slow load shows what it is doing."""
        if not isinstance(model, str | os.PathLike):
            remedy = "Give a folder or a Hub id. Save a loaded model first, with nybble.quantize or save_pretrained."
            raise NybbleError(f"model cannot be of type {type(model).__name__}.", remedy)
        model_config = build_config(ModelConfig, settings)
        engine_config = build_config(EngineConfig, settings)
        self._name = os.fspath(model)
        self._has_lora = engine_config.lora.enable_lora
        self._download_dir = model_config.download_dir
        parser_names = settings["tool_call_parser"], settings["reasoning_parser"]
        check_parser_names(*parser_names)
        with reporting("Loading the model", quiet=not progress):
            located = locate_served(model, model_config, engine_config.compute, verify=engine_config.verify)
            folder = located.folder
            engine_config = replace(engine_config, default_adapter=located.adapter)
            locate_draft = draft_locator(model_config, engine_config)
            if locate_draft is not None:
                engine_config = engine_config.with_draft_folder(locate_draft())
            tokenizer_folder = located.tokenizer or folder
            if model_config.tokenizer:
                tokenizer_folder = resolve_tokenizer(
                    model_config.tokenizer, download_dir=model_config.download_dir, takes_gguf=True
                )
            self.tokenizer = Tokenizer(tokenizer_folder, model_config.chat_template)
            conventions = choose_conventions(self.tokenizer, *parser_names)
            ready = self._start_engine(folder, engine_config)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._model = ServedModel(folder, self.tokenizer, ready, build_config(GenerationConfig, settings))
            self._chat_processor = ChatProcessor(self._model, conventions)
            on_failure.pop_all()

    def __enter__(self) -> Self:
        self._engine_thread.check_usable()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the engine and any ranks' processes, and free the model's memory. Closing it again does nothing."""
        from nybble.torch_resources import release_memory

        was_open = self._finalizer.detach() is not None
        if was_open:
            self._engine_thread.close()
            del self._engine
            release_memory()

    def load_lora_adapter(self, name: str, path: str | Path, *, load_inplace: bool = False) -> None:
        """Load a LoRA adapter from a folder or a Hub id, for calls that give `model=name`.

        With `load_inplace`, it replaces any adapter of that name.
        """
        adapters = self._adapters()
        check_adapter_name(check_type("name", name, str))
        replaces = check_type("load_inplace", load_inplace, bool)
        folder = resolve_adapter(path, download_dir=self._download_dir)
        files = read_files(folder.path, folder.name)
        adapters.check(files)
        self._engine_thread.call(partial(adapters.add, name, files, replaces=replaces))
        self._drop_retired_adapters()

    def unload_lora_adapter(self, name: str) -> None:
        """Unload a LoRA adapter. Calls that are using it finish with it."""
        self._engine_thread.call(partial(self._adapters().remove, check_type("name", name, str)))
        self._drop_retired_adapters()

    @overload
    def generate(self, prompt: str | list[int], **options: Any) -> Completion: ...

    @overload
    def generate(self, prompt: list[str] | list[list[int]], **options: Any) -> list[Completion]: ...

    @overload
    def generate(self, prompt: Any = None, **options: Any) -> Any: ...

    def generate(self, prompt: Any = None, **options: Any) -> Completion | list[Completion]:
        """Continue a text, or token ids in a list, a tensor, an array or a tokenizer's output.

        A list of prompts, or ids in two dimensions, runs as one batch and gives a list. Padding that an
        `attention_mask` marks is left out.
        """
        self._engine_thread.check_usable()
        prompts = read_prompts(prompt, options)
        choices = _prepare_each("prompt", prompts, partial(self._prepare_prompt, parse_options("generate", options)))
        self._choose_adapter(choices, options)
        completions = self._complete(choices)
        return completions[0] if prompts.is_single else completions

    def stream_generate(self, prompt: Any = None, **options: Any) -> Generator[str, None, None]:
        """Continue one prompt as `generate` does, and yield the completion's `text` piece by piece."""
        self._engine_thread.check_usable()
        prompts = read_prompts(prompt, options)
        prepare = partial(self._prepare_prompt, parse_stream_options("stream_generate", options))
        choice = _prepare_only("prompt", prompts, prepare)
        self._choose_adapter([choice], options)
        return self._stream_text(choice)

    @overload
    def chat(self, messages: Messages, **keywords: Any) -> Completion: ...

    @overload
    def chat(self, messages: Sequence[Messages], **keywords: Any) -> list[Completion]: ...

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = "auto",
        parallel_tool_calls: bool | None = None,
        reasoning_effort: str | None = None,
        template: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Completion | list[Completion]:
        """Answer a user's text, or a list of {"role": ..., "content": ...}, with text, reasoning or tool calls.

        A list of texts or of conversations runs as one batch and gives a list.
        The keywords are those of OpenAI's chat completions. `template` holds the chat template's variables.
        """
        self._engine_thread.check_usable()
        conversations = read_conversations(messages)
        fields = parse_chat_keywords(
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            reasoning_effort=reasoning_effort,
            template=template,
        )
        prepare = partial(self._prepare_chat, parse_options("chat", options, _CHAT_KEYWORDS), fields)
        chats = _prepare_each("messages", conversations, prepare)
        choices = [chat.choices[0] for chat in chats]
        self._choose_adapter(choices, options)
        plain = self._complete(choices)
        answers = list(map(parse_completion, plain, chats))
        return answers[0] if conversations.is_single else answers

    def stream_chat(
        self,
        messages: Messages,
        *,
        reasoning_effort: str | None = None,
        template: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Generator[str, None, None]:
        """Answer one conversation as `chat` does without tools, and yield the answer's `text` piece by piece."""
        chat = self._prepare_stream(messages, options, reasoning_effort=reasoning_effort, template=template)
        return self._stream_answer(chat)

    def embed(self, input: Any, **options: Any) -> "NDArray[np.float32]":
        """Embed a text, or token ids in any form that `generate` takes. A batch gives a row for each input.

        The options mirror a request's fields: `dimensions`, `prompt_name`, `truncate_prompt_tokens` and so on.
        """
        import numpy as np

        self._engine_thread.check_usable()
        inputs = read_inputs("input", input)
        preparer = EmbeddingInputs(self._model, parse_embedding_options(options))
        choices = preparer.make_choices(inputs.items)
        self._choose_adapter(choices, options)
        embeddings = np.empty((len(choices), preparer.width), dtype=np.float32)
        with contextlib.closing(self._run(choices)) as deltas:
            for delta in deltas:
                assert delta.embedding is not None
                embeddings[delta.index] = np.frombuffer(delta.embedding, dtype=np.float32)
        return embeddings.reshape(-1) if inputs.is_single else embeddings

    def _start_engine(self, folder: Path, config: EngineConfig) -> Ready:
        with stage("Importing torch"):
            import torch

            from nybble.torch_resources import keep_thread_count, loading
            from nybble_server.worker.startup.loader import start_engine

        with loading():
            self._engine, ready = start_engine(folder, config, self.tokenizer.to_json)
            # The back end has chosen torch's thread count. Only the engine's thread keeps it.
            self._engine_thread = EngineThread(self._engine, partial(keep_thread_count, torch.get_num_threads()))
            self._finalizer = weakref.finalize(self, self._engine_thread.close)
        return ready

    def _adapters(self) -> AdapterRegistry:
        self._engine_thread.check_usable()
        if not self._has_lora or self._engine.adapters is None:
            raise NybbleError("This LLM has no room for LoRA adapters.", "Load it with enable_lora=True.")
        return self._engine.adapters

    def _drop_retired_adapters(self) -> None:
        """The engine does so after each step, but the next may be long in coming."""
        self._engine_thread.call(partial(self._adapters().drop_retired, self._engine.scheduler.adapter_keys))

    def _choose_adapter(self, choices: Sequence[Choice], options: Mapping[str, Any]) -> None:
        """Give a call's sequences the adapter that its `model` names."""
        name = check_type("model", options.get("model"), str | None)
        if name is None:
            return
        names = [adapter.name for adapter in self._adapters().adapters] if self._has_lora else []
        if name not in names and name != self._name:
            remedy = f"Use one of: {', '.join(names)}." if names else "Load it with enable_lora and lora_modules."
            raise NybbleError(f"model is {name!r}, but no adapter of that name is loaded.", remedy)
        for choice in choices:
            choice.request.adapter = name if name in names else None

    def _prepare_prompt(self, options: GenerationOptions, prompt: Prompt) -> Choice:
        (choice,) = self._model.make_choices([prompt], options, add_special_tokens=True)
        return choice

    def _prepare_chat(self, options: GenerationOptions, fields: Mapping[str, Any], turns: list[Any]) -> PreparedChat:
        conversation = Conversation.from_openai(turns, **fields)
        return self._chat_processor.prepare(conversation, options, options.answer_format())

    def _prepare_stream(
        self,
        messages: Messages,
        options: dict[str, Any],
        *,
        reasoning_effort: str | None = None,
        template: Mapping[str, Any] | None = None,
    ) -> PreparedChat:
        self._engine_thread.check_usable()
        conversations = read_conversations(messages)
        fields = parse_chat_keywords(reasoning_effort=reasoning_effort, template=template)
        prepare = partial(self._prepare_chat, parse_stream_options("stream_chat", options, _STREAM_KEYWORDS), fields)
        chat = _prepare_only("messages", conversations, prepare)
        self._choose_adapter(chat.choices, options)
        return chat

    def _stream_text(self, choice: Choice) -> Generator[str, None, None]:
        with contextlib.closing(self._run([choice])) as deltas:
            for delta in deltas:
                if delta.text:
                    yield delta.text

    def _stream_answer(self, chat: PreparedChat) -> Generator[str, None, None]:
        with contextlib.closing(self._stream_parts(chat)) as parts:
            for part in parts:
                if part.kind == "text":
                    yield part.text

    def _stream_parts(self, chat: PreparedChat) -> Generator[AnswerPart, None, None]:
        parser = AnswerParser(chat.syntax)
        with contextlib.closing(self._run(chat.choices)) as deltas:
            for delta in deltas:
                is_cut = delta.finish_reason == "length"
                yield from parser.feed(delta.text, final=delta.finish_reason is not None, is_cut=is_cut)

    def _complete(self, choices: list[Choice]) -> list[Completion]:
        for index, choice in enumerate(choices):
            choice.index = index
            choice.request.group_id = choices[0].request.group_id  # a call gets one share of the engine
        with contextlib.closing(self._run(choices)) as deltas:  # at once, though a traceback may keep them
            answers = Delta.join_by_choice(deltas)
        return list(map(plain_completion, answers, choices))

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


def _prepare_each(name: str, batch: Batch[Item], prepare: Callable[[Item], Prepared]) -> list[Prepared]:
    """Prepare each input of a call. An error in one of them says which it was."""
    prepared = []
    for index, item in enumerate(batch.items):
        try:
            prepared.append(prepare(item))
        except RequestError as error:
            if error.param not in ("prompt", "messages") or (batch.is_single and name in error.cause):
                raise
            place = name if batch.is_single else f"{name}[{index}]"
            raise type(error)(f"In {place}: {error.cause}", error.remedy, error.param) from None
    return prepared


def _prepare_only(name: str, batch: Batch[Item], prepare: Callable[[Item], Prepared]) -> Prepared:
    if len(batch.items) != 1:
        raise NybbleError(f"{name} is a batch of {len(batch.items)}, but a stream takes one.", "Stream each by itself.")
    return _prepare_each(name, batch, prepare)[0]
