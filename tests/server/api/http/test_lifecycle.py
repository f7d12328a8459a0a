"""Starting, stopping and failing."""

import contextlib
import importlib.util
import json
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pydantic
import pytest

from nybble import LLM
from tests.models import SMOL, TEMPLATE
from tests.processes import COMMAND, has_ended, open_stream, run_cli, serving, wait_for

HELLO = [{"role": "user", "content": "Hello"}]


class get_weather(pydantic.BaseModel):
    city: str


def engine_of(process):
    return max(psutil.Process(process.pid).children(), key=lambda child: child.memory_info().rss)


def test_sigterm_lets_open_requests_finish_turns_new_ones_away_and_ends_every_process(long):
    with serving(long, "--shutdown-timeout", 600) as server, ThreadPoolExecutor() as pool:
        engine, stream = engine_of(server.process), open_stream(server, 3000)
        ask = {"model": server.name, "prompt": "a", "max_tokens": 3000, "extra_body": {"ignore_eos": True}}
        whole = pool.submit(server.client.completions.create, **ask)
        wait_for(lambda: server.metric("nybble_requests_running") == 2)
        engine.suspend()  # so that the drain lasts while we look
        server.process.terminate()
        wait_for(lambda: server.request("/readyz")[0] == 503)
        with pytest.raises(openai.InternalServerError, match="shutting down") as refusal:
            server.client.completions.create(**ask)
        assert refusal.value.response.headers["retry-after"] == "1" and server.request("/livez")[0] == 200
        engine.resume()
        assert len(list(stream)) == 2999 and whole.result().usage.completion_tokens == 3000
        assert server.process.wait(60) == 0 and has_ended(engine) and "Traceback" not in server.log


def test_a_stuck_engine_fails_the_probes_and_a_dead_one_fails_the_server(long):
    with serving(long, "--step-timeout", 2) as server:
        engine, stream = engine_of(server.process), open_stream(server, 50_000)
        engine.send_signal(signal.SIGSTOP)
        wait_for(lambda: server.request("/livez")[0] == 503)
        assert [server.request(path)[0] for path in ("/readyz", "/metrics")] == [503, 200]
        engine.kill()
        with pytest.raises(openai.APIError, match="engine stopped"):
            list(stream)
        assert server.process.wait(60) == 1 and "Error: The engine was killed" in server.log


def test_an_engine_that_stays_stuck_is_given_up(tiny):
    with serving(tiny, "--step-timeout", 2) as server:
        engine = engine_of(server.process)
        engine.send_signal(signal.SIGSTOP)
        assert server.process.wait(60) == 1 and "Error: The engine hangs" in server.log and has_ended(engine)


def test_the_engine_does_not_outlive_a_killed_server(tiny):
    with serving(tiny) as server:
        engine = engine_of(server.process)
        server.process.kill()
        wait_for(lambda: has_ended(engine))


def test_while_loading_the_server_is_live_but_not_ready(tiny_copy):
    """Loading is held up by a pipe in place of a file that it must read."""
    os.mkfifo(tiny_copy / "model.safetensors.index.json")
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    process = subprocess.Popen([*COMMAND, "serve", tiny_copy], env=os.environ | {"NYBBLE_PORT": str(port)})

    def status(path):
        try:
            with socket.create_connection(("127.0.0.1", port)) as connection:
                connection.sendall(f"GET {path} HTTP/1.1\r\nHost: a\r\n\r\n".encode())
                return int(connection.recv(12)[-3:])
        except ConnectionRefusedError:
            return None

    try:
        assert wait_for(lambda: status("/livez")) == 200
        assert [status(path) for path in ("/readyz", "/health", "/v1/models", "/metrics")] == [503, 503, 503, 200]
    finally:
        process.terminate()
    assert process.wait(60) == 0


def test_a_model_without_a_template_chats_only_when_given_one(tiny, tiny_copy, tmp_path):
    (tiny_copy / "chat_template.jinja").unlink()
    (tmp_path / "t.jinja").write_text(TEMPLATE)
    request = {"model": "named", "messages": HELLO, "max_tokens": 8, "temperature": 0}
    env = {"NYBBLE_SERVED_MODEL_NAME": "named", "NYBBLE_PORT": "tcp://127.0.0.1:80", "NYBBLE_SERVICE_HOST": "x"}
    with serving(tiny_copy, env=env) as server, pytest.raises(openai.BadRequestError, match="--chat-template"):
        server.client.chat.completions.create(**request)
    with serving(tiny_copy, "--chat-template", tmp_path / "t.jinja", "--backend", "reference", env=env) as server:
        answer = server.client.chat.completions.create(**request).choices[0].message.content
        assert answer == LLM(tiny).chat(HELLO, max_tokens=8, temperature=0).text
        assert server.metric("nybble_info", backend="reference") == 1


