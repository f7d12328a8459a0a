"""The request fields that completions and chats share: sampling, stopping, streaming and the answer's format."""

# ruff: noqa: RUF012 (pydantic copies defaults)

import dataclasses
from typing import Annotated, Any, Self

from pydantic import Field, StrictInt, model_validator

from nybble_server.api.protocols.body import Body, Many, ModelBody, read_json
from nybble_server.engine.sampling_params import MAX_LOGPROBS, RequestError
from nybble_server.text import grammars
from nybble_server.text.conversation import Json
from nybble_server.text.request_builder import MAX_CHOICES, GenerationOptions

# Fields that would change the answer and that we do not implement, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "length_penalty": (1,),
    **dict.fromkeys(("functions", "suffix", "audio", "prediction", "web_search_options", "chat_template"), ()),
    **dict.fromkeys(("use_beam_search", "allowed_token_ids", "bad_words", "prompt_embeds"), ()),
    **dict.fromkeys(("moderation", "logits_processors", "logprob_token_ids", "repetition_detection"), ()),
    **dict.fromkeys(("structural_tag", "guided_whitespace_pattern", "lora_request", "kv_transfer_params"), ()),
    "truncation_side": ("left",),
    # llama.cpp's and SGLang's
    **dict.fromkeys(("grammar", "json_schema", "regex", "ebnf", "mirostat", "dry_multiplier", "lora", "lora_path"), ()),
    **dict.fromkeys(("repeat_penalty", "typical_p"), (1,)),
    "n_predict": (-1,),
}
_OPTION_NAMES = [field.name for field in dataclasses.fields(GenerationOptions) if field.name != "grammar"]


def ranged(default: float | None, low: float, high: float, description: str) -> Any:
    """A field whose range the schema only states. The text package checks it, for `nybble.LLM` too."""
    return Field(default, description=description, json_schema_extra={"minimum": low, "maximum": high})


class StreamOptions(Body):
    """Whether a stream reports its usage: in a last chunk, or in every chunk."""

    include_usage: bool = False
    continuous_usage_stats: bool = False


class StructuredOutputs(Body):
    """vLLM's way to ask for a format. Set one field. The older `guided_json` and its like mean the same."""

    schema_: Json | str | None = Field(None, alias="json", description="A JSON schema, or its text.")
    json_object: bool = False
    regex: str | None = None
    choice: Annotated[Many[str], Field(min_length=1)] | None = None
    grammar: str | None = Field(None, description="Lark or GBNF.")

    def rules(self) -> list[str]:
        """A grammar rule for each format that is asked for, other than `grammar`."""
        self.refuse({"structural_tag": (), "whitespace_pattern": ()})
        rules = []
        if isinstance(self.schema_, str):
            rules.append(grammars.from_schema(read_json(self.schema_.encode())))
        elif self.schema_ is not None:
            rules.append(grammars.from_schema(self.schema_))
        if self.json_object:
            rules.append(grammars.from_schema({"type": "object"}))
        if self.regex is not None:
            rules.append(grammars.from_regex(self.regex))
        if self.choice:
            rules.append(grammars.from_choices(self.choice))
        return rules


class GenerationBody(ModelBody):
    """A request for generated text. An unset sampling field takes its value from the model's generation_config.json."""

    stream: bool = Field(False, description="Reply with server-sent events.")
    stream_options: StreamOptions | None = None
    best_of: int | None = Field(None, description="Only the value of `n` is accepted.")
    max_tokens: int | None = Field(None, description="Default: 16, or in a chat the rest of the context.")
    min_tokens: int = Field(0, description="Nothing stops the answer before this.")
    n: int = ranged(1, 1, MAX_CHOICES, "Samples of each prompt.")
    temperature: float | None = ranged(None, 0, 2, "0 is greedy.")
    top_p: float | None = ranged(None, 0, 1, "Applied after `top_k`.")
    top_k: int | None = ranged(None, -1, 2**31 - 1, "0 and -1 are off.")
    min_p: float | None = ranged(None, 0, 1, "Applied after `top_p`.")
    seed: int | None = Field(None, description="Sample i uses seed + i. -1 is unset.")
    presence_penalty: float | None = ranged(None, -2, 2, "Over the generated tokens.")
    frequency_penalty: float | None = ranged(None, -2, 2, "Over the generated tokens.")
    repetition_penalty: float | None = ranged(None, 0.001, 1000, "Over the prompt too.")
    logit_bias: dict[int, float] = Field({}, fail_fast=True, description="Token id to bias, clamped to ±100.")
    stop: str | Many[str] = []
    stop_token_ids: Many[StrictInt] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = Field(None, description="Keep the last so many. -1: as many as fit.")
    echo: bool = Field(False, description="Completions only. With `logprobs`, scores the prompt too.")
    prompt_logprobs: StrictInt | None = ranged(
        None, 0, MAX_LOGPROBS, "Score each token of the prompt, with so many alternatives. Not in a stream."
    )
    cache_salt: str | None = Field(None, description="Only requests with the same salt share cached prefixes.")
    priority: int = Field(0, description="A lower value leaves the queue first.")
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    response_format: Json | None = Field(
        None, description='The `type` is `text`, `json_object`, or `json_schema` with `"json_schema": {"schema": ...}`.'
    )
    structured_outputs: StructuredOutputs | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_old_names(cls, data: Any) -> Any:
        """Older vLLM spells structured_outputs.json as guided_json, and so on."""
        guided = {}
        for name in ("json", "regex", "choice", "grammar"):
            value = data.get(f"guided_{name}")
            if value is not None:
                guided[name] = value
        if not guided:
            return data
        if data.get("structured_outputs"):
            raise RequestError("guided_* repeats structured_outputs.", "Use one of them.", "structured_outputs")
        return data | {"structured_outputs": guided}

    @model_validator(mode="after")
    def _refuse_what_would_be_ignored(self) -> Self:
        self.refuse(_UNSUPPORTED)
        if self.best_of not in (None, self.n):
            raise RequestError("This server does not implement best_of.", "Use n, and choose yourself.", "best_of")
        if self.stream_options is not None and not self.stream:
            raise RequestError("stream_options needs a stream.", "Set stream to true.", "stream_options")
        if self.prompt_logprobs is not None and self.stream:
            remedy = "Set stream to false, or stream a completion with echo and logprobs."
            raise RequestError("prompt_logprobs is not available in a stream.", remedy, "prompt_logprobs")
        return self

    def answer_format(self) -> grammars.AnswerFormat:
        """The one format that `response_format` or `structured_outputs` asks for, if any."""
        rule = grammars.from_response_format(self.response_format)
        structured = self.structured_outputs
        if structured is None:
            return grammars.AnswerFormat(rule=rule)
        rules = structured.rules()
        if rule is not None:
            rules.append(rule)
        if len(rules) > 1 or (rules and structured.grammar is not None):
            raise RequestError("The request asks for more than one format.", "Keep one.", "structured_outputs")
        if structured.grammar is not None:
            return grammars.AnswerFormat(own_grammar=structured.grammar)
        return grammars.AnswerFormat(rule=rules[0] if rules else None)

    def options(self, **overrides: Any) -> GenerationOptions:
        """The fields as the text package takes them."""
        given = {name: getattr(self, name) for name in _OPTION_NAMES}
        return GenerationOptions(**(given | overrides))
