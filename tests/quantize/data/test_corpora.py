import csv
import io
import json
import sys

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from nybble import NybbleError
from nybble_model.text.tokenizer import Tokenizer
from nybble_quantize.data.corpora import read_rows
from nybble_quantize.data.windows import calibration_windows
from tests.models import held_out_prose

CHAT = [{"role": "user", "content": "b"}]
TEXT = 'é\u2028a; "quoted", and\ta\nsecond line'
RECORDS = [{"Text": TEXT, "messages": None}, {"Text": None, "messages": CHAT}]


def table(separator):
    out = io.StringIO()
    rows = [["id", " Text", "MESSAGES"], [1, TEXT, ""], [], [2, "", json.dumps(CHAT)]]
    csv.writer(out, delimiter=separator, lineterminator="\n").writerows(rows)
    return out.getvalue()


FILES = {
    "a.JSONL": "\n\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
    "list.json": json.dumps(RECORDS, indent=2),
    "bare.jsonl": json.dumps([TEXT, [{"Role": " User", "Content": "b"}]]),
    "comma.csv": table(","),
    "semicolon.CSV": table(";"),
    "excel.csv": "sep=|\n" + table("|"),
    "a.tsv": table("\t"),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_every_form_reads_alike_however_it_was_saved(tmp_path, encoding, newline):
    for name, text in (FILES | {"a.txt": TEXT}).items():
        (tmp_path / name).write_bytes(text.replace("\n", newline).encode(encoding))
        assert read_rows(tmp_path / name) == ([TEXT] if name == "a.txt" else [TEXT, CHAT]), name


def test_parquet_and_a_table_of_one_unquoted_column(tmp_path):
    parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "a.parquet")
    assert read_rows(tmp_path / "a.parquet") == [TEXT, CHAT]
    (tmp_path / "a.csv").write_text("text\nOne, two\n")
    assert read_rows(tmp_path / "a.csv") == ["One, two"]


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("other", ["", "id", "Name, first", "it's 'odd'", 'a "b"'])
def test_no_other_column_hides_the_separator(tmp_path, separator, quoting, other):
    for rows in ([[other, "text"], ["x", TEXT]], [["text", other], [TEXT, "x"]]):
        with (tmp_path / "a.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter=separator, quoting=quoting).writerows(rows)
        assert read_rows(tmp_path / "a.csv") == [TEXT]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        *((f"a.{kind}", b" \n", f"a.{kind} holds no text") for kind in ("txt", "jsonl", "json", "csv")),
        ("a.txt", b"caf\xe9", "not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"txt": "b"}', "line 2 has no text.*'txt'"),
        ("a.jsonl", b"{", "line 1 is not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b"\n{"text": "c"}', "line 3 is not valid JSON"),
        ("a.json", b'[{"text": 1}]', 'line 1, item 1, field "text" is 1'),
        ("a.csv", b"body,label\na,b", "names a column.*'body,label.*--text-column"),
        ("a.csv", b'id,text\n1,"open', "line 2 is not a row"),
        ("a.csv", b"id,text\n1,a,b", "3 cells"),
        ("a.parquet", b"PAR1", "Cannot read"),
    ],
)
def test_unreadable_text_is_refused(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(NybbleError, match=message):
        read_rows(tmp_path / name)


def test_a_data_set_needs_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(NybbleError, match="`datasets` extra"):
        read_rows("dataset:some/name")


@given(st.sampled_from(sorted(FILES)), st.integers(0, 99), st.integers(0, 9), st.text('{}[]",;:\n\ta', max_size=4))
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, name, start, length, insert):
    path = tmp_path_factory.getbasetemp() / name
    path.write_text(FILES[name][:start] + insert + FILES[name][start + length :], encoding="utf-8")
    try:
        assert all(isinstance(row, str | list) for row in read_rows(path))
    except NybbleError as error:
        assert name in error.cause


def test_uneven_rows_all_count_whatever_their_order(tiny):
    tokenizer, prose = Tokenizer(tiny), held_out_prose()
    rows = [prose[:900].strip(), prose[1000:1300].strip(), prose[2000:2040].strip()]
    windows = calibration_windows(rows, tokenizer, count=64, length=128)
    assert windows == calibration_windows(rows[::-1], tokenizer, count=64, length=128)
    text = b"".join(tokenizer.token_bytes(token) for window in windows for token in window).decode()
    assert all(row in text for row in rows) and len(text) == sum(map(len, rows)) + 4


def test_a_long_text_is_sampled_throughout(tiny):
    tokenizer = Tokenizer(tiny)
    windows = calibration_windows(["a b\n" * 9999 + "y z\n" * 9999], tokenizer, count=40, length=32)
    assert [len(window) for window in windows] == [32] * 40
    assert {b"a", b"y"} <= {tokenizer.token_bytes(token) for window in windows for token in window}
