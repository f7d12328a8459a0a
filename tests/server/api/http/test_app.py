"""What FastAPI and sse-starlette would do differently if they were left to themselves."""

import http.client
import json
import signal
import threading

import pytest

from nybble_server.api.protocols.route import JsonRoute
from tests.processes import request
from tests.server.api.scripted import scripted

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with scripted(tmp_path_factory.mktemp("model"), "qwen3") as model:
        yield model


def send(model, method, path, body=None, headers=None):
    connection = http.client.HTTPConnection(model.url.removeprefix("http://"), timeout=120)
    connection.request(method, path, None if body is None else json.dumps(body), headers or {})
    return connection.getresponse()


@pytest.mark.parametrize("content_type", [None, "application/x-www-form-urlencoded", "text/plain"])
def test_a_body_is_json_whatever_its_content_type(model, content_type):
    model.say("Hi")
    headers = {"Content-Type": content_type} if content_type else {}
    assert json.load(send(model, "POST", "/v1/completions", {"prompt": "a"}, headers))["choices"][0]["text"] == "Hi"


@pytest.mark.parametrize(
    ("path", "body"),
    [("/v1/chat/completions", {"messages": HELLO}), ("/v1/completions", {"prompt": "a", "padding": "a" * 5000})],
)
def test_probes_are_answered_while_a_body_is_being_validated(model, monkeypatch, path, body):
    has_begun, may_go_on = threading.Event(), threading.Event()
    run = JsonRoute.run

    def held_run(*arguments):
        has_begun.set()
        may_go_on.wait(120)
        return run(*arguments)

    monkeypatch.setattr(JsonRoute, "run", held_run)
    client = threading.Thread(target=send, args=(model, "POST", path, body))
    client.start()
    try:
        assert has_begun.wait(120)
        assert request(f"{model.url}/livez")[0] == 200 and client.is_alive()
    finally:
        may_go_on.set()
        client.join()


def test_a_stream_has_no_other_bytes_or_headers_than_ours(model):
    model.say("a")
    response = send(model, "POST", "/v1/completions", {"prompt": "a", "stream": True}, {"Connection": "close"})
    assert response.headers.get_all("connection") == ["close"]
    assert (response.headers["cache-control"], response.headers["x-accel-buffering"]) == ("no-cache", "no")
    *events, end = response.read().split(b"\n\n")
    assert [event[:7] for event in events] == [b"data: {", b"data: {", b"data: ["] and end == b""


def test_head_gets_the_headers_of_get(model):
    for path in ("/livez", "/v1/models", "/", "/docs"):
        head, get = send(model, "HEAD", path), send(model, "GET", path)
        assert (head.status, head.headers["content-length"]) == (200, str(len(get.read())))
    assert send(model, "HEAD", "/v1/completions").status == 405


def test_a_signal_to_uvicorn_cuts_no_stream(tmp_path):
    with scripted(tmp_path, "qwen3") as model:
        model.say("q" * 10, pause_s=0.1)  # for longer than sse-starlette takes to notice
        response = send(model, "POST", "/v1/completions", {"prompt": "a", "stream": True})
        model.uvicorn.handle_exit(signal.SIGTERM, None)
        assert response.read().endswith(b'"finish_reason":"stop","stop_reason":null,"text":""}]}\n\ndata: [DONE]\n\n')
