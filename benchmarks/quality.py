"""Quality for each byte: a sweep over methods and widths, and the ablation behind `auto`.

    python benchmarks/quality.py sweep --calibration VALID.txt --text TEST.txt --work DIR
    python benchmarks/quality.py ablate --calibration VALID.txt --text TEST.txt --work DIR

Both are runs of `nybble.compare` in DIR, so a repeated command only does what is missing. Make choices by the last
column, the built-in held-out text, and never by the test text.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

import nybble
from nybble_quantize.job.recipe import METHODS
from nybble_quantize.methods.steps import Steps

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SWEEP = {method: {"method": method} for method in METHODS} | {"auto-no-text": {"method": "auto", "samples": 0}}

GPTQ = Steps(rounding="gptq")
SCALED = replace(GPTQ, rotate=True, scales="balanced")
ABLATION = {  # each adds to the one before
    "gptq": {"custom_steps": GPTQ, "allocation": "uniform"},
    "rotation": {"custom_steps": replace(GPTQ, rotate=True), "allocation": "uniform"},
    "channel scales": {"custom_steps": SCALED, "allocation": "uniform"},
    "widths by the weights": {"custom_steps": SCALED, "allocation": "weights"},
    "widths by measurement": {"custom_steps": SCALED, "allocation": "measured"},
    "error carry": {"search_paths": 0},
    "trellis codes within the speed limit, which makes it auto": {},
    "trellis codes everywhere": {"method": "trellis"},
}


def compare(args: argparse.Namespace, methods: dict[str, dict[str, Any]], bits: list[float]) -> None:
    """Compare the checkpoints that `quantize` would make, each with its full evidence, and print a Markdown table."""
    comparison = nybble.compare(
        args.model,
        args.work,
        methods={name: {"method": "auto", "measures_loss": True, **own} for name, own in methods.items()},
        bits=bits,
        allocation="auto",
        calibration=args.calibration,
        text=args.text,
    )
    print("| Method | `--bits` | MB | KL | Standard error | Perplexity | Top-1 | KL, built-in text |")
    print("| --- | --- | --- | --- | --- | --- | --- | --- |")
    for row in comparison:
        held_out_kl = nybble.inspect(row["checkpoint"])["evidence"]["kl"]
        cells = [
            row["method"],
            f"{row['bits']:g}",
            f"{row['size_bytes'] / 1e6:.1f}",
            f"{row['kl']:.3f}",
            "-" if row["kl_stderr"] is None else f"{row['kl_stderr']:.4f}",
            f"{row['perplexity']:.2f}",
            f"{row['top1']:.1%}",
            f"{held_out_kl:.3f}",
        ]
        print(f"| {' | '.join(cells)} |")


def sweep(args: argparse.Namespace) -> None:
    """Score each method at each width. DIR gets their plot too."""
    compare(args, {name: SWEEP[name] for name in args.methods}, args.bits)


def ablate(args: argparse.Namespace) -> None:
    """Score the steps that lead from plain GPTQ to `auto`."""
    compare(args, ABLATION, [4])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    sweeping, ablating = commands.add_parser("sweep"), commands.add_parser("ablate")
    for command, run in ((sweeping, sweep), (ablating, ablate)):
        command.add_argument("--model", default=SMOL)
        command.add_argument("--calibration", help="default: the built-in corpus")
        command.add_argument("--text", help="to score on; default: the built-in held-out text")
        command.add_argument("--work", type=Path, required=True)
        command.set_defaults(run=run)
    sweeping.add_argument("--methods", nargs="+", default=list(SWEEP), choices=list(SWEEP))
    sweeping.add_argument("--bits", nargs="+", type=float, default=[3, 4, 5])
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
