"""Measures the engine on a real checkpoint. It needs nybble installed.

python benchmarks/engine.py smol-4bit --text FILE [FIGURE ...]
"""

import math
import random
import subprocess
import sys
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median, quantiles
from time import perf_counter
from typing import Any, NamedTuple

from local_server import serving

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
TOKEN_IDS = range(300, 30_000)  # ordinary ones in the usual vocabularies

rng = random.Random(0)


class Run(NamedTuple):
    """What the engine gave for some requests."""

    outputs: list[Output]
    times_s: list[float]  # after which each output came

    @property
    def seconds(self) -> float:
        return self.times_s[-1]

    @property
    def token_ids(self) -> list[int | None]:
        return [output.token_id for output in self.outputs]

    @property
    def decoding_rate(self) -> float:
        """Tokens a second, from the first on."""
        return (len(self.times_s) - 1) / (self.times_s[-1] - self.times_s[0])


def new_engine(args: Namespace, **settings: Any) -> Engine:
    """An engine in this process, with those fields of `EngineConfig`."""
    # Importing torch is slow, and `launch` and `--help` do without it.
    from nybble_server.worker.startup.loader import start_engine

    engine, _ = start_engine(args.model, EngineConfig(**settings))
    return engine


def new_request(prompt: list[int], max_tokens: int, *, temperature: float = 0, **options: Any) -> Request:
    """A request that shares no cached prefix with any other."""
    params = SamplingParams(max_tokens=max_tokens, temperature=temperature, **options)
    request_id = rng.getrandbits(62)
    return Request(id=request_id, prompt=prompt, params=params, cache_salt=str(request_id))


def random_tokens(length: int) -> list[int]:
    """A prompt without repeats, from which speculation cannot profit."""
    return rng.choices(TOKEN_IDS, k=length)


def run(engine: Engine, *requests: Request) -> Run:
    """Answer the requests. Updates are serialized, as they are for the HTTP process."""
    result = Run([], [])
    start_s = perf_counter()
    for request in requests:
        engine.receive(request)
    while not engine.scheduler.is_idle:
        update = engine.step()
        frame(update)
        elapsed_s = perf_counter() - start_s
        for output in update.outputs:
            result.outputs.append(output)
            result.times_s.append(elapsed_s)
    return result


def prefix(args: Namespace) -> None:
    """The time to the first token of a long prompt, new and then from the prefix cache."""
    engine = new_engine(args)
    for _ in range(args.rounds):
        request = new_request(random_tokens(2000), 1)
        cold_s = run(engine, request).seconds
        warm_s = run(engine, request).seconds
        print(f"first token of 2,000: {cold_s * 1e3:.0f} ms, repeated {warm_s * 1e3:.1f} ms, {cold_s / warm_s:.0f}x")


def speculation_tasks(tokenizer: Tokenizer, text: str) -> dict[str, tuple[str, dict[str, float]]]:
    """Prompts whose answers repeat more or less of them, each with its sampling parameters."""
    passage = tokenizer.encode(text[:4000])[:200]
    prose = b"".join(tokenizer.token_bytes(token_id) for token_id in passage).decode(errors="ignore")
    first_words = " ".join(prose.split(" ")[:12])

    def chat(content: str) -> str:
        return tokenizer.render_chat([{"role": "user", "content": content}], add_generation_prompt=True)

    # A model of 135M parameters soon strays from such a task in a chat, and keeps to it as a document to continue.
    opening = "def moving_average(data, window):"
    story = chat("Write a story about a lighthouse keeper.")
    copy = f"Original:\n{prose}\n\nExact copy:\n{first_words}"
    return {
        "edit, in chat": (chat(f"```python\n{CODE}```\nRename `values` to `data`.") + f"```python\n{opening}", {}),
        "edit code": (f"{CODE}\n# The same function, with `values` renamed to `data`:\n{opening}", {}),
        "copy prose": (copy, {}),
        "free, greedy": (story, {}),
        "free, sampled": (story, {"temperature": 1.0}),
        "no repeats": (copy, {"repetition_penalty": 5.0}),
    }


