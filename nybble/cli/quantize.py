"""`nybble quantize` and `nybble eval`."""

import json
import shlex
from typing import Annotated

from typer import Option

from nybble import checkpoints, quantizing
from nybble.cli import options
from nybble.cli.summary import print_summary
from nybble_quantize.job.recipe import Allocation, Method, Target
from nybble_quantize.quality.summary_lines import quality_lines

_FORMS = "Text, JSON lines, JSON, CSV, Parquet, or dataset:NAME[:CONFIG[:SPLIT]]."


def quantize(
    model: options.Model,
    output: options.Output,
    method: Annotated[Method, Option(help="auto loses least. rtn, hqq and higgs read no text.")] = "auto",
    bits: Annotated[float | None, Option(help="The size, from 2 to 8, such as 3.5. Default: 4.")] = None,
    fit: Annotated[str | None, Option(help="In place of --bits: the memory to serve in, as 24GB or 4x24GB.")] = None,
    max_model_len: Annotated[int | None, Option(help="For --fit: the context. Default: the model's own.")] = None,
    max_num_seqs: Annotated[int | None, Option(help="For --fit: full contexts held at once. Default: 1.")] = None,
    group_size: Annotated[
        int | None, Option(help="Weights that share a scale. With whole --bits, all layers get that width.")
    ] = None,
    allocation: Annotated[Allocation, Option(help="How widths are shared out among the layers.")] = "auto",
    override: Annotated[
        list[str] | None, Option(help="Fix a layer, as lm_head=8, 'layers.0.*=6:64' or down_proj=dense. Repeatable.")
    ] = None,
    target: Annotated[Target, Option(help="Keep to what `nybble export` can write in that format.")] = "nybble",
    calibration: Annotated[str | None, Option(help=f"{_FORMS} Default: a built-in corpus.")] = None,
    samples: Annotated[int | None, Option(help="Calibration windows. Default: 64. With 0, auto reads no text.")] = None,
    seq_len: Annotated[int | None, Option(help="Tokens in a window. Default: 512.")] = None,
    device: options.Device = "auto",
    revision: options.Revision = None,
) -> None:
    """Turn a model into a packed low-bit checkpoint. After an interruption, the same command resumes."""
    quantizing.quantize(
        model,
        output,
        method=method,
        bits=bits,
        fit=fit,
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
        group_size=group_size,
        allocation=allocation,
        overrides=override or (),
        target=target,
        calibration=calibration,
        samples=samples,
        seq_len=seq_len,
        device=device,
        revision=revision,
    )
    summary = checkpoints.inspect(output)
    print_summary(summary)
    print(f"\nEvery layer's figures are in {output / 'report.html'}")
    print(f"Serve it with: nybble serve {shlex.quote(str(output))} {summary['recipe']['serve_flags'] or ''}".rstrip())


def evaluate(
    model: options.Model,
    text: Annotated[str | None, Option(help=f"{_FORMS} Default: the built-in held-out text.")] = None,
    against: Annotated[str | None, Option(help="The original. Default: a nybble checkpoint's source.")] = None,
    windows: Annotated[int, Option(help="How many to score, from the start of the text.")] = 16,
    seq_len: Annotated[int | None, Option(help="Tokens in a window. Default: 512.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    device: options.Device = "auto",
    revision: options.Revision = None,
) -> None:
    """Measure what a checkpoint has lost against its original."""
    figures = quantizing.evaluate(
        model, text, against=against, windows=windows, seq_len=seq_len, device=device, revision=revision
    )
    print(json.dumps(figures) if as_json else "\n".join(f"{label:10}{line}" for label, line in quality_lines(figures)))
