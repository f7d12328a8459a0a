"""Sends one streamed request and times its answer."""

import errno
import re
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from nybble.bench.settings import Target
from nybble_model.errors import NybbleError, first_line
from nybble_quantize.data.corpora import Row

_MAX_LINE_BYTES = 1 << 20
_TEXT_FIELDS = ("content", "reasoning", "reasoning_content", "tool_calls")
_OUT_OF_SOCKETS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL)
_REMEDIES = {
    "unreachable": "Check --url, and that the server is running.",
    "timeout": "Check the server, or raise --timeout.",
    "wrong or missing key": "Give the server's key with --api-key or --api-key-file.",
    "HTTP 400": "Check the lengths and --endpoint. --extra-body '{\"ignore_eos\": null}' leaves a field out.",
    "HTTP 404": "Check --url, --model and --endpoint.",
    "HTTP 503": "Wait until the server is ready.",
}


@dataclass(frozen=True, slots=True)
class Failure:
    """Why a request failed."""

    kind: str
    detail: str

    def as_error(self, url: str) -> NybbleError:
        """The error that ends a run in which a request failed so before the first stage."""
        remedy = _REMEDIES.get(self.kind, "See the server's log, and check that --url is an OpenAI-compatible API.")
        return NybbleError(f"{url} failed a request before the test: {self.kind} ({self.detail}).", remedy)


@dataclass(slots=True, kw_only=True)
class Sample:
    """One request, in `time.perf_counter` seconds. Latencies count from when it was due, not when it left."""

    due_s: float
    sent_s: float
    ended_s: float = 0
    text_times_s: list[float] = field(default_factory=list)  # of each chunk that held text
    usage: "Usage | None" = None
    failure: Failure | None = None
    expected_prompt_tokens: int | None = None  # of a random prompt, with the chat template

    @property
    def num_prompt_tokens(self) -> int | None:
        """As the server counts them, if it does. Some report 0 in place of no usage."""
        return self.usage.prompt_tokens if self.usage and self.usage.prompt_tokens > 0 else None

    @property
    def num_output_tokens(self) -> int:
        """As the server counts them, or else one for each chunk."""
        return self.usage.completion_tokens if self.usage else len(self.text_times_s)


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class Usage(msgspec.Struct):
    """The token counts that a server reports."""

    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _Details | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None

    @property
    def has_text(self) -> bool:
        delta = self.delta or {}
        return bool(self.text) or any(delta.get(name) for name in _TEXT_FIELDS)


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: Any = None


class _FailedError(Exception):
    def __init__(self, kind: str, detail: str) -> None:
        self.kind = kind
        self.detail = detail


_FAULTS = (_FailedError, aiohttp.ClientError, OSError, msgspec.DecodeError, UnicodeError, RecursionError)
_decode_chunk = msgspec.json.Decoder(_Chunk).decode


def open_session(target: Target) -> aiohttp.ClientSession:
    """The connection pool for all requests to a target."""
    # No cap on connections, or a slow server would hold arrivals back. Idle ones are dropped before uvicorn's
    # 5 seconds, so that a request never meets a connection as it closes.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=target.timeout_s))


