import csv

import pytest

from nybble import NybbleError
from nybble.display.tables import html_table, text_table, write_csv


def test_texts_stay_texts_and_numbers_numbers_in_a_csv_file(tmp_path):
    formulas = ["=1+1", "+1", "-1+1", "@SUM(A1)", "  =1", "\t1", "\r1", "\uff1d1"]
    plain = ['a,"b"\n=c', "a;=1", "größe"]
    write_csv(tmp_path / "t.csv", [{"name": name, "kl": -0.5, "time": None} for name in formulas + plain])
    with (tmp_path / "t.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["name"] for row in rows] == ["'" + name for name in formulas] + plain
    assert {(row["kl"], row["time"]) for row in rows} == {("-0.5", "")}


def test_a_file_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(NybbleError, match=r"Cannot write .*t\.csv"):
        write_csv(tmp_path / "absent" / "t.csv", [{"a": 1}])


def test_names_are_neither_markup_nor_escape_codes():
    assert text_table(["Name", "KL"], [["a\x1b[2J", "0.25"]]) == "Name        KL\na\\x1b[2J  0.25"
    page = html_table(["Name"], [["<script>$x$"]])
    assert "&lt;script&gt;" in page and "<script>" not in page and "$x$" not in page
