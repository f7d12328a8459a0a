"""The HTTP process's view of the engine's LoRA adapters, and vLLM's metric of them."""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterable, Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from nybble_server.api.errors import ApiError
from nybble_server.engine.messages import AdapterInfo, AdapterReply, LoadAdapter, UnloadAdapter

_STATUSES = {"model_not_found": 404, "bad_adapter": 400}


class AdapterClient:
    """Sends the engine commands, and mirrors its list of adapters."""

    def __init__(self, send: Callable[[LoadAdapter | UnloadAdapter], None]) -> None:
        self.by_name: dict[str, AdapterInfo] = {}  # replaced and never changed, since other threads read it
        self._send = send
        self._ids = itertools.count()
        self._waiting: dict[int, asyncio.Future[None]] = {}
        self._turn = asyncio.Lock()  # each load holds a whole adapter in memory

    def set_adapters(self, adapters: Iterable[AdapterInfo]) -> None:
        """Note what the engine has now."""
        self.by_name = {adapter.name: adapter for adapter in adapters}

    async def load(self, name: str, path: str, root: str, *, replaces: bool) -> None:
        """Have the engine load the adapter at a path beneath `root`. Raises ApiError if it cannot."""
        await self._ask(LoadAdapter(id=next(self._ids), name=name, path=path, root=root, replaces=replaces))

    async def unload(self, name: str) -> None:
        """Have the engine unload an adapter. Raises ApiError if it has none of that name."""
        await self._ask(UnloadAdapter(id=next(self._ids), name=name))

    def receive(self, reply: AdapterReply) -> None:
        """Take the engine's reply to a command."""
        self.set_adapters(reply.adapters)
        waiting = self._waiting.pop(reply.id, None)
        if waiting is None or waiting.done():
            return
        failure = reply.failure
        if failure is None:
            waiting.set_result(None)
        else:
            message = f"{failure.cause} {failure.remedy}"
            waiting.set_exception(ApiError(_STATUSES[failure.kind], message, code=failure.kind))

    def cancel_all(self, error: ApiError) -> None:
        """Fail the commands that have no reply yet."""
        while self._waiting:
            _, waiting = self._waiting.popitem()
            if not waiting.done():
                waiting.set_exception(error.copy())

    async def _ask(self, command: LoadAdapter | UnloadAdapter) -> None:
        async with self._turn:
            self._send(command)
            self._waiting[command.id] = asyncio.get_running_loop().create_future()
            await self._waiting[command.id]


class AdapterGauge(Collector):
    """`vllm:lora_requests_info`, by which gateways send a request where its adapter is in use."""

    def __init__(self, max_loras: int, get_requests: Callable[[], Iterable[tuple[str | None, bool]]]) -> None:
        """`get_requests` gives each open request's adapter, and whether it has left the queue."""
        self._max_loras = max_loras
        self._get_requests = get_requests
        self._labels: dict[str, str] = {}
        self._changed_s = 0.0

    def collect(self) -> Iterator[Metric]:
        requests = {(name, has_started) for name, has_started in self._get_requests() if name is not None}
        labels = {
            "max_lora": str(self._max_loras),
            "running_lora_adapters": ",".join(sorted(name for name, has_started in requests if has_started)),
            "waiting_lora_adapters": ",".join(sorted(name for name, has_started in requests if not has_started)),
        }
        if labels != self._labels:
            self._labels = labels
            self._changed_s = time.time()
        family = GaugeMetricFamily("vllm:lora_requests_info", "The adapters in use. Its value is when they changed.")
        family.add_sample(family.name, labels, self._changed_s)
        yield family
