"""`nybble quantize` and `nybble eval`."""

import json
import shlex
from typing import Annotated, Any

from typer import Option

from nybble import checkpoints, quantizing
from nybble.cli.flags import JsonOption, ModelArgument, OutputOption, with_flags
from nybble.cli.summary import print_summary
from nybble_quantize.job.recipe import TEXT_FORMS
from nybble_quantize.quality.summary_lines import quality_lines


@with_flags(*quantizing.QUANTIZE_SETTINGS)
def quantize(model: ModelArgument, output: OutputOption, **settings: Any) -> None:
    """Turn a model into a packed low-bit checkpoint. After an interruption, the same command resumes."""
    quantizing.quantize(model, output, **settings)
    summary = checkpoints.inspect(output)
    print_summary(summary)
    serve_flags = summary["recipe"]["serve_flags"] or ""
    print(f"\nEvery layer's figures are in {output / 'report.html'}")
    print(f"Serve it with: nybble serve {shlex.quote(str(output))} {serve_flags}".rstrip())


@with_flags(*quantizing.EVALUATE_SETTINGS)
def evaluate(
    model: ModelArgument,
    text: Annotated[str | None, Option(help=f"{TEXT_FORMS} Default: the built-in held-out text.")] = None,
    as_json: JsonOption = False,
    **settings: Any,
) -> None:
    """Measure what a checkpoint has lost against its original."""
    figures = quantizing.evaluate(model, text, **settings)
    if as_json:
        print(json.dumps(figures))
        return
    for label, line in quality_lines(figures):
        print(f"{label:10}{line}")
