"""One small, locked server under load, started as a pod would start it. The last test ends it."""

import http.client
import json
import os
import re
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.models import random_ids
from tests.processes import has_ended, request, serving, wait_for

KEY, SECRET = "sk-key-4711", "my secret prompt"
# The cache has room for one context, so two of these at once preempt each other.
LONG = {"prompt": "a", "max_tokens": 250, "ignore_eos": True}
ENDLESS = LONG | {"n": 1000}
AS_STRANGER = ["unshare", "--user", "--map-user=54321", "--map-group=54321"]


def works(prefix):
    return shutil.which(prefix[0]) and subprocess.run([*prefix, "true"], capture_output=True).returncode == 0


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("scratch")


@pytest.fixture(scope="module")
def prefix():
    pinned = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))] if psutil.LINUX else ["taskset"]
    return [word for words in (AS_STRANGER, pinned) if works(words) for word in words]


@pytest.fixture(scope="module")
def server(long, scratch, prefix):
    flags = "--bits 4 --device cpu --max-num-seqs 2 --max-queued-requests 2 --queue-timeout 2 --shutdown-timeout 1"
    unset = dict.fromkeys(("USER", "LOGNAME", "NYBBLE_CACHE_DIR", "XDG_CACHE_HOME"))
    env = unset | {"HOME": os.devnull, "TMPDIR": str(scratch), "NYBBLE_API_KEY": KEY, "NYBBLE_LOG_FORMAT": "json"}
    with serving(long, *flags.split(), "--kv-cache-memory-bytes", 16 * 8192, env=env, prefix=prefix) as server:
        server.headers = {"Authorization": f"Bearer {KEY}"}
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(autouse=True)
def _start_idle(server):
    server.wait_until_idle()


def send(server, body, path="/v1/completions", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)
    connection.request("POST", path, json.dumps(body), server.headers | headers)
    return connection


def log_entries(server):
    return [json.loads(line) for line in server.log.partition("Ready:")[2].splitlines()[1:]]


def test_a_user_with_no_account_and_no_home_is_served(server, scratch, prefix):
    if "unshare" not in prefix:
        pytest.skip("needs a user namespace")
    assert send(server, {"prompt": "a"}).getresponse().status == 200
    assert list((scratch / "nybble-54321").rglob("nybble.json"))


def test_the_threads_follow_the_cores_that_the_server_may_use(server, prefix):
    if "taskset" not in prefix:
        pytest.skip("needs taskset")
    assert re.search(r"\b1 threads?\b", server.log)


def test_the_open_routes_do_not_give_away_the_models_path(server, long):
    assert f'model_name="{long.name}"'.encode() in request(server.url + "/metrics")[1]
    for path in ("/livez", "/readyz", "/health", "/metrics", "/", "/docs", "/openapi.json"):
        assert str(long.parent).encode() not in request(server.url + path)[1]


def test_only_probes_metrics_and_the_pages_need_no_key(server):
    for path in ("/livez", "/readyz", "/health", "/metrics", "/", "/docs", "/openapi.json"):
        assert request(server.url + path)[0] == 200
    wrong = [
        {},
        {"Authorization": "Bearer"},
        {"Authorization": "Bearer sk-k"},
        {"Authorization": KEY},
        {"x-api-key": "é"},
    ]
    for path in ("/v1/models", "/tokenizer_info", "/v1/completions", "/tokenize", "/health/../v1/models", "/nothing"):
        for headers in wrong:
            status, data = request(server.url + path, headers=headers)
            assert (status, json.loads(data)["error"]["code"]) == (401, "invalid_api_key")
    assert request(server.url + "/v1/models", headers={"x-api-key": KEY})[0] == 200


def test_the_log_has_each_request_by_its_id_and_no_prompt_or_key(server):
    response = send(
        server, {"prompt": SECRET, "max_tokens": 3, "ignore_eos": True}, **{"X-Request-Id": "mine-1"}
    ).getresponse()
    assert (response.headers["x-request-id"], json.load(response)["id"]) == ("mine-1", "cmpl-mine-1")
    schema = {"type": "json_schema", "json_schema": {"schema": {"type": SECRET}}}
    for body in ({"model": SECRET}, {"prompt": SECRET * 99}, {"prompt": "a", "response_format": schema}):
        assert send(server, body).getresponse().status in (400, 404)
    path = f"/{SECRET.replace(' ', '-')}?key=4711"
    last_id = send(server, {}, path, **{"X-Request-Id": f'"{SECRET}"'}).getresponse().headers["x-request-id"]
    wait_for(lambda: last_id in server.log)

    (entry,) = [entry for entry in log_entries(server) if entry.get("request_id") == "mine-1"]
    expected = {
        "level": "INFO",
        "path": "/v1/completions",
        "status": 200,
        "completion_tokens": 3,
        "finish_reason": "length",
    }
    assert entry.items() >= expected.items()
    assert not re.search(r"secret|sk-k|key=", server.log)


