"""Turns what a caller asks for into requests that the engine can run. It needs no web stack."""

import itertools
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from nybble_model.errors import NybbleError
from nybble_model.text.tokenizer import Tokenizer
from nybble_model.textfiles import read_json_object
from nybble_server.engine.messages import Ready, Request
from nybble_server.engine.sampling_params import RequestError, SamplingParams, check_between
from nybble_server.text import grammars
from nybble_server.text.detokenizer import Choice, TextOptions

MAX_CHOICES = 1024  # prompts times n
MAX_SALT_LENGTH = 1024
# Real text has far fewer characters to a token than this, so a longer prompt is refused untokenized.
_MAX_CHARS_PER_TOKEN = 64

_FILE_DEFAULTS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)


@dataclass(frozen=True, slots=True, kw_only=True)
class GenerationOptions:
    """None means unset: the model's generation_config.json decides, and then OpenAI's default."""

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
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    logprobs: int | None = None
    echo: bool = False
    response_format: Mapping[str, Any] | None = None  # in OpenAI's form
    grammar: str | None = None  # in llguidance's Lark; it takes the place of response_format
    cache_salt: str | None = None
    priority: int = 0


class ServedModel:
    def __init__(self, folder: Path, tokenizer: Tokenizer, ready: Ready) -> None:
        self.tokenizer = tokenizer
        self.max_model_len = ready.limits.max_model_len
        self._vocab_size = ready.vocab_size
        self._ids = itertools.count()

        path = folder / "generation_config.json"
        settings = {k: v for k, v in read_json_object(path).items() if v is not None} if path.is_file() else {}
        self._defaults = {name: settings[name] for name in _FILE_DEFAULTS if name in settings}
        ends = settings.get("eos_token_id", read_json_object(folder / "config.json").get("eos_token_id"))
        try:
            msgspec.convert(self._defaults, SamplingParams)
            self._max_tokens: int | None = msgspec.convert(settings.get("max_new_tokens"), int | None)
            check_between("max_new_tokens", self._max_tokens or 1, 1, 2**31)
            ends = msgspec.convert(ends if isinstance(ends, list) else [ends], list[int | None])
        except (msgspec.ValidationError, RequestError) as error:
            raise NybbleError(f"{path} has a bad setting: {str(error).rstrip('.')}.", "Correct the file.") from None
        self._eos_ids = {
            id_ for id_ in (*ends, tokenizer.eos_token_id) if id_ is not None and 0 <= id_ < self._vocab_size
        }

    def render_chat(self, messages: Sequence[Mapping[str, Any]], **template_options: Any) -> str:
        """The template writes its own BOS, so the result is tokenized without special tokens."""
        template_options.setdefault("add_generation_prompt", not template_options.get("continue_final_message"))
        return self.tokenizer.render_chat(messages, **template_options)

    def make_choices(
        self,
        prompts: Sequence[str | Sequence[int]],
        options: GenerationOptions,
        *,
        add_special_tokens: bool,
        default_max_tokens: int | None = None,  # None: the rest of the context
        kept_ids: Collection[int] = (),  # special tokens that stay in the text
    ) -> list[Choice]:
        """Choice i is sample i % n of prompt i // n. Raises RequestError unless every one of them can run."""
        check_between("n", options.n, 1, MAX_CHOICES)
        if not 0 < len(prompts) * options.n <= MAX_CHOICES:
            cause = f"The request asks for {len(prompts) * options.n} completions."
            raise RequestError(cause, f"Ask for 1 to {MAX_CHOICES}, counting prompts times n.", "prompt")
        check_between("priority", options.priority, -(2**63), 2**63 - 1)
        if options.cache_salt is not None and not 0 < len(options.cache_salt) <= MAX_SALT_LENGTH:
            raise RequestError(
                "cache_salt is empty or too long.", f"Use 1 to {MAX_SALT_LENGTH} characters.", "cache_salt"
            )
        encoded = [self._encode(prompt, options, add_special_tokens) for prompt in prompts]
        params = self._params(options, default_max_tokens or self.max_model_len)
        text_options = TextOptions(
            stop=(options.stop,) if isinstance(options.stop, str) else tuple(options.stop),
            include_stop=options.include_stop_str_in_output,
            skip_special_tokens=options.skip_special_tokens,
            echo=options.echo,
            kept_ids=kept_ids,
        )
        choices: list[Choice] = []
        for prompt, sample in itertools.product(encoded, range(options.n)):
            seed = secrets.randbits(64) if options.seed in (None, -1) else (params.seed + sample) % 2**64
            max_tokens = min(params.max_tokens, self.max_model_len - len(prompt))
            own = msgspec.structs.replace(
                params, seed=seed, max_tokens=max_tokens, min_tokens=min(params.min_tokens, max_tokens)
            )
            request = Request(
                id=next(self._ids), prompt=prompt, params=own, cache_salt=options.cache_salt, priority=options.priority
            )
            choices.append(Choice(len(choices), request, text_options, self.tokenizer))
        return choices

    def _params(self, options: GenerationOptions, default_max_tokens: int) -> SamplingParams:
        max_tokens = options.max_tokens
        if max_tokens is None:
            max_tokens = max(self._max_tokens or default_max_tokens, min(options.min_tokens, self.max_model_len))
        elif max_tokens > self.max_model_len:
            cause = f"max_tokens is {max_tokens}, but this model's maximum context length is {self.max_model_len}."
            raise RequestError(cause, "Ask for fewer tokens.", "max_tokens")
        else:
            check_between("max_tokens", max_tokens, 0 if options.echo else 1, self.max_model_len)
        check_between("seed", options.seed or 0, -(2**63), 2**64 - 1)
        self.check_ids(list(options.logit_bias), "logit_bias")
        self.check_ids(options.stop_token_ids, "stop_token_ids")
        given = {name: value for name in _FILE_DEFAULTS if (value := getattr(options, name)) is not None}
        grammar = options.grammar
        if grammar is None and (answer := grammars.from_response_format(options.response_format)):
            grammar = f"start: {answer}"
        if grammar is not None:
            grammars.check_size(grammar)
        return SamplingParams(
            **self._defaults | given,
            max_tokens=max_tokens,
            min_tokens=options.min_tokens,
            seed=(options.seed or 0) % 2**64,
            logit_bias={id_: min(max(float(bias), -100.0), 100.0) for id_, bias in options.logit_bias.items()},
            stop_token_ids=sorted({*options.stop_token_ids, *(() if options.ignore_eos else self._eos_ids)}),
            logprobs=options.logprobs,
            score_prompt=options.echo and options.logprobs is not None,
            grammar=grammar,
        )

    def _encode(self, prompt: str | Sequence[int], options: GenerationOptions, add_special_tokens: bool) -> list[int]:
        if not isinstance(prompt, str):
            ids = list(prompt)
        elif len(prompt) > _MAX_CHARS_PER_TOKEN * self.max_model_len:
            raise self._too_long(f"{len(prompt)} characters")
        else:
            ids = self.tokenizer.encode(prompt, add_special_tokens=add_special_tokens) if prompt else []
        if (kept := options.truncate_prompt_tokens) is not None:
            if kept != -1:
                check_between("truncate_prompt_tokens", kept, 1, self.max_model_len)
            ids = ids[-(self.max_model_len - 1 if kept == -1 else kept) :]
        if not ids:
            raise RequestError("The prompt is empty.", "Send at least one token.", "prompt")
        if len(ids) + (options.max_tokens != 0) > self.max_model_len:
            raise self._too_long(f"{len(ids)} tokens")
        self.check_ids(ids, "prompt")
        return ids

    def check_ids(self, ids: Sequence[int], param: str) -> None:
        for id_ in (min(ids), max(ids)) if ids else ():
            if not 0 <= id_ < self._vocab_size:
                raise RequestError(f"{param} has the token id {id_}.", f"Use ids 0 to {self._vocab_size - 1}.", param)

    def _too_long(self, size: str) -> RequestError:
        cause = f"This model's maximum context length is {self.max_model_len} tokens, and the prompt has {size}."
        return RequestError(cause, "Shorten it, leaving room for the answer.", "prompt")
