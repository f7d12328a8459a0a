"""The server's life: loading, ready, draining or failed."""

import asyncio
import contextlib
import logging
import socket
import time
from importlib.metadata import version
from pathlib import Path

from nybble_model.errors import NybbleError
from nybble_model.hub import resolve_tokenizer
from nybble_model.tokenizer import Tokenizer
from nybble_server.api.client import EngineClient
from nybble_server.api.errors import ApiError
from nybble_server.api.metrics import Metrics
from nybble_server.api.served import ServedModel
from nybble_server.config import HttpConfig
from nybble_server.engine.messages import Failed, FromEngine, Located, Ready, Unframer, Update

log = logging.getLogger(__name__)

_STUCK_GRACE_S = 5  # for which /livez shows a stuck engine before the server gives it up


class Service:
    client: EngineClient

    def __init__(self, config: HttpConfig, url: str) -> None:
        self.config, self._url = config, url
        self.metrics = Metrics()
        self.started = int(time.time())
        self.draining = False
        self._model: ServedModel | None = None
        self._stopped = False
        self._heard_s = time.monotonic()

    def check_live(self) -> None:
        if self._stopped:
            raise ApiError(503, "The engine has stopped.")
        if self._model and time.monotonic() - self._heard_s > self.config.step_timeout_s:
            raise ApiError(503, f"The engine has finished no step for {self.config.step_timeout_s:g} seconds.")

    def ready_model(self) -> ServedModel:
        self.check_live()
        if self.draining:
            raise ApiError(503, "The server is shutting down. Try another replica.")
        if self._model is None:
            raise ApiError(503, "The model is still loading. Try again when /readyz answers 200.")
        return self._model

    async def follow(self, link: socket.socket) -> None:
        """Handle the engine's messages until its end of the link closes. Raises if it reports a failure or hangs."""
        reader, writer = await asyncio.open_unix_connection(sock=link)
        self.client = EngineClient(writer, self.metrics)
        unframer: Unframer[FromEngine] = Unframer(FromEngine)
        reason = "The engine stopped before this request was finished."
        try:
            with contextlib.suppress(ConnectionError):
                while data := await self._read(reader):
                    for message in unframer.feed(data):
                        match message:
                            case Update():
                                self.client.receive(message)
                            case Located():
                                folder = Path(message.folder)
                                tokenizer = await asyncio.to_thread(self._load_tokenizer, folder)
                            case Ready():
                                self._turn_ready(ServedModel(folder, tokenizer, message), message)
                            case Failed():
                                raise NybbleError(message.cause, message.remedy)
        except NybbleError as error:
            reason = error.cause
            raise
        finally:
            self._stopped = True
            writer.close()
            self.client.cancel_all(ApiError(500, reason))

    async def _read(self, reader: asyncio.StreamReader) -> bytes:
        try:
            async with asyncio.timeout(self.config.step_timeout_s + _STUCK_GRACE_S if self._model else None):
                data = await reader.read(1 << 18)
        except TimeoutError:
            cause = f"The engine hangs: it has finished no step for {self.config.step_timeout_s:g} seconds."
            raise NybbleError(cause, "If a step can really take that long, raise --step-timeout.") from None
        self._heard_s = time.monotonic()
        return data

    def _load_tokenizer(self, folder: Path) -> Tokenizer:
        if self.config.tokenizer:
            folder = resolve_tokenizer(self.config.tokenizer)
        return Tokenizer(folder, self.config.chat_template)

    def _turn_ready(self, model: ServedModel, ready: Ready) -> None:
        self.metrics.set_model(self.config.served_model_name, ready, version("nybble"))
        self._model = model
        if not model.tokenizer.has_chat_template:
            log.warning("The model has no chat template, so chat requests need --chat-template FILE.")
        log.info("Ready: serving %s at %s/v1", self.config.served_model_name, self._url)
