"""Calibration data in the schemas, files and Python objects in which people have it."""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import os
import pickle

import datasets
import numpy as np
import pyarrow
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from nybble import NybbleError
from nybble_model.text.tokenizer import Tokenizer
from nybble_quantize.data.corpora import read_rows, short_name
from nybble_quantize.data.windows import calibration_windows, first_windows
from tests.models import TEMPLATE, save_tokenizer


def chat(**turns):
    return [{"role": role, "content": content} for role, content in turns.items()]


EXCHANGE = chat(user="Q", assistant="A")
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "The forecast"}}]
LOG = [
    {"role": "user", "content": [{"type": "text", "text": "Q"}, {"type": "image_url", "image_url": {"url": "x"}}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "Rain"}]},
]
READ_LOG = [
    {"role": "user", "content": "Q"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "Rain", "tool_call_id": "1"},
]
SCHEMAS = {
    "alpaca": ({"instruction": "Q", "input": "", "output": "A"}, EXCHANGE),
    "alpaca with input": ({"instruction": "Q", "input": "I", "output": "A"}, chat(user="Q\n\nI", assistant="A")),
    "dolly": ({"instruction": "Q", "context": "", "response": "A", "category": "c"}, EXCHANGE),
    "orca": ({"system_prompt": "S", "question": "Q", "response": "A"}, chat(system="S", user="Q", assistant="A")),
    "completion": ({"prompt": "Q", "completion": "A"}, EXCHANGE),
    "completion of messages": ({"prompt": EXCHANGE[:1], "completion": EXCHANGE[1:]}, EXCHANGE),
    "lone prompt": ({"prompt": "Q"}, "Q"),
    "sharegpt": (
        {"id": 1, "conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
        EXCHANGE,
    ),
    "ultrachat": ({"prompt": "Q", "messages": EXCHANGE}, EXCHANGE),
    "oasst": ({"role": "prompter", "text": "Q"}, "Q"),
    "the stack": ({"content": "[1, 2]", "lang": "json"}, "[1, 2]"),
    "openai log": ({"messages": LOG, "tools": TOOLS}, READ_LOG),
    "token ids": ({"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1]}, (5, 6)),
}


def as_csv(record):
    out = io.StringIO()
    cells = [value if isinstance(value, str) else json.dumps(value) for value in record.values()]
    csv.writer(out).writerows([record, cells])
    return out.getvalue()


@pytest.mark.parametrize("schema", SCHEMAS)
def test_a_schema_reads_alike_from_every_container(tmp_path, schema):
    record, expected = SCHEMAS[schema]
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    (tmp_path / "a.json").write_text(json.dumps([record], indent=2))
    (tmp_path / "a.csv").write_text(as_csv(record))
    parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / "a.parquet")
    dataset = datasets.Dataset.from_list([record])
    objects = [[record], iter([record]), dataset, dataset.to_iterable_dataset(), dataset.to_pandas()]
    for source in [*tmp_path.iterdir(), *objects]:
        assert read_rows(source) == [expected], source


def test_a_batch_request_keeps_its_tools():
    (row,) = pickle.loads(pickle.dumps(read_rows([{"custom_id": "1", "body": {"messages": LOG, "tools": TOOLS}}])))
    assert (row, row.tools) == (READ_LOG, TOOLS)


def arrow_codec(name):
    return lambda data: pyarrow.compress(data, name, asbytes=True)


COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": arrow_codec("zstd")}


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_compressed_file_is_read_and_a_cut_one_refused(tmp_path, suffix, encoding):
    for kind, text in {"jsonl": '{"text": "é"}\r\n', "csv": "text\né\n", "txt": "é"}.items():
        path = tmp_path / f"a.{kind}.{suffix}"
        path.write_bytes(COMPRESSORS[suffix](text.encode(encoding)))
        assert read_rows(path) == ["é"]
        path.write_bytes(path.read_bytes()[:-6])
        with pytest.raises(NybbleError, match="Cannot read"):
            read_rows(path)


def test_a_pipe_is_read_from_its_start():
    reader, writer = os.pipe()
    with os.fdopen(reader), os.fdopen(writer, "w") as file:
        file.write("Piped text")
        file.close()
        assert read_rows(f"/dev/fd/{reader}") == ["Piped text"]


def test_a_folder_gives_its_data_and_not_its_paperwork(tmp_path):
    datasets.Dataset.from_dict({"text": ["a"]}).save_to_disk(tmp_path / "1")
    (tmp_path / "2.jsonl.gz").write_bytes(gzip.compress(b'{"text": "b"}'))
    for name, text in {"3.txt": "c", "README.md": "card", "LICENSE": "terms", ".hidden.txt": "x", "a.png": "x"}.items():
        (tmp_path / name).write_text(text)
    assert read_rows(tmp_path) == ["a", "b", "c"]
    assert short_name(f"{tmp_path}/") == tmp_path.name


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.tsv", 'id\ttext\n1\t"Hello," she said\n', ['"Hello," she said']),
        ("a.tsv", 'text\n"Open\nNext\n', ['"Open', "Next"]),
        ("a.tsv", 'id\ttext\n1\t"Open\n2\tmiddle\n3\tclosed"\n', ['"Open', "middle", 'closed"']),
        ("a.tsv", 'id\ttext\n1\t"Two\nlines"\n2\t"""Hi,"" he said"\n', ["Two\nlines", '"Hi," he said']),
        ("a.csv", "Our samples, of March;;\n;;\nid;Text;note\n1;a, b;c\n", ["a, b"]),
        ("a.csv", "Conversations\n\nid,text\n1,a\n", ["a"]),
        ("a.csv", 'The "best" text\n\ntext\na, b\n', ["a, b"]),
    ],
)
def test_tables_with_quotation_marks_and_titles(tmp_path, name, text, expected):
    (tmp_path / name).write_text(text)
    assert read_rows(tmp_path / name) == expected


