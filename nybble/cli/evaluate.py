"""`nybble eval`."""

import json
from typing import Annotated, Any

from typer import Option

from nybble import evaluating
from nybble.cli.flags import JsonOption, ModelArgument, with_flags
from nybble_model.settings import check_not_blank
from nybble_quantize.job.recipe import TEXT_FORMS
from nybble_quantize.quality.summary_lines import quality_lines

TextOption = Annotated[str | None, Option(help=f"To score on. {TEXT_FORMS} Default: the built-in held-out text.")]
TokenizerOption = Annotated[str | None, Option(help="A folder or a Hub id. Default: the original's own.")]


@with_flags(*evaluating.EVALUATE_SETTINGS)
def evaluate(
    model: ModelArgument,
    text: TextOption = None,
    against: Annotated[str | None, Option(help="The original. Default: the source that nybble recorded.")] = None,
    tokenizer: TokenizerOption = None,
    as_json: JsonOption = False,
    **settings: Any,
) -> None:
    """Measure what a checkpoint has lost against its original."""
    for flag, value in {"--text": text, "--against": against, "--tokenizer": tokenizer}.items():
        check_not_blank(flag, value)
    figures = evaluating.evaluate(model, text, against=against, tokenizer=tokenizer, **settings)
    if as_json:
        print(json.dumps(figures))
        return
    for label, line in quality_lines(figures):
        print(f"{label:10}{line}")
