"""The settings of a load test."""

import contextlib
import json
import math
import os
import random
import re
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.parse import urlsplit

from nybble_model.errors import NybbleError, check_positive
from nybble_model.settings import REQUIRED, Check, check_settings, number, setting

Endpoint = Literal["chat", "completions"]

MAX_REQUESTS = 1_000_000  # in a stage; every token's time is kept
MAX_CONCURRENCY = 50_000  # a client has about that many ports
MAX_TOKENS = 2_000_000

_DURATION_S = 30
_INPUT_LEN = 128
_OUTPUT_LEN = 64
_LENGTHS = re.compile(r"(?P<low>\d{1,9})(?:\s*(?:-|:|\.\.)\s*(?P<high>\d{1,9}))?")
_GOAL = re.compile(r"(ttft|itl|tpot|e2e):(p50|p95|p99)=(\d*\.?\d+)(ms|s)")

_check_above_zero = number(lambda value: 0 < value < math.inf, "Use a number above 0.")


def _between(low: int, high: int) -> Check:
    return number(lambda value: low <= value <= high, f"Use {low} to {high}.")


def _check_url(flag: str, url: str) -> None:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        is_plain = parts.port != 0 and parts.username is None and not parts.query and not parts.fragment
        if parts.scheme in ("http", "https") and parts.hostname and is_plain and url.isprintable():
            return
    # It is not quoted, since it may hold a password.
    raise NybbleError(f"{flag} is not a plain HTTP address.", "Write it as http://HOST:PORT, with no user or query.")


def api_root(url: str) -> str:
    """The address below which /models and /completions lie, from a server's address, its /v1, or a whole route."""
    url = url.rstrip("/")
    if url.endswith("/completions"):
        return url.removesuffix("/completions").removesuffix("/chat")
    has_version = re.search(r"/v\d\w*(/|$)", urlsplit(url).path)
    return url if has_version else f"{url}/v1"


def _check_key(flag: str, key: str) -> None:
    if not (key.isascii() and key.isprintable()):
        raise NybbleError("The API key holds a character that a header cannot.", f"Check {flag}.")


def _parse_object(text: str | dict[str, Any]) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        fields = json.loads(text) if isinstance(text, str) else text
        if isinstance(fields, dict):
            return fields
    raise NybbleError("--extra-body is not a JSON object.", """Write it as '{"temperature": 0}'.""")


@dataclass(frozen=True, slots=True, kw_only=True)
class Target:
    """The server under test, and how to ask it."""

    url: str = setting(REQUIRED, "The server, such as http://localhost:8000.", convert=str.strip, check=_check_url)
    model: str | None = setting(None, "Default: the first that the server lists.")
    # Never from NYBBLE_API_KEY: that is our own server's key, and the target may be anyone's.
    api_key: str | None = setting(None, "That server's key.", convert=str.strip, check=_check_key, secret=True)
    endpoint: Endpoint = setting("chat", "The route to stream from.")
    extra_body: dict[str, Any] | None = setting(
        None, "Fields for every request; null removes one.", convert=_parse_object, metavar="JSON"
    )
    timeout_s: float = setting(
        300, "Seconds after which a request has failed.", check=_check_above_zero, flag="--timeout"
    )
    metrics_url: str | None = setting(None, "Where to read memory. Default: /metrics beside /v1.", check=_check_url)

    def __post_init__(self) -> None:
        check_settings(self)


class LengthRange(NamedTuple):
    """Lengths in tokens, from `low` to `high` inclusive."""

    low: int
    high: int

    @property
    def longest(self) -> "LengthRange":
        """The range of only its longest length."""
        return LengthRange(self.high, self.high)

    def draw(self, rng: random.Random) -> int:
        """One of them. Each is as likely as any other."""
        return rng.randint(self.low, self.high)

    def widened(self, ratio: float) -> "LengthRange":
        """The range that vLLM's --random-range-ratio gives."""
        share = Fraction(str(ratio))  # in floats, 100 * 1.1 would round up to 111
        return LengthRange(max(1, math.floor(self.low * (1 - share))), math.ceil(self.high * (1 + share)))

    def to_json(self) -> int | list[int]:
        """A fixed length as a number, and a range as its two ends."""
        return self.low if self.low == self.high else list(self)


def _parse_lengths(flag: str, lengths: str | LengthRange) -> LengthRange:
    if isinstance(lengths, LengthRange):
        return lengths
    found = _LENGTHS.fullmatch(str(lengths).strip())
    if found:
        parsed = LengthRange(int(found["low"]), int(found["high"] or found["low"]))
        if 1 <= parsed.low <= parsed.high <= MAX_TOKENS:
            return parsed
    raise NybbleError(f"{flag} cannot be {lengths}.", f"Use 1 to {MAX_TOKENS} tokens, or a range such as 64-256.")


