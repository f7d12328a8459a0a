"""Checks and times nybble on this machine's GPU, from a checkout with no network and no model, and prints a report."""

import signal
import sys
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser
from pathlib import Path

from gpu_stages.records import read_records
from gpu_stages.report import render
from gpu_stages.runner import Runner, Settings
from gpu_stages.stages import STAGES
from harness import positive


def parse_settings() -> Settings:
    """The command line."""
    parser = ArgumentParser(description=__doc__, formatter_class=ArgumentDefaultsHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="the folder for the report, the results and the log")
    parser.add_argument("--budget", type=positive, default=560, help="seconds for the whole command")
    parser.add_argument(
        "--stages", choices=STAGES, nargs="+", default=list(STAGES), metavar="STAGE", help="those to run, in this order"
    )
    parser.add_argument("--dtype", choices=["float16", "bfloat16"], default="float16", help="of the timed stages")
    parser.add_argument("--wheels", type=Path, help="a folder from gather_wheels.py, installed for this run only")
    parser.add_argument("--rehearse", action="store_true", help="run on a CPU at toy sizes")
    args = parser.parse_args()
    if args.wheels and not any(args.wheels.glob("*.whl")):
        parser.error(f"{args.wheels} holds no wheels. Fill it with gather_wheels.py.")
    if args.out.exists() and not args.out.is_dir():
        parser.error(f"{args.out} is not a folder. Choose another --out.")
    return Settings(
        out=args.out.resolve(),
        budget_s=args.budget,
        stages=list(dict.fromkeys(args.stages)),
        dtype=args.dtype,
        wheels=args.wheels,
        is_rehearsal=args.rehearse,
    )


def main() -> None:
    """The status is 1 unless every stage ran to its end and every check passed. Speed does not change it."""
    settings = parse_settings()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as after Ctrl-C, the results so far are reported
    Runner(settings).run()
    records = read_records(settings.out)
    report = render(records, settings.stages)
    (settings.out / "report.md").write_text(report)
    print(report, end="")
    sys.exit(1 if any(record.get("failure") for record in records) else 0)


if __name__ == "__main__":
    main()
