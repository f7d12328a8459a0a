"""Data that is easy to read wrongly without any error."""

import datasets
import pandas
import pytest
import torch

from nybble import NybbleError
from nybble_quantize.data.corpora import read_rows

USER = {"role": "user", "content": "Why?"}
ASSISTANT = {"role": "assistant", "content": "It's so."}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Here it is:\n```csv\ntext,id\na,1\n```\nAnything else?\n", ["a"]),
        ('```\ntext\n"a\n```\nb"\n```\n', ["a\n```\nb"]),
        ("text\na\n```\n", ["a", "```"]),
        ("|id|text|\n|:---|---:|\n|1|a|\n", ["a"]),
        ("text\nIts form, content, and tone\nb\n", ["Its form, content, and tone", "b"]),
        ("Content, exported in March, by us\nid,text\n1,a\n", ["a"]),
        ('Prompt,\nid,text\n1,"a\nb"\n', ["a\nb"]),
        ("id,text,note\n1,text,\n2,a,b\n", ["text", "a"]),
    ],
)
def test_what_surrounds_a_table_is_no_row_and_no_row_is_lost(tmp_path, text, expected):
    (tmp_path / "a.csv").write_text(text)
    assert read_rows(tmp_path / "a.csv") == expected


@pytest.mark.parametrize("column", ["messages", "conversation"])
def test_conversations_come_back_from_a_csv_that_pandas_wrote(tmp_path, column):
    pandas.DataFrame({column: [[USER, ASSISTANT]]}).to_csv(tmp_path / "a.csv")
    assert read_rows(tmp_path / "a.csv") == [[USER, ASSISTANT]]


def test_a_missing_value_of_pandas_is_blank():
    assert read_rows(pandas.Series(["a", None], dtype="string")) == ["a"]


@pytest.mark.parametrize(
    ("fields", "request_text"),
    [
        ({"instruction": "Be brief.", "question": "Why?"}, "Be brief.\n\nWhy?"),
        ({"instruction": "Add.", "input": "1", "context": "2"}, "Add.\n\n1\n\n2"),
        ({"question": "Who?", "context": ["One.", "Two."]}, "Who?\n\nOne.\n\nTwo."),
        ({"instruction": "Add.", "prompt": "### Instruction: Add."}, "Add."),
    ],
)
def test_every_part_of_a_request_is_read_once(fields, request_text):
    assert read_rows([fields | {"answer": ASSISTANT["content"]}]) == [[USER | {"content": request_text}, ASSISTANT]]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [USER], "response": ASSISTANT["content"]},
        {"messages": [USER, ASSISTANT], "response": ASSISTANT["content"]},
        {"request": {"messages": [USER]}, "response": {"choices": [{"message": ASSISTANT}]}},
    ],
)
def test_a_log_gives_its_answer(record):
    assert read_rows([record]) == [[USER, ASSISTANT]]


@pytest.mark.parametrize(("second", "message"), [([1, 1, 0], "an attention mask"), ([-100, -100, 7], "labels")])
def test_what_comes_paired_with_token_ids_is_not_taken_for_more_of_them(second, message):
    pairs = torch.utils.data.TensorDataset(torch.tensor([[5, 6, 7]]), torch.tensor([second]))
    with pytest.raises(NybbleError, match=rf"text\[0\], item 2 looks like {message}"):
        read_rows(pairs)


def test_a_list_of_files_is_not_taken_for_texts():
    with pytest.raises(NybbleError, match="lists files"):
        read_rows([__file__])
    assert read_rows([__file__, "a\0" * 9999])[0] == __file__


def test_a_saved_data_set_gives_its_train_split_alone(tmp_path):
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("test", "train")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    assert read_rows(tmp_path) == ["train"]
