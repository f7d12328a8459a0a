"""`nybble bench`."""

import json
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from nybble.bench.settings import BenchConfig, api_root
from nybble.cli.flags import with_flags
from nybble_model.errors import NybbleError
from nybble_model.settings import build_config, settings_of
from nybble_model.textfiles import read_text

_INTERRUPTED = 130  # the shell's status for Ctrl-C


@with_flags(*settings_of(BenchConfig))
def bench(
    *,
    api_key_file: Annotated[
        Path | None, Option(metavar="FILE", help="A file that holds the key, which keeps it out of ps.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, and the table on standard error.")] = False,
    **settings: Any,
) -> None:
    """Load-test any OpenAI-compatible server. The status is 1 if a request fails or a goal is missed."""
    if api_key_file is not None:
        settings["api_key"] = _read_key(api_key_file, settings["api_key"])
    config = build_config(BenchConfig, settings | {"url": api_root(settings["url"])})
    import asyncio  # these are imported here so that the other commands start sooner

    from nybble.bench import table
    from nybble.bench.results import Stage
    from nybble.bench.run import LoadTest

    test = LoadTest(config)
    report = test.report
    show = partial(print, file=sys.stderr if as_json else sys.stdout, flush=True)

    def show_stage(stage: Stage) -> None:
        if len(report.stages) == 1:
            show(table.heading(report))
        show(table.row(stage, has_goals=bool(report.goals)))

    try:
        asyncio.run(test.run(on_stage=show_stage))
        status = 0 if report.passed else 1
    except KeyboardInterrupt:
        show("\nInterrupted. The stage that was running is left out.")
        status = _INTERRUPTED
    show("", *table.notes(report), sep="\n")
    if as_json:
        print(json.dumps(asdict(report), indent=2))
    if config.plot and report.stages:
        from nybble.bench.plot import save_plot

        save_plot(report, config.plot)
    raise Exit(status)


def _read_key(path: Path, other_key: str | None) -> str:
    if other_key is not None:
        raise NybbleError("--api-key and --api-key-file both give a key.", "Keep one of them.")
    key = read_text(path).strip()
    if not key:
        raise NybbleError(f"{path} is empty.", "Put the key in it, or leave out --api-key-file.")
    return key
