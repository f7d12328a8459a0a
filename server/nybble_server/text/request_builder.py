"""Turns what a caller asks for into requests that the engine can run."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from nybble_model.text.long_text import WINDOW_CHARS
from nybble_model.text.tokenizer import Tokenizer
from nybble_server.config import GenerationConfig
from nybble_server.engine.messages import Ready, Request
from nybble_server.engine.penalties import FORBIDDING_BIAS
from nybble_server.engine.sampling_params import MAX_LOGPROBS, RequestError, SamplingParams, check_between
from nybble_server.text import grammars
from nybble_server.text.detokenizer import Choice, Echo, TextOptions
from nybble_server.text.generation_defaults import SAMPLING_FIELDS, SeedSource, read_defaults
from nybble_server.text.model_rules import ModelRules

MAX_CHOICES = 1024  # prompts times n
MAX_SALT_LENGTH = 1024
# Real text has far fewer characters to a token than this, so a longer prompt is refused untokenized.
MAX_CHARS_PER_TOKEN = 64
_USUAL_CHARS_PER_TOKEN = 6  # at most. A longer prompt is first tokenized only as far as the context goes.


class ContextOverflowError(RequestError):
    """A prompt that does not fit the context. Agents know it by its code or its words, and shorten their history."""


@dataclass(frozen=True, slots=True, kw_only=True)
class GenerationOptions:
    """A caller's sampling and stopping options.

    None means unset: the model's generation_config.json decides, and then OpenAI's default.
    """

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
    prompt_logprobs: int | None = None
    echo: bool = False
    response_format: Mapping[str, Any] | None = None  # in OpenAI's form
    grammar: str | None = None  # in llguidance's Lark; it takes the place of response_format
    cache_salt: str | None = None
    priority: int = 0

    def answer_format(self) -> grammars.AnswerFormat:
        """What `grammar` or `response_format` asks for."""
        if self.grammar is not None:
            return grammars.AnswerFormat(own_grammar=self.grammar)
        return grammars.AnswerFormat(rule=grammars.from_response_format(self.response_format))


def check_scheduling(priority: int, cache_salt: str | None) -> None:
    """Refuse a priority or a salt that the engine cannot take."""
    check_between("priority", priority, -(2**63), 2**63 - 1)
    if cache_salt is not None and not 0 < len(cache_salt) <= MAX_SALT_LENGTH:
        raise RequestError("cache_salt is empty or too long.", f"Use 1 to {MAX_SALT_LENGTH} characters.", "cache_salt")


def _larger(*counts: int | None) -> int | None:
    return max((count for count in counts if count is not None), default=None)


class ServedModel:
    """A loaded model as its callers see it: the tokenizer, the context length and the default options."""

    def __init__(
        self, folder: Path, tokenizer: Tokenizer, ready: Ready, config: GenerationConfig | None = None
    ) -> None:
        config = config or GenerationConfig()
        self.tokenizer = tokenizer
        self.embedder = ready.embedder
        self.max_model_len = ready.limits.max_model_len
        if self.embedder is not None and self.embedder.max_tokens is not None:
            self.max_model_len = min(self.max_model_len, self.embedder.max_tokens)
        self.takes_snapshots = ready.limits.states is not None and ready.limits.states.num_snapshots > 0
        self.labels = ready.labels  # those of the info metric
        self._vocab_size = ready.vocab_size
        self._request_ids = itertools.count()
        self.defaults = read_defaults(folder, config)
        self.template_defaults = config.default_chat_template_kwargs or {}
        self._seeds = SeedSource(config.seed)
        eos_ids = [*self.defaults.eos_ids, tokenizer.eos_token_id]
        self._eos_ids = {id_ for id_ in eos_ids if id_ is not None and 0 <= id_ < self._vocab_size}
        self._rules = ModelRules.of(self.defaults.fields, tokenizer, self._vocab_size, self._eos_ids)

    def make_choices(
        self,
        prompts: Sequence[str | Sequence[int]],
        options: GenerationOptions,
        *,
        add_special_tokens: bool,
        default_max_tokens: int | None = None,  # None: the rest of the context
        kept_ids: Collection[int] = (),  # special tokens that stay in the text
        may_only_prefill: bool = False,  # max_tokens may be 0 without echo, to fill the prefix cache
        starts_text: bool = False,  # as in `TextOptions`
    ) -> list[Choice]:
        """Make a request's sequences: choice i is sample i % n of prompt i // n.

        Raises RequestError unless every one of them can run.
        """
        self.check_generates()
        check_between("n", options.n, 1, MAX_CHOICES)
        if not 0 < len(prompts) * options.n <= MAX_CHOICES:
            cause = f"The request asks for {len(prompts) * options.n} completions."
            raise RequestError(cause, f"Ask for 1 to {MAX_CHOICES}, counting prompts times n.", "prompt")
        check_scheduling(options.priority, options.cache_salt)
        check_between("prompt_logprobs", options.prompt_logprobs or 0, 0, MAX_LOGPROBS)
        if options.max_tokens is not None:
            may_be_zero = may_only_prefill or options.echo or options.prompt_logprobs is not None
            check_between("max_tokens", options.max_tokens, 0 if may_be_zero else 1, 2**63 - 1)
        encoded = [self._encode(prompt, options, add_special_tokens) for prompt in prompts]
        params = self._params(options, default_max_tokens or self.max_model_len)
        text_options = TextOptions(
            stop=(options.stop,) if isinstance(options.stop, str) else tuple(options.stop),
            model_stop=() if options.ignore_eos else self._rules.stop_strings,
            include_stop=options.include_stop_str_in_output,
            skip_special_tokens=options.skip_special_tokens,
            kept_ids=kept_ids,
            starts_text=starts_text,
        )
        echoes = [Echo.of(prompt, self.tokenizer) if options.echo else None for prompt in encoded]
        group_id = self.new_request_id()
        choices: list[Choice] = []
        for (prompt, echo), sample in itertools.product(zip(encoded, echoes, strict=True), range(options.n)):
            is_seeded = options.seed not in (None, -1)
            seed = (params.seed + sample) % 2**64 if is_seeded else self._seeds.draw()
            max_tokens = min(params.max_tokens, self.max_model_len - len(prompt))
            min_tokens = min(params.min_tokens, max_tokens)
            # Scoring bypasses the prefix cache, so the other samples of a prompt leave it to the first.
            prompt_logprobs = options.prompt_logprobs if sample == 0 else None
            request = Request(
                id=self.new_request_id(),
                prompt=prompt,
                params=msgspec.structs.replace(
                    params,
                    seed=seed,
                    max_tokens=max_tokens,
                    min_tokens=min_tokens,
                    prompt_logprobs=_larger(prompt_logprobs, options.logprobs if options.echo else None),
                ),
                group_id=group_id,
                cache_salt=options.cache_salt,
                priority=options.priority,
            )
            choices.append(Choice(len(choices), request, text_options, self.tokenizer, echo, prompt_logprobs))
        return choices

    def new_request_id(self) -> int:
        """An id that no other request or group of this model has."""
        return next(self._request_ids)

    def check_generates(self) -> None:
        """Refuse a request for text if the model is loaded to embed."""
        if self.embedder is not None:
            cause = "This model is loaded to embed text, and generates none."
            remedy = "Use /v1/embeddings or LLM.embed. A model with a head generates with --runner generate."
            raise RequestError(cause, remedy, "model")

    def check_length(self, text: str, *, is_truncated: bool = False) -> None:
        """Refuse a prompt that is plainly too long, before the work of tokenizing all of it."""
        if len(text) > MAX_CHARS_PER_TOKEN * self.max_model_len:
            raise self._too_long(f"{len(text)} characters")
        if is_truncated or len(text) <= max(2 * WINDOW_CHARS, _USUAL_CHARS_PER_TOKEN * self.max_model_len):
            return
        for num_tokens in itertools.accumulate(map(len, self.tokenizer.encode_in_pieces(text))):
            if num_tokens > self.max_model_len:
                raise self._too_long(f"{len(text)} characters")

    def check_ids(self, ids: Sequence[int], param: str) -> None:
        """Refuse token ids outside the vocabulary. `param` names the field that they came from."""
        if not ids:
            return
        for id_ in (min(ids), max(ids)):
            if not 0 <= id_ < self._vocab_size:
                raise RequestError(f"{param} has the token id {id_}.", f"Use ids 0 to {self._vocab_size - 1}.", param)

    def _params(self, options: GenerationOptions, default_max_tokens: int) -> SamplingParams:
        max_tokens = self._max_tokens(options, default_max_tokens)
        seed = options.seed or 0
        check_between("seed", seed, -(2**63), 2**64 - 1)
        self.check_ids(list(options.logit_bias), "logit_bias")
        if any(math.isnan(bias) for bias in options.logit_bias.values()):
            raise RequestError("logit_bias holds NaN.", "Use values from -100 to 100.", "logit_bias")
        self.check_ids(options.stop_token_ids, "stop_token_ids")
        sampling = dict(self.defaults.sampling)
        for name in SAMPLING_FIELDS:
            if getattr(options, name) is not None:
                sampling[name] = getattr(options, name)
        stop_token_ids = set(options.stop_token_ids)
        if not options.ignore_eos:
            stop_token_ids |= self._eos_ids | self._rules.stop_ids
        logit_bias = {id_: min(max(float(bias), -100.0), 100.0) for id_, bias in options.logit_bias.items()}
        logit_bias |= dict.fromkeys(self._rules.banned_ids, FORBIDDING_BIAS)
        grammar = options.answer_format().grammar
        if grammar is not None:
            grammars.check_size(grammar)
        return SamplingParams(
            **sampling,
            max_tokens=max_tokens,
            min_tokens=options.min_tokens,
            seed=seed % 2**64,
            logit_bias=logit_bias,
            bad_words_ids=self._rules.bad_words_ids,
            stop_token_ids=sorted(stop_token_ids),
            logprobs=options.logprobs,
            grammar=grammar,
        )

    def _max_tokens(self, options: GenerationOptions, default_max_tokens: int) -> int:
        if options.max_tokens is not None:
            return min(options.max_tokens, self.defaults.max_tokens_limit or options.max_tokens)
        default = self.defaults.max_tokens or default_max_tokens
        return self.defaults.max_tokens_limit or max(default, min(options.min_tokens, self.max_model_len))

    def _encode(self, prompt: str | Sequence[int], options: GenerationOptions, add_special_tokens: bool) -> list[int]:
        if not isinstance(prompt, str):
            ids = list(prompt)
        else:
            self.check_length(prompt, is_truncated=options.truncate_prompt_tokens is not None)
            ids = self.tokenizer.encode(prompt, add_special_tokens=add_special_tokens) if prompt else []
        num_kept = options.truncate_prompt_tokens
        if num_kept == -1:  # as many as leave room for one new token
            ids = ids[-(self.max_model_len - 1) :]
        elif num_kept is not None:
            check_between("truncate_prompt_tokens", num_kept, 1, self.max_model_len)
            ids = ids[-num_kept:]
        if not ids:
            raise RequestError("The prompt is empty.", "Send at least one token.", "prompt")
        most = self.max_model_len if options.max_tokens == 0 else self.max_model_len - 1
        if len(ids) > most:
            raise self._too_long(f"{len(ids)} tokens", f": {len(ids)} tokens > {most} maximum")
        self.check_ids(ids, "prompt")
        return ids

    def _too_long(self, size: str, excess: str = "") -> ContextOverflowError:
        cause = (
            f"The prompt is too long{excess}. "
            f"This model's maximum context length is {self.max_model_len} tokens, and the prompt has {size}."
        )
        return ContextOverflowError(cause, "Shorten it, leaving room for the answer.", "prompt")
