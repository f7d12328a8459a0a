"""Starting, stopping and failing."""

import importlib.util
import os
import signal
import socket
import subprocess
from pathlib import Path

import openai
import psutil
import pytest

from nybble import LLM
from tests.models import SMOL, TEMPLATE
from tests.processes import COMMAND, has_ended, open_stream, serving, wait_for

HELLO = [{"role": "user", "content": "Hello"}]


def engine_of(process):
    return max(psutil.Process(process.pid).children(), key=lambda child: child.memory_info().rss)


def test_sigterm_lets_an_open_stream_finish_and_ends_every_process(long):
    with serving(long) as server:
        engine, stream = engine_of(server.process), open_stream(server, 3000)
        server.process.terminate()
        assert len(list(stream)) == 2999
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


@pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")
def test_the_triton_back_end_serves_in_the_interpreter(packed):
    options = {"prompt": [5, 9, 200, 31], "max_tokens": 4, "temperature": 0, "logprobs": 0, "echo": True}
    expected = LLM(packed, backend="reference", activations="float").generate(**options)
    with serving(packed, "--backend", "triton", "--device", "cpu", env={"TRITON_INTERPRET": "1"}) as server:
        choice = server.client.completions.create(model=server.name, **options).choices[0]
        assert server.metric("nybble_info", backend="triton") == 1
    assert choice.text == expected.text
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected.logprobs[1:], abs=0.03)


@pytest.mark.hub
def test_smollm2_at_4_bits_knows_the_capital_of_france():
    with serving(SMOL, "--bits", 4, "--device", "cpu") as server:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        stream = server.client.chat.completions.create(model=SMOL, messages=question, temperature=0, stream=True)
        assert "Paris" in "".join(chunk.choices[0].delta.content for chunk in stream)
        assert server.metric("nybble_info", backend="cpu", format="nybble", activations="int8") == 1
        (cached,) = Path(os.environ["NYBBLE_CACHE_DIR"]).glob("SmolLM2*")
        stored_bytes = sum(path.stat().st_size for path in cached.glob("*.safetensors"))
        assert stored_bytes < 100e6 and server.metric("nybble_memory_bytes", use="weights") < 1.15 * stored_bytes
