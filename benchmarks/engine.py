"""The engine's own figures on a real checkpoint. Unlike the other benchmarks, it needs nybble installed.

python benchmarks/engine.py smol-4bit --text FILE [FIGURE ...]
"""

import argparse
import contextlib
import json
import math
import random
import socket
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from http.client import HTTPConnection
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median, quantiles

import psutil

from nybble_model.compute import ComputeConfig
from nybble_model.text.tokenizer import Tokenizer
from nybble_server.config import EngineConfig
from nybble_server.engine.core import Engine
from nybble_server.engine.framing import frame
from nybble_server.engine.messages import Abort, Output, Request
from nybble_server.engine.plan import Work
from nybble_server.engine.sampling_params import SamplingParams

CODE = '''def moving_average(values, window):
    """Return the mean of each run of consecutive values."""
    if window <= 0:
        raise ValueError("window must be positive")
    total = sum(values[:window])
    result = [total / window]
    for index in range(window, len(values)):
        total += values[index] - values[index - window]
        result.append(total / window)
    return result
'''


def start(compute: ComputeConfig | None = None, **settings: object) -> Engine:
    from nybble_server.worker.startup.loader import start_engine

    return start_engine(args.model, EngineConfig(compute=compute or ComputeConfig(), **settings))[0]


def ask(prompt: list[int], max_tokens: int, **options: object) -> Request:
    params = SamplingParams(max_tokens=max_tokens, **{"temperature": 0} | options)
    id_ = rng.getrandbits(62)
    return Request(id=id_, prompt=prompt, params=params, cache_salt=str(id_))


def noise(length: int) -> list[int]:
    return [rng.randrange(300, 30000) for _ in range(length)]


def run(engine: Engine, *requests: Request) -> tuple[list[Output], list[float]]:
    """The outputs, and the seconds after which each came."""
    outputs, times, start_s = [], [], time.perf_counter()
    for request in requests:
        engine.receive(request)
    while not engine.scheduler.is_idle:
        frame(update := engine.step())
        outputs += update.outputs
        times += [time.perf_counter() - start_s] * len(update.outputs)
    return outputs, times


def prefix() -> None:
    engine = start()
    for _ in range(args.rounds):
        request = ask(noise(2000), 1)
        cold, warm = (run(engine, request)[1][0] for _ in range(2))
        print(f"first token of 2,000: {cold * 1e3:.0f} ms, repeated {warm * 1e3:.1f} ms, {cold / warm:.0f}x")


def speculation() -> None:
    """Rates leave out the prompt. Each pair of runs must give the same tokens."""
    tokenizer, engines = Tokenizer(args.model), (start(num_speculative_tokens=0), start())
    passage = tokenizer.encode(args.text.read_text()[:4000])[:200]
    prose = b"".join(map(tokenizer.token_bytes, passage)).decode(errors="ignore")

    def chat(text: str) -> str:
        return tokenizer.render_chat([{"role": "user", "content": text}], add_generation_prompt=True)

    # A model of 135M parameters soon strays from such a task in a chat, and keeps to it as a document to continue.
    opening, story = "def moving_average(data, window):", chat("Write a story about a lighthouse keeper.")
    copy = f"Original:\n{prose}\n\nExact copy:\n{' '.join(prose.split(' ')[:12])}"
    tasks = {
        "edit, in chat": (chat(f"```python\n{CODE}```\nRename `values` to `data`.") + f"```python\n{opening}", {}),
        "edit code": (f"{CODE}\n# The same function, with `values` renamed to `data`:\n{opening}", {}),
        "copy prose": (copy, {}),
        "free, greedy": (story, {}),
        "free, sampled": (story, {"temperature": 1.0}),
        "no repeats": (copy, {"repetition_penalty": 5.0}),
    }
    for name, (text, options) in tasks.items():
        prompt = tokenizer.encode(text, add_special_tokens=False)
        rates, before = [], engines[1].scheduler.load
        for _ in range(args.rounds):
            request = ask(prompt, 96, stop_token_ids=[tokenizer.eos_token_id], **options)
            runs = [run(engine, request) for engine in engines]
            assert [o.token_id for o in runs[0][0]] == [o.token_id for o in runs[1][0]]
            rates.append([(len(times) - 1) / (times[-1] - times[0]) for _, times in runs])
        after = engines[1].scheduler.load
        accepted = (after.num_accepted_tokens - before.num_accepted_tokens) // args.rounds
        drafted = (after.num_draft_tokens - before.num_draft_tokens) // args.rounds
        print(
            f"{name:14} {median(r[0] for r in rates):.0f} tokens/s plain, {median(b / a for a, b in rates):.2f}x "
            f"with drafts; {accepted} of {drafted} guesses accepted in {len(runs[0][0])} tokens"
        )