class Client:
    """A streaming client for an OpenAI-compatible server."""

    def __init__(self, session: aiohttp.ClientSession, target: Target) -> None:
        self._session = session
        self._target = target
        self._headers = {"Authorization": f"Bearer {target.api_key}"} if target.api_key else {}
        self.model = target.model

    async def find_model(self) -> str:
        """Settle the model to ask for: the one that was named, or the first that the server lists."""
        if self.model is None:
            url = f"{self._target.url}/models"
            try:
                async with self._session.get(url, headers=self._headers, allow_redirects=False) as response:
                    await _check_status(response)
                    listing = await response.json(content_type=None)
                    self.model = str(listing["data"][0]["id"])
            except _FAULTS as fault:
                raise self._failure(fault).as_error(url) from None
            except (ValueError, LookupError, TypeError):
                raise NybbleError(f"{url} lists no model.", "Check --url, or name one with --model.") from None
        return self.model

    async def send(self, prompt: Row, max_tokens: int, due_s: float) -> Sample:
        """Send one request and time its answer. A failure does not raise; the sample says what it was."""
        sample = Sample(due_s=due_s, sent_s=time.perf_counter())
        route = "chat/completions" if self._target.endpoint == "chat" else "completions"
        try:
            async with self._session.post(
                f"{self._target.url}/{route}",
                json=self._body(prompt, max_tokens),
                headers=self._headers,
                allow_redirects=False,
            ) as response:
                await _check_status(response)
                await _read_stream(response, sample)
        except _FAULTS as fault:
            sample.failure = self._failure(fault)
        sample.ended_s = time.perf_counter()
        return sample

    async def count_tokens(self, text: str) -> int | None:
        """The tokens that the server counts in a prompt, or None if it sends no usage."""
        sample = await self.send(text, 1, time.perf_counter())
        if sample.failure and sample.failure.kind != "empty answer":  # one token need not be text
            raise sample.failure.as_error(self._target.url)
        return sample.num_prompt_tokens

    def _body(self, prompt: Row, max_tokens: int) -> dict[str, Any]:
        body: dict[str, Any] = {"model": self.model, "max_tokens": max_tokens, "ignore_eos": True, "stream": True}
        if self._target.endpoint == "completions":
            body["prompt"] = prompt
        elif isinstance(prompt, str):
            body["messages"] = [{"role": "user", "content": prompt}]
        else:
            body["messages"] = prompt
            body["tools"] = getattr(prompt, "tools", None)
        body["stream_options"] = {"include_usage": True}
        body.update(self._target.extra_body or {})
        return {name: value for name, value in body.items() if value is not None}

    def _failure(self, fault: BaseException) -> Failure:
        if isinstance(fault, _FailedError):
            kind, detail = fault.kind, fault.detail
        elif isinstance(fault, TimeoutError):
            kind, detail = "timeout", f"no whole answer in {self._target.timeout_s:g} seconds"
        elif isinstance(fault, aiohttp.ClientConnectorError | aiohttp.InvalidURL):
            kind = "client out of sockets" if getattr(fault, "errno", None) in _OUT_OF_SOCKETS else "unreachable"
            detail = first_line(fault)
        else:
            kind, detail = "broken stream", first_line(fault)
        if self._target.api_key:
            detail = re.sub(rf"(?<!\w){re.escape(self._target.api_key)}(?!\w)", "***", detail)
        return Failure(kind, printable(detail)[:300].rstrip(". "))


def printable(text: str) -> str:
    """The text with spaces for its control characters, so that a server cannot drive the terminal."""
    return "".join(char if char.isprintable() else " " for char in text)


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        text = (await response.content.read(4096)).decode(errors="replace")
        try:
            text = _message(_decode_chunk(text).error) or text
        except (msgspec.DecodeError, RecursionError):
            text = text or str(response.reason)
        kind = "wrong or missing key" if response.status in (401, 403) else f"HTTP {response.status}"
        raise _FailedError(kind, text)


async def _read_stream(response: aiohttp.ClientResponse, sample: Sample) -> None:
    if response.content_type == "application/json":
        raise _FailedError("broken stream", "the answer was not streamed")
    is_whole = False
    async for arrived_s, data in _events(response):
        if data == b"[DONE]":
            is_whole = True
            continue  # reading to the end lets the connection be used again
        chunk = _decode_chunk(data)
        if chunk.error:
            raise _FailedError("error in stream", _message(chunk.error))
        sample.usage = chunk.usage or sample.usage
        for choice in chunk.choices or ():
            if choice.finish_reason in ("abort", "error"):
                raise _FailedError("error in stream", f"the finish reason was {choice.finish_reason}")
            if choice.finish_reason:
                is_whole = True
            if choice.has_text:
                sample.text_times_s.append(arrived_s)
    if not is_whole:
        raise _FailedError("broken stream", "it ended with no finish reason and no [DONE]")
    if not sample.text_times_s:
        raise _FailedError("empty answer", "the stream held no text")


async def _events(response: aiohttp.ClientResponse) -> AsyncIterator[tuple[float, bytes]]:
    """The data of each server-sent event, with the time at which its bytes came."""
    rest = b""
    async for data in response.content.iter_any():
        arrived_s = time.perf_counter()
        *lines, rest = (rest + data).split(b"\n")
        if len(rest) > _MAX_LINE_BYTES:
            raise _FailedError("broken stream", "a line is longer than 1 MiB")
        for line in lines:
            name, _, payload = line.partition(b":")
            if name == b"data" and payload.strip():
                yield arrived_s, payload.strip()


def _message(error: object) -> str:
    if isinstance(error, dict):
        error = error.get("message", error)
    return str(error or "")