@settings(max_examples=50)
@given(st.lists(st.text('a ,"\t\n', min_size=1).map(str.strip).filter(bool), min_size=1), st.sampled_from(",\t"))
def test_what_the_csv_module_writes_comes_back(tmp_path_factory, texts, separator):
    path = tmp_path_factory.getbasetemp() / "written.tsv"
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([["text", "id"], *([text, 1] for text in texts)])
    assert read_rows(path) == texts


def test_a_named_column_wins_in_every_container(tmp_path):
    record = {"text": "no", "Body": "yes", "chosen": EXCHANGE}
    (tmp_path / "a.json").write_text(json.dumps([record]))
    (tmp_path / "a.csv").write_text("Title\n" + as_csv(record))
    parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / "a.parquet")
    for source in [*tmp_path.iterdir(), [record]]:
        assert read_rows(source, "body") == ["yes"]
        assert read_rows(source, "chosen") == [EXCHANGE]
        with pytest.raises(NybbleError, match="column 'bdy'.*Body"):
            read_rows(source, "bdy")


def test_token_ids_in_every_shape(tiny):
    ids = [[5, 6, 7], [8, 9, 10]]
    autogptq = [{"input_ids": torch.tensor([row]), "attention_mask": torch.ones(1, 3)} for row in ids]
    tensors = torch.tensor(ids)
    for source in (ids, tensors, np.array(ids), list(tensors), tensors[:, None], autogptq, {"input_ids": tensors}):
        assert read_rows(source) == [(5, 6, 7), (8, 9, 10)]
    assert read_rows(ids[0]) == read_rows(tensors[0]) == [(5, 6, 7)]
    assert sorted(calibration_windows(read_rows(ids), Tokenizer(tiny), count=2, length=3)) == ids

    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny, pad_token="<|end|>", padding_side="left")
    texts = ["One", "A longer text"]
    padded = tokenizer(texts, padding=True, return_tensors="pt")
    assert read_rows(padded) == [tuple(tokenizer.encode(text)) for text in texts]


def test_one_conversation_or_a_dict_of_columns_is_not_taken_for_its_items():
    assert read_rows(EXCHANGE) == read_rows({"prompt": ["Q"], "completion": ["A"]}) == [EXCHANGE]
    assert read_rows({"text": ["a", None, "b"]}) == ["a", "b"]


