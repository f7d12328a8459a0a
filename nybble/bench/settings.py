"""What a load test is told to do."""

import math
import re
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import urlsplit

from nybble_model.errors import NybbleError

Endpoint = Literal["chat", "completions"]

MAX_REQUESTS = 1_000_000  # in a stage; every token's time is kept
MAX_CONCURRENCY = 50_000  # a client has about that many ports
MAX_WORDS = 2_000_000


@dataclass(frozen=True, slots=True, kw_only=True)
class Target:
    url: str  # ends where /models and /completions begin
    endpoint: Endpoint = "chat"
    model: str | None = None  # None: the first that the server lists
    api_key: str | None = field(default=None, repr=False)
    metrics_url: str | None = None  # None: /metrics beside /v1, if it is there
    timeout_s: float = 300
    extra_body: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_above_zero("--timeout", self.timeout_s)
        if self.api_key is not None and not (self.api_key.isascii() and self.api_key.isprintable()):
            raise NybbleError("The API key holds a character that a header cannot.", "Check --api-key.")


@dataclass(frozen=True, slots=True, kw_only=True)
class Load:
    """One stage: clients that each wait for their answer, or arrivals that wait for nothing."""

    kind: Literal["concurrency", "rate"]
    level: float  # clients, or requests a second
    duration_s: float = 30
    num_requests: int | None = None  # in place of the duration

    def __post_init__(self) -> None:
        check_above_zero(f"--{self.kind}", self.level)
        check_above_zero("--duration", self.duration_s)
        if self.kind == "concurrency" and (self.level % 1 or self.level > MAX_CONCURRENCY):
            raise NybbleError(f"--concurrency cannot be {self.level:g}.", f"Use 1 to {MAX_CONCURRENCY} clients.")
        if self.kind == "concurrency" and self.num_requests and self.num_requests < self.level:
            cause = f"{self.num_requests} requests cannot keep {self.level:g} clients busy."
            raise NybbleError(cause, "Raise --requests, or lower --concurrency.")
        if self.kind == "rate" and not self.num_requests and self.level * self.duration_s > MAX_REQUESTS:
            raise NybbleError(f"A stage sends at most {MAX_REQUESTS} requests.", "Lower --rate or --duration.")

    @property
    def num_arrivals(self) -> int:
        return self.num_requests or max(1, round(self.level * self.duration_s))


@dataclass(frozen=True, slots=True, kw_only=True)
class Goal:
    latency: str
    percentile: str
    limit_ms: float

    @staticmethod
    def parse(text: str) -> "Goal":
        found = re.fullmatch(r"(ttft|itl|tpot|e2e):(p50|p95|p99)=(\d*\.?\d+)(ms|s)", text.replace(" ", "").lower())
        if not found or not 0 < float(found[3]) < math.inf:
            remedy = "Write it as ttft:p95=500ms or e2e:p99=2s, with ttft, itl, tpot or e2e at p50, p95 or p99."
            raise NybbleError(f"--goal cannot be {text!r}.", remedy)
        return Goal(latency=found[1], percentile=found[2], limit_ms=float(found[3]) * (1000 if found[4] == "s" else 1))

    def __str__(self) -> str:
        return f"{self.latency}:{self.percentile}={self.limit_ms:g}ms"


def check_above_zero(flag: str, value: float) -> None:
    if not 0 < value < math.inf:
        raise NybbleError(f"{flag} cannot be {value:g}.", "Use a number above 0.")


def check_url(flag: str, url: str) -> str:
    try:
        parts = urlsplit(url)
        is_plain = parts.port != 0 and parts.username is None and not parts.query and not parts.fragment
        if parts.scheme in ("http", "https") and parts.hostname and is_plain and url.isprintable():
            return url
    except ValueError:
        pass
    # It is not quoted, since it may hold a password.
    raise NybbleError(f"{flag} is not a plain HTTP address.", "Write it as http://HOST:PORT, with no user or query.")


def api_root(url: str) -> str:
    """Takes a server's address, its /v1, or a whole route."""
    url = check_url("--url", url.strip()).rstrip("/")
    if (root := re.sub(r"(/chat)?/completions$", "", url)) != url:
        return root
    return url if re.search(r"/v\d\w*(/|$)", urlsplit(url).path) else f"{url}/v1"
