"""Turns one sequence's tokens into text, as they arrive."""

import codecs
import itertools
import sys
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import msgspec

from nybble_model.text.tokenizer import Tokenizer
from nybble_server.engine.messages import FinishReason, Output, Request
from nybble_server.engine.plan import Score
from nybble_server.engine.sampling_params import RequestError
from nybble_server.text.prompt_logprobs import PositionLogprobs, position_logprobs
from nybble_server.text.stop_strings import StopScanner

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


@dataclass(frozen=True, slots=True, kw_only=True)
class TextOptions:
    """How tokens become text: the stop strings, and which tokens are shown."""

    stop: tuple[str, ...]
    model_stop: tuple[str, ...] = ()  # of its generation config, which do not count against the request's limit
    include_stop: bool
    skip_special_tokens: bool
    kept_ids: Collection[int] = ()  # special tokens that a parser must see
    starts_text: bool = False  # the answer is a text of its own, and does not continue the prompt

    def __post_init__(self) -> None:
        if len(self.stop) > MAX_STOPS or not all(0 < len(stop) <= MAX_STOP_LENGTH for stop in self.stop):
            remedy = f"Send at most {MAX_STOPS} strings, of 1 to {MAX_STOP_LENGTH} characters each."
            raise RequestError("stop has an empty string, too long a string or too many.", remedy, "stop")


@dataclass(frozen=True, slots=True)
class Echo:
    """A prompt as the text that an answer begins with. It is decoded once, for all of the prompt's samples."""

    text: str
    offsets: Sequence[int]  # where each token begins in the text, and then the text's end
    unfinished: bytes  # the start of a character that the answer may complete

    @property
    def nbytes(self) -> int:
        """The memory that it takes."""
        return sys.getsizeof(self.text) + sys.getsizeof(self.offsets)

    @staticmethod
    def of(prompt: Sequence[int], tokenizer: Tokenizer) -> "Echo":
        """Decode a prompt."""
        utf8 = _Utf8Decoder(errors="replace")
        pieces = [utf8.decode(data) for data in tokenizer.prompt_bytes(prompt)]
        offsets = array("i", itertools.accumulate(map(len, pieces), initial=0))
        return Echo("".join(pieces), offsets, utf8.getstate()[0])


@dataclass(slots=True)
class Token:
    """One token of a choice, with its log-probabilities if they were asked for."""

    id: int
    offset: int  # characters of the choice's text before it
    score: Score | None
    shown: bool = True  # false for end and special tokens that are left out of the text


@dataclass(slots=True)
class Delta:
    """The text and tokens that one choice has gained."""

    index: int
    text: str = ""
    tokens: list[Token] = field(default_factory=list)  # echoed ones too, if they have log-probabilities
    echoed_ids: Sequence[int] = ()  # the prompt, if it is echoed without them
    prompt_logprobs: Sequence[PositionLogprobs] = ()  # of the prompt's next positions
    embedding: bytes | None = None  # float32, of a sequence that pools
    num_generated: int = 0
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None

    @staticmethod
    def join(deltas: list["Delta"]) -> "Delta":
        """Join the deltas of one choice, in order."""
        last = deltas[-1]
        return Delta(
            index=last.index,
            text="".join(delta.text for delta in deltas),
            tokens=[token for delta in deltas for token in delta.tokens],
            echoed_ids=deltas[0].echoed_ids,
            prompt_logprobs=[position for delta in deltas for position in delta.prompt_logprobs],
            embedding=last.embedding,
            num_generated=sum(delta.num_generated for delta in deltas),
            finish_reason=last.finish_reason,
            stop_reason=last.stop_reason,
        )

    @staticmethod
    def join_by_choice(deltas: Iterable["Delta"]) -> list["Delta"]:
        """Join the interleaved deltas of several choices into one for each choice, in order of index."""
        by_index = defaultdict(list)
        for delta in deltas:
            by_index[delta.index].append(delta)
        return [Delta.join(by_index[index]) for index in sorted(by_index)]


