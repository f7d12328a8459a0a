"""Spans as a collector receives them, and the latencies in the request log."""

import http.client
import json
import logging
import socket
import sys
import time
import uuid
from urllib.parse import urlsplit

import grpc
import pytest
import trustme
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from nybble.cli import app
from nybble_model.errors import NybbleError
from nybble_server.api.http import tracing
from nybble_server.api.http.request_record import RequestRecord
from nybble_server.api.http.tracing import RequestTracer
from tests.otlp_receiver import grpc_receiver, http_receiver
from tests.processes import wait_for
from tests.server.api.scripted import scripted

KEY, SECRET, ANSWER = "sk-key-4711", "my secret prompt", "a private answer"
TRACE_ID, PARENT_ID = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
CHAT = {"messages": [{"role": "user", "content": SECRET}]}
BODIES = {
    "/v1/completions": {"prompt": SECRET, "max_tokens": 50},
    "/v1/chat/completions": CHAT | {"max_tokens": 50},
    "/v1/responses": {"input": SECRET, "max_output_tokens": 50},
    "/v1/messages": CHAT | {"max_tokens": 50},
}


@pytest.fixture(scope="module")
def receiver():
    with grpc_receiver() as receiver:
        yield receiver
        assert not any(text.encode() in receiver.data for text in (KEY, SECRET, ANSWER))


