"""`nybble quantize`."""

import os
import shlex
from typing import Annotated, Any

from typer import Option

from nybble import inspecting, quantizing
from nybble.cli.flags import ModelArgument, OutputOption, with_flags
from nybble.cli.summary import print_summary

TokenizerOption = Annotated[
    str | None, Option("--tokenizer", help="A folder or a Hub id whose tokenizer replaces the model's own.")
]


@with_flags(*quantizing.QUANTIZE_SETTINGS)
def quantize(model: ModelArgument, output: OutputOption, *, tokenizer: TokenizerOption = None, **settings: Any) -> None:
    """Turn a model into a packed low-bit checkpoint. After an interruption, the same command resumes."""
    # Calibration makes large tensors all the time, and in small pages they take longer to map than to fill.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    quantizing.quantize(model, output, tokenizer=tokenizer, **settings)
    summary = inspecting.inspect(output)
    print_summary(summary)
    serve_flags = summary["recipe"]["serve_flags"] or ""
    if summary["format"] == "gguf":
        print(f"\nRun it with: llama-server --model {shlex.quote(str(output))}")
        return
    print(f"\nEvery layer's figures are in {output / 'report.html'}")
    if settings["target"] == "gguf":
        print(f"Write the file with: nybble export {shlex.quote(str(output))} --format gguf -o model.gguf")
    print(f"Serve it with: nybble serve {shlex.quote(str(output))} {serve_flags}".rstrip())
