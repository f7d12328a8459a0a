"""`nybble eval`."""

import json
from typing import Annotated, Any

from typer import Option

from nybble import evaluating
from nybble.cli.flags import JsonOption, ModelArgument, with_flags
from nybble_quantize.job.recipe import TEXT_FORMS
from nybble_quantize.quality.summary_lines import quality_lines


@with_flags(*evaluating.EVALUATE_SETTINGS)
def evaluate(
    model: ModelArgument,
    text: Annotated[str | None, Option(help=f"{TEXT_FORMS} Default: the built-in held-out text.")] = None,
    as_json: JsonOption = False,
    **settings: Any,
) -> None:
    """Measure what a checkpoint has lost against its original."""
    figures = evaluating.evaluate(model, text, **settings)
    if as_json:
        print(json.dumps(figures))
        return
    for label, line in quality_lines(figures):
        print(f"{label:10}{line}")
