"""`nybble compare`."""

import json
from typing import Annotated, Any

from typer import Option

from nybble import comparing
from nybble.cli.evaluate import TextOption, TokenizerOption
from nybble.cli.flags import JsonOption, ModelArgument, with_flags
from nybble.comparison.plan import USUAL_BITS, USUAL_METHODS
from nybble.display.tables import printable
from nybble_model.settings import check_not_blank
from nybble_quantize.job.recipe import CALIBRATION_FORMS, METHODS

_METHODS_HELP = f"Some of {', '.join(METHODS)}. Default: {','.join(USUAL_METHODS)}."
_CHECKPOINT_HELP = "An existing checkpoint of the same model to add as a row, by any tool. Repeatable."
_OUTPUT_HELP = "The folder for the checkpoints, the table and the plot."


@with_flags(*comparing.COMPARE_SETTINGS)
def compare(
    model: ModelArgument,
    methods: Annotated[list[str] | None, Option("--methods", "--method", metavar="A,B", help=_METHODS_HELP)] = None,
    bits: Annotated[list[str] | None, Option(metavar="N,M", help=f"The widths. Default: {USUAL_BITS}.")] = None,
    checkpoints: Annotated[list[str] | None, Option("--checkpoint", metavar="MODEL", help=_CHECKPOINT_HELP)] = None,
    output: Annotated[str, Option("--output", "-o", metavar="PATH", help=_OUTPUT_HELP)] = comparing.USUAL_OUTPUT,
    calibration: Annotated[str | None, Option(help=CALIBRATION_FORMS)] = None,
    text: TextOption = None,
    tokenizer: TokenizerOption = None,
    as_json: JsonOption = False,
    **settings: Any,
) -> None:
    """Quantize a model with several methods and widths, and score them alike. The same command resumes."""
    texts = {"--output": output, "--calibration": calibration, "--text": text, "--tokenizer": tokenizer}
    for flag, value in texts.items():
        check_not_blank(flag, value)
    comparison = comparing.compare(
        model,
        output,
        methods=",".join(methods) if methods else None,
        bits=",".join(bits) if bits else None,
        checkpoints=checkpoints,
        calibration=calibration,
        text=text,
        tokenizer=tokenizer,
        **settings,
    )
    if as_json:
        print(json.dumps(comparison.to_dict()))
        return
    print(comparison)
    print(f"The table, the plot and the checkpoints are in {printable(output)}")
