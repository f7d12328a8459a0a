"""`nybble inspect`."""

import json
from typing import Any

from nybble import inspecting
from nybble.cli.flags import JsonOption, ModelArgument, with_flags
from nybble.cli.summary import print_summary


@with_flags(*inspecting.INSPECT_SETTINGS)
def inspect(model: ModelArgument, as_json: JsonOption = False, **settings: Any) -> None:
    """Show a checkpoint's format, size, recorded quality and memory needs. MODEL may be a config.json."""
    summary = inspecting.inspect(model, **settings)
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        print_summary(summary)