@pytest.fixture(scope="module")
def _server(tmp_path_factory, receiver):
    settings = {"api_key": KEY, "otlp_traces_endpoint": f"grpc://{receiver.address}"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
        with scripted(tmp_path_factory.mktemp("traced"), "qwen3", **settings) as model:
            yield model
            model.state.tracer.close()


@pytest.fixture
def model(_server):
    _server.say(ANSWER)
    _server.is_busy = False
    return _server


@pytest.fixture
def logged():
    """The fields of the request log's lines, by request id."""
    entries = {}
    handler = logging.Handler()
    handler.emit = lambda record: entries.update({record.fields["request_id"]: record.fields})
    logger = logging.getLogger("nybble_server.api.http.middleware")
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    yield entries
    logger.removeHandler(handler)
    logger.setLevel(level)


def send(model, path, body, **headers):
    request_id = uuid.uuid4().hex
    connection = http.client.HTTPConnection(urlsplit(model.url).netloc, timeout=60)
    headers = {"Authorization": f"Bearer {KEY}", "X-Request-Id": request_id} | headers
    connection.request("POST", path, json.dumps(body), headers)
    return request_id, connection


def ask(model, path="/v1/completions", body=BODIES["/v1/completions"], **headers):
    request_id, connection = send(model, path, body, **headers)
    connection.getresponse().read()
    connection.close()
    return request_id


def record_one(tracer):
    tracer.record(RequestRecord("only", time.monotonic(), None), "/v1/completions", 200, {})
    tracer.close()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_a_span_has_vllms_attributes_and_continues_the_callers_trace(model, receiver, logged, path, stream):
    body = BODIES[path] | {"stream": stream, "temperature": 0, "top_p": 0.5}
    before_ns = time.time_ns()
    request_id = ask(model, path, body, traceparent=f"00-{TRACE_ID}-{PARENT_ID}-01", tracestate="vendor=1")
    span = receiver.span_of(request_id)

    assert (span.raw.name, span.raw.kind) == ("llm_request", Span.SPAN_KIND_SERVER)
    assert (span.raw.trace_id.hex(), span.raw.parent_span_id.hex()) == (TRACE_ID, PARENT_ID)
    assert span.raw.trace_state == "vendor=1"
    assert span.raw.status.code == Status.STATUS_CODE_UNSET
    assert span.resource["service.name"] == "nybble"
    expected = {
        "gen_ai.response.model": "m",
        "gen_ai.request.max_tokens": 50,
        "gen_ai.request.temperature": 0.0,
        "gen_ai.request.top_p": 0.5,
        "gen_ai.request.n": 1,
        "gen_ai.usage.prompt_tokens": len(model.request.prompt),
        "gen_ai.usage.completion_tokens": len(model.tokenizer.encode(ANSWER)) + 1,
        "gen_ai.response.finish_reasons": ["stop"],
        "http.route": path,
        "nybble.fingerprint": "f" * 16,
    }
    assert {name: span.attributes[name] for name in expected} == expected

    latency = {name.rpartition(".")[2]: value for name, value in span.attributes.items() if ".latency." in name}
    assert 0 <= latency["time_in_queue"] + latency["time_in_model_prefill"] < latency["time_to_first_token"]
    assert latency["time_to_first_token"] + latency["time_in_model_decode"] < latency["e2e"]
    assert latency["time_in_model_inference"] == latency["time_in_model_prefill"] + latency["time_in_model_decode"]
    assert before_ns < span.raw.end_time_unix_nano < time.time_ns()
    assert (span.raw.end_time_unix_nano - span.raw.start_time_unix_nano) / 1e9 == pytest.approx(latency["e2e"])

    entry = wait_for(lambda: logged.get(request_id))
    assert entry["trace_id"] == TRACE_ID
    assert entry["queue_seconds"] == round(latency["time_in_queue"], 4)
    assert entry["first_token_seconds"] == round(latency["time_to_first_token"], 4)


def test_several_sequences_make_one_span(model, receiver):
    attributes = receiver.span_of(ask(model, body={"prompt": ["a", "b"], "n": 3, "max_tokens": 2})).attributes
    names = ("request.n", "usage.num_sequences", "usage.prompt_tokens", "usage.completion_tokens")
    assert [attributes[f"gen_ai.{name}"] for name in names] == [3, 6, 2, 12]


@pytest.mark.parametrize("traceparent", ["nonsense", f"00-{'0' * 32}-{PARENT_ID}-01", "00" + " " * 100_000 + "x"])
def test_a_malformed_traceparent_starts_a_new_trace(model, receiver, traceparent):
    span = receiver.span_of(ask(model, traceparent=traceparent))
    assert any(span.raw.trace_id) and not span.raw.parent_span_id


def test_a_malformed_tracestate_is_dropped_and_not_logged(model, receiver, caplog):
    span = receiver.span_of(ask(model, traceparent=f"00-{TRACE_ID}-{PARENT_ID}-01", tracestate=SECRET))
    assert span.raw.trace_id.hex() == TRACE_ID
    assert SECRET not in caplog.text


def test_what_the_caller_does_not_sample_and_other_routes_get_no_span(model, receiver):
    silent = {ask(model, traceparent=f"00-{TRACE_ID}-{PARENT_ID}-00"), ask(model, "/tokenize", {"prompt": "a"})}
    receiver.span_of(ask(model))
    assert not silent & {span.attributes["gen_ai.request.id"] for span in receiver.spans}


@pytest.mark.parametrize(
    ("body", "key", "status", "error"),
    [
        ({"prompt": "a"}, SECRET, 401, "invalid_api_key"),
        ({"prompt": "a", "temperature": SECRET}, KEY, 400, "400"),
        ({"prompt": "a", "model": SECRET}, KEY, 404, "model_not_found"),
    ],
)
def test_a_refusal_is_an_error_without_its_message(model, receiver, body, key, status, error):
    span = receiver.span_of(ask(model, body=body, Authorization=f"Bearer {key}"))
    assert (span.raw.status.code, span.raw.status.message) == (Status.STATUS_CODE_ERROR, "")
    assert (span.attributes["http.response.status_code"], span.attributes["error.type"]) == (status, error)
    assert "gen_ai.latency.time_in_queue" not in span.attributes


def test_a_stream_that_fails_after_its_status_is_an_error(model, receiver):
    model.say(ANSWER, ending="error", pause_s=0.02)
    span = receiver.span_of(ask(model, body=BODIES["/v1/completions"] | {"stream": True}))
    assert span.raw.status.code == Status.STATUS_CODE_ERROR
    assert span.attributes["error.type"] == "numerics"


def test_a_client_that_leaves_a_stream_has_its_tokens_counted(model, receiver):
    model.say(ANSWER, ending=None)
    request_id, connection = send(model, "/v1/completions", BODIES["/v1/completions"] | {"stream": True})
    with connection.getresponse() as response:
        response.readline()
    connection.close()
    attributes = receiver.span_of(request_id).attributes
    assert attributes["error.type"] == "hung_up"
    assert attributes["gen_ai.usage.completion_tokens"] > 0 and attributes["gen_ai.latency.time_to_first_token"] > 0


def test_a_client_that_leaves_the_queue_has_its_wait_recorded(model, receiver, logged):
    model.is_busy, model.request = True, None
    request_id, connection = send(model, "/v1/completions", {"prompt": "a"})
    wait_for(lambda: model.request)
    time.sleep(0.1)  # longer than is asserted: the server notes the submission just after the engine has it
    connection.close()
    attributes = receiver.span_of(request_id).attributes
    assert (attributes["http.response.status_code"], attributes["error.type"]) == (499, "hung_up")
    assert attributes["gen_ai.latency.time_in_queue"] >= 0.05
    entry = wait_for(lambda: logged.get(request_id))
    assert entry["queue_seconds"] >= 0.05 and "first_token_seconds" not in entry


@pytest.mark.parametrize(
    ("variable", "given", "path"),
    [
        ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http://{}/own/path", "/own/path"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "{}", "/v1/traces"),
    ],
)
def test_the_standard_variables_choose_http_the_headers_and_the_service(monkeypatch, variable, given, path):
    monkeypatch.setenv(variable, "http/protobuf")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-tenant=blue")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "chat")
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "k8s.pod.name=chat-0")
    with http_receiver() as receiver:
        record_one(RequestTracer(given.format(receiver.address), "m"))
    (span,) = receiver.spans  # it was flushed
    assert (receiver.path, receiver.headers["x-tenant"]) == (path, "blue")
    assert (span.resource["service.name"], span.resource["k8s.pod.name"]) == ("chat", "chat-0")


