"""OpenTelemetry traces: a span for each generation request, with vLLM's name and attributes.

This needs the `otel` extra, so it is imported only for a server with --otlp-traces-endpoint.
"""

import logging
import os
import threading
import time
from collections.abc import Mapping

from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, format_trace_id
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from nybble_model import __version__
from nybble_model.errors import NybbleError, first_line
from nybble_server.api.http.otlp import Collector, find_collector
from nybble_server.api.http.request_record import RequestRecord

log = logging.getLogger(__name__)

SPAN_NAME = "llm_request"
FLUSH_TIMEOUT_S = 2.0

_OPERATIONS = {  # by path, in the terms of OpenTelemetry's conventions
    "/v1/completions": "text_completion",
    "/v1/chat/completions": "chat",
    "/v1/embeddings": "embeddings",
    "/v1/responses": "chat",
    "/v1/messages": "chat",
}
_CONTEXT_HEADERS = ("traceparent", "tracestate")
_MAX_HEADER_LENGTH = 512  # what W3C Trace Context asks to be passed on. The SDK's patterns are slow on long ones.


class RequestTracer:
    """Records spans, which the SDK's thread sends in batches. A full queue drops the oldest, so no request waits."""

    def __init__(self, endpoint: str, model_name: str) -> None:
        """Raises NybbleError if the endpoint or one of OpenTelemetry's environment variables cannot work."""
        collector = find_collector(endpoint)
        self._model_name = model_name
        # Its warnings about a malformed tracestate quote the client's header.
        logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)
        try:
            defaults = Resource.create({"service.name": "nybble", "service.version": __version__})
            resource = defaults.merge(OTELResourceDetector().detect())  # the environment's values win
            self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
            self._provider.add_span_processor(BatchSpanProcessor(_make_exporter(collector)))
        except Exception as error:  # the SDK raises many kinds
            cause = f"Cannot set up tracing: {first_line(error).rstrip('.')}."
            raise NybbleError(cause, "Check --otlp-traces-endpoint and the OTEL_ environment variables.") from None
        self._tracer = self._provider.get_tracer("nybble", __version__)

    def record(self, record: RequestRecord, path: str, status: int, headers: Mapping[str, str]) -> str | None:
        """Record the span of a POST request that has just ended. Gives its trace's id, if it has a span."""
        if path not in _OPERATIONS:
            return None
        given = {name: headers[name] for name in _CONTEXT_HEADERS if name in headers}
        carrier = {name: value for name, value in given.items() if len(value) <= _MAX_HEADER_LENGTH}
        duration_s = time.monotonic() - record.arrived_s
        end_ns = time.time_ns()
        attributes = {
            "http.request.method": "POST",
            "http.route": path,
            "http.response.status_code": status,
            "gen_ai.operation.name": _OPERATIONS[path],
            "gen_ai.response.model": record.fields.get("adapter", self._model_name),
            "gen_ai.latency.e2e": duration_s,
            **_request_attributes(record),
        }
        span = self._tracer.start_span(
            SPAN_NAME,
            context=TraceContextTextMapPropagator().extract(carrier),
            kind=SpanKind.SERVER,
            attributes=attributes,
            start_time=end_ns - round(duration_s * 1e9),
        )
        if status != 200 or "error" in record.fields:  # a stream fails after its status has gone out
            span.set_attribute("error.type", str(record.fields.get("error", status)))
            span.set_status(StatusCode.ERROR)  # without the error's message, which may quote the request
        span.end(end_ns)
        context = span.get_span_context()
        return format_trace_id(context.trace_id) if context.is_valid else None

    def close(self) -> None:
        """Send the spans that are left. The SDK alone would wait for 30 seconds on a collector that is down."""
        flush = threading.Thread(target=self._provider.shutdown, name="trace flush", daemon=True)
        flush.start()
        flush.join(FLUSH_TIMEOUT_S)
        if flush.is_alive():
            log.warning("The trace collector did not answer in %g seconds, so spans are lost.", FLUSH_TIMEOUT_S)


def _make_exporter(collector: Collector) -> SpanExporter:
    """The exporter reads its headers, certificates and timeout from the environment."""
    if not collector.uses_grpc:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter

        return HttpExporter(endpoint=collector.url)

    # Large bodies are read in forked processes, which never use gRPC. It would pause its threads for each fork.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter

    return GrpcExporter(endpoint=collector.url, insecure=collector.url.startswith("http://"))


def _request_attributes(record: RequestRecord) -> dict[str, str | int | float | list[str]]:
    """Those that are known of a request. One that was refused has only its id."""
    latencies = record.latencies
    attributes: dict[str, str | int | float | list[str] | None] = {
        "gen_ai.request.id": record.request_id,
        "nybble.fingerprint": record.fingerprint,
        "gen_ai.usage.prompt_tokens": record.fields.get("prompt_tokens"),
        "gen_ai.usage.completion_tokens": record.fields.get("completion_tokens"),
        "gen_ai.usage.cache_read.input_tokens": record.fields.get("cached_tokens"),
        "gen_ai.latency.time_in_queue": latencies.queue_s,
        "gen_ai.latency.time_to_first_token": latencies.first_token_s,
        "gen_ai.latency.time_in_model_prefill": latencies.prefill_s,
        "gen_ai.latency.time_in_model_decode": latencies.decode_s,
    }
    if latencies.prefill_s is not None and latencies.decode_s is not None:
        attributes["gen_ai.latency.time_in_model_inference"] = latencies.prefill_s + latencies.decode_s
    submission = record.submission
    if submission is not None:
        attributes["gen_ai.request.max_tokens"] = submission.max_tokens
        attributes["gen_ai.request.temperature"] = float(submission.temperature)
        attributes["gen_ai.request.top_p"] = float(submission.top_p)
        attributes["gen_ai.request.n"] = submission.n
        attributes["gen_ai.usage.num_sequences"] = submission.num_sequences
    if "finish_reason" in record.fields:
        attributes["gen_ai.response.finish_reasons"] = str(record.fields["finish_reason"]).split(",")
    return {name: value for name, value in attributes.items() if value is not None}
