"""The engine's process: it steps for as long as there is work, and ends when the HTTP process does."""

import contextlib
import gc
import logging
import math
import multiprocessing
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from nybble_model.errors import NybbleError
from nybble_model.progress import Status, reporting_to, stage
from nybble_model.storage.provenance import adapted_fingerprint, read_provenance
from nybble_server.config import EngineConfig, LocatedModel
from nybble_server.engine.framing import FrameDecoder, frame
from nybble_server.engine.messages import Failed, Located, Ready, Starting, ToEngine, Update, Vocabulary
from nybble_server.logs import configure_logging

if TYPE_CHECKING:  # the HTTP process imports this file before it can start the engine's
    from nybble_server.engine.core import Engine

log = logging.getLogger(__name__)

_HEARTBEAT_S = 1.0
_MAX_READ_S = 0.05  # between two steps
_MEMORY_INTERVAL_S = 0.5  # reading it costs a noticeable share of a small model's step


def run_engine(
    link: socket.socket,
    locate: Callable[[], LocatedModel],
    config: EngineConfig,
    locate_draft: Callable[[], Path] | None = None,
) -> None:
    """The main function of the engine's process: load the model, then serve the requests that come over `link`.

    `locate` gives the model's files, and may take long to download or quantize it.
    `locate_draft` does so for a draft model.
    """
    configure_logging(config.log_format, config.log_level)
    # Ctrl-C reaches the whole process group, but it is the HTTP process that decides when to stop.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # unwinding removes a half-written checkpoint
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with contextlib.suppress(BrokenPipeError, ConnectionResetError):
        try:
            with contextlib.ExitStack() as stack:
                with reporting_to(_LinkDisplay(link), "Starting the engine"):
                    model = locate()
                    if locate_draft is not None:
                        config = config.with_draft_folder(locate_draft())
                    engine, ready = _start(link, model, config, stack)
                signal.signal(signal.SIGTERM, signal.SIG_IGN)  # open requests finish, and then the link closes
                gc.freeze()  # or a full collection would walk all of torch's objects in the middle of a stream
                gc.enable()
                link.sendall(frame(Update(outputs=[], load=engine.scheduler.load, memory=engine.workers.memory())))
                link.sendall(frame(ready))
                _serve(engine, link)
        except NybbleError as error:
            link.sendall(frame(Failed(error.cause, error.remedy)))
            sys.exit(1)


class _LinkDisplay:
    """Sends the progress of the start to the HTTP process, which repeats it in the log and to clients."""

    def __init__(self, link: socket.socket) -> None:
        self._link = link

    def show(self, status: Status) -> None:
        with contextlib.suppress(OSError):  # the HTTP process has gone, and this one is about to be ended
            self._link.sendall(frame(Starting(status)))

    def say(self, line: str) -> None:
        log.info("%s", line)


def _start(
    link: socket.socket, model: LocatedModel, config: EngineConfig, cleanup: contextlib.ExitStack
) -> tuple["Engine", Ready]:
    """Load the model. `cleanup` will close its workers."""
    folder = model.folder
    config = replace(config, default_adapter=model.adapter)
    link.sendall(frame(Located(str(folder), None if model.tokenizer is None else str(model.tokenizer))))
    provenance = ThreadPoolExecutor(1).submit(read_provenance, folder)  # it may hash all of the weights
    gc.disable()  # collections while torch's modules pile up find nothing, and take a tenth of the start
    with stage("Importing torch"):  # which the parent must not
        from nybble_server.worker.startup.loader import start_engine

    engine, ready = start_engine(folder, config, lambda: _receive_vocabulary(link))
    cleanup.callback(engine.workers.close)
    with stage("Indexing the vocabulary"):
        engine.grammars.index_if_large()
    with stage("Hashing the weights"):
        ready.labels |= provenance.result().labels
    if engine.adapters is not None and engine.adapters.default_key is not None:
        ready.labels["fingerprint"] = adapted_fingerprint(ready.labels["fingerprint"], engine.adapters.default_key)
    return engine, ready


def _receive_vocabulary(link: socket.socket) -> str:
    """Wait for the HTTP process's tokenizer. It sends nothing else until the engine is ready."""
    decoder: FrameDecoder[Vocabulary] = FrameDecoder(Vocabulary)
    while data := link.recv(1 << 20):
        for message in decoder.feed(data):
            return message.tokenizer_json
    raise ConnectionResetError


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(3)
    os._exit(1)  # it is stuck in a step, and nobody is left to kill it


def _serve(engine: "Engine", link: socket.socket) -> None:
    """Read what has come, step, and send the update, until the link closes."""
    decoder: FrameDecoder[ToEngine] = FrameDecoder(ToEngine)
    measured_s = 0.0
    while True:
        timeout_s = _HEARTBEAT_S if engine.is_idle else 0
        read_until_s = math.inf
        while time.monotonic() < read_until_s and select.select([link], [], [], timeout_s)[0]:
            data = link.recv(1 << 16)
            if not data:
                return
            read_until_s = min(read_until_s, time.monotonic() + _MAX_READ_S)
            for message in decoder.feed(data):
                engine.receive(message)
            timeout_s = 0
        update = engine.step()
        if engine.is_idle or time.monotonic() - measured_s > _MEMORY_INTERVAL_S:
            update.memory = engine.workers.memory()
            measured_s = time.monotonic()
        link.sendall(frame(update))
