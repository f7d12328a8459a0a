"""results.jsonl, to which every process adds a line for each result as soon as it has it.

A record has a `stage` and a `kind`, and any figures beside the fields below. One with a `failure` fails the run.

    machine   the device and the software
    check     name, failure
    figure    table, row, column, text: a cell of the report
    detail    figures that the report leaves out
    note      text
    process   function, part, seconds, failure: how a process ended
"""

import json
from pathlib import Path
from typing import Any

RESULTS = "results.jsonl"
Record = dict[str, Any]


def append_record(out: Path, stage: str, kind: str, **fields: Any) -> None:
    """Add a line with a single write, so that the lines of several processes do not mix."""
    line = json.dumps({"stage": stage, "kind": kind, **fields}) + "\n"
    with (out / RESULTS).open("ab", buffering=0) as file:
        file.write(line.encode())


def read_records(out: Path) -> list[Record]:
    """All the records so far."""
    return [json.loads(line) for line in (out / RESULTS).read_text().splitlines()]
