"""`nybble quantize`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from nybble import checkpoints, quantizing
from nybble.cli import options
from nybble.cli.checkpoints import print_summary
from nybble_quantize.recipe import Method


def quantize(
    model: options.Model,
    output: options.Output,
    method: Annotated[Method, Option(help="auto is gptq. rtn needs no calibration, and loses more.")] = "auto",
    bits: Annotated[int, Option(help="2, 3, 4, 5, 6 or 8.")] = 4,
    group_size: Annotated[int | None, Option(help="Weights that share a scale. Default: by the model's width.")] = None,
    calibration: Annotated[Path | None, Option(help="Plain text or JSON lines. Default: a built-in corpus.")] = None,
    samples: Annotated[int | None, Option(help="Calibration windows. Default: 64.")] = None,
    seq_len: Annotated[int | None, Option(help="Tokens in a window. Default: 512.")] = None,
    device: options.Device = "auto",
    revision: options.Revision = None,
) -> None:
    """Turn a model into a packed low-bit checkpoint."""
    quantizing.quantize(
        model,
        output,
        method=method,
        bits=bits,
        group_size=group_size,
        calibration=calibration,
        samples=samples,
        seq_len=seq_len,
        device=device,
        revision=revision,
    )
    print_summary(checkpoints.inspect(output))
    print(f"\nServe it with: nybble serve {shlex.quote(str(output))}")