def steps() -> None:
    """What a guessed token costs: the time of one sequence's step, by its number of tokens."""
    workers, counts = start().workers, (1, 2, 3, 4, 6, 8, 16)
    seconds: dict[int, list[float]] = {count: [] for count in counts}
    shared = {"request_id": 0, "next_token_id": None, "params": SamplingParams(temperature=0), "history": []}
    place = {"blocks": list(range(17)), "num_prompt_tokens": 256}
    workers.submit([Work(token_ids=noise(256), start=0, num_logits=1, **place, **shared)]).result()
    for count in counts * 3 * args.rounds:
        work = Work(token_ids=noise(count), start=256, num_logits=count, num_draft=count - 1, **place, **shared)
        start_s = time.perf_counter()
        workers.submit([work]).result()
        seconds[count].append(time.perf_counter() - start_s)
    print("ms by tokens:", ", ".join(f"{count}: {median(values) * 1e3:.1f}" for count, values in seconds.items()))


def overhead() -> None:
    """One stream's time outside the model and the native sampler: over HTTP, and from an engine here, in turns."""
    engine, inside = start(num_speculative_tokens=0), []
    worker = engine.workers._worker

    def timed(call):
        def wrapper(*arguments):
            start_s, result = time.perf_counter(), call(*arguments)
            inside.append(time.perf_counter() - start_s)
            return result

        return wrapper

    worker._forward, worker._ops.sample = timed(worker._forward), timed(worker._ops.sample)
    shares: dict[str, list[float]] = defaultdict(list)
    body = {"max_tokens": 128, "temperature": 0, "ignore_eos": True, "stream": True}
    with serving("--num-speculative-tokens", "0") as (port, _):
        for _ in range(10 * args.rounds):
            inside.clear()
            seconds = {"Python and scheduling": run(engine, ask(prompt := noise(16), 128))[1][-1]}
            for name, is_lazy in (("with HTTP", True), ("with a client on the same cores too", False)):
                start_s = time.perf_counter()
                post(port, "completions", body | {"prompt": prompt, "cache_salt": name}, is_lazy=is_lazy)
                seconds[name] = time.perf_counter() - start_s
            for name, total_s in seconds.items():
                shares[name].append(1 - sum(inside) / total_s)
    for name, values in shares.items():
        low, middle, high = quantiles(values)
        print(f"{name}: {middle:.1%} (quartiles {low:.1%} and {high:.1%})")


def sampling() -> None:
    engine, ways = start(num_speculative_tokens=0), ({}, {"temperature": 0.8, "top_p": 0.95})
    prompt = Tokenizer(args.model).encode(args.text.read_text()[:400])[:16]
    pairs = [[run(engine, ask(prompt, 64, **way))[1][-1] for way in ways] for _ in range(10 * args.rounds)]
    print(f"temperature with top-p takes {median(b / a - 1 for a, b in pairs):+.1%} of greedy decoding's time")


def stall() -> None:
    engine, stream = start(), ask(noise(16), 4000, temperature=1.0)
    engine.receive(stream)
    engine.step()
    engine.receive(prompt := ask(noise(2000), 1))
    times, sizes, is_answered = [time.perf_counter()], [], False
    while not is_answered:
        update = engine.step()
        times.append(time.perf_counter())
        sizes.append(update.num_step_tokens)
        is_answered = any(output.id == prompt.id for output in update.outputs)
        assert any(output.id == stream.id for output in update.outputs)
    engine.receive(Abort(stream.id))
    longest = max(b - a for a, b in pairwise(times))
    print(f"a 2,000-token prompt took {times[-1] - times[0]:.2f} s; a stream waited at most {longest * 1e3:.0f} ms")
    print(f"the largest step had {max(sizes)} tokens")