def test_the_terminal_chat_takes_any_text_in_an_ascii_locale(tiny):
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [*COMMAND, "chat", tiny, "--system", "Grüße".encode(), "--temperature", "0", "--max-tokens", "30"]
    result = subprocess.run(command, input="漢".encode() + b"\xff\n", env=env, capture_output=True, timeout=300)
    turns = [{"role": "system", "content": "Grüße"}, {"role": "user", "content": "漢\ufffd"}]
    expected = LLM(tiny).chat(turns, temperature=0, max_tokens=30).text
    assert not expected.isascii()
    assert list(filter(str.isprintable, result.stdout.decode())) == list(filter(str.isprintable, expected))


def test_an_unknown_parser_is_refused_before_the_model_is_loaded():
    assert "Use one of: auto, deepseek_v3" in run_cli("serve", "absent", "--tool-call-parser", "xml").stderr


@pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")
def test_the_triton_back_end_serves_in_the_interpreter(packed):
    options = {"prompt": [5, 9, 200, 31], "max_tokens": 4, "temperature": 0, "logprobs": 0, "echo": True}
    expected = LLM(packed, backend="reference", activations="float").generate(**options)
    flags = ["--backend", "triton", "--device", "cpu", "--no-verify"]  # the checks are slow there, and tested apart
    with serving(packed, *flags, env={"TRITON_INTERPRET": "1"}) as server:
        choice = server.client.completions.create(model=server.name, **options).choices[0]
        assert server.metric("nybble_info", backend="triton") == 1
    assert choice.text == expected.text
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected.logprobs[1:], abs=0.03)


@pytest.mark.hub
def test_smollm2_at_4_bits_knows_the_capital_of_france_and_calls_a_tool():
    with serving(SMOL, "--bits", 4, "--device", "cpu") as server:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        stream = server.client.chat.completions.create(model=SMOL, messages=question, temperature=0, stream=True)
        assert "Paris" in "".join(chunk.choices[0].delta.content for chunk in stream)
        assert server.metric("nybble_info", backend="cpu", format="nybble", activations="int8") == 1
        tools = [openai.pydantic_function_tool(get_weather)]
        ask = {"model": SMOL, "temperature": 0, "max_tokens": 100, "tools": tools, "tool_choice": "required"}
        question = [{"role": "user", "content": "What is the weather in Paris?"}]
        call = server.client.chat.completions.parse(**ask, messages=question).choices[0].message.tool_calls[0]
        assert "Paris" in call.function.parsed_arguments.city
        (cached,) = Path(os.environ["NYBBLE_CACHE_DIR"]).glob("SmolLM2*")
        stored_bytes = sum(path.stat().st_size for path in cached.glob("*.safetensors"))
        assert stored_bytes < 100e6 and server.metric("nybble_memory_bytes", use="weights") < 1.15 * stored_bytes


def test_with_few_descriptors_unfinished_headers_fail_no_probe_and_no_grammar_delays_the_end(tiny):
    few_descriptors = ["bash", "-c", 'ulimit -n 256 && exec "$@"', "bash"]
    with serving(tiny, "--shutdown-timeout", 0, prefix=few_descriptors) as server, contextlib.ExitStack() as stack:
        assert "Raise the limit of open files" in server.log
        bodies = [json.dumps({"prompt": "a", "guided_grammar": "\n" * length}) for length in range(200_000, 200_004)]
        posts = [f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(b)}\r\n\r\n{b}" for b in bodies]
        for data in ["GET /livez HTTP/1.1\r\n"] * 300 + posts:
            stack.enter_context(socket.create_connection(("127.0.0.1", server.port))).sendall(data.encode())
        wait_for(lambda: server.metric("nybble_requests_waiting") > 0)
        assert server.request("/livez")[0] == 200
        assert server.client.chat.completions.create(model=server.name, messages=HELLO, max_tokens=1).usage
        family = psutil.Process(server.process.pid).children(recursive=True)
        server.process.terminate()
        assert server.process.wait(60) == 0 and "Traceback" not in server.log
        wait_for(lambda: all(map(has_ended, family)))


def test_sigterm_ends_a_server_that_hangs_in_reading_its_chat_template(tiny, tmp_path):
    pipe = tmp_path / "template.jinja"
    os.mkfifo(pipe)
    with subprocess.Popen([*COMMAND, "serve", tiny, "--port", "0", "--chat-template", pipe]) as process:
        try:
            pipe.write_text(TEMPLATE)  # for the command's own early check
            wait_for(lambda: psutil.Process(process.pid).children())
            with pipe.open("w"):  # which returns once the HTTP process reads it
                process.terminate()
                assert process.wait(60) == 0
        finally:
            process.kill()
