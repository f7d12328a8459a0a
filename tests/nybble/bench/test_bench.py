"""`nybble bench` against the real server, and against mock servers whose timing and faults are known."""

import contextlib
import json
import random
import socket
import statistics
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from nybble.bench.arrivals import poisson_times
from nybble.bench.client import Failure, Sample, Usage
from nybble.bench.plot import draw
from nybble.bench.results import Report, summarize
from nybble.bench.settings import Goal, Load, api_root
from nybble.bench.sweep import highest_rate, next_rate
from nybble.cli import app
from nybble_model.errors import NybbleError
from tests.processes import run_cli, serving

TOKEN = b'data: {"choices": [{"delta": {"content": "a"}}]}\n\n'
ROLE = b'data: {"choices": [{"delta": {"role": "assistant", "content": ""}}]}\n\n'
END = b'data: {"choices": [{"delta": {}, "finish_reason": "length"}]}\n\ndata: [DONE]\n\n'


def bench(url, *arguments):
    result = CliRunner().invoke(app, ["bench", "--url", url, "--json", *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout), result.stderr


def svg_text(path):
    return "".join(ElementTree.parse(path).getroot().itertext())


def text_of(body):
    return body["prompt"] if "prompt" in body else body["messages"][0]["content"]


def usage_chunk(count, body):
    usage = {"prompt_tokens": count(text_of(body)), "completion_tokens": 1} if count else None
    return b"data: %b\n\n" % json.dumps({"usage": usage}).encode()


@contextlib.contextmanager
def mock(answer, model="mock", count=None):
    """`answer(number)` gives a status, or the pieces of a stream, of which None cuts the connection.

    Requests for one token, which measure the tokenizer, are answered apart: with the usage of `count(text)`, if any.
    """
    bodies, lock = [], threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            self.whole(200 if self.path == "/v1/models" else 404, {"data": [{"id": model}]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            if body["max_tokens"] == 1:
                pieces = [usage_chunk(count, body), END]
            else:
                with lock:
                    bodies.append(body)
                    number = len(bodies) - 1
                pieces = answer(number)
            if isinstance(pieces, int):
                return self.whole(pieces, {"error": {"message": "no\x1b[2J"}})
            self.start(200, {"content-type": "text/event-stream", "transfer-encoding": "chunked"})
            with contextlib.suppress(OSError):
                for piece in pieces:
                    if piece is None:
                        return None
                    self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
                self.wfile.write(b"0\r\n\r\n")
            return None

        def whole(self, status, body):
            data = json.dumps(body).encode()
            self.start(status, {"content-type": "application/json", "content-length": len(data)})
            self.wfile.write(data)

        def start(self, status, headers):
            self.send_response(status)
            for name, value in (headers | {"connection": "close"}).items():
                self.send_header(name, value)
            self.end_headers()

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 512

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", bodies
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny, "--api-key", "secret", "--threads", 1) as server:
        yield server


def test_counts_agree_with_the_real_servers_own(server, tmp_path):
    before = server.metric("nybble_generation_tokens_total")
    shape = ["--input-len", 8, "--prefix-len", 40, "--output-len", 16, "--seed", 1, "--plot", tmp_path / "plot.svg"]
    done = run_cli(
        "bench", "--url", server.url, "--api-key=secret", "--concurrency=1,4", "--requests=8", "--json", *shape
    )
    assert done.returncode == 0, done.stderr
    stages = json.loads(done.stdout)["stages"]
    assert [(stage["level"], stage["succeeded"], stage["failed"]) for stage in stages] == [(1, 8, 0), (4, 8, 0)]
    counted = sum(stage["output_tokens_per_s"] * stage["seconds"] for stage in stages)
    num_measuring = server.metric("vllm:request_params_max_tokens_bucket", le="1.0")
    generated = server.metric("nybble_generation_tokens_total") - before
    assert counted + 16 + num_measuring == pytest.approx(generated)  # one warms up
    num_template_tokens = json.loads(done.stdout)["num_template_tokens"]
    assert [(stage["mean_prompt_tokens"], stage["num_off_length"]) for stage in stages] == [
        (48 + num_template_tokens, 0)
    ] * 2
    assert f"prompts 48.0 plus {num_template_tokens} of the chat template" in done.stderr
    assert stages[1]["mean_cached_tokens"] >= 32
    assert stages[1]["peak_memory_bytes"]["rank 0 (cpu)"] == pytest.approx(server.metric("nybble_memory_bytes"), 0.2)
    assert "4 at once" in done.stderr and "secret" not in done.stdout + done.stderr
    assert "Requests at once" in svg_text(tmp_path / "plot.svg")


def test_only_a_key_that_was_given_for_the_run_is_sent(server, tmp_path, monkeypatch):
    monkeypatch.setenv("NYBBLE_API_KEY", "secret")
    with pytest.raises(NybbleError, match="wrong or missing key.*--api-key-file"):
        bench(server.url, "--requests=1")
    key_file = tmp_path / "key.txt"
    key_file.write_text("\n")
    with pytest.raises(NybbleError, match="key.txt is empty"):
        bench(server.url, "--requests=1", "--api-key-file", key_file)
    key_file.write_text("secret\r\n")
    assert bench(server.url, "--requests=1", "--input-len=4", "--api-key-file", key_file)[0] == 0


def test_completions_take_their_prompts_from_a_file(server, tmp_path):
    (tmp_path / "prompts.txt").write_text("One\r\n\r\nTwo é\r\n")
    flags = ["--api-key=secret", "--endpoint=completions", "--rate=50", "--requests=4", "--output-len=16"]
    status, report, _ = bench(f"{server.url}/v1/", "--prompts", tmp_path / "prompts.txt", *flags)
    assert status == 0 and report["stages"][0]["succeeded"] == 4 and report["stages"][0]["mean_prompt_tokens"] < 8


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--api-key=wrong"], "wrong or missing key"),
        (["--model=any"], "wrong or missing key"),
        (["--api-key=secret", "--model=other"], "HTTP 404"),
        (["--api-key=secret", "--input-len=999"], "HTTP 400.*context"),
    ],
)
def test_a_refusal_of_the_first_request_ends_the_run(server, flags, message):
    with pytest.raises(NybbleError, match=message):
        bench(server.url, *flags)


