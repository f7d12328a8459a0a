"""`nybble export`."""

from typing import Any

from nybble import exporting
from nybble.cli.flags import ModelArgument, OutputOption, with_flags


@with_flags(*exporting.EXPORT_SETTINGS)
def export(model: ModelArgument, output: OutputOption, **settings: Any) -> None:
    """Write a checkpoint in a form that other tools open."""
    written = exporting.export(model, output, **settings)
    print(f"Wrote {written}")
