"""The bodies of OpenAI's requests. Unknown fields pass and null means unset, as in vLLM.

Ranges are checked in served.py.
"""

from dataclasses import fields
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

from nybble_server.engine.sampling_params import MAX_LOGPROBS, RequestError, check_between
from nybble_server.text import grammars
from nybble_server.text.json_input import read_json
from nybble_server.text.request_builder import GenerationOptions

T = TypeVar("T")
Json = dict[str, Any]
Many = Annotated[list[T], Field(fail_fast=True)]  # or a million wrong items would make a million errors

MAX_MESSAGES = 10_000
MAX_TOOLS = 512
MAX_DETOKENIZE_IDS = 1 << 18

# Fields that would change the answer and that we do not implement, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "length_penalty": (1,),
    **dict.fromkeys(("functions", "suffix", "audio", "prediction", "web_search_options", "chat_template"), ()),
    **dict.fromkeys(("use_beam_search", "prompt_logprobs", "allowed_token_ids", "bad_words", "prompt_embeds"), ()),
}


class Body(BaseModel):
    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data

    def refuse(self, unsupported: dict[str, tuple[object, ...]]) -> None:
        for name, value in (self.model_extra or {}).items():
            is_set = value or name == "prompt_logprobs"  # whose 0 asks for the prompt's own scores
            if is_set and name in unsupported and value not in unsupported[name]:
                raise RequestError(f"This server does not implement {name}.", "Leave it out.", name)


class ModelBody(Body):
    model: str | None = None


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class StructuredOutputs(Body):
    """vLLM's own way to ask for a shape."""

    schema_: Json | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Annotated[Many[str], Field(min_length=1)] | None = None
    grammar: str | None = None

    def expressions(self) -> list[str]:
        self.refuse(dict.fromkeys(("structural_tag", "whitespace_pattern"), ()))
        schema = read_json(self.schema_.encode()) if isinstance(self.schema_, str) else self.schema_
        return [
            *([grammars.from_schema(schema)] if schema is not None else []),
            *([grammars.from_schema({"type": "object"})] if self.json_object else []),
            *([grammars.from_regex(self.regex)] if self.regex is not None else []),
            *([grammars.from_choices(self.choice)] if self.choice else []),
        ]


class GenerationBody(ModelBody):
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
    logit_bias: Annotated[dict[int, float], Field(fail_fast=True)] = {}
    stop: str | Many[str] = []
    stop_token_ids: Many[StrictInt] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    echo: bool = False
    cache_salt: str | None = None
    priority: int = 0
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    response_format: Json | None = None
    structured_outputs: StructuredOutputs | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_old_names(cls, data: Any) -> Any:
        """Older vLLM spells structured_outputs.json as guided_json, and so on."""
        old = {name: data.get(f"guided_{name}") for name in ("json", "regex", "choice", "grammar")}
        if old := {name: value for name, value in old.items() if value is not None}:
            if data.get("structured_outputs"):
                raise RequestError("guided_* repeats structured_outputs.", "Use one of them.", "structured_outputs")
            return data | {"structured_outputs": old}
        return data

    @model_validator(mode="after")
    def _refuse_what_would_be_ignored(self) -> Self:
        self.refuse(_UNSUPPORTED)
        if self.best_of not in (None, self.n):
            raise RequestError("This server does not implement best_of.", "Use n, and choose yourself.", "best_of")
        if self.stream_options is not None and not self.stream:
            raise RequestError("stream_options needs a stream.", "Set stream to true.", "stream_options")
        return self

    def shape(self) -> tuple[str | None, str | None]:
        """What the answer must match, if anything: an expression, or else the user's own whole grammar."""
        asked = self.structured_outputs or StructuredOutputs.model_construct()
        expressions = [*filter(None, [grammars.from_response_format(self.response_format)]), *asked.expressions()]
        if len(expressions) + (asked.grammar is not None) > 1:
            raise RequestError("The request asks for more than one format.", "Keep one.", "structured_outputs")
        own = None if asked.grammar is None else grammars.from_user_grammar(asked.grammar)
        return (expressions[0] if expressions else None), own

    def options(self, grammar: str | None, **overrides: Any) -> GenerationOptions:
        given = {
            field.name: getattr(self, field.name) for field in fields(GenerationOptions) if field.name != "grammar"
        }
        return GenerationOptions(**given | overrides, grammar=grammar)


class CompletionBody(GenerationBody):
    prompt: str | Many[StrictInt] | Many[str] | Many[Many[StrictInt]]
    logprobs: StrictInt | None = None
    add_special_tokens: bool = True

    @model_validator(mode="after")
    def _refuse_tools(self) -> Self:
        self.refuse({"tools": (), "tool_choice": ("none", "auto")})
        return self

    @property
    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)


class TextPart(Body):
    type: Literal["text"]
    text: str


def join_text(content: str | list[Any] | None) -> str:
    return "\n".join(part.text for part in content) if isinstance(content, list) else content or ""


class CalledFunction(Body):
    name: str
    arguments: str | Json = ""


class ToolCall(Body):
    id: str = ""
    function: CalledFunction


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[TextPart] | None = None
    tool_calls: Many[ToolCall] = []
    tool_call_id: str | None = None


class Function(Body):
    name: Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
    description: str = ""
    parameters: Json = {}
    strict: bool = False


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class Conversation(Body):
    """What decides a chat's prompt."""

    messages: Annotated[Many[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[Many[Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    documents: Many[Json] | None = None
    reasoning_effort: str | None = None
    add_special_tokens: bool = False
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Json = {}

    def template_options(self) -> Json:
        if reserved := {"messages", "tools", "chat_template"} & set(self.chat_template_kwargs):
            cause = f"chat_template_kwargs cannot set {min(reserved)}."
            raise RequestError(cause, "Leave it out.", "chat_template_kwargs")
        names = ("add_generation_prompt", "continue_final_message", "documents", "reasoning_effort")
        own = {name: value for name in names if (value := getattr(self, name)) is not None}
        implied = {} if self.reasoning_effort is None else {"enable_thinking": self.reasoning_effort != "none"}
        return implied | self.chat_template_kwargs | own


class ChatBody(GenerationBody, Conversation):
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    parallel_tool_calls: bool | None = None
    include_reasoning: bool = True

    def options(self, grammar: str | None, **overrides: Any) -> GenerationOptions:
        check_between("top_logprobs", self.top_logprobs, 0, MAX_LOGPROBS)
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs.", "Set logprobs to true.", "top_logprobs")
        if self.echo:
            raise RequestError("A chat has no echo.", "Use /v1/completions.", "echo")
        max_tokens = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        logprobs = self.top_logprobs if self.logprobs else None
        return super().options(grammar, max_tokens=max_tokens, logprobs=logprobs, **overrides)

    @classmethod
    def translated(cls, source: Body, **fields: Any) -> Self:
        """Another API's request. Our own sampling fields may be sent along with it."""
        names = {*GenerationBody.model_fields, "chat_template_kwargs"} - {"n", "stream_options", "echo"}
        extras = {name: value for name, value in (source.model_extra or {}).items() if name in names}
        return cls.model_validate(extras | {name: value for name, value in fields.items() if value is not None})


class TokenizeBody(ModelBody):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChatBody(ModelBody, Conversation):
    return_token_strs: bool = False


class DetokenizeBody(ModelBody):
    tokens: Annotated[Many[StrictInt], Field(max_length=MAX_DETOKENIZE_IDS)]
