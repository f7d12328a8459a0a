"""Quality for each byte: a sweep over methods and widths with its plot, and the ablation behind `auto`.

    python benchmarks/quality.py sweep --calibration VALID.txt --text TEST.txt --work DIR --plot quality.svg
    python benchmarks/quality.py ablate --calibration VALID.txt --work DIR

Checkpoints and scores are kept in DIR, so a repeated command only does what is missing. An ablation is scored on the
built-in held-out text, so that no choice is ever made on the test text.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import nybble
from nybble_model.hub import resolve_model
from nybble_model.manifest import read_manifest
from nybble_quantize.pipeline import quantize_model
from nybble_quantize.recipe import METHODS, Recipe, Steps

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
ABLATION = {  # each adds to the one before
    "gptq": (GPTQ, "uniform"),
    "rotation": (replace(GPTQ, rotate=True), "uniform"),
    "channel scales": (replace(GPTQ, rotate=True, scales="balanced"), "uniform"),
    "carry": (METHODS["auto"], "uniform"),
    "widths by the weights": (METHODS["auto"], "weights"),
    "widths by measurement": (METHODS["auto"], "measured"),
}


def made(model: str, folder: Path, recipe: Recipe) -> Path:
    if not folder.exists():
        quantize_model(resolve_model(model), folder, recipe, quiet=True)
    return folder


def megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors")) / 1e6


def sweep(args: argparse.Namespace) -> None:
    curves: dict[str, list[tuple[float, float]]] = {}
    print("| Method | `--bits` | MB | KL | Perplexity | Top-1 |\n| --- | --- | --- | --- | --- | --- |")
    for method in args.methods:
        for bits in args.bits:
            recipe = Recipe(samples=0, bits=bits) if method == UNCALIBRATED else Recipe(method=method, bits=bits)
            recipe = replace(recipe, calibration=args.calibration) if recipe.reads_text else recipe
            folder, kept = args.work / f"{method}-{bits:g}", args.work / f"{method}-{bits:g}.json"
            if not kept.exists():
                if args.no_run:
                    continue
                scores = nybble.evaluate(made(args.model, folder, recipe), args.text, progress=False)
                kept.write_text(json.dumps(scores | {"megabytes": megabytes(folder)}))
            s = json.loads(kept.read_text())
            curves.setdefault(method, []).append((s["megabytes"], s["kl"]))
            cells = f"{s['megabytes']:.1f} | {s['kl']:.3f} | {s['perplexity']:.2f} | {s['top1']:.1%}"
            print(f"| {method} | {bits:g} | {cells} |", flush=True)
    if args.plot:
        plot(curves, PEERS if args.model == SMOL else {}, args.model, args.plot)


def ablate(args: argparse.Namespace) -> None:
    print("| Step | MB | KL |\n| --- | --- | --- |")
    for name, (steps, allocation) in ABLATION.items():
        recipe = Recipe(custom_steps=steps, allocation=allocation, calibration=args.calibration, samples=args.samples)
        folder = made(args.model, args.work / f"ablation {name}", replace(recipe, evidence_tokens=args.held_out))
        print(f"| {name} | {megabytes(folder):.1f} | {read_manifest(folder).evidence.kl:.3f} |", flush=True)


def plot(
    curves: dict[str, list[tuple[float, float]]], peers: dict[str, tuple[float, float]], model: str, path: Path
) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams |= {
        "svg.fonttype": "none",
        "svg.hashsalt": "nybble",
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
    figure, axes = plt.subplots(figsize=(8, 4.4), layout="constrained")
    for method, points in curves.items():
        label = "auto --samples 0" if method == UNCALIBRATED else method
        axes.plot(*zip(*sorted(points), strict=True), "o-", label=label, linewidth=3 if method == "auto" else 1.2)
    for name, point in peers.items():
        axes.plot(*point, "x", color="dimgray")
        axes.annotate(name, point, xytext=(6, -3), textcoords="offset points", fontsize=8, color="dimgray")
    axes.margins(x=0.04)
    axes.set_xlim(right=axes.get_xlim()[1] + 10 * bool(peers))
    axes.set(yscale="log", xlabel="Size (MB)", ylabel="KL divergence (lower is better)", title=Path(model).name)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_locator(plt.LogLocator(subs=(2, 5)))
    axes.yaxis.set_minor_formatter("{x:g}")
    axes.legend(title="nybble --method", frameon=False, loc="lower right", fontsize=8)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    sweeping, ablating = commands.add_parser("sweep"), commands.add_parser("ablate")
    for command, run in ((sweeping, sweep), (ablating, ablate)):
        command.add_argument("--model", default=SMOL)
        command.add_argument("--calibration", help="default: the built-in corpus")
        command.add_argument("--work", type=Path, required=True)
        command.set_defaults(run=run)
    sweeping.add_argument("--text", help="to score on; default: the built-in held-out text")
    sweeping.add_argument("--methods", nargs="+", default=[*METHODS, UNCALIBRATED], choices=[*METHODS, UNCALIBRATED])
    sweeping.add_argument("--bits", nargs="+", type=float, default=[3, 4, 5])
    sweeping.add_argument("--no-run", action="store_true", help="show only what is already in DIR")
    sweeping.add_argument("--plot", type=Path, help="needs matplotlib")
    ablating.add_argument("--samples", type=int, default=16)
    ablating.add_argument("--held-out", type=int, default=2048, help="tokens")
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
