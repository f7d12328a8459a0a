"""--root-path, the companions of --allowed-origins, and the keep-alive time."""

import json
import socket

import pytest

from tests.server.api.http.test_origins import FRIEND, send
from tests.server.api.scripted import scripted

KEY = {"x-api-key": "k"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    cors = {"allowed_origins": FRIEND, "allowed_methods": "post", "allowed_headers": '["X-Api-Key"]'}
    settings = {"api_key": "k", "root_path": "/team/llm", "allow_credentials": True, "keep_alive_timeout_s": 620}
    with scripted(tmp_path_factory.mktemp("model"), "qwen3", **cors, **settings) as model:
        yield model


@pytest.mark.parametrize("prefix", ["", "/team/llm"])
def test_pages_and_the_key_check_work_whether_or_not_the_proxy_strips_the_root_path(model, prefix):
    for path in ("/", "/chat.js", "/docs", "/docs/", "/readyz"):
        assert send(model, {}, "GET", prefix + path).status == 200
    assert json.loads(send(model, {}, "GET", f"{prefix}/openapi.json").body)["servers"] == [{"url": "/team/llm"}]
    assert [send(model, headers, "POST", f"{prefix}/v1/completions").status for headers in ({}, KEY)] == [401, 200]
    assert json.loads(send(model, {}, "POST", f"{prefix}/v1/messages").body)["type"] == "error"


def test_only_the_whole_root_path_is_stripped_and_only_once(model):
    for path in ("/team/llmv1/models", "/team/llm/team/llm/v1/models", "/team/v1/models"):
        assert send(model, KEY, "GET", path).status == 404
    response = send(model, {}, "GET", "/team/llm")
    assert (response.status, response.headers["location"]) == (307, "/team/llm/")


def test_a_preflight_passes_only_for_the_allowed_methods_and_headers(model):
    def preflight(method, header):
        asked = {"Origin": FRIEND, "Access-Control-Request-Method": method, "Access-Control-Request-Headers": header}
        return send(model, asked, "OPTIONS", "/team/llm/v1/completions")

    allowed = preflight("POST", "x-api-key, content-type")
    assert (allowed.status, allowed.headers["access-control-allow-credentials"]) == (200, "true")
    assert preflight("GET", "x-api-key").status == preflight("POST", "x-other").status == 400
    assert "access-control-allow-origin" not in send(model, {"Origin": "https://example.com", **KEY}).headers


def test_both_timers_of_an_idle_connection_follow_the_keep_alive_time(model):
    with socket.create_connection(("127.0.0.1", int(model.url.rpartition(":")[2]))) as client:
        client.sendall(b"GET /livez HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert b"200 OK" in client.recv(4096)
        send(model, {}, "GET", "/livez")  # by now the server has finished with the first
        (idle,) = [each for each in set(model.uvicorn.server_state.connections) if each.client == client.getsockname()]
        for timer in (idle._timer, idle.timeout_keep_alive_task):
            assert 500 < timer.when() - idle.loop.time() <= 620
