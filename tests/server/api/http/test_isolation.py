"""One client's connections, bodies and answers are bounded, and its work ends when it leaves."""

import contextlib
import http.client
import json
import os
import socket
import time

import anthropic
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nybble_model.text import long_text
from nybble_model.text.tokenizer import Tokenizer
from nybble_server.api.http import connections, event_stream
from nybble_server.api.http.memory_budget import MemoryBudget
from nybble_server.api.http.request_size import MAX_REQUEST_BYTES
from nybble_server.api.protocols.route import JsonRoute
from nybble_server.engine import messages
from nybble_server.engine.framing import frame
from nybble_server.text import request_builder
from tests.processes import has_ended, request, wait_for
from tests.server.api.scripted import scripted

HELLO = [{"role": "user", "content": "Hello"}]
LARGE = {"padding": "a" * 300_000}  # an unknown field, which puts a request in a forked process
TOOL = {"name": "f", "parameters": {"type": "object"}, "input_schema": {"type": "object"}}
CALL = '<think>Hm.</think><tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
PROBE = b"GET /livez HTTP/1.1\r\nHost: a\r\n\r\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted(tmp_path_factory.mktemp("model"), "qwen3") as model:
        yield model


@pytest.fixture
def model(server):
    server.say("Hi")
    yield server
    wait_for(lambda: server.state.reply_memory.used_bytes == server.state.num_open == 0)
    wait_for(lambda: server.state.incoming_memory.used_bytes < 100_000)


def connect(model, data=b""):
    connection = socket.create_connection(("127.0.0.1", int(model.url.rpartition(":")[2])), timeout=120)
    connection.sendall(data)
    return connection


def head(num_bytes):
    return b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % num_bytes


def send(model, body, path="/v1/completions"):
    connection = http.client.HTTPConnection(model.url.removeprefix("http://"), timeout=120)
    connection.request("POST", path, json.dumps(body), {"X-Request-Id": "same"})
    return connection


def post(model, body, path="/v1/completions"):
    response = send(model, body, path).getresponse()
    return response.status, json.load(response)


def read_until_closed(connection):
    data = b""
    with connection, contextlib.suppress(ConnectionResetError):
        while piece := connection.recv(1 << 16):
            data += piece
    return data


def without(value, names):
    if isinstance(value, dict):
        return {name: without(item, names) for name, item in value.items() if name not in names}
    return [without(item, names) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": ["é", "b"], "n": 2, "echo": True, "logprobs": 2, "stop": "Hm"}),
        ("/v1/chat/completions", {"messages": HELLO, "tools": [{"function": TOOL}], "return_token_ids": True}),
        ("/v1/responses", {"input": "Hello", "tools": [{"type": "function", **TOOL}], "metadata": {"a": "b"}}),
        ("/v1/messages", {"messages": HELLO, "tools": [TOOL], "max_tokens": 99}),
        ("/tokenize", {"messages": HELLO}),
        ("/v1/completions", {"prompt": "a", "temperature": 9}),
        ("/v1/messages", {"messages": HELLO, "model": "other"}),
    ],
)
def test_a_large_body_gets_the_reply_that_a_small_one_does(model, path, body):
    model.say(CALL)
    replies = [post(model, body | padding, path) for padding in ({}, LARGE, {})]
    small, *others = ([status, without(reply, {"id", "call_id", "created", "created_at"})] for status, reply in replies)
    assert others == [small, small] and (small[0] == 200 or "temperature" in body or "model" in body)


