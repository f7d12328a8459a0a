"""`nybble inspect` and `nybble export`."""

import json
from typing import Any

from nybble import checkpoints
from nybble.cli.flags import JsonOption, ModelArgument, OutputOption, with_flags
from nybble.cli.summary import print_summary


@with_flags(*checkpoints.INSPECT_SETTINGS)
def inspect(model: ModelArgument, as_json: JsonOption = False, **settings: Any) -> None:
    """Show a checkpoint's format, size, recorded quality and memory needs. MODEL may be a config.json."""
    summary = checkpoints.inspect(model, **settings)
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        print_summary(summary)


@with_flags(*checkpoints.EXPORT_SETTINGS)
def export(model: ModelArgument, output: OutputOption, **settings: Any) -> None:
    """Write a checkpoint in a form that other tools open."""
    written = checkpoints.export(model, output, **settings)
    print(f"Wrote {written}")
