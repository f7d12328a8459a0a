"""Turns the texts that a caller wants embedded into requests, with the tokens that sentence-transformers would give."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from nybble_model.architecture.embedder import ChatInput
from nybble_server.engine.messages import Request
from nybble_server.engine.sampling_params import PoolingParams, RequestError, SamplingParams, check_between
from nybble_server.text.detokenizer import Choice, TextOptions
from nybble_server.text.request_builder import MAX_CHARS_PER_TOKEN, ContextOverflowError, ServedModel, check_scheduling

_NO_SAMPLING = SamplingParams(max_tokens=0, temperature=0)
_NO_TEXT = TextOptions(stop=(), include_stop=False, skip_special_tokens=True)


@dataclass(frozen=True, slots=True, kw_only=True)
class EmbeddingOptions:
    """A caller's options for embeddings. None leaves the choice to the model's files."""

    dimensions: int | None = None
    normalize: bool | None = None
    prompt_name: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    cache_salt: str | None = None
    priority: int = 0


class EmbeddingInputs:
    """Prepares the inputs of one request. Making it checks the options."""

    def __init__(self, model: ServedModel, options: EmbeddingOptions) -> None:
        if model.embedder is None:
            cause = "This model is loaded to generate text, and gives no embeddings."
            raise RequestError(cause, "Load an embedding model, or this one with --runner pooling.", "model")
        check_scheduling(options.priority, options.cache_salt)
        self._model = model
        self._tokenizer = model.tokenizer
        self._embedder = model.embedder
        self._options = options
        self._dimensions = self._choose_dimensions()
        self._prompt = self._choose_prompt()
        self._max_tokens = model.max_model_len
        if options.truncate_prompt_tokens not in (None, -1):
            assert options.truncate_prompt_tokens is not None
            check_between("truncate_prompt_tokens", options.truncate_prompt_tokens, 1, model.max_model_len)
            self._max_tokens = options.truncate_prompt_tokens
        self._keeps_end = (options.truncation_side or self._embedder.truncation_side) == "left"

    @property
    def width(self) -> int:
        """The length of each embedding."""
        return self._dimensions or self._embedder.width

    def make_choices(self, inputs: Sequence[str | Sequence[int]]) -> list[Choice]:
        """A sequence for each text or list of token ids. Raises RequestError unless every one of them can run."""
        options = self._options
        normalize = self._embedder.normalize if options.normalize is None else options.normalize
        group_id = self._model.new_request_id()
        choices = []
        for index, item in enumerate(inputs):
            name = "input" if len(inputs) == 1 else f"input[{index}]"
            if not item:
                raise RequestError(f"{name} is empty.", "Send at least one token.", "input")
            ids = self._encode(item, name) if isinstance(item, str) else self._take_ids(item, name)
            self._model.check_ids(ids, "input")
            start = self._first_pooled_position(len(ids), has_prompt=isinstance(item, str))
            request = Request(
                id=self._model.new_request_id(),
                prompt=ids,
                params=_NO_SAMPLING,
                pooling=PoolingParams(start=start, normalize=normalize, dimensions=self._dimensions),
                group_id=group_id,
                cache_salt=options.cache_salt,
                priority=options.priority,
            )
            choices.append(Choice(index, request, _NO_TEXT, self._tokenizer))
        return choices

    def _choose_dimensions(self) -> int | None:
        dimensions = self._options.dimensions
        if dimensions is None:
            return self._embedder.default_dimensions
        remedy = self._embedder.dimensions_fault(dimensions)
        if remedy is not None:
            raise RequestError(f"dimensions cannot be {dimensions}.", remedy, "dimensions")
        return dimensions

    def _choose_prompt(self) -> str:
        options, prompts = self._options, self._embedder.prompts
        if options.prompt is not None:
            if options.prompt_name is not None:
                raise RequestError("prompt and prompt_name both give a prompt.", "Keep one of them.", "prompt")
            if len(options.prompt) > MAX_CHARS_PER_TOKEN * self._model.max_model_len:
                raise RequestError("prompt is longer than the model's context.", "Shorten it.", "prompt")
            return options.prompt
        name = self._embedder.default_prompt_name if options.prompt_name is None else options.prompt_name
        if name is None:
            return ""
        if name not in prompts:
            remedy = f"Use one of: {', '.join(prompts)}." if prompts else "Give the prompt's own text as prompt."
            raise RequestError(f"The model has no prompt named {name[:200]!r}.", remedy, "prompt_name")
        return prompts[name]

    def _take_ids(self, ids: Sequence[int], name: str) -> list[int]:
        if self._options.prompt is not None or self._options.prompt_name is not None:
            cause = f"{name} is token ids, which get no prompt."
            raise RequestError(cause, "Send a text, or put the prompt's ids first.", "input")
        return self._fit([], list(ids), [], name)

    def _encode(self, text: str, name: str) -> list[int]:
        max_chars = MAX_CHARS_PER_TOKEN * self._model.max_model_len  # any more are not worth tokenizing
        if len(text) > max_chars:
            if self._options.truncate_prompt_tokens is None:
                raise self._too_long(name, f"{len(text)} characters")
            text = text[-max_chars:] if self._keeps_end else text[:max_chars]
        if self._embedder.chat is not None:
            ids = self._encode_chat(text, self._embedder.chat)
            if len(ids) <= self._max_tokens:
                return ids
            end = len(ids) - self._num_closing_tokens
            return self._fit([], ids[:end], ids[end:], name)
        before, after = self._surrounding_ids()
        return self._fit(before, self._encode_plain(self._prompt + text), after, name)

    def _encode_plain(self, text: str) -> list[int]:
        if self._embedder.lowercases:
            text = "".join(map(str.lower, text))  # letter by letter, as the tokenizers library does it
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _encode_chat(self, text: str, chat: ChatInput) -> list[int]:
        turns = [("system", self._prompt), ("user", text)] if self._prompt else [("user", text)]
        messages = [
            {"role": role, "content": [{"type": "text", "text": content}] if chat.has_parts else content}
            for role, content in turns
        ]
        rendered = self._tokenizer.render_chat(messages, add_generation_prompt=chat.add_generation_prompt)
        return self._tokenizer.encode(rendered, add_special_tokens=False)

    def _surrounding_ids(self) -> tuple[list[int], list[int]]:
        return self._tokenizer.surrounding_ids if self._options.add_special_tokens else ([], [])

    def _fit(self, before: list[int], ids: list[int], after: list[int], name: str) -> list[int]:
        """Join the three. If the caller allows it, the middle is cut to fit: a last token is often the one pooled."""
        room = self._max_tokens - len(before) - len(after)
        if len(ids) > room:
            if self._options.truncate_prompt_tokens is None:
                raise self._too_long(name, f"{len(before) + len(ids) + len(after)} tokens")
            if room < 1:
                cause = f"{self._max_tokens} tokens leave no room for text beside the model's special tokens."
                raise RequestError(cause, "Keep more.", "truncate_prompt_tokens")
            ids = ids[-room:] if self._keeps_end else ids[:room]
        if not (before or ids or after):
            raise RequestError(f"{name} has no tokens.", "Send at least one token.", "input")
        return [*before, *ids, *after]

    def _first_pooled_position(self, length: int, *, has_prompt: bool) -> int:
        """The last token is always pooled, even if a short text has merged with the prompt's last token."""
        if self._embedder.modes == ("lasttoken",):
            return length - 1
        return min(self._num_unpooled_tokens, length - 1) if has_prompt else 0

    @cached_property
    def _num_unpooled_tokens(self) -> int:
        """Those that the prompt has on its own, without a special one at its end. In a chat, all tokens are pooled."""
        if self._embedder.include_prompt or not self._prompt or self._embedder.chat is not None:
            return 0
        before, after = self._surrounding_ids()
        ids = [*before, *self._encode_plain(self._prompt), *after]
        return len(ids) - 1 if ids and ids[-1] in self._tokenizer.special_ids else len(ids)

    @cached_property
    def _num_closing_tokens(self) -> int:
        """Those that the chat template puts after any text."""
        assert self._embedder.chat is not None
        first, second = (self._encode_chat(text, self._embedder.chat) for text in ("a", "b c d"))
        pairs = zip(reversed(first), reversed(second), strict=False)
        return next((count for count, (one, other) in enumerate(pairs) if one != other), 0)

    def _too_long(self, name: str, size: str) -> ContextOverflowError:
        cause = f"This model's maximum context length is {self._max_tokens} tokens, and {name} has {size}."
        return ContextOverflowError(cause, "Split the text, or set truncate_prompt_tokens to -1 to cut it.", "input")