def test_thirty_requests_at_once_each_get_an_answer_or_a_time_to_retry(server):
    def ask(index):
        response = send(server, LONG | {"stream": index % 2 == 0}).getresponse()
        data = response.read()
        if response.status == 200:
            assert b'"finish_reason":"length"' in data
        else:
            assert response.headers["retry-after"] == "1" and json.loads(data)["error"]["code"].startswith("queue_")
        return response.status

    before = server.metric("vllm:admission_rejections_total")
    with ThreadPoolExecutor(30) as pool:
        statuses = list(pool.map(ask, range(30)))
    assert {200, 429} <= set(statuses) <= {200, 429, 503}
    assert server.metric("vllm:admission_rejections_total") - before == 30 - statuses.count(200)


def test_a_request_with_a_thousand_samples_keeps_no_other_waiting(server):
    hog = send(server, ENDLESS | {"priority": -1})
    wait_for(lambda: server.metric("vllm:num_requests_waiting") > 900)
    assert send(server, {"prompt": "a", "max_tokens": 1}).getresponse().status == 200
    hog.close()


def test_a_stream_that_waits_too_long_gets_a_real_503_unless_it_has_priority(server):
    hogs = [send(server, ENDLESS | {"priority": -1}) for _ in range(2)]
    wait_for(lambda: server.metric("vllm:num_requests_waiting") > 1800)
    late, urgent = send(server, {"prompt": "a", "stream": True}), send(server, {"prompt": "a", "priority": -2})
    response = late.getresponse()
    assert (response.status, response.headers["retry-after"], urgent.getresponse().status) == (503, "1", 200)
    assert server.metric("vllm:admission_rejections_total", reason="queue_timeout") > 0
    for hog in hogs:
        hog.close()


def test_a_prompt_that_can_never_fit_is_refused_and_the_next_is_answered(server):
    large, small = send(server, {"prompt": random_ids(400)}), send(server, {"prompt": "a"})
    assert b"maximum context length is 256" in large.getresponse().read() and small.getresponse().status == 200


def test_recomputing_after_preemption_is_not_a_cache_hit(server):
    names = ("vllm:num_preemptions_total", "vllm:prefix_cache_hits_total", "vllm:prefix_cache_queries_total")
    before = [server.metric(name) for name in names]
    body = LONG | {"prompt": [random_ids(64, seed) for seed in range(100, 116)], "max_tokens": 80}
    usage = json.load(send(server, body).getresponse())["usage"]
    preemptions, hits, queries = (server.metric(name) - old for name, old in zip(names, before, strict=True))
    assert preemptions > 0 and (hits, queries, usage["prompt_tokens_details"]["cached_tokens"]) == (0, 16 * 64, 0)


def test_a_client_that_stops_reading_is_cut_off_and_its_place_is_freed(server):
    aborted = server.metric("vllm:request_success_total", finished_reason="abort")
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)
    connection.sock = socket.socket()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    connection.sock.connect(("127.0.0.1", server.port))
    body = ENDLESS | {"stream": True, "logprobs": 20, "return_tokens_as_token_ids": True, "max_tokens": 100}
    connection.request("POST", "/v1/completions", json.dumps(body), server.headers)
    response = connection.getresponse()
    assert send(server, {"prompt": "a", "priority": -1}).getresponse().status == 200
    wait_for(lambda: server.metric("vllm:request_success_total", finished_reason="abort") > aborted, 600)
    server.wait_until_idle()
    *_, error, done, _ = response.read().split(b"\n\n")
    assert (json.loads(error.removeprefix(b"data: "))["error"]["code"], done) == ("slow_reader", b"data: [DONE]")


def test_what_outlasts_the_drain_gets_an_error_and_every_process_ends(server):
    client = server.client.with_options(api_key=KEY)
    assert (
        send(server, {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}, "/v1/chat/completions")
        .getresponse()
        .status
        == 200
    )
    family = psutil.Process(server.process.pid).children(recursive=True)
    stream = client.completions.create(model=server.name, prompt="a", stream=True, extra_body=ENDLESS)
    with socket.create_connection(("127.0.0.1", server.port)) as unfinished:
        unfinished.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\nX-Api-Key: %s\r\n\r\n{" % KEY.encode()
        )
        server.process.terminate()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.process.wait(60) == 0
    wait_for(lambda: all(map(has_ended, family)))