def test_an_unreachable_server_is_named_as_that():
    with socket.socket() as closed, pytest.raises(NybbleError, match="unreachable"):
        closed.bind(("127.0.0.1", 0))
        bench(f"http://127.0.0.1:{closed.getsockname()[1]}")


def test_a_stalled_server_does_not_slow_arrivals():
    everyone = threading.Barrier(150, timeout=100)  # more than a client's usual pool of connections

    def answer(number):
        if number:
            everyone.wait()
        yield TOKEN + END

    with mock(answer) as (url, _):
        status, report, _ = bench(url, "--rate=500", "--requests=150")
    assert status == 0 and report["stages"][0]["succeeded"] == 150


def test_concurrency_is_held_and_never_passed():
    together, open_now, seen = threading.Barrier(3, timeout=100), set(), []

    def answer(number):
        open_now.add(number)
        if number:
            together.wait()
        seen.append(len(open_now))
        open_now.remove(number)
        yield TOKEN + END

    with mock(answer) as (url, _):
        status, _, _ = bench(url, "--concurrency=3", "--requests=9")
    assert status == 0 and max(seen) == 3


def test_the_role_chunk_is_no_token_and_any_framing_is_read():
    def answer(_):
        yield b": ping\r\n\r\n" + ROLE
        time.sleep(0.1)
        yield from (TOKEN[:9], TOKEN[9:].replace(b"\n", b"\r\n"), TOKEN.replace(b"data: ", b"data:"), END)

    with mock(answer) as (url, _):
        _, report, text = bench(url, "--requests=2")
    (stage,) = report["stages"]
    assert stage["latency_ms"]["ttft"]["p50"] >= 100 and stage["mean_output_tokens"] == 2 and "no usage" in text


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ([TOKEN], "broken stream"),
        ([TOKEN, None], "broken stream"),
        ([TOKEN, b"data: {oops\n\n", END], "broken stream"),
        ([b'data: {"choices": 3}\n\n', END], "broken stream"),
        ([b"x" * (2 << 20)], "broken stream"),
        (200, "broken stream"),
        ([TOKEN, b'data: {"error": {"message": "died"}}\n\n', END], "error in stream"),
        ([TOKEN, END.replace(b"length", b"abort")], "error in stream"),
        ([ROLE, END], "empty answer"),
        (429, "HTTP 429"),
        (307, "HTTP 307"),
        (401, "wrong or missing key"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_failure_is_reported_and_never_counted_as_fast(fault, kind):
    with mock(lambda number: fault if number else [TOKEN, END], model="\x1b") as (url, _):
        status, report, text = bench(url, "--rate=100", "--requests=2", "--goal=ttft:p50=100s")
    (stage,) = report["stages"]
    assert status == 1 and stage["errors"][kind]["count"] == 2 and stage["missed"]
    assert stage["output_tokens_per_s"] == stage["requests_per_s"] == 0 and not any(stage["latency_ms"].values())
    assert f"2 FAILED: {kind}" in text and "\x1b" not in text


def test_a_plot_shows_failures_and_any_name_of_a_model(tmp_path):
    with mock(lambda number: 503 if number else [TOKEN, END], model="<b>& $\\oops$\x1b") as (url, _):
        bench(url, "--requests=2", "--goal=ttft:p50=100s", "--plot", tmp_path / "plot.svg")
    text = svg_text(tmp_path / "plot.svg")
    assert "<b>& $\\oops$" in text and "2 failed" in text


def test_a_plot_draws_each_stage_in_the_order_of_its_load():
    goal = Goal.parse("ttft:p95=2s")
    report = Report(url="", settings={"sweep": False}, goals=[goal])
    for level, wait_s in [(4, 8), (1, 0.125)]:
        sample = Sample(due_s=0, sent_s=0, text_times_s=[wait_s], ended_s=wait_s)
        report.stages.append(summarize(Load(kind="concurrency", level=level), [sample], wait_s, [goal], {}))
    first_token, _, _, throughput = draw(report).axes
    assert [list(line.get_ydata()) for line in first_token.lines] == [[125, 8000]] * 3 + [[2000, 2000]]
    assert first_token.get_yscale() == "log" and list(throughput.lines[0].get_ydata()) == [8, 0.125]
    passed, missed = throughput.get_xticklabels()
    assert (passed.get_text(), missed.get_text()) == ("1", "4") and passed.get_color() != missed.get_color()


def test_a_server_that_hangs_times_out():
    released = threading.Event()

    def answer(_):
        yield TOKEN
        released.wait(100)

    with mock(answer) as (url, _), pytest.raises(NybbleError, match="timeout"):
        bench(url, "--model=mock", "--timeout=0.2")
    released.set()


def test_prompts_share_only_their_prefixes_and_follow_the_seed():
    with mock(lambda _: [TOKEN, END]) as (url, bodies):
        for _ in range(2):
            shape = ["--input-len=5", "--prefix-len=7", "--num-prefixes=2", "--extra-body", '{"ignore_eos": null}']
            bench(url, "--requests=5", "--seed=3", *shape)
    prompts = [tuple(body["messages"][0]["content"].split()) for body in bodies]
    assert prompts[:6] == prompts[6:] and {len(prompt) for prompt in prompts} == {12}
    assert (len({prompt[:7] for prompt in prompts}), len({prompt[7:] for prompt in prompts})) == (2, 6)
    assert "ignore_eos" not in bodies[0]


def test_a_sweep_stops_below_the_rate_at_which_requests_fail(monkeypatch):
    monkeypatch.setattr("nybble.bench.results._BACKLOG_SHARE", 1e6)  # the stages are far too short to judge by
    with mock(lambda number: [TOKEN, END] if number <= 4 else 503) as (url, _):
        status, report, text = bench(url, "--sweep", "--rate=100", "--requests=2", "--goal=e2e:p99=100s")
    assert [stage["level"] for stage in report["stages"]] == [100, 200, 400, 283, 238, 218]
    assert status == 0 and report["highest_rate"] == 200 and "is 200 requests a second" in text


@given(st.floats(0.07, 4000))
def test_the_search_ends_within_a_tenth_of_the_limit(limit):
    passed, rate = {}, 1.0
    while rate:
        passed[rate] = rate <= limit
        rate = next_rate(passed)
    assert limit / 1.1 <= highest_rate(passed) <= limit and len(passed) <= 17


def test_the_search_gives_up_on_a_goal_that_no_rate_meets():
    assert next_rate(dict.fromkeys([1, 0.5, 0.25, 0.125, 0.0625], False)) is None


def test_arrivals_have_exponential_gaps():
    gaps = [after - before for before, after in pairwise(poisson_times(random.Random(0), 20, 5000))]
    assert (statistics.mean(gaps), statistics.stdev(gaps)) == pytest.approx((0.05, 0.05), rel=0.05)


def test_figures_are_those_of_a_worked_example():
    # Request i is due at second i, waits i / 2 seconds, and then gets 5 tokens in 3 chunks.
    samples = [
        Sample(
            due_s=i,
            sent_s=i + 0.2,
            text_times_s=[1.5 * i, 1.5 * i + 0.1, 1.5 * i + 0.4],
            ended_s=1.5 * i + 0.5,
            usage=Usage(7, 5),
        )
        for i in range(101)
    ]
    samples.append(Sample(due_s=101, sent_s=101, ended_s=101, text_times_s=[101], failure=Failure("timeout", "")))
    goals = [Goal.parse("ttft:p95=47s"), Goal.parse("tpot:p99=101ms")]
    stage = summarize(Load(kind="rate", level=1, num_requests=102), samples, 202, goals, {})
    assert stage.latency_ms["ttft"] == pytest.approx(
        {"mean": 25e3, "p50": 25e3, "p95": 47.5e3, "p99": 49.5e3, "max": 50e3}
    )
    assert stage.latency_ms["e2e"]["p50"] == pytest.approx(25.5e3)
    assert (stage.latency_ms["itl"]["p95"], stage.latency_ms["tpot"]["mean"]) == pytest.approx((300, 100))
    assert (stage.requests_per_s, stage.output_tokens_per_s, stage.prompt_tokens_per_s) == (0.5, 2.5, 3.5)
    assert stage.missed == ["1 failed", "the queue grew", "ttft:p95 was 47500.0ms"] and stage.client_lagged


def test_a_goal_is_missed_if_more_requests_than_its_percentile_allows_are_slow():
    samples = [Sample(due_s=0, sent_s=0, text_times_s=[wait_s], ended_s=wait_s) for wait_s in [0.5] * 39 + [1]]
    goals = [Goal.parse("ttft:p95=500ms"), Goal.parse("ttft:p99=900ms")]
    stage = summarize(Load(kind="concurrency", level=1), samples, 21, goals, {})
    assert stage.missed == ["ttft:p99 was 1000.0ms"]  # as guidellm has it


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/", "/v1/completions", "/v1/chat/completions"])
def test_any_form_of_the_address_is_taken(ending):
    assert api_root(f"http://127.0.0.1:1/proxy{ending}") == "http://127.0.0.1:1/proxy/v1"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--url=127.0.0.1", "plain HTTP address"),
        ("--rate=0", "--rate cannot be 0"),
        ("--rate=nan", "--rate cannot be nan"),
        ("--rate=1e9", "at most 1000000"),
        ("--concurrency=1.5", "--concurrency cannot be 1.5"),
        ("--concurrency=a", "--concurrency cannot be 'a'"),
        ("--concurrency=4 --requests=2", "cannot keep 4 clients busy"),
        ("--concurrency=2 --rate=2", "clients or arrivals"),
        ("--duration=1 --requests=1", "both end a stage"),
        ("--requests=0", "--requests cannot be 0"),
        ("--timeout=0", "--timeout cannot be 0"),
        ("--sweep", "needs a goal"),
        ("--sweep --rate=1,2", "starts from one --rate"),
        ("--goal=ttft=5", "ttft:p95=500ms"),
        ("--prompts=absent.txt", "Cannot read absent.txt"),
        ("--prompts=absent.txt --input-len=3", "shape random prompts"),
        ("--num-prefixes=2", "--prefix-len"),
        ("--input-len=0", "--input-len cannot be 0"),
        ("--input-len=9-3", "--input-len cannot be 9-3"),
        ("--output-len=1.5", "a range such as 64-256"),
        ("--random-range-ratio=1", "less than 1"),
        ("--random-range-ratio=0.5 --output-len=3-9", "both vary the lengths"),
        ("--text-column=a", "Add --prompts"),
        ("--extra-body=[]", "not a JSON object"),
        ("--plot=absent/plot.svg", "Cannot write the plot"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_sent(flags, message):
    with mock(lambda _: 500) as (url, bodies), pytest.raises(NybbleError, match=message):
        bench(url, *flags.split())
    assert not bodies


def test_it_imports_no_torch_and_other_commands_do_not_import_its_client():
    code = (
        "import sys, nybble.cli; assert 'aiohttp' not in sys.modules;"
        "import nybble.bench.run, nybble.bench.plot; assert not {'torch', 'starlette'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