def test_a_large_body_holds_up_nobody_and_its_process_ends_when_its_client_leaves(model, monkeypatch, tmp_path):
    run = JsonRoute.run

    def endless_if_large(route, fields, context):
        if "padding" in fields:
            (tmp_path / str(os.getpid())).touch()
            return sum(range(10**15))  # one call, which never lets go of the GIL
        return run(route, fields, context)

    monkeypatch.setattr(JsonRoute, "run", endless_if_large)
    leavers = [send(model, LARGE) for _ in range(3)]
    wait_for(lambda: len(list(tmp_path.iterdir())) == 2 and model.state.num_open == 3)
    children = [psutil.Process(int(path.name)) for path in tmp_path.iterdir()]
    assert post(model, {"messages": HELLO}, "/v1/chat/completions")[0] == 200
    for connection in leavers:
        connection.close()
    wait_for(lambda: all(map(has_ended, children)))


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux limits a process's memory")
@pytest.mark.parametrize(("fault", "status"), [(lambda: bytes(2 << 30), 413), (lambda: 1 / 0, 500)])
def test_a_large_body_that_fails_in_its_process_fails_alone(model, monkeypatch, fault, status):
    monkeypatch.setattr(JsonRoute, "run", lambda *_: fault())
    assert post(model, LARGE)[0] == status


def test_many_long_prompts_reach_the_engine_whole(model):
    model.say("")
    prompts = [[index + 2] * 3000 for index in range(24)]
    status, reply = post(model, {"prompt": prompts, "n": 2, "echo": True, "max_tokens": 9, "seed": 5})
    assert (status, model.request.prompt, model.request.params.seed) == (200, prompts[-1], 6)
    assert [choice["text"] for choice in reply["choices"][1::2]] == list(map(model.tokenizer.decode, prompts))


def test_an_unstreamed_answer_that_may_grow_too_large_is_refused(model):
    body = {"prompt": "a", "n": 30, "max_tokens": 4000, "logprobs": 20}
    status, reply = post(model, body)
    assert status == 413 and "Stream it, or lower n or max_tokens" in reply["error"]["message"]
    assert post(model, body | {"logprobs": 2})[0] == send(model, body | {"stream": True}).getresponse().status == 200


def test_an_answer_that_outgrows_the_memory_for_replies_is_ended(model, monkeypatch):
    monkeypatch.setattr(model.state.reply_memory, "limit_bytes", 50_000)
    model.say("q" * 50)
    body = {"messages": HELLO, "logprobs": True, "top_logprobs": 20}
    status, reply = post(model, body, "/v1/chat/completions")
    assert (status, reply["error"]["code"]) == (429, "memory_full")
    assert post(model, body | {"max_tokens": 3}, "/v1/chat/completions")[0] == 200


def test_a_large_request_is_refused_for_memory_rather_than_end_a_running_one(model):
    running = model.state.reply_memory.claim(lambda: pytest.fail("evicted"))
    running.resize(MAX_REQUEST_BYTES)
    status, reply = post(model, {"prompt": "a"} | LARGE)
    assert (status, reply["error"]["code"], post(model, {"prompt": "a"})[0]) == (429, "memory_full", 200)
    running.release()


def test_a_prompt_far_past_the_context_is_refused_before_all_of_it_is_tokenized(model, monkeypatch):
    monkeypatch.setattr(long_text, "WINDOW_CHARS", 4000)
    monkeypatch.setattr(request_builder, "WINDOW_CHARS", 4000)
    body = {"prompt": "a b " * 10_000}
    assert post(model, body | {"truncate_prompt_tokens": 9})[0] == 200
    monkeypatch.setattr(Tokenizer, "encode", None)
    assert post(model, body)[1]["error"]["code"] == "context_length_exceeded"


def test_unfinished_bodies_give_way_and_take_no_place_in_the_queue(model, monkeypatch):
    monkeypatch.setattr(model.state.incoming_memory, "limit_bytes", 1 << 20)
    unfinished = [connect(model, head(1 << 20) + b" " * size) for size in (700_000, 400_000)]
    assert unfinished[0].recv(12) == b"HTTP/1.1 429"
    assert post(model, {"prompt": "a"})[0] == 200 and model.state.num_open == 0
    for connection in unfinished:
        connection.close()


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"", b""),
        (b"GET /livez HTTP/1.1\r\nX: a", b""),
        (PROBE + b"GET /", b"200"),
        (head(9) + b"{", b"408"),
        (head(1 << 30) + b"{", b"413"),
    ],
    ids=["silent", "head", "second head", "body", "refused body"],
)
def test_a_connection_whose_request_is_never_finished_is_closed(model, monkeypatch, data, status):
    for name in ("HEAD_TIMEOUT_S", "BODY_TIMEOUT_S"):
        monkeypatch.setattr(connections, name, 0.2)
    assert read_until_closed(connect(model, data))[9:12] == status