def streams() -> None:
    """Prompts of 16 tokens and answers of 32, with the prompts' time counted. Sampled, so drafts are rare."""
    engine, counts = start(), (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
    rates: dict[int, list[float]] = {count: [] for count in counts}
    for count in counts * args.rounds:
        _, times = run(engine, *(ask(noise(16), 32, temperature=1.0) for _ in range(count)))
        rates[count].append(len(times) / times[-1])
    print("tokens/s by streams:", ", ".join(f"{count}: {median(values):.0f}" for count, values in rates.items()))


def kv8() -> None:
    """Both caches score the same windows of the text."""
    ids = Tokenizer(args.model).encode(args.text.read_text()[:200_000])
    windows = [ids[first : first + 1024] for first in range(0, 1024 * args.rounds, 1024)]
    scores = []
    for dtype in ("auto", "int8"):
        engine = start(ComputeConfig(kv_cache_dtype=dtype, activations=args.activations))
        runs = (run(engine, ask(window, 0, logprobs=1, score_prompt=True)) for window in windows)
        scores.append([score for outputs, _ in runs for score in outputs[0].prompt_scores])
        print(f"{dtype}: perplexity {math.exp(-fmean(score.logprob for score in scores[-1])):.3f}")
    pairs = list(zip(*scores, strict=True))
    gap = fmean(abs(a.logprob - b.logprob) for a, b in pairs)
    same = fmean(a.alternatives[0][0] == b.alternatives[0][0] for a, b in pairs)
    print(f"over {len(pairs)} tokens, log-probabilities differ by {gap:.4f} and the best token agrees in {same:.1%}")


def launch() -> None:
    """From starting `nybble serve` to its first answer. Peaks are read from /proc, so it needs Linux."""
    for _ in range(args.rounds):
        start_s = time.perf_counter()
        subprocess.run([sys.executable, "-c", "import torch, os; os._exit(0)"], check=True)
        torch_s = time.perf_counter() - start_s
        start_s = time.perf_counter()
        with serving() as (_, server):
            answer_s = time.perf_counter() - start_s
            family = [memory_mb(process.pid) for process in (server, *server.children(recursive=True))]
        steady, peak = map(sum, zip(*family, strict=True))
        print(
            f"first answer after {answer_s:.2f} s, import torch {torch_s:.2f} s ({answer_s / torch_s:.2f}x); "
            f"{steady:.0f} MB resident, the processes' peaks add up to {peak:.0f} MB ({peak / steady:.2f}x)"
        )


@contextlib.contextmanager
def serving(*flags: str) -> Iterator[tuple[int, psutil.Process]]:
    """A server that has given its first answer."""
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    command = [sys.executable, "-m", "nybble", "serve", args.model, *flags]
    with subprocess.Popen([*command, "--port", str(port)], stderr=subprocess.DEVNULL) as server:
        try:
            while True:
                assert server.poll() is None, "The server ended. Run it by itself to see why."
                with contextlib.suppress(OSError):
                    post(port, "chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1})
                    break
                time.sleep(0.05)
            yield port, psutil.Process(server.pid)
        finally:
            server.terminate()


def post(port: int, route: str, body: dict[str, object], *, is_lazy: bool = False) -> None:
    """A lazy client sleeps until the answer is whole, so it takes no more of these cores than a remote one would."""
    with contextlib.closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", f"/v1/{route}", json.dumps(body), {"Connection": "close"})
        if is_lazy:
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1 << 20)
        response = connection.getresponse()
        if not response.read() or response.status != 200:
            raise OSError(f"The server answered {response.status}.")


def memory_mb(pid: int) -> tuple[float, ...]:
    words = Path(f"/proc/{pid}/status").read_text().split()
    return tuple(int(words[words.index(name) + 1]) * 1024 / 1e6 for name in ("VmRSS:", "VmHWM:"))


if __name__ == "__main__":
    figures = {f.__name__: f for f in (prefix, speculation, steps, overhead, sampling, stall, streams, kv8, launch)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a folder with a chat model")
    parser.add_argument("figures", nargs="*", help=f"of {', '.join(figures)}; default: all")
    parser.add_argument("--text", type=Path, required=True, help="prose to copy and to score")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--activations", choices=["auto", "float"], default="auto", help="for kv8")
    args, rng = parser.parse_intermixed_args(), random.Random(0)
    if unknown := set(args.figures) - set(figures):
        parser.error(f"no such figure: {', '.join(unknown)}")
    for figure in args.figures or figures:
        figures[figure]()
