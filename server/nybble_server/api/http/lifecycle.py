"""The server's life: loading, ready, draining or failed."""

import asyncio
import contextlib
import gc
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from fastapi import Request

from nybble_model import __version__
from nybble_model.errors import NybbleError
from nybble_model.storage.hub import resolve_tokenizer
from nybble_model.text.tokenizer import Tokenizer
from nybble_server.api.errors import ApiError
from nybble_server.api.http.adapter_client import AdapterGauge
from nybble_server.api.http.connections import ConnectionLimits, allow_connections
from nybble_server.api.http.engine_client import EngineClient, Generation, Notice
from nybble_server.api.http.interruption import Interruption
from nybble_server.api.http.memory_budget import Claim, MemoryBudget
from nybble_server.api.http.metrics import Metrics
from nybble_server.api.http.request_size import MAX_REQUEST_BYTES
from nybble_server.api.http.start_progress import StartProgress
from nybble_server.config import HttpConfig
from nybble_server.engine.messages import Failed, Located, Ready, Starting
from nybble_server.process_watch import ProcessWatch
from nybble_server.text.chat_processor import ChatProcessor
from nybble_server.text.conventions import choose_conventions
from nybble_server.text.request_builder import ServedModel

if TYPE_CHECKING:
    from nybble_server.api.http.tracing import RequestTracer

log = logging.getLogger(__name__)

_STUCK_GRACE_S = 5  # for which /livez shows a stuck engine before the server gives it up
_INCOMING_BYTES = 128 << 20  # headers, and bodies until they are prepared
_REPLY_BYTES = 512 << 20  # prepared requests, and their answers until the client has them
_SMALL_REQUEST_BYTES = 1 << 20  # one of these is admitted into the room that is kept for answers
_NUM_SPARE_CONNECTIONS = 2048  # beyond the queue
_PROBE_CONNECTIONS = 32  # open requests never take these

T = TypeVar("T")


