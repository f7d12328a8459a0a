"""Request bodies. Unknown fields pass and null means unset, as in vLLM. Ranges are checked in served.py."""

from dataclasses import fields
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

from nybble_server.api.served import Options
from nybble_server.engine.params import MAX_LOGPROBS, RequestError, check_between

# Fields that would change the answer and that we do not implement, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "response_format": ({"type": "text"},),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "length_penalty": (1,),
    **dict.fromkeys(("tools", "functions", "suffix", "audio", "prediction", "reasoning_effort", "documents"), ()),
    **dict.fromkeys(("use_beam_search", "prompt_logprobs", "allowed_token_ids", "bad_words", "priority"), ()),
    **dict.fromkeys(("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    **dict.fromkeys(("chat_template", "prompt_embeds", "return_token_ids", "return_tokens_as_token_ids"), ()),
}
# apply_chat_template would take these as its own arguments, and not as variables for the template.
_RESERVED = {
    *("chat_template", "conversation", "messages", "tools", "tokenize", "tokenizer_kwargs", "padding", "truncation"),
    *("max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask", "add_special_tokens", "self"),
}

TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]


class Body(BaseModel):
    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(Body):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    best_of: int | None = None
    max_tokens: int | None = None
    min_tokens: int = 0
    n: int = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] = {}
    stop: str | Annotated[list[str], Field(fail_fast=True)] = []
    stop_token_ids: TokenIds = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    echo: bool = False

    @model_validator(mode="after")
    def _refuse_what_would_be_ignored(self) -> Self:
        extra = self.model_extra or {}
        for name, harmless in _UNSUPPORTED.items():
            if extra.get(name) and extra[name] not in harmless:
                raise RequestError(f"This server does not implement {name}.", "Leave it out.", name)
        if self.best_of not in (None, self.n):
            raise RequestError("This server does not implement best_of.", "Use n, and choose yourself.", "best_of")
        if self.stream_options is not None and not self.stream:
            raise RequestError("stream_options needs a stream.", "Set stream to true.", "stream_options")
        return self

    def options(self, **overrides: Any) -> Options:
        return Options(**{field.name: getattr(self, field.name) for field in fields(Options)} | overrides)


class CompletionBody(GenerationBody):
    prompt: (
        str | TokenIds | Annotated[list[str], Field(fail_fast=True)] | Annotated[list[TokenIds], Field(fail_fast=True)]
    )
    logprobs: StrictInt | None = None
    add_special_tokens: bool = True

    @property
    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)


class TextPart(Body):
    type: Literal["text"]
    text: str


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)] | None = None

    def for_template(self) -> dict[str, Any]:
        if self.content is None and self.role != "assistant":
            raise RequestError(f"A {self.role} message has no content.", "Give it a string.", "messages")
        content = "\n".join(part.text for part in self.content) if isinstance(self.content, list) else self.content
        return {**(self.model_extra or {}), "role": self.role, "content": content or ""}


class ChatBody(GenerationBody):
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    add_special_tokens: bool = False
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] = {}

    def options(self, **overrides: Any) -> Options:
        check_between("top_logprobs", self.top_logprobs, 0, MAX_LOGPROBS)
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs.", "Set logprobs to true.", "top_logprobs")
        if self.echo:
            raise RequestError("A chat has no echo.", "Use /v1/completions.", "echo")
        max_tokens = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return super().options(
            max_tokens=max_tokens, logprobs=self.top_logprobs if self.logprobs else None, **overrides
        )

    def template_options(self) -> dict[str, Any]:
        if reserved := _RESERVED & set(self.chat_template_kwargs):
            raise RequestError(
                f"chat_template_kwargs cannot set {min(reserved)}.", "Leave it out.", "chat_template_kwargs"
            )
        own = self.model_dump(include={"add_generation_prompt", "continue_final_message"}, exclude_none=True)
        return self.chat_template_kwargs | own