@dataclass(frozen=True, slots=True, kw_only=True)
class PromptConfig:
    """What each request holds: random words or a row of a file, and the length of its answer."""

    input_len: LengthRange | None = setting(
        None,
        f"Tokens of random words in a prompt, or a range such as 64-256. Default: {_INPUT_LEN}.",
        convert=partial(_parse_lengths, "--input-len"),
        aliases=("--random-input-len",),
        metavar="N[-M]",
    )
    output_len: LengthRange | None = setting(
        None,
        f"Tokens in an answer, or a range. Default: {_OUTPUT_LEN}.",
        convert=partial(_parse_lengths, "--output-len"),
        aliases=("--random-output-len",),
        metavar="N[-M]",
    )
    random_range_ratio: float = setting(
        0.0,
        "Vary both lengths by up to this share, either way.",
        check=number(lambda ratio: 0 <= ratio < 1, "Use at least 0, which keeps the lengths fixed, and less than 1."),
    )
    prefix_len: int | None = setting(
        None, "Shared tokens before each prompt's own.", check=_between(0, MAX_TOKENS), aliases=("--random-prefix-len",)
    )
    num_prefixes: int | None = setting(None, "How many such prefixes there are. Default: 1.", check=check_positive)
    tokenizer: str | None = setting(
        None, "A folder or Hub id to count tokens with. Default: ask the server.", metavar="MODEL"
    )
    prompts: str | None = setting(
        None, "In place of random words: lines of text, JSON lines, CSV or Parquet.", metavar="FILE"
    )
    text_column: str | None = setting(None, "The field of --prompts that holds them.", metavar="NAME")

    def __post_init__(self) -> None:
        check_settings(self)
        shape = (self.input_len, self.prefix_len, self.num_prefixes, self.tokenizer)
        if self.prompts is not None and any(value is not None for value in shape):
            cause = "--input-len, --tokenizer and the prefix flags shape random prompts."
            raise NybbleError(cause, "Drop them, or drop --prompts.")
        if self.text_column is not None and self.prompts is None:
            raise NybbleError("--text-column names a field of a file.", "Add --prompts FILE.")
        if self.num_prefixes and not self.prefix_len:
            raise NybbleError("--num-prefixes needs their length.", "Add --prefix-len.")
        has_range = any(lengths and lengths.low < lengths.high for lengths in (self.input_len, self.output_len))
        if has_range and self.random_range_ratio:
            raise NybbleError("--random-range-ratio and a range both vary the lengths.", "Use one of them.")

    @property
    def input_lengths(self) -> LengthRange:
        """The lengths of a random prompt's own part."""
        return (self.input_len or LengthRange(_INPUT_LEN, _INPUT_LEN)).widened(self.random_range_ratio)

    @property
    def output_lengths(self) -> LengthRange:
        """The lengths of an answer."""
        return (self.output_len or LengthRange(_OUTPUT_LEN, _OUTPUT_LEN)).widened(self.random_range_ratio)


@dataclass(frozen=True, slots=True, kw_only=True)
class Load:
    """The load of one stage: a closed loop of clients that await their answers, or an open loop of arrivals."""

    kind: Literal["concurrency", "rate"]
    level: float  # clients, or requests a second
    duration_s: float = _DURATION_S
    num_requests: int | None = None  # in place of the duration

    def __post_init__(self) -> None:
        if not 0 < self.level < math.inf:
            raise NybbleError(f"--{self.kind} cannot be {self.level:g}.", "Use a number above 0.")
        if self.kind == "concurrency" and (self.level % 1 or self.level > MAX_CONCURRENCY):
            raise NybbleError(f"--concurrency cannot be {self.level:g}.", f"Use 1 to {MAX_CONCURRENCY} clients.")
        if self.kind == "concurrency" and self.num_requests and self.num_requests < self.level:
            cause = f"{self.num_requests} requests cannot keep {self.level:g} clients busy."
            raise NybbleError(cause, "Raise --requests, or lower --concurrency.")
        if self.kind == "rate" and not self.allows_rate(self.level):
            raise NybbleError(f"A stage sends at most {MAX_REQUESTS} requests.", "Lower --rate or --duration.")

    def allows_rate(self, rate: float) -> bool:
        """Whether a stage of this length stays within MAX_REQUESTS at that rate."""
        return self.num_requests is not None or rate * self.duration_s <= MAX_REQUESTS

    @property
    def num_arrivals(self) -> int:
        """How many requests an open loop sends."""
        return self.num_requests or max(1, round(self.level * self.duration_s))


