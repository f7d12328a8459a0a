"""Measures what a LoRA adapter on all linear layers costs the engine. It needs nybble installed.

python benchmarks/lora.py smol-rtn

The adapters are random, since speed does not depend on their values. A server without --enable-lora and one with it
take turns in one process, so that each figure is a ratio of times that were taken together. Two copies of a model
can differ by a few percent in speed, so an adapter is also compared with the base on its own copy.
"""

import json
import random
import tempfile
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from operator import truediv
from pathlib import Path
from statistics import median
from time import perf_counter

import torch
from safetensors.torch import save_file

from nybble_model.architecture.spec import ModelSpec
from nybble_model.checkpoint import Checkpoint
from nybble_server.config import EngineConfig, LoraConfig
from nybble_server.engine.core import Engine
from nybble_server.engine.messages import Abort, Request
from nybble_server.engine.sampling_params import SamplingParams
from nybble_server.worker.startup.loader import start_engine

_CONTEXT = 16  # a longer one would add time that is the same with and without an adapter

Case = tuple[Engine, list[str | None]]  # the adapters that its requests take in turn


def save_random_adapter(spec: ModelSpec, rank: int, folder: Path) -> Path:
    """Write an adapter as PEFT does, for every matrix beside which one can run."""
    tensors = {}
    for site in filter(lambda site: site.takes_adapters, spec.sites()):
        for module in site.modules:
            num_outputs, num_inputs = site.shape(module)
            tensors[f"base_model.model.{module}.lora_A.weight"] = torch.randn(rank, num_inputs) / num_inputs**0.5
            tensors[f"base_model.model.{module}.lora_B.weight"] = 0.01 * torch.randn(num_outputs, rank)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    return folder


def submit(case: Case, num_requests: int, length: int, max_tokens: int) -> int:
    """Add requests with consecutive ids, and return the first."""
    engine, adapters = case
    first_id = random.getrandbits(60)
    params = SamplingParams(max_tokens=max_tokens, temperature=0)
    for index in range(num_requests):
        prompt = random.choices(range(100, 300), k=length)
        engine.receive(
            Request(id=first_id + index, prompt=prompt, params=params, adapter=adapters[index % len(adapters)])
        )
    return first_id


def decoding_step_s(case: Case, num_streams: int, num_steps: int) -> float:
    """The median time of a step in which that many streams decode."""
    engine, _ = case
    first_id = submit(case, num_streams, _CONTEXT, num_steps + num_streams + 2)
    num_outputs = 0
    while num_outputs < num_streams:
        num_outputs = len(engine.step().outputs)
    times_s = []
    for _ in range(num_steps):
        start_s = perf_counter()
        engine.step()
        times_s.append(perf_counter() - start_s)
    engine.receive(Abort(first_id, num_streams))
    return median(times_s)


def prompt_s(case: Case, length: int) -> float:
    """The time to the first token."""
    engine, _ = case
    submit(case, 1, length, 1)
    start_s = perf_counter()
    while not engine.is_idle:
        engine.step()
    return perf_counter() - start_s


def report(title: str, num_tokens: int, times_s: dict[str, list[float]]) -> None:
    """Print each case's speed, and the median over the rounds of its gain over each of the first two cases."""
    print(f"{title:<30}{'tokens/s':>9}{'to plain':>10}{'to base':>9}")
    plain_s, base_s, *_ = times_s.values()
    for name, own_s in times_s.items():
        to_plain, to_base = (median(map(truediv, other_s, own_s)) - 1 for other_s in (plain_s, base_s))
        print(f"  {name:<28}{num_tokens / median(own_s):9.1f}{to_plain:+10.1%}{to_base:+9.1%}", flush=True)


def start_engines(args: Namespace) -> tuple[Engine, Engine]:
    """One without adapters, and one with two."""
    settings = {"num_speculative_tokens": 0, "enable_prefix_caching": False, "verify": False}
    settings |= {"max_num_seqs": max(args.streams), "max_model_len": max(args.prompt, 256) + args.steps}
    spec = Checkpoint(args.model).spec
    with tempfile.TemporaryDirectory() as scratch:
        modules = tuple(f"{name}={save_random_adapter(spec, args.rank, Path(scratch, name))}" for name in "ab")
        lora = LoraConfig(enable_lora=True, lora_modules=modules, max_loras=2, max_lora_rank=args.rank)
        adapted, _ = start_engine(args.model, EngineConfig(lora=lora, **settings))
    plain, _ = start_engine(args.model, EngineConfig(**settings))
    return plain, adapted


def main() -> None:
    """Time decoding and a prompt."""
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a checkpoint's folder")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--prompt", type=int, default=256, help="its tokens; 0 leaves it out")
    parser.add_argument("--steps", type=int, default=20, help="that are timed in each round")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    plain, adapted = start_engines(args)
    cases: dict[str, Case] = {
        "plain: no --enable-lora": (plain, [None]),
        "base: with --enable-lora": (adapted, [None]),
        "one adapter": (adapted, ["a"]),
    }
    for num_streams in args.streams:
        own = cases | ({"two adapters and the base": (adapted, ["a", "b", None])} if num_streams > 2 else {})
        times_s: dict[str, list[float]] = {name: [] for name in own}
        for _ in range(args.rounds):
            for name, case in own.items():
                times_s[name].append(decoding_step_s(case, num_streams, args.steps))
        report(f"Decoding, {num_streams} at once", num_streams, times_s)
    if args.prompt:
        rounds = [[prompt_s(case, args.prompt) for case in cases.values()] for _ in range(args.rounds)]
        report(
            f"A prompt of {args.prompt}",
            args.prompt,
            dict(zip(cases, map(list, zip(*rounds, strict=True)), strict=True)),
        )


if __name__ == "__main__":
    main()
