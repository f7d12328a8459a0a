"""Turns calibration and held-out text into windows of token ids."""

import json
from pathlib import Path
from typing import Any

from nybble_model.errors import NybbleError
from nybble_model.textfiles import read_text
from nybble_model.tokenizer import Tokenizer

CALIBRATION = Path(__file__).parent / "corpus" / "calibration.jsonl"
HELD_OUT = Path(__file__).parent / "corpus" / "heldout.jsonl"

Row = str | list[dict[str, Any]]  # a text or a conversation

_FORMS = 'Give plain text, or JSON lines (.jsonl) like {"text": "..."} or {"messages": [...]}.'
_TABLES = (".json", ".csv", ".tsv", ".parquet", ".arrow", ".xlsx")  # as plain text, these would calibrate on markup


def read_rows(path: Path) -> list[Row]:
    if path.suffix.lower() in _TABLES:
        raise NybbleError(f"Calibration files of type {path.suffix} are not read.", _FORMS)
    text = read_text(path)
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        lines = enumerate(text.split("\n"), 1)
        rows = [_parse_row(line, f"{path}, line {number}") for number, line in lines if line.strip()]
    else:
        rows = [text.strip()]
    rows = [row for row in rows if (row.strip() if isinstance(row, str) else row)]
    if not rows:
        raise NybbleError(f"The calibration file {path} holds no text.", _FORMS)
    return rows


def _parse_row(line: str, where: str) -> Row:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        raise NybbleError(f"{where} is not valid JSON.", _FORMS) from None
    fields = {key.strip().lower(): value for key, value in record.items()} if isinstance(record, dict) else {}
    if isinstance(text := fields.get("text"), str):
        return text
    if isinstance(messages := fields.get("messages"), list) and all(map(_is_message, messages)):
        return messages
    raise NybbleError(f'{where} has neither a "text" string nor "messages" with a role and content each.', _FORMS)


def _is_message(message: object) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def _render(row: Row, tokenizer: Tokenizer) -> str:
    if isinstance(row, str):
        return row
    if not tokenizer.has_chat_template:
        return "\n\n".join(message["content"] for message in row)
    try:
        return tokenizer.render_chat(row)
    except NybbleError:
        if row[0]["role"] != "system" or len(row) == 1:
            raise
        # Some templates have no system role. Their models are given it as part of the first turn.
        return tokenizer.render_chat([row[1] | {"content": f"{row[0]['content']}\n\n{row[1]['content']}"}, *row[2:]])


def make_windows(rows: list[Row], tokenizer: Tokenizer, *, count: int, length: int) -> list[list[int]]:
    """Join the rows and cut `count` evenly spread windows. If the text runs short, all of it is used.

    Each window starts as a prompt does, with the tokenizer's BOS if it adds one.
    """
    ids = tokenizer.encode("\n\n".join(_render(row, tokenizer) for row in rows), add_special_tokens=False)
    start = tokenizer.encode("")[: min(1, length - 1)]
    step = length - len(start)
    stride = max(step, len(ids) // count)
    return [start + ids[offset : offset + step] for offset in range(0, len(ids), stride)[:count]]
