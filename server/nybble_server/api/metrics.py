"""The Prometheus metrics. docs/metrics.md describes each."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector, generate_latest

from nybble_server.engine.messages import Load, Ready
from nybble_server.engine.plan import Memory

_FIRST_TOKEN_S = (
    0.001,
    0.005,
    0.01,
    0.02,
    0.04,
    0.06,
    0.08,
    0.1,
    0.25,
    0.5,
    0.75,
    1,
    2.5,
    5,
    7.5,
    10,
    20,
    40,
    80,
    160,
    640,
)
_BETWEEN_TOKENS_S = (
    0.001,
    0.0025,
    0.005,
    0.0075,
    0.01,
    0.015,
    0.025,
    0.05,
    0.075,
    0.1,
    0.15,
    0.25,
    0.5,
    1,
    2.5,
    5,
    10,
    40,
)
_REQUEST_S = (0.01, 0.05, 0.1, 0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 60, 120, 240, 480, 960, 1920)


class Metrics:
    def __init__(self) -> None:
        registry = self._registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"nybble_{name}_seconds", text, buckets=buckets, registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"nybble_{name}", text, labels, registry=registry)

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(f"nybble_{name}", text, labels, registry=registry)

        self.first_token = histogram("time_to_first_token", "From arrival to the first token.", _FIRST_TOKEN_S)
        self.between_tokens = histogram("inter_token_latency", "From one token to the next.", _BETWEEN_TOKENS_S)
        self.queue_time = histogram("request_queue_time", "Waiting for a first step.", _FIRST_TOKEN_S)
        self.request_time = histogram("e2e_request_latency", "From arrival to the end, aborts included.", _REQUEST_S)
        self.prompt_tokens = counter("prompt_tokens", "Tokens of prompts that were computed in full.")
        self.generation_tokens = counter("generation_tokens", "Tokens generated.")
        self.requests = counter("requests", "Sequences that have ended.", "finish_reason")
        self.refusals = counter("request_refusals", "Requests answered with an error before they ran.", "status")
        for reason in ("stop", "length", "abort", "error"):
            self.requests.labels(reason)

        self._info = Info("nybble", "The model, and the back end that runs it.", registry=registry)
        self._preemptions = counter("preemptions", "Sequences set aside for lack of KV memory.")
        self._running = gauge("requests_running", "Sequences in the batch.")
        self._waiting = gauge("requests_waiting", "Sequences in the queue.")
        self._kv_usage = gauge("kv_cache_usage_ratio", "The share of KV blocks in use, 0 to 1.")
        self._kv_capacity = gauge("kv_cache_capacity_tokens", "Tokens that the KV cache can hold.")
        self._memory = gauge("memory_bytes", "Memory by use; the sum is the OS's or driver's.", "rank", "device", "use")
        self._peak_memory = gauge("memory_peak_bytes", "The most memory in use so far.", "rank", "device")
        self._num_blocks = 1
        self._load = Load(0, 0, 0, 0)

    def set_model(self, name: str, ready: Ready, version: str) -> None:
        self._info.info({"model_name": name, "version": version, **ready.labels})
        self._num_blocks = ready.limits.num_blocks
        self._kv_capacity.set(ready.limits.num_blocks * ready.limits.block_size)

    def set_load(self, load: Load) -> None:
        if load == self._load:
            return
        self._running.set(load.num_running)
        self._waiting.set(load.num_waiting)
        self._kv_usage.set(load.num_used_blocks / self._num_blocks)
        self._preemptions.inc(load.num_preemptions - self._load.num_preemptions)
        self._load = load

    def set_memory(self, memory: Memory) -> None:
        for use, nbytes in (("weights", memory.weights_bytes), ("kv", memory.kv_bytes), ("other", memory.other_bytes)):
            self._memory.labels(memory.rank, memory.device, use).set(nbytes)
        self._peak_memory.labels(memory.rank, memory.device).set(memory.peak_bytes)

    def render(self) -> bytes:
        return generate_latest(self._registry)