@pytest.mark.parametrize("given", ["{}", "http://{}/"])
def test_grpc_is_plain_unless_told_otherwise(given):
    with grpc_receiver() as receiver:
        record_one(RequestTracer(given.format(receiver.address), "m"))
    assert len(receiver.spans) == 1


@pytest.mark.parametrize(("given", "insecure"), [("https://{}", ""), ("grpc://{}", "false")])
def test_grpc_over_tls(monkeypatch, tmp_path, given, insecure):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_CERTIFICATE", str(tmp_path / "ca.pem"))
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_INSECURE", insecure)
    pair = issued.private_key_pem.bytes(), issued.cert_chain_pems[0].bytes()
    with grpc_receiver(grpc.ssl_server_credentials([pair])) as receiver:
        record_one(RequestTracer(given.format(receiver.address), "m"))
    assert len(receiver.spans) == 1


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_a_collector_that_never_answers_is_given_up_at_shutdown(monkeypatch, protocol):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "2")
    monkeypatch.setattr(tracing, "FLUSH_TIMEOUT_S", 0.1)
    warnings = []
    monkeypatch.setattr(tracing.log, "warning", lambda text, *_: warnings.append(text))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        record_one(RequestTracer(f"127.0.0.1:{silent.getsockname()[1]}", "m"))
    assert "spans are lost" in warnings[0]


@pytest.mark.parametrize(
    ("endpoint", "variables", "words"),
    [
        ("http://127.0.0.1:4318/v1/traces", {}, "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=http/protobuf"),
        ("127.0.0.1:port", {}, "not a collector's address"),
        ("http://", {}, "not a collector's address"),
        ("grpc://127.0.0.1:1", {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf"}, "after http:// or https://"),
        (f"https://me:{KEY}@127.0.0.1:1", {}, "OTEL_EXPORTER_OTLP_TRACES_HEADERS"),
        ("127.0.0.1:1", {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}, "Use grpc or http/protobuf"),
        ("127.0.0.1:1", {"OTEL_BSP_MAX_QUEUE_SIZE": "0"}, "Cannot set up tracing: max_queue_size"),
    ],
)
def test_settings_that_cannot_work_are_refused(monkeypatch, endpoint, variables, words):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(NybbleError, match=words) as refusal:
        RequestTracer(endpoint, "m")
    assert KEY not in str(refusal.value)


@pytest.mark.parametrize("missing", ["opentelemetry.sdk", "opentelemetry.exporter.otlp.proto.grpc"])
def test_without_the_extra_the_command_says_what_to_install_before_it_looks_for_the_model(monkeypatch, missing):
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(NybbleError, match=r"nybble\[otel\]"):
        app(["serve", "/no/such/model", "--otlp-traces-endpoint", "127.0.0.1:1"], standalone_mode=False)