class Choice:
    """One sequence of a request: what the engine runs, and the incremental detokenizer of its output."""

    def __init__(
        self,
        index: int,
        request: Request,
        options: TextOptions,
        tokenizer: Tokenizer,
        echo: Echo | None = None,
        prompt_logprobs: int | None = None,
    ) -> None:
        """With `prompt_logprobs`, its deltas report each position of the prompt, with that many alternatives."""
        self.index = index
        self.request = request
        self.num_generated = 0
        self.num_cached = 0  # prompt tokens that came from the prefix cache
        self.echo = echo
        self.prompt_logprobs = prompt_logprobs
        self._num_reported = 0  # positions of the prompt
        self._options = options
        self._tokenizer = tokenizer
        self._utf8 = _Utf8Decoder(errors="replace")  # holds back half a character
        self._stops = StopScanner(options.stop + options.model_stop, include_stop=options.include_stop)
        self._num_chars = 0
        self._is_at_start = options.starts_text
        if echo:
            self._num_chars = len(echo.text)
            self._utf8.setstate((echo.unfinished, 0))

    def advance(self, output: Output) -> Delta:
        """Turn the engine's next output into text.

        If the delta is finished and the output was not, a stop string ended it: the caller aborts the request.
        """
        delta = Delta(self.index, embedding=output.embedding, finish_reason=output.finish_reason)
        self.num_cached += output.num_cached_tokens
        if self.num_generated == 0:
            self._add_prompt(delta, output.prompt_scores)

        text = ""
        if output.token_id is not None:
            text = self._add_token(delta, output.token_id, output)
        if output.finish_reason:
            text += self._decode(b"", final=True)

        text, stop = self._stops.feed(text, armed=self.num_generated >= self.request.params.min_tokens)
        delta.text += text
        if stop is not None:
            delta.finish_reason = "stop"
            delta.stop_reason = stop
        if delta.finish_reason:
            delta.text += self._stops.flush()
        return delta

    def _add_token(self, delta: Delta, token_id: int, output: Output) -> str:
        """Record a generated token in `delta`, and return its text."""
        self.num_generated += 1
        delta.num_generated = 1
        is_stop_token = output.finish_reason == "stop"
        is_special = token_id in self._tokenizer.special_ids
        if is_stop_token and not is_special:
            delta.stop_reason = token_id
        is_cut = is_stop_token and not self._options.include_stop
        is_skipped = is_special and self._options.skip_special_tokens and token_id not in self._options.kept_ids
        shown = not (is_cut or is_skipped)
        delta.tokens.append(Token(token_id, self._num_chars, output.score, shown))
        if not shown:
            return ""
        if self._is_at_start:
            self._is_at_start = False
            return self._decode(self._tokenizer.first_token_bytes(token_id))
        return self._decode(self._tokenizer.token_bytes(token_id))

    def _add_prompt(self, delta: Delta, new_scores: list[Score] | None) -> None:
        """Report what was asked of the prompt. A long one's scores come in several outputs."""
        start = self._num_reported
        scores: Sequence[Score | None] = new_scores or []
        if start == 0:
            scores = [None, *scores]  # nothing predicts the first token
        self._num_reported += len(scores)
        if self.echo:
            self._add_echo(delta, self.echo, start, scores)
        if self.prompt_logprobs is not None:
            token_ids = self.request.prompt[start : self._num_reported]
            delta.prompt_logprobs = [
                position_logprobs(token_id, _shortened(score, self.prompt_logprobs), self._tokenizer)
                for token_id, score in zip(token_ids, scores, strict=True)
            ]

    def _add_echo(self, delta: Delta, echo: Echo, start: int, scores: Sequence[Score | None]) -> None:
        """Echo the whole prompt at once, or with `logprobs` as much more of it as there are scores for."""
        prompt = self.request.prompt
        num_alternatives = self.request.params.logprobs
        if num_alternatives is not None:
            for position, score in enumerate(scores, start):
                delta.tokens.append(
                    Token(prompt[position], echo.offsets[position], _shortened(score, num_alternatives))
                )
            delta.text = echo.text[echo.offsets[start] : echo.offsets[start + len(scores)]]
        elif start == 0:
            delta.text = echo.text
            delta.echoed_ids = prompt

    def _decode(self, data: bytes, *, final: bool = False) -> str:
        text = self._utf8.decode(data, final)
        self._num_chars += len(text)
        return text


def _shortened(score: Score | None, num_alternatives: int) -> Score | None:
    """The engine gives the prompt as many alternatives as `echo` or `prompt_logprobs` needs, whichever is more."""
    if score is None:
        return None
    return msgspec.structs.replace(score, alternatives=score.alternatives[:num_alternatives])
