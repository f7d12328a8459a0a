"""Turns the records into one page of Markdown: the outcome, each failure's cause, and the stages' tables."""

from collections import defaultdict

from gpu_stages.records import RESULTS, Record

MAX_CHARACTERS = 7900
_MAX_FAILURE_CHARACTERS = 3000  # so that a card on which everything fails still shows what it could measure
_MAX_CAUSE = 420
_CUT = f"\n\nThe rest is in {RESULTS}.\n"


def render(records: list[Record], stages: list[str]) -> str:
    """The report, in at most MAX_CHARACTERS."""
    by_stage = {stage: [record for record in records if record["stage"] == stage] for stage in stages}
    sections = ["# nybble on a GPU", _machine(records), _outcomes(by_stage), _failures(by_stage)]
    for stage, own in by_stage.items():
        body = _tables(own) + [record["text"] for record in own if record["kind"] == "note"]
        if body:
            sections += [f"## {stage}", *body]
    return _fit("\n\n".join(filter(None, sections)) + "\n", MAX_CHARACTERS)


def _fit(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return text[: limit - len(_CUT)].rpartition("\n")[0] + _CUT


def _machine(records: list[Record]) -> str:
    facts: Record = {}
    for record in records:
        if record["kind"] == "machine":
            facts |= record
    if "device" not in facts:
        return ""
    if facts["device"] is None:
        return f"**A rehearsal on a CPU: the times mean nothing.** {facts['software']}."
    text = f"{facts['device']}, {facts['software']}."
    if "bandwidth_bytes_per_s" in facts:
        text += f" Shares of bandwidth are of the measured {facts['bandwidth_bytes_per_s'] / 1e9:.0f} GB/s."
    return text


def _outcomes(by_stage: dict[str, list[Record]]) -> str:
    rows = [["Stage", "Outcome", "Checks passed", "Largest error / limit", "Seconds side by side", "alone"]]
    for stage, records in by_stage.items():
        checks = [record for record in records if record["kind"] == "check"]
        num_passed = sum(not check["failure"] for check in checks)
        outcome = "FAILED" if any(record.get("failure") for record in records) else "ok"
        row = [stage, outcome, f"{num_passed} of {len(checks)}" if checks else ""]
        shares = [
            check["error"] / check["tolerance"] for check in checks if not check["failure"] and check.get("tolerance")
        ]
        row.append(f"{max(shares):.2f}" if shares else "")
        for function in ("prepare", "measure"):
            seconds = [record["seconds"] for record in records if record.get("function") == function]
            row.append(f"{max(seconds):.0f}" if seconds else "")
        rows.append(row)
    return _markdown(rows)


def _failures(by_stage: dict[str, list[Record]]) -> str:
    """Each cause once. Every stage's first failure comes before any second, since after a CUDA fault all calls fail."""
    places: dict[str, list[str]] = defaultdict(list)  # by cause
    ranks: dict[str, int] = {}
    for stage, records in by_stage.items():
        failed = [record for record in records if record.get("failure")]
        for rank, record in enumerate(failed):
            places[record["failure"]].append(f"{stage}, {record.get('name') or record['function']}")
            ranks.setdefault(record["failure"], rank)
    lines = []
    for cause in sorted(places, key=ranks.get):
        first, *others = places[cause]
        more = f" and {len(others)} more" if others else ""
        lines.append(f"- {first}{more}: {_shortened(cause)}")
    return _fit("## Failures\n\n" + "\n".join(lines), _MAX_FAILURE_CHARACTERS).rstrip() if lines else ""


def _shortened(cause: str) -> str:
    if len(cause) <= _MAX_CAUSE:
        return cause
    return f"{cause[: _MAX_CAUSE // 2]} ... {cause[-_MAX_CAUSE // 2 :]}"


def _tables(records: list[Record]) -> list[str]:
    tables: dict[str, dict[str, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for record in records:
        if record["kind"] == "figure":
            tables[record["table"]][record["row"]][record["column"]] = record["text"]
    texts = []
    for title, cells in tables.items():
        columns = list(dict.fromkeys(column for row in cells.values() for column in row))
        rows = [[name, *(row.get(column, "") for column in columns)] for name, row in cells.items()]
        texts += [title, _markdown([["", *columns], *rows])]
    return texts


def _markdown(rows: list[list[str]]) -> str:
    header, *body = rows
    return "\n".join(f"|{'|'.join(row)}|" for row in [header, ["-"] * len(header), *body])
