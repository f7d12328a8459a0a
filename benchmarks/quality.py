"""Quality for each byte: a sweep over methods and widths with its plot, and the ablation behind `auto`.

    python benchmarks/quality.py sweep --calibration VALID.txt --text TEST.txt --work DIR --plot quality.svg
    python benchmarks/quality.py ablate --calibration VALID.txt --text TEST.txt --work DIR

Checkpoints and scores are kept in DIR, so a repeated command only does what is missing. Make choices by the last
column, the built-in held-out text, and never by the test text.
"""

import argparse
import itertools
import json
from dataclasses import replace
from pathlib import Path

import charts

import nybble
from nybble_model.storage.hub import resolve_model
from nybble_model.storage.manifest import read_manifest
from nybble_quantize.job.pipeline import quantize_model
from nybble_quantize.job.recipe import METHODS, Recipe
from nybble_quantize.methods.steps import Steps

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
UNCALIBRATED = "auto-no-text"

# Megabytes and KL divergence of other tools on SMOL. docs/performance.md gives their settings.
PEERS = {
    "llama.cpp Q4_0": (91.7, 0.226),
    "llama.cpp IQ4_NL": (91.7, 0.087),
    "llama.cpp Q4_K_M": (105.5, 0.037),
    "llm-compressor GPTQ 4": (114, 0.143),
    "llm-compressor GPTQ 3": (100, 0.588),
    "hqq 4": (116, 0.297),
}

GPTQ = Steps(rounding="gptq")
SCALED = replace(GPTQ, rotate=True, scales="balanced")
ABLATION = {  # each adds to the one before
    "gptq": (GPTQ, "uniform"),
    "rotation": (replace(GPTQ, rotate=True), "uniform"),
    "channel scales": (SCALED, "uniform"),
    "widths by the weights": (SCALED, "weights"),
    "widths by measurement": (SCALED, "measured"),
}


def score(args: argparse.Namespace, name: str, recipe: Recipe) -> dict[str, float]:
    """Quantize with a recipe and evaluate the result, unless the work folder has that done."""
    folder = args.work / name
    saved = args.work / f"{name}.json"
    if not saved.exists():
        if not folder.exists():
            if recipe.reads_text:
                recipe = replace(recipe, calibration=args.calibration)
            quantize_model(resolve_model(args.model), folder, recipe, quiet=True)
        scores = nybble.evaluate(folder, args.text, progress=False)
        scores["megabytes"] = sum(path.stat().st_size for path in folder.glob("*.safetensors")) / 1e6
        scores["held_out_kl"] = read_manifest(folder).evidence.kl
        saved.write_text(json.dumps(scores))
    return json.loads(saved.read_text())


def print_row(label: str, scores: dict[str, float]) -> None:
    """A row of the Markdown table."""
    cells = "{megabytes:.1f} | {kl:.3f} | {perplexity:.2f} | {top1:.1%} | {held_out_kl:.3f}".format_map(scores)
    print(f"| {label} | {cells} |", flush=True)


def sweep(args: argparse.Namespace) -> None:
    """Score each method at each width."""
    curves: dict[str, list[tuple[float, float]]] = {}
    for method, bits in itertools.product(args.methods, args.bits):
        name = f"{method}-{bits:g}"
        if args.no_run and not (args.work / f"{name}.json").exists():
            continue
        recipe = Recipe(samples=0, bits=bits) if method == UNCALIBRATED else Recipe(method=method, bits=bits)
        scores = score(args, name, recipe)
        print_row(f"{method}, {bits:g}", scores)
        curves.setdefault(method, []).append((scores["megabytes"], scores["kl"]))
    if args.plot:
        plot(curves, PEERS if args.model == SMOL else {}, args.model, args.plot)


def ablate(args: argparse.Namespace) -> None:
    """Score the steps that lead from plain GPTQ to `auto`."""
    for name, (steps, allocation) in ABLATION.items():
        recipe = Recipe(custom_steps=steps, allocation=allocation)
        print_row(name, score(args, f"ablation {name}", recipe))
    print_row("error carry, which makes it auto", score(args, "auto-4", Recipe()))


def plot(
    curves: dict[str, list[tuple[float, float]]], peers: dict[str, tuple[float, float]], model: str, path: Path
) -> None:
    """Draw KL divergence against size: a line for each method, and a cross for each other tool."""
    from matplotlib.ticker import LogLocator

    with charts.drawing(path, size=(8, 4.4)) as (axes,):
        for method, points in curves.items():
            label = "auto --samples 0" if method == UNCALIBRATED else method
            sizes, divergences = zip(*sorted(points), strict=True)
            axes.plot(sizes, divergences, "o-", label=label, linewidth=3 if method == "auto" else 1.2)
        for name, point in peers.items():
            axes.plot(*point, "x", color="dimgray")
            axes.annotate(name, point, xytext=(6, -3), textcoords="offset points", fontsize=8, color="dimgray")
        axes.margins(x=0.04)
        if peers:  # room for their names
            axes.set_xlim(right=axes.get_xlim()[1] + 10)
        axes.set(yscale="log", xlabel="Size (MB)", ylabel="KL divergence (lower is better)", title=Path(model).name)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_locator(LogLocator(subs=(2, 5)))
        axes.yaxis.set_minor_formatter("{x:g}")
        axes.legend(title="nybble --method", frameon=False, loc="lower right", fontsize=8)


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
    sweeping.add_argument("--methods", nargs="+", default=[*METHODS, UNCALIBRATED], choices=[*METHODS, UNCALIBRATED])
    sweeping.add_argument("--bits", nargs="+", type=float, default=[3, 4, 5])
    sweeping.add_argument("--no-run", action="store_true", help="show only what is already in DIR")
    sweeping.add_argument("--plot", type=Path, help="an SVG file to write")
    args = parser.parse_args()
    print("| Recipe | MB | KL | Perplexity | Top-1 | KL, built-in text |")
    print("| --- | --- | --- | --- | --- | --- |")
    args.run(args)


if __name__ == "__main__":
    main()