class ServerState:
    """The HTTP process's view of the engine, which decides whether a request is admitted."""

    def __init__(self, config: HttpConfig, url: str) -> None:
        self.config = config
        self._url = url
        self.metrics = Metrics(_public_name(config))
        self.tracer = _open_tracer(config)
        self.client = EngineClient(self.metrics)
        self.version = __version__
        self.started = int(time.time())
        self.draining = False
        self.incoming_memory = MemoryBudget(_INCOMING_BYTES)
        self.reply_memory = MemoryBudget(_REPLY_BYTES)
        max_connections = allow_connections(config.max_queued_requests + _NUM_SPARE_CONNECTIONS)
        self.connection_limits = ConnectionLimits(max_connections, self.incoming_memory)
        self._chat: ChatProcessor | None = None
        self._start = StartProgress(config.log_format)
        self._max_open = 0
        self._preparing: set[Interruption] = set()
        self._stopped = False  # the engine has gone
        self._closed = False  # the drain is over

    @staticmethod
    def of(request: Request) -> "ServerState":
        """The state of the server that a request has reached."""
        state: ServerState = request.app.state.server
        return state

    @property
    def num_open(self) -> int:
        """Requests that are being prepared, wait or run."""
        return len(self._preparing) + len(self.client.generations)

    def check_live(self) -> None:
        """Raise a 503 if the engine has stopped or is stuck."""
        if self._stopped:
            raise ApiError(503, "The engine has stopped.")
        if self._chat and self.client.silent_s > self.config.step_timeout_s:
            raise ApiError(503, f"The engine has finished no step for {self.config.step_timeout_s:g} seconds.")

    def ready_chat(self) -> ChatProcessor:
        """The loaded model's chat processor. Raises a 503 unless the server takes requests."""
        self.check_live()
        if self.draining:
            raise _shutting_down()
        if self._chat is None:
            raise self._start.still_loading()
        return self._chat

    def check_room(self) -> None:
        """Raise a 503 or a 429 unless one more request can be admitted."""
        self.ready_chat()
        if self.num_open >= self._max_open:
            raise ApiError(429, f"The queue is full, with {self.num_open} open requests. Try again.", code="queue_full")

    def check_model_name(self, name: object) -> str | None:
        """The LoRA adapter that a request's `model` names, if any. Raises a 404 if it names another model."""
        if not name or not isinstance(name, str) or name in self.config.served_model_names:
            return None
        adapters = self.client.adapters.by_name
        if name in adapters:
            return name
        choices = repr(self.config.served_model_name) + (" or an adapter in /v1/models" if adapters else "")
        message = f"The model {name[:200]!r} is not served here. Use {choices}, or leave it out."
        raise ApiError(404, message, param="model", code="model_not_found")

    @contextlib.contextmanager
    def admit(self, interruption: Interruption) -> Iterator[ChatProcessor]:
        """Hold a place for a request while it is prepared. `submit` must follow without an await."""
        self.check_room()
        self._preparing.add(interruption)
        try:
            yield self.ready_chat()
        finally:
            self._preparing.remove(interruption)

    def reserve(self, claim: Claim, nbytes: int) -> None:
        """Claim the memory of a prepared request. Raises a 429 rather than evict one that is already running."""
        if nbytes > _SMALL_REQUEST_BYTES and self.reply_memory.used_bytes + nbytes > MAX_REQUEST_BYTES:
            message = f"Open requests hold {self.reply_memory.used_bytes >> 20} MiB, which leaves no room for this one."
            raise ApiError(429, f"{message} Try again.", code="memory_full")
        claim.resize(nbytes)

    def submit(self, generation: Generation, num_samples: int) -> None:
        """Send an admitted request to the engine."""
        self.check_live()
        if self._closed:
            raise _shutting_down()
        # Choices start in order. A deadline for the later ones would refuse a large batch when half of it is done.
        generation.choices[0].request.queue_timeout_s = self.config.queue_timeout_s
        self.metrics.record_request(num_samples)
        self.client.submit(generation)

    def close(self) -> None:
        """End the requests that the drain has no time left for."""
        self._closed = True
        if self.num_open:
            log.warning("Ending the requests that did not finish within --shutdown-timeout (%d).", self.num_open)
            self.client.cancel_all(_shutting_down())
            for interruption in self._preparing:
                interruption.interrupt(_shutting_down())

    async def follow(self, link: socket.socket, watch: ProcessWatch | None = None) -> None:
        """Handle the engine's messages until its end of the link closes. Raises if it reports a failure or hangs.

        `watch` is on the engine's process, which sends no heartbeat until it is ready.
        """
        loop = asyncio.get_running_loop()
        transport, _ = await loop.create_unix_connection(lambda: self.client, sock=link)
        reason = "The engine stopped before this request was finished."
        tokenizer: asyncio.Task[Tokenizer] | None = None
        starting = contextlib.ExitStack()
        try:
            self._start.say(f"Listening at {self._url}, and loading the model.")
            starting.enter_context(self._start.running())
            while True:
                message = await self._next_notice(watch, may_idle=tokenizer is None or not tokenizer.done())
                match message:
                    case None:
                        return
                    case Starting():
                        self._start.show(message.status)
                    case Located():
                        folder = Path(message.folder)
                        tokenizer = asyncio.create_task(self._share_tokenizer(Path(message.tokenizer or folder)))
                        tokenizer.add_done_callback(self._report_failure)
                        starting.callback(tokenizer.cancel)
                    case Ready():
                        assert tokenizer is not None
                        model = ServedModel(folder, await tokenizer, message, self.config.generation)
                        starting.close()
                        self._turn_ready(model, message)
                    case Failed():
                        raise NybbleError(message.cause, message.remedy)
                    case Exception():
                        raise message
        except NybbleError as error:
            reason = error.cause
            raise
        finally:
            starting.close()
            self._stopped = True
            transport.close()
            self.client.cancel_all(ApiError(500, reason, code="engine_stopped"))

    async def _next_notice(self, watch: ProcessWatch | None, *, may_idle: bool) -> Notice:
        while not self._chat or self.client.silent_s < self.config.step_timeout_s + _STUCK_GRACE_S:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1):
                    return await self.client.notices.get()
            hang = watch.find_hang(1, may_idle=may_idle) if watch and not self._chat else None
            if hang:
                raise NybbleError(f"The engine hangs: {hang}.", "Check the model's disk, and start the server again.")
        cause = f"The engine hangs: it has finished no step for {self.config.step_timeout_s:g} seconds."
        raise NybbleError(cause, "If a step can really take that long, raise --step-timeout.")

    async def _share_tokenizer(self, folder: Path) -> Tokenizer:
        """Load the tokenizer while the engine loads the weights, and send it there."""
        tokenizer = await _in_daemon_thread(partial(self._load_tokenizer, folder))
        self.client.send_vocabulary(await asyncio.to_thread(tokenizer.to_json))
        return tokenizer

    def _report_failure(self, task: asyncio.Task[Tokenizer]) -> None:
        error = None if task.cancelled() else task.exception()
        if isinstance(error, Exception):
            self.client.notices.put_nowait(error)

    def _load_tokenizer(self, folder: Path) -> Tokenizer:
        if self.config.tokenizer:
            folder = resolve_tokenizer(self.config.tokenizer, download_dir=self.config.download_dir, takes_gguf=True)
        return Tokenizer(folder, self.config.chat_template)

    def _turn_ready(self, model: ServedModel, ready: Ready) -> None:
        self.metrics.set_model(ready, self.version)
        self.client.adapters.set_adapters(ready.adapters)
        if ready.limits.max_loras:
            self.metrics.add(AdapterGauge(ready.limits.max_loras, self.client.adapters_in_use))
        conventions = choose_conventions(model.tokenizer, self.config.tool_call_parser, self.config.reasoning_parser)
        self._chat = ChatProcessor(model, conventions)
        self._max_open = ready.limits.max_num_seqs + self.config.max_queued_requests
        most = max(1, self.connection_limits.max_connections - _PROBE_CONNECTIONS)
        if self._max_open > most:
            log.warning("There are connections for only %d open requests. Raise the limit of open files.", most)
            self._max_open = most
        gc.freeze()  # or a full collection would walk all that we have imported, in the middle of a stream
        if model.embedder is not None:
            log.info("/v1/embeddings takes inputs of up to %d tokens.", model.max_model_len)
        elif not model.tokenizer.has_chat_template:
            log.warning("The model has no chat template, so chat requests need --chat-template FILE.")
        else:
            log.info("%s", conventions)
        log.info("Ready: serving %s at %s/v1", self.config.served_model_name, self._url)


async def _in_daemon_thread(function: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but a download or a read that hangs does not keep the process from ending."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


def _open_tracer(config: HttpConfig) -> "RequestTracer | None":
    if config.otlp_traces_endpoint is None:
        return None
    from nybble_server.api.http.tracing import RequestTracer  # it needs an extra

    return RequestTracer(config.otlp_traces_endpoint, config.served_model_name)


def _public_name(config: HttpConfig) -> str:
    """The model's name in /metrics. That needs no key, so a server with a key gives only the last part of a path."""
    name = config.served_model_name
    is_path = name.startswith(("/", "~", ".")) or os.path.isdir(name)  # noqa: PTH112 (Path's raises for a long name)
    if not config.needs_key or not is_path:
        return name
    return Path(name).name or "model"


def _shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down. Try another replica.", code="shutting_down")