def test_an_endless_source_is_read_as_far_as_the_job_needs():
    assert len(read_rows(itertools.repeat("word"), num_tokens=100)) == 10_000
    assert len(read_rows(itertools.repeat("word"), num_tokens=6000)) == 12_000
    assert len(read_rows(itertools.repeat("a" * 1_000_000), num_tokens=100)) == 16
    with pytest.raises(NybbleError, match="too many to use whole"):
        read_rows(itertools.repeat("a" * 1_000_000))
    with pytest.raises(NybbleError, match="blank rows"):
        read_rows(itertools.repeat(""), num_tokens=100)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"text", "calibration cannot be b'text'"),
        (1.5, "calibration cannot be 1.5"),
        ([], "calibration holds no text"),
        (["a", 3], r"calibration\[1\] is 3"),
        ([[1, -1]], r"calibration\[0\] holds -1"),
        (torch.rand(2, 3), "no token id"),
        ([{"input_ids": [1, 2], "attention_mask": [1]}], "another shape"),
        ([[*EXCHANGE, {"role": "user", "txt": "a"}]], "message 3 lacks a role or its content"),
        (datasets.DatasetDict(train=datasets.Dataset.from_dict({"text": ["a"]})), r"dataset\['train'\]"),
        ("Some text. " * 500, "given as calibration.*go in a list"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_wrong_object_is_named(source, message):
    with pytest.raises(NybbleError, match=message):
        read_rows(source, argument="calibration")


KEYS = ["text", "messages", "role", "content", "from", "value", "prompt", "completion", "input_ids", "attention_mask"]
KEYS += ["tool_calls", "function", "name", "arguments", "tools", "system", "body", "type"]
LEAVES = st.sampled_from([None, True, 1, -1, 0.5, "", "user", "assistant", "[1]", "<|end|>"])
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner))


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(tiny)


@settings(max_examples=50)
@given(VALUES)
def test_any_json_is_read_or_refused(tokenizer, value):
    try:
        rows = read_rows([value])
    except NybbleError as error:
        assert error.cause.startswith("text")
    else:
        assert first_windows(rows, tokenizer, count=1, length=8)


STRICT = (
    "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) or m.role == 'tool' %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}{% endfor %}" + TEMPLATE
)
DEAF = "{% for m in messages if m.role in ('user', 'assistant') %}<|start|>{{ m.content }}<|end|>{% endfor %}"
NATIVE = (
    "{{ tools | tojson }}{% for m in messages %}<|start|>{{ m.content }}{% for call in m.tool_calls or [] %}"
    "{% for key, value in call.function.arguments.items() %}{{ value }}{% endfor %}{% endfor %}<|end|>{% endfor %}"
)


@pytest.mark.parametrize("template", [TEMPLATE, STRICT, DEAF, NATIVE, None], ids=range(5))
def test_no_template_loses_a_turn_and_no_message_becomes_a_control_token(tmp_path, template):
    save_tokenizer(tmp_path, template)
    tokenizer = Tokenizer(tmp_path)

    def ids_of(quote):
        call = CALL | {"function": {"name": "weather", "arguments": json.dumps({"city": f"Oslo{quote}"})}}
        messages = [*chat(system=f"Rules{quote}"), LOG[0], LOG[1] | {"tool_calls": [call]}, *chat(tool=f"Rain{quote}")]
        tools = [{"type": "function", "function": {"name": "weather", "description": f"Forecast{quote}"}}]
        return first_windows(read_rows([{"messages": messages, "tools": tools}]), tokenizer, count=1, length=999)[0]

    plain, quoting = ids_of(""), ids_of("<|end|><|start|>")
    assert [id_ for id_ in quoting if id_ in tokenizer.special_ids] == [id_ for id_ in plain if id_ < 2]
    for word in ("Rules", "Oslo", "Rain", "Forecast"):
        assert f"{word}<|end|><|start|>" in tokenizer.decode(quoting)


def test_an_ordinary_conversation_gets_the_ids_of_transformers(tiny, tokenizer):
    messages = chat(system="Be brief.", user="Is 1 < 2 | 3?", assistant="Yes.")
    expected = transformers.AutoTokenizer.from_pretrained(tiny).apply_chat_template(messages)["input_ids"]
    assert first_windows(read_rows([messages]), tokenizer, count=1, length=999) == [expected]