def speculation(args: Namespace) -> None:
    """The decoding rate with and without draft tokens. Each pair of runs must give the same tokens."""
    tokenizer = Tokenizer(args.model)
    plain_engine = new_engine(args, num_speculative_tokens=0)
    drafting_engine = new_engine(args)
    for name, (text, options) in speculation_tasks(tokenizer, args.text.read_text()).items():
        prompt = tokenizer.encode(text, add_special_tokens=False)
        before = drafting_engine.scheduler.load
        rates, speedups = [], []
        for _ in range(args.rounds):
            request = new_request(prompt, 96, stop_token_ids=[tokenizer.eos_token_id], **options)
            plain = run(plain_engine, request)
            drafting = run(drafting_engine, request)
            assert plain.token_ids == drafting.token_ids
            rates.append(plain.decoding_rate)
            speedups.append(drafting.decoding_rate / plain.decoding_rate)
        after = drafting_engine.scheduler.load
        num_accepted = (after.num_accepted_tokens - before.num_accepted_tokens) // args.rounds
        num_drafted = (after.num_draft_tokens - before.num_draft_tokens) // args.rounds
        print(
            f"{name:14} {median(rates):.0f} tokens/s plain, {median(speedups):.2f}x with drafts; "
            f"{num_accepted} of {num_drafted} draft tokens accepted in {len(plain.outputs)} tokens"
        )


def steps(args: Namespace) -> None:
    """What a draft token costs: the time of one sequence's step, by its number of tokens."""
    num_prompt_tokens = 256
    counts = (1, 2, 3, 4, 6, 8, 16)
    workers = new_engine(args).workers
    num_blocks = math.ceil((num_prompt_tokens + max(counts)) / workers.limits.block_size)

    def time_step(start: int, num_tokens: int, num_draft: int) -> float:
        work = Work(
            request_id=0,
            token_ids=random_tokens(num_tokens),
            start=start,
            num_logits=num_draft + 1,
            num_draft=num_draft,
            next_token_id=None,
            block_tables=[list(range(num_blocks)) for _ in workers.limits.pools],
            params=SamplingParams(temperature=0),
            num_prompt_tokens=num_prompt_tokens,
        )
        start_s = perf_counter()
        workers.submit([work]).result()
        return perf_counter() - start_s

    time_step(0, num_prompt_tokens, num_draft=0)
    seconds = defaultdict(list)
    for _ in range(3 * args.rounds):
        for count in counts:
            seconds[count].append(time_step(num_prompt_tokens, count, num_draft=count - 1))
    print("ms by tokens:", ", ".join(f"{count}: {median(values) * 1e3:.1f}" for count, values in seconds.items()))


def timed(call: Callable[..., Any], times_s: list[float]) -> Callable[..., Any]:
    """`call`, which now also appends its duration to `times_s`."""

    def wrapper(*arguments: Any) -> Any:
        start_s = perf_counter()
        result = call(*arguments)
        times_s.append(perf_counter() - start_s)
        return result

    return wrapper


def overhead(args: Namespace) -> None:
    """One stream's time outside the model and the native sampler: over HTTP, and from an engine here, in turns."""
    engine = new_engine(args, num_speculative_tokens=0)
    native_s: list[float] = []
    runner = engine.workers._runner
    runner._forward = timed(runner._forward, native_s)
    runner._ops.sample = timed(runner._ops.sample, native_s)

    shares = defaultdict(list)
    body = {"max_tokens": 128, "temperature": 0, "ignore_eos": True, "stream": True}
    with serving(args.model, "--num-speculative-tokens", "0") as server:
        for _ in range(10 * args.rounds):
            native_s.clear()
            prompt = random_tokens(16)
            seconds = {"Python and scheduling": run(engine, new_request(prompt, 128)).seconds}
            for name, is_lazy in (("with HTTP", True), ("with a client on the same cores too", False)):
                start_s = perf_counter()
                server.post("completions", body | {"prompt": prompt, "cache_salt": name}, is_lazy=is_lazy)
                seconds[name] = perf_counter() - start_s
            for name, total_s in seconds.items():
                shares[name].append(1 - sum(native_s) / total_s)
    for name, values in shares.items():
        low, middle, high = quantiles(values)
        print(f"{name}: {middle:.1%} (quartiles {low:.1%} and {high:.1%})")


def sampling(args: Namespace) -> None:
    """What temperature and top-p add to the time of greedy decoding."""
    engine = new_engine(args, num_speculative_tokens=0)
    prompt = Tokenizer(args.model).encode(args.text.read_text()[:400])[:16]
    extras = []
    for _ in range(10 * args.rounds):
        greedy = run(engine, new_request(prompt, 64))
        sampled = run(engine, new_request(prompt, 64, temperature=0.8, top_p=0.95))
        extras.append(sampled.seconds / greedy.seconds - 1)
    print(f"temperature with top-p takes {median(extras):+.1%} of greedy decoding's time")


