"""OTLP receivers on loopback, built from OpenTelemetry's own service and messages."""

import contextlib
import http.server
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tests.processes import wait_for


def _plain(value):
    kind = value.WhichOneof("value")
    return [_plain(each) for each in value.array_value.values] if kind == "array_value" else getattr(value, kind)


def _as_dict(attributes):
    return {attribute.key: _plain(attribute.value) for attribute in attributes}


class Receiver(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.address = None
        self.spans = []
        self.data = b""
        self.headers = {}
        self.path = None

    def take(self, request, headers):
        self.data += request.SerializeToString()
        self.headers = headers
        for group in request.resource_spans:
            resource = _as_dict(group.resource.attributes)
            for span in (span for scope in group.scope_spans for span in scope.spans):
                self.spans.append(SimpleNamespace(raw=span, attributes=_as_dict(span.attributes), resource=resource))

    def Export(self, request, context):
        self.take(request, dict(context.invocation_metadata()))
        return trace_service_pb2.ExportTraceServiceResponse()

    def span_of(self, request_id):
        (span,) = wait_for(lambda: [each for each in self.spans if each.attributes["gen_ai.request.id"] == request_id])
        return span


@contextlib.contextmanager
def grpc_receiver(credentials=None):
    receiver = Receiver()
    server = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(receiver, server)
    if credentials is None:
        port = server.add_insecure_port("127.0.0.1:0")
    else:
        port = server.add_secure_port("127.0.0.1:0", credentials)
    receiver.address = f"127.0.0.1:{port}"
    server.start()
    try:
        yield receiver
    finally:
        server.stop(0).wait()


@contextlib.contextmanager
def http_receiver():
    receiver = Receiver()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            receiver.path = self.path
            receiver.take(trace_service_pb2.ExportTraceServiceRequest.FromString(body), self.headers)
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        receiver.address = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield receiver
        finally:
            server.shutdown()
