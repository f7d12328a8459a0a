"""`nybble bench`."""

import json
import os
import random
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from nybble.bench.prompts import file_prompts, random_prompts
from nybble.bench.settings import MAX_REQUESTS, MAX_WORDS, Endpoint, Goal, Load, Target, api_root, check_url
from nybble_model.errors import NybbleError


def bench(
    url: Annotated[str, Option(help="The server, such as http://localhost:8000.")],
    model: Annotated[str | None, Option(help="Default: the first that the server lists.")] = None,
    api_key: Annotated[str | None, Option(envvar="NYBBLE_API_KEY", help="Or set NYBBLE_API_KEY.")] = None,
    endpoint: Annotated[Endpoint, Option(help="The route to stream from.")] = "chat",
    concurrency: Annotated[
        str | None, Option(metavar="N,...", help="Clients that each wait for an answer; a stage each. Default: 1.")
    ] = None,
    rate: Annotated[str | None, Option(metavar="R,...", help="Poisson arrivals a second; a stage each.")] = None,
    goal: Annotated[list[str] | None, Option(help="A latency to meet, as ttft:p95=500ms. Repeatable.")] = None,
    sweep: Annotated[bool, Option("--sweep", help="Find the highest rate that meets the goals, from --rate.")] = False,
    duration: Annotated[float | None, Option(help="Seconds for which a stage sends. Default: 30.")] = None,
    requests: Annotated[int | None, Option(min=1, max=MAX_REQUESTS, help="In place of --duration.")] = None,
    input_len: Annotated[
        int | None, Option(min=1, max=MAX_WORDS, help="Random words, of about a token each. Default: 128.")
    ] = None,
    output_len: Annotated[int, Option(min=1, help="Tokens in each answer.")] = 64,
    prefix_len: Annotated[int | None, Option(min=0, max=MAX_WORDS, help="Shared words before those.")] = None,
    num_prefixes: Annotated[int | None, Option(min=1, help="How many such prefixes there are. Default: 1.")] = None,
    prompts: Annotated[
        str | None, Option(metavar="FILE", help="In place of random words: lines of text, JSON lines, CSV or Parquet.")
    ] = None,
    seed: Annotated[int | None, Option(help="Default: a new one, so that a rerun misses the prefix cache.")] = None,
    extra_body: Annotated[str, Option(metavar="JSON", help="Fields for every request; null removes one.")] = "{}",
    timeout: Annotated[float, Option(help="Seconds after which a request has failed.")] = 300,
    metrics_url: Annotated[str | None, Option(help="Where to read memory. Default: /metrics beside /v1.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, and the table on standard error.")] = False,
    plot: Annotated[Path | None, Option(metavar="FILE.svg", help="Draw the stages.")] = None,
) -> None:
    """Load-test any OpenAI-compatible server. The status is 1 if a request fails or a goal is missed."""
    target = Target(
        url=api_root(url),
        endpoint=endpoint,
        model=model,
        api_key=api_key and api_key.strip(),
        metrics_url=metrics_url and check_url("--metrics-url", metrics_url),
        timeout_s=timeout,
        extra_body=_parse_object(extra_body),
    )
    goals = [Goal.parse(text) for text in goal or ()]
    loads = _loads(concurrency, rate, duration, requests, sweep=sweep)
    if sweep and not goals:
        raise NybbleError("--sweep needs a goal.", "Add one, such as --goal ttft:p95=500ms.")
    if prompts is not None and (input_len, prefix_len, num_prefixes) != (None, None, None):
        raise NybbleError("--input-len and the prefix flags shape random prompts.", "Drop them, or drop --prompts.")
    if num_prefixes and not prefix_len:
        raise NybbleError("--num-prefixes needs their length.", "Add --prefix-len.")
    if plot and (plot.suffix.lower() != ".svg" or plot.is_dir() or not os.access(plot.parent, os.W_OK)):
        raise NybbleError(f"Cannot write the plot to {plot}.", "Name an .svg file in a folder that you can write to.")
    seed = random.randrange(2**32) if seed is None else seed
    settings: dict[str, Any] = {"endpoint": endpoint, "output_len": output_len, "seed": seed, "sweep": sweep}
    if prompts is None:
        shape = {"input_len": input_len or 128, "prefix_len": prefix_len or 0, "num_prefixes": num_prefixes or 1}
        supply = random_prompts(random.Random(f"prompts {seed}"), *shape.values())
        settings |= shape
    else:
        supply = file_prompts(prompts, endpoint)
        settings["prompts"] = prompts

    import asyncio

    from nybble.bench import table
    from nybble.bench.plot import draw
    from nybble.bench.results import Report, Stage
    from nybble.bench.run import run

    show = partial(print, file=sys.stderr if as_json else sys.stdout, flush=True)
    report = Report(url=target.url, settings=settings | {"extra_body": target.extra_body}, goals=goals)

    def show_stage(stage: Stage) -> None:
        if len(report.stages) == 1:
            show(table.heading(report))
        show(table.row(stage, bool(goals)))

    rng = random.Random(seed)
    try:
        asyncio.run(
            run(report, target, supply, loads, max_tokens=output_len, sweep=sweep, rng=rng, on_stage=show_stage)
        )
        is_met = not any(stage.failed or stage.missed for stage in report.stages)
        status = int(report.highest_rate is None if sweep else not is_met)
    except KeyboardInterrupt:
        show("\nInterrupted. The stage that was running is left out.")
        status = 130
    show("", *table.notes(report), sep="\n")
    if as_json:
        print(json.dumps(asdict(report), indent=2))
    if plot and report.stages:
        try:
            plot.write_text(draw(report), encoding="utf-8")
        except OSError as error:
            raise NybbleError(f"Cannot write {plot}: {error.strerror}.", "Choose another --plot.") from None
    raise Exit(status)


def _loads(
    concurrency: str | None, rate: str | None, duration_s: float | None, num_requests: int | None, *, sweep: bool
) -> list[Load]:
    if concurrency is not None and (rate is not None or sweep):
        raise NybbleError("--concurrency cannot go with --rate or --sweep.", "Choose clients or arrivals.")
    if duration_s is not None and num_requests is not None:
        raise NybbleError("--duration and --requests both end a stage.", "Give one of them.")
    is_open = rate is not None or sweep
    text = next(text for text in (concurrency, rate, "1") if text is not None)
    try:
        levels = [float(level) for level in text.split(",")]
    except ValueError:
        flag = "--rate" if is_open else "--concurrency"
        raise NybbleError(f"{flag} cannot be {text!r}.", "Use a number, or several as 1,4,16.") from None
    if sweep and len(levels) > 1:
        raise NybbleError("--sweep starts from one --rate.", "Give one, or leave out --sweep.")
    duration_s = 30 if duration_s is None else duration_s
    return [
        Load(kind="rate" if is_open else "concurrency", level=level, duration_s=duration_s, num_requests=num_requests)
        for level in levels
    ]


def _parse_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(fields := json.loads(text), dict):
            return fields
    except (ValueError, RecursionError):
        pass
    raise NybbleError("--extra-body is not a JSON object.", """Write it as '{"temperature": 0}'.""")
