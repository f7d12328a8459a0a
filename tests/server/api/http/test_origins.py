"""Who may reach a server without a key, what --allowed-origins opens, and the addresses that a server listens on."""

import contextlib
import http.client
import json
import socket

import pytest

from nybble_model.errors import NybbleError
from nybble_model.settings import settings_of
from nybble_server.config import HttpConfig
from nybble_server.sockets import create_listener
from tests.server.api.scripted import scripted

FRIEND = "https://chat.example.com"
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization, x-stainless-os"}


@pytest.fixture(scope="module")
def keyless(tmp_path_factory):
    with scripted(tmp_path_factory.mktemp("model"), "qwen3") as model:
        yield model


def send(model, headers, method="POST", path="/v1/completions"):
    """Headers are only words: the connection always goes to the test's own server."""
    address = model.url.removeprefix("http://")
    headers = {name: value.replace("ADDRESS", address) for name, value in headers.items()}
    with contextlib.closing(http.client.HTTPConnection(address, timeout=120)) as connection:
        body = json.dumps({"prompt": "a"}) if method == "POST" else None
        connection.request(method, path, body, {"Content-Type": "text/plain", **headers})
        response = connection.getresponse()
        response.body = response.read()
    return response


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"Origin": "http://ADDRESS"},
        {"Host": "localhost:9000", "Origin": "http://localhost:9000"},  # through a port-forward
        {"Host": "[::1]:8000"},
        {"Host": "LocalHost.:8000"},
        {"Host": "llm.localhost"},
        {"Host": "backend"},  # nginx sends the name of its upstream block
        {"Host": "host.docker.internal:8000"},
        {"Origin": FRIEND, "Sec-Fetch-Site": "same-origin"},  # our page, behind a TLS proxy that rewrites Host
        {"Sec-Fetch-Site": "cross-site"},  # a link to the server
    ],
)
def test_programs_and_our_own_pages_need_no_key(keyless, headers):
    response = send(keyless, headers)
    assert response.status == 200 and "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"Origin": FRIEND}, "foreign_origin"),
        ({"Origin": "null"}, "foreign_origin"),
        ({"Origin": ""}, "foreign_origin"),
        ({"Origin": "http://localhost:3000"}, "foreign_origin"),
        ({"Origin": "http://ADDRESS.example.com"}, "foreign_origin"),
        ({"Origin": "http://localhost", "Host": "localhost", "Sec-Fetch-Site": "cross-site"}, "foreign_origin"),
        ({"Host": "example.com:8000"}, "foreign_host"),
        ({"Host": "example.com", "Origin": "http://example.com", "Sec-Fetch-Site": "same-origin"}, "foreign_host"),
        ({"Host": "example.com", "X-Forwarded-Host": "localhost"}, "foreign_host"),
        ({"Host": "localhost.example.com"}, "foreign_host"),
        ({"Host": "127.0.0.1.example.com"}, "foreign_host"),
        ({"Host": "[oops"}, "foreign_host"),
    ],
)
def test_a_foreign_page_or_name_is_refused_everywhere_but_at_the_probes(keyless, headers, code):
    keyless.request = None
    response = send(keyless, headers)
    error = json.loads(response.body)["error"]
    assert (response.status, error["code"], keyless.request) == (403, code, None)
    assert "--allowed-origins" in error["message"]
    paths = ("/", "/metrics", "/v1/models", "/livez", "/health")
    assert [send(keyless, headers, "GET", path).status for path in paths] == [403, 403, 403, 200, 200]


def test_a_server_on_a_network_takes_any_name_and_still_no_foreign_page(tmp_path):
    with scripted(tmp_path, "qwen3", host="0.0.0.0") as model:  # the test's socket is on loopback all the same
        assert send(model, {"Host": "nybble.default:8000", "Origin": "http://nybble.default:8000"}).status == 200
        assert send(model, {"Host": "nybble.default:8000", "Origin": FRIEND}).status == 403


def test_an_allowed_origin_gets_cors_headers_and_may_be_the_host(tmp_path):
    with scripted(tmp_path, "qwen3", allowed_origins=frozenset([FRIEND])) as model:
        response = send(model, {"Origin": FRIEND, "Sec-Fetch-Site": "cross-site"})
        assert (response.status, response.headers["access-control-allow-origin"]) == (200, FRIEND)
        assert send(model, {"Host": "chat.example.com"}).status == 200
        assert send(model, {"Origin": "http://chat.example.com"}).status == 403
        assert send(model, {"Origin": "https://example.com", **PREFLIGHT}, "OPTIONS").status == 400


def test_with_a_key_only_the_key_counts_and_a_preflight_needs_none(tmp_path):
    with scripted(tmp_path, "qwen3", api_key="k", allowed_origins=frozenset([FRIEND])) as model:
        assert send(model, {"Host": "example.com", "Origin": "null", "x-api-key": "k"}).status == 200
        assert send(model, {"Origin": FRIEND, **PREFLIGHT}, "OPTIONS").status == 200
        refused = send(model, {"Origin": FRIEND})
        assert (refused.status, refused.headers["access-control-allow-origin"]) == (401, FRIEND)
        assert [send(model, {}, "GET", path).status for path in ("/livez/", "/v1/models/")] == [200, 401]


def test_origins_are_read_in_vllms_form_or_with_commas_and_spelled_as_browsers_do():
    (origins,) = settings_of(HttpConfig, "allowed_origins")
    for text in ('["https://A.example:443/", "http://[::1]:3000"]', "https://a.example, http://[::1]:3000"):
        assert origins.accept(text) == {"https://a.example", "http://[::1]:3000"}
    assert (origins.accept('["*"]'), origins.accept("[]")) == ({"*"}, set())
    for text in ("a.example", "null", "https://a.example/chat", "https://*.example", '["https://a.example"', "[1]"):
        with pytest.raises(NybbleError, match="--allowed-origins cannot hold"):
            origins.accept(text)


def test_a_trailing_slash_is_served_and_never_redirected(keyless):
    assert send(keyless, {}, "POST", "/v1/completions/").status == 200
    paths = ("/health/", "/metrics/", "/v1/models/", "/version//", "/openapi.json/", "/docs/", "/nothing/")
    assert [send(keyless, {}, "GET", path).status for path in paths] == [200] * 6 + [404]
    (card,) = json.loads(send(keyless, {}, "GET", "/v1/models").body)["data"]
    assert json.loads(send(keyless, {}, "GET", f"/v1/models/{card['id']}/").body) == card


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
def test_the_wildcard_of_ipv6_takes_both_stacks():
    with create_listener("::", 0) as listener:
        for address in ("127.0.0.1", "::1"):
            with socket.create_connection((address, listener.getsockname()[1])), listener.accept()[0] as accepted:
                assert accepted.getsockname()[0].endswith(address)


def test_the_wildcard_of_ipv6_works_on_a_machine_without_ipv6(monkeypatch):
    monkeypatch.setattr(socket, "has_dualstack_ipv6", lambda: False)
    with create_listener("::", 0) as listener:
        assert listener.getsockname()[0] == "0.0.0.0"
