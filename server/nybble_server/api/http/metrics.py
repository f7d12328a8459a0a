"""The Prometheus metrics, under our names and vLLM's. docs/metrics.md describes each."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from nybble_server.api.http.api_keys import ApiKeys, KeyFault
from nybble_server.engine.messages import Load, Output, Ready, Request, Update
from nybble_server.engine.plan import Memory
from nybble_server.text.detokenizer import Choice

# Bucket bounds. Those of a vllm: histogram are vLLM's, since dashboards name them.
_FIRST_TOKEN_S = ".001 .005 .01 .02 .04 .06 .08 .1 .25 .5 .75 1 2.5 5 7.5 10 20 40 80 160 640"
_BETWEEN_TOKENS_S = ".001 .0025 .005 .0075 .01 .015 .025 .05 .075 .1 .15 .25 .5 1 2.5 5 10 40"
_REQUEST_S = ".01 .05 .1 .3 .5 .8 1 1.5 2 2.5 5 10 15 20 30 60 120 240 480 960 1920"
# Ours have these too: ten to a decade, since `histogram_quantile` assumes an even spread within a bucket.
_FINE_S = " ".join(f"{step}e{power}" for power in range(-3, 2) for step in (1, 1.25, 1.6, 2, 2.5, 3.2, 4, 5, 6.3, 8))
_VLLM_TOKEN_S = ".01 .025 .05 .075 .1 .15 .2 .3 .4 .5 .75 1 2.5 5 7.5 10 20 40 80"
_VLLM_REQUEST_S = ".3 .5 .8 1 1.5 2 2.5 5 10 15 20 30 40 50 60 120 240 480 960 1920 7680"
_STEP_TOKENS = "1 8 16 32 64 128 256 512 1024 2048 4096 8192 16384"

_REJECTIONS = ("queue_full", "queue_timeout", "shutting_down")
# A step leaves the CPU's caches cold, so histograms take many values at once for little more than one would cost.
_MAX_UNOBSERVED = 128

Observe = Callable[[float], None]


@dataclass(slots=True)
class SequenceTiming:
    """The timestamps of one sequence, from which its latencies come."""

    arrived_s: float
    queued_s: float = 0
    first_token_s: float | None = None
    last_token_s: float = 0


class Metrics(Collector):
    """The Prometheus collector of one server.

    A token costs few calls here, because counters and gauges are only read at a scrape. Gateways scrape 20 times a
    second, so the histograms that change once a request have a registry of their own, whose text is cached.
    """

    def __init__(self, model_name: str) -> None:
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._vllm_labels = {"model_name": model_name, "engine": "0"}
        self._live = prometheus.CollectorRegistry()
        self._cached = prometheus.CollectorRegistry()
        self._cached_text: bytes | None = None
        self._ready: Ready | None = None
        self._load = Load()
        self._memory: list[Memory] = []
        self._num_prompt_tokens = 0
        self._num_generated = 0
        self._ends = dict.fromkeys(("stop", "length", "abort", "error"), 0)
        self._rejections = dict.fromkeys(_REJECTIONS, 0)
        self._keys: ApiKeys | None = None
        self._key_refusals: dict[KeyFault, int] = {"missing": 0, "wrong": 0}
        self._step_sizes: list[int] = []
        self._gaps_s: list[float] = []
        self._live.register(self)
        prometheus.ProcessCollector(registry=self._live)
        self._info = prometheus.Info("nybble", "The model, and the back end that runs it.", registry=self._cached)
        text = "Requests answered with an error before they ran."
        self._refusals = prometheus.Counter("nybble_request_refusals", text, ["status"], registry=self._live)

        def both(name: str, text: str, ours: str, theirs: str) -> Observe:
            bounds = {f"nybble_{name}_seconds": f"{ours} {_FINE_S}", f"vllm:{name}_seconds": theirs}
            return self._histograms(text, bounds)

        def vllm(name: str, text: str, bounds: str = _VLLM_REQUEST_S) -> Observe:
            return self._histograms(text, {f"vllm:{name}": bounds})

        text = "From arrival to the first token."
        self._first_token = both("time_to_first_token", text, _FIRST_TOKEN_S, _FIRST_TOKEN_S + " 2560")
        self._queue = both("request_queue_time", "Waiting for a first step.", _FIRST_TOKEN_S, _VLLM_REQUEST_S)
        self._whole = both("e2e_request_latency", "From arrival to the end, aborts too.", _REQUEST_S, _VLLM_REQUEST_S)
        self._prefill = vllm("request_prefill_time_seconds", "From the queue to the first token.")
        self._decode = vllm("request_decode_time_seconds", "From the first token to the last.")
        self._inference = vllm("request_inference_time_seconds", "From the queue to the last token.")
        self._per_token = vllm("request_time_per_output_token_seconds", "The mean gap of a sequence.", _VLLM_TOKEN_S)
        self._samples = vllm("request_params_n", "Samples asked of each prompt.", "1 2 5 10 20")
        gaps = {
            "nybble_inter_token_latency_seconds": f"{_BETWEEN_TOKENS_S} {_FINE_S}",
            "vllm:inter_token_latency_seconds": _VLLM_TOKEN_S,
            "vllm:time_per_output_token_seconds": _VLLM_TOKEN_S,
        }
        self._gap = self._histograms("From one token to the next.", gaps, is_live=True)
        self._step = self._histograms("Tokens in a step.", {"vllm:iteration_tokens_total": _STEP_TOKENS}, is_live=True)

    def set_model(self, ready: Ready, version: str) -> None:
        """Add the metrics that depend on the loaded model."""
        self._ready = ready
        self._cached_text = None
        self._info.info({"model_name": self._vllm_labels["model_name"], "version": version, **ready.labels})
        sizes = (digit * 10**power for power in range(10) for digit in (1, 2, 5))
        bounds = " ".join(str(size) for size in sizes if size <= ready.limits.max_model_len)
        self._prompt_size = self._histograms("Tokens in a prompt.", {"vllm:request_prompt_tokens": bounds})
        self._answer_size = self._histograms("Tokens in an answer.", {"vllm:request_generation_tokens": bounds})
        self._max_tokens = self._histograms("Tokens allowed in an answer.", {"vllm:request_params_max_tokens": bounds})

    def add(self, collector: Collector) -> None:
        """Add metrics that are read at each scrape."""
        self._live.register(collector)

    def set_keys(self, keys: ApiKeys | None) -> None:
        """Report on these keys from now on."""
        self._keys = keys

    def record_key_refusal(self, fault: KeyFault) -> None:
        """Count a request that got a 401."""
        self._key_refusals[fault] += 1

    def record_request(self, num_samples: int) -> None:
        """Count a request that goes to the engine."""
        self._samples(num_samples)
        self._cached_text = None

    def record_refusal(self, status: int, code: str | None) -> None:
        """Count a request that got an error before it ran."""
        self._refusals.labels(status).inc()
        if code in self._rejections:
            self._rejections[code] += 1

    def record_step(self, update: Update) -> None:
        """Take the engine's load and memory after a step."""
        self._load = update.load
        if update.memory:
            self._memory = update.memory
        if update.num_step_tokens:
            self._step_sizes.append(update.num_step_tokens)
            if len(self._step_sizes) + len(self._gaps_s) > _MAX_UNOBSERVED:
                self._observe_steps()

    def record_output(self, timing: SequenceTiming, request: Request, output: Output, now_s: float) -> None:
        """Count one output of a sequence, and update its `timing`."""
        if timing.first_token_s is None:
            timing.first_token_s = now_s
            timing.queued_s = output.queued_s or 0
            self._first_token(now_s - timing.arrived_s)
            self._queue(timing.queued_s)
            self._num_prompt_tokens += len(request.prompt)
            self._cached_text = None
        elif output.token_id is not None:
            self._gaps_s.append(now_s - timing.last_token_s)
        if output.token_id is not None:
            self._num_generated += 1
        timing.last_token_s = now_s

    def record_end(self, timing: SequenceTiming, choice: Choice, reason: str, now_s: float) -> None:
        """Count a sequence that has ended, with its latencies and lengths."""
        self._ends[reason] += 1
        self._whole(now_s - timing.arrived_s)
        self._cached_text = None
        if timing.first_token_s is None:
            return
        prefill_s = max(0, timing.first_token_s - timing.arrived_s - timing.queued_s)
        decode_s = timing.last_token_s - timing.first_token_s
        self._prefill(prefill_s)
        self._decode(decode_s)
        self._inference(prefill_s + decode_s)
        if choice.num_generated > 1:
            self._per_token(decode_s / (choice.num_generated - 1))
        self._prompt_size(len(choice.request.prompt))
        self._answer_size(choice.num_generated)
        self._max_tokens(choice.request.params.max_tokens)

    def render(self) -> bytes:
        """The body of /metrics."""
        self._observe_steps()
        if self._cached_text is None:
            self._cached_text = prometheus.generate_latest(self._cached)
        return prometheus.generate_latest(self._live) + self._cached_text

    def collect(self) -> Iterator[Metric]:
        load, limits = self._load, self._ready.limits if self._ready else None
        usage = load.kv_usage
        capacity = limits.num_blocks * limits.block_size if limits else 0
        max_snapshots = limits.states.num_snapshots if limits and limits.states else 0
        for names, text, value in [
            ("nybble_requests_running vllm:num_requests_running", "Sequences in the batch.", load.num_running),
            ("nybble_requests_waiting vllm:num_requests_waiting", "Sequences in the queue.", load.num_waiting),
            (
                "nybble_kv_cache_usage_ratio vllm:kv_cache_usage_perc vllm:gpu_cache_usage_perc",
                "The share of KV blocks in use, 0 to 1.",
                usage,
            ),
            ("nybble_kv_cache_capacity_tokens", "Tokens that the KV cache can hold.", capacity),
            ("nybble_state_snapshots", "Snapshots of recurrent state in the prefix cache.", load.num_snapshots),
            ("nybble_state_snapshots_capacity", "Snapshots that the prefix cache may keep.", max_snapshots),
            ("nybble_prompt_tokens_total vllm:prompt_tokens_total", "Prompt tokens.", self._num_prompt_tokens),
            ("nybble_generation_tokens_total vllm:generation_tokens_total", "Tokens generated.", self._num_generated),
            ("nybble_preemptions_total vllm:num_preemptions_total", "Sequences preempted.", load.num_preemptions),
            (
                "nybble_prefix_cache_queries_total vllm:prefix_cache_queries_total vllm:gpu_prefix_cache_queries_total",
                "Prompt tokens looked up in the prefix cache.",
                load.num_queried_tokens,
            ),
            (
                "nybble_prefix_cache_hits_total vllm:prefix_cache_hits_total vllm:gpu_prefix_cache_hits_total",
                "Prompt tokens found in the prefix cache.",
                load.num_hit_tokens,
            ),
            ("vllm:spec_decode_num_drafts_total", "Drafts checked.", load.num_drafts),
            ("vllm:spec_decode_num_draft_tokens_total", "Tokens drafted.", load.num_draft_tokens),
            ("vllm:spec_decode_num_accepted_tokens_total", "Drafted tokens accepted.", load.num_accepted_tokens),
        ]:
            for name in names.split():
                yield _family(name, text, [(self._labels(name), value)])

        for name, label in (
            ("nybble_requests_total", "finish_reason"),
            ("vllm:request_success_total", "finished_reason"),
        ):
            ends = [(self._labels(name) | {label: reason}, count) for reason, count in self._ends.items()]
            yield _family(name, "Sequences that have ended.", ends)
        by_position = enumerate(load.num_accepted_by_position)
        accepted = [(self._vllm_labels | {"position": str(position)}, count) for position, count in by_position]
        yield _family("vllm:spec_decode_num_accepted_tokens_per_pos_total", "By their place in the draft.", accepted)
        model = {"model_name": self._vllm_labels["model_name"]}
        rejections = [(model | {"reason": reason}, count) for reason, count in self._rejections.items()]
        yield _family("vllm:admission_rejections_total", "Requests turned away for load or shutdown.", rejections)
        yield from self._collect_keys()
        yield from self._collect_memory()
        if self._ready and limits:
            settings = {
                "engine": "0",
                "block_size": limits.block_size,
                "num_gpu_blocks": limits.num_blocks,
                "enable_prefix_caching": self._ready.prefix_caching,
                "cache_dtype": self._ready.labels["kv_cache_dtype"],
            }
            labels = {name: str(value) for name, value in settings.items()}
            yield _family("vllm:cache_config_info", "The KV cache's settings.", [(labels, 1)])

    def _observe_steps(self) -> None:
        for size in self._step_sizes:
            self._step(size)
        for gap_s in self._gaps_s:
            self._gap(gap_s)
        self._step_sizes = []
        self._gaps_s = []

    def _collect_keys(self) -> Iterator[Metric]:
        refusals = [({"reason": str(fault)}, count) for fault, count in self._key_refusals.items()]
        yield _family("nybble_api_key_refusals_total", "Requests refused for a missing or wrong key.", refusals)
        num_keys = len(self._keys.digests) if self._keys else 0
        yield _family("nybble_api_keys", "API keys that are valid now.", [({}, num_keys)])
        if self._keys and self._keys.file:
            is_usable = self._keys.file.fault is None
            yield _family("nybble_api_key_file_ok", "0 while the key file is unusable.", [({}, int(is_usable))])

    def _collect_memory(self) -> Iterator[Metric]:
        uses = []
        peaks = []
        mapped = []
        read = []
        for memory in self._memory:
            place = {"rank": str(memory.rank), "device": memory.device}
            by_use = {"weights": memory.weights_bytes, "kv": memory.kv_bytes, "other": memory.other_bytes}
            if self._ready and self._ready.limits.states:
                by_use["state"] = memory.state_bytes
            if memory.draft_bytes:
                by_use["draft"] = memory.draft_bytes
            if memory.adapter_bytes:
                by_use["adapters"] = memory.adapter_bytes
            uses += [(place | {"use": use}, nbytes) for use, nbytes in by_use.items()]
            peaks.append((place, memory.peak_bytes))
            if memory.mapped is not None:
                mapped.append((place, memory.mapped.nbytes))
                if memory.mapped.read_bytes is not None:
                    read.append((place, memory.mapped.read_bytes))
        yield _family("nybble_memory_bytes", "Memory by use; the sum is the OS's or driver's.", uses)
        yield _family("nybble_memory_peak_bytes", "The most memory in use so far.", peaks)
        if mapped:
            yield _family("nybble_weights_mapped_bytes", "Weights in a mapped file, resident or not.", mapped)
        if read:
            yield _family("nybble_expert_read_bytes_total", "Experts that steps have read from the disk.", read)

    def _labels(self, name: str) -> dict[str, str]:
        return self._vllm_labels if name.startswith("vllm:") else {}

    def _histograms(self, text: str, bounds_by_name: dict[str, str], *, is_live: bool = False) -> Observe:
        observers = []
        for name, bounds in bounds_by_name.items():
            labels = self._labels(name)
            registry = self._live if is_live else self._cached
            buckets = sorted({float(bound) for bound in bounds.split()})
            histogram = prometheus.Histogram(name, text, labels, buckets=buckets, registry=registry)
            if labels:
                histogram = histogram.labels(**labels)
            observers.append(histogram.observe)

        def observe(value: float) -> None:
            for observer in observers:
                observer(value)

        return observe


def _family(name: str, text: str, samples: Iterable[tuple[dict[str, str], float]]) -> Metric:
    family_class = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = family_class(name, text)
    for labels, value in samples:
        family.add_sample(name, labels, value)
    return family