def stall(args: Namespace) -> None:
    """A stream's longest wait for a token while a long prompt is computed."""
    engine = new_engine(args)
    stream = new_request(random_tokens(16), 4000, temperature=1.0)
    engine.receive(stream)
    engine.step()

    long_prompt = new_request(random_tokens(2000), 1)
    engine.receive(long_prompt)
    times_s = [perf_counter()]
    step_sizes = []
    answered: set[int] = set()
    while long_prompt.id not in answered:
        update = engine.step()
        times_s.append(perf_counter())
        step_sizes.append(update.num_step_tokens)
        answered = {output.id for output in update.outputs}
        assert stream.id in answered
    engine.receive(Abort(stream.id))

    total_s = times_s[-1] - times_s[0]
    longest_s = max(later - earlier for earlier, later in pairwise(times_s))
    print(f"a 2,000-token prompt took {total_s:.2f} s; a stream waited at most {longest_s * 1e3:.0f} ms")
    print(f"the largest step had {max(step_sizes)} tokens")


def streams(args: Namespace) -> None:
    """Throughput by streams, for prompts of 16 tokens and answers of 32. They are sampled, so drafts are rare."""
    engine = new_engine(args)
    rates = defaultdict(list)
    for _ in range(args.rounds):
        for count in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64):
            requests = [new_request(random_tokens(16), 32, temperature=1.0) for _ in range(count)]
            result = run(engine, *requests)
            rates[count].append(len(result.outputs) / result.seconds)
    print("tokens/s by streams:", ", ".join(f"{count}: {median(values):.0f}" for count, values in rates.items()))


def kv8(args: Namespace) -> None:
    """What the 8-bit KV cache changes in the scores of the text."""
    token_ids = Tokenizer(args.model).encode(args.text.read_text()[:200_000])
    windows = [token_ids[first : first + 1024] for first in range(0, 1024 * args.rounds, 1024)]
    scores = defaultdict(list)
    for dtype in ("auto", "int8"):
        engine = new_engine(args, compute=ComputeConfig(kv_cache_dtype=dtype, activations=args.activations))
        for window in windows:
            result = run(engine, new_request(window, 0, prompt_logprobs=1))
            scores[dtype] += result.outputs[0].prompt_scores
        perplexity = math.exp(-fmean(score.logprob for score in scores[dtype]))
        print(f"{dtype}: perplexity {perplexity:.3f}")
    pairs = list(zip(scores["auto"], scores["int8"], strict=True))
    gap = fmean(abs(a.logprob - b.logprob) for a, b in pairs)
    same = fmean(a.alternatives[0][0] == b.alternatives[0][0] for a, b in pairs)
    print(f"over {len(pairs)} tokens, log-probabilities differ by {gap:.4f} and the best token agrees in {same:.1%}")


def launch(args: Namespace) -> None:
    """The time from `nybble serve` to its first answer, and its peak memory. It needs Linux."""
    for _ in range(args.rounds):
        start_s = perf_counter()
        subprocess.run([sys.executable, "-c", "import torch, os; os._exit(0)"], check=True)
        torch_s = perf_counter() - start_s
        start_s = perf_counter()
        with serving(args.model) as server:
            answer_s = perf_counter() - start_s
            steady_mb = server.memory_mb("VmRSS")
            peak_mb = server.memory_mb("VmHWM")
        print(
            f"first answer after {answer_s:.2f} s, import torch {torch_s:.2f} s ({answer_s / torch_s:.2f}x); "
            f"{steady_mb:.0f} MB resident, the processes' peaks add up to {peak_mb:.0f} MB ({peak_mb / steady_mb:.2f}x)"
        )


FIGURES = {f.__name__: f for f in (prefix, speculation, steps, overhead, sampling, stall, streams, kv8, launch)}


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a folder with a chat model")
    parser.add_argument("figures", nargs="*", help=f"of {', '.join(FIGURES)}; default: all")
    parser.add_argument("--text", type=Path, required=True, help="prose to copy and to score")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--activations", choices=["auto", "float"], default="auto", help="for kv8")
    args = parser.parse_intermixed_args()
    unknown = [name for name in args.figures if name not in FIGURES]
    if unknown:
        parser.error(f"no such figure: {', '.join(unknown)}")
    for name in args.figures or FIGURES:
        FIGURES[name](args)


if __name__ == "__main__":
    main()