@dataclass(frozen=True, slots=True, kw_only=True)
class Goal:
    """A service-level objective: the most that a percentile of a latency may be."""

    latency: str
    percentile: str
    limit_ms: float

    @staticmethod
    def parse(text: str) -> "Goal":
        """Read a goal such as ttft:p95=500ms."""
        found = _GOAL.fullmatch(text.replace(" ", "").lower())
        if not found or not 0 < float(found[3]) < math.inf:
            remedy = "Write it as ttft:p95=500ms or e2e:p99=2s, with ttft, itl, tpot or e2e at p50, p95 or p99."
            raise NybbleError(f"--goal cannot be {text!r}.", remedy)
        latency, percentile, limit, unit = found.groups()
        unit_ms = 1000 if unit == "s" else 1
        return Goal(latency=latency, percentile=percentile, limit_ms=float(limit) * unit_ms)

    def __str__(self) -> str:
        return f"{self.latency}:{self.percentile}={self.limit_ms:g}ms"


def _parse_goals(goals: Iterable[str | Goal]) -> tuple[Goal, ...]:
    return tuple(Goal.parse(goal) if isinstance(goal, str) else goal for goal in goals)


def _parse_levels(flag: str, levels: str | list[float]) -> list[float]:
    if not isinstance(levels, str):
        return levels
    try:
        return [float(level) for level in levels.split(",")]
    except ValueError:
        raise NybbleError(f"{flag} cannot be {levels!r}.", "Use a number, or several as 1,4,16.") from None


@dataclass(frozen=True, slots=True, kw_only=True)
class LoadConfig:
    """The stages to run, and the goals that they must meet."""

    concurrency: list[float] | None = setting(
        None,
        "Clients that each wait for an answer; a stage each. Default: 1.",
        convert=partial(_parse_levels, "--concurrency"),
        metavar="N,...",
    )
    rate: list[float] | None = setting(
        None, "Poisson arrivals a second; a stage each.", convert=partial(_parse_levels, "--rate"), metavar="R,..."
    )
    goals: tuple[Goal, ...] = setting(
        (), "A latency to meet, as ttft:p95=500ms. Repeatable.", convert=_parse_goals, flag="--goal", metavar="GOAL"
    )
    sweep: bool = setting(False, "Find the highest rate that meets the goals, from --rate.")
    duration_s: float | None = setting(
        None, f"Seconds for which a stage sends. Default: {_DURATION_S}.", check=_check_above_zero, flag="--duration"
    )
    num_requests: int | None = setting(
        None, "In place of --duration.", check=_between(1, MAX_REQUESTS), flag="--requests"
    )

    def __post_init__(self) -> None:
        check_settings(self)
        if self.concurrency and (self.rate or self.sweep):
            raise NybbleError("--concurrency cannot go with --rate or --sweep.", "Choose clients or arrivals.")
        if self.duration_s is not None and self.num_requests is not None:
            raise NybbleError("--duration and --requests both end a stage.", "Give one of them.")
        if self.sweep and len(self.loads) > 1:
            raise NybbleError("--sweep starts from one --rate.", "Give one, or leave out --sweep.")
        if self.sweep and not self.goals:
            raise NybbleError("--sweep needs a goal.", "Add one, such as --goal ttft:p95=500ms.")

    @property
    def loads(self) -> list[Load]:
        """The load of each stage. A sweep has only the one that it starts from."""
        kind: Literal["concurrency", "rate"] = "rate" if self.rate or self.sweep else "concurrency"
        duration_s = self.duration_s or _DURATION_S
        levels = self.rate or self.concurrency or [1.0]
        return [Load(kind=kind, level=level, duration_s=duration_s, num_requests=self.num_requests) for level in levels]


def _check_plot(flag: str, path: Path) -> None:
    if path.suffix.lower() != ".svg" or path.is_dir() or not os.access(path.parent, os.W_OK):
        raise NybbleError(f"Cannot write the plot to {path}.", f"Give {flag} an .svg file in a writable folder.")


@dataclass(frozen=True, slots=True, kw_only=True)
class BenchConfig:
    """All the settings of `nybble bench`."""

    target: Target
    load: LoadConfig
    prompt: PromptConfig
    seed: int | None = setting(None, "Default: a new one, so that a rerun misses the prefix cache.")
    plot: Path | None = setting(None, "Draw the stages.", check=_check_plot, metavar="FILE.svg")

    def __post_init__(self) -> None:
        check_settings(self)