def test_a_trickle_does_not_put_off_the_deadline(model, monkeypatch):
    monkeypatch.setattr(connections, "HEAD_TIMEOUT_S", 0.3)
    with connect(model, b"GET /livez HTTP/1.1\r\nX: ") as connection, pytest.raises(ConnectionError):
        for _ in range(2000):
            connection.sendall(b"a")
            time.sleep(0.02)


@pytest.mark.parametrize(
    "data",
    [b"GET /" + b"a" * 9000, b"GET / HTTP/1.1\r\n" + b"a: b\r\n" * 1100, PROBE * 40],
    ids=["URL", "headers", "pipeline"],
)
def test_a_head_past_a_limit_is_refused(model, data):
    assert b"HTTP/1.1 400" in read_until_closed(connect(model, data))


def test_past_the_most_connections_a_stalled_one_is_closed_and_never_a_stream(model, monkeypatch):
    model.say("a", ending=None)
    stream = send(model, {"prompt": "a", "stream": True})
    response = stream.getresponse()
    monkeypatch.setattr(model.state.connection_limits, "max_connections", 5)
    monkeypatch.setattr(connections, "HEAD_TIMEOUT_S", 600)
    stalled = [connect(model, b"GET /") for _ in range(20)]
    assert request(f"{model.url}/livez")[0] == 200 and read_until_closed(stalled[0]) == b""
    assert b"choices" in response.readline() and model.state.num_open == 1
    for connection in (stream, *stalled):
        connection.close()


def test_a_request_ends_when_its_client_leaves_with_another_pipelined_behind_it(model):
    model.say("a", ending=None)
    body = json.dumps({"prompt": "a"}).encode()
    with connect(model, head(len(body)) + body + PROBE):
        wait_for(lambda: model.state.client.generations)


@pytest.mark.parametrize("is_refused", [False, True])
def test_a_stream_that_waits_in_the_queue_is_kept_alive(model, monkeypatch, is_refused):
    monkeypatch.setattr(event_stream, "KEEP_ALIVE_S", 0.15)
    monkeypatch.setattr(model, "is_busy", True)
    body = {"messages": HELLO, "max_tokens": 9, "stream": True}
    response = send(model, body, "/v1/chat/completions").getresponse()
    assert response.status == 200 and response.read(42) == b": keep-alive\n\n" * 3
    response.close()

    with model.anthropic.messages.stream(model="m", messages=HELLO, max_tokens=9) as stream:
        id_ = model.request.id
        if is_refused:
            failure = messages.Failure("queue_timeout", "Too long in the queue.", "Try again.")
            outputs, started = [messages.Output(id=id_, finish_reason="error", failure=failure)], []
        else:
            outputs, started = model.outputs(model.request), [id_]
        model.link.sendall(frame(messages.Update(outputs=outputs, started=started, load=messages.Load(), memory=None)))
        if is_refused:
            with pytest.raises(anthropic.APIError, match="Too long in the queue"):
                stream.get_final_text()
        else:
            assert stream.get_final_text() == "Hi"


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 12))))
def test_a_budget_is_never_passed_and_evicts_only_its_largest_claims(resizes):
    budget, sizes = MemoryBudget(20), dict.fromkeys(range(5), 0)

    def evict(index):
        assert sum(sizes.values()) > 20 and sizes[index] == max(sizes.values())
        del sizes[index]

    claims = [budget.claim(lambda index=index: evict(index)) for index in range(5)]
    for index, size in resizes:
        if index in sizes:
            sizes[index] = size
        claims[index].resize(size)
        assert budget.used_bytes == sum(sizes.values()) <= 20
