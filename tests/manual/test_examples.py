"""Each page's examples work from top to bottom, with a tiny model in SmolLM2's place."""

import csv
import gzip
import json
import shutil

import pytest
import typer.main

import nybble
from nybble.cli import app
from tests.manual.pages import PAGES, blocks, name_of, nybble_commands
from tests.models import SMOL, held_out_prose
from tests.processes import serving

# These run until they are stopped or for minutes, and have tests of their own. Here, only their flags are checked.
ONLY_PARSED = ("serve", "chat", "bench", "doctor", "compare")
EXCERPTS = ("add-a-family.md",)  # its Python is part of a source file


def code_of(page, language):
    return [code for own_language, code in blocks(page) if own_language == language]


def commands_of(page):
    return [arguments for script in code_of(page, "sh") for arguments in nybble_commands(script)]


@pytest.fixture(scope="module")
def server(stand_in):
    short_answers = '--override-generation-config={"max_new_tokens": 64}'  # a random model seldom ends its own
    with serving(stand_in, "--served-model-name", SMOL, "--threads=1", short_answers) as server:
        yield server


@pytest.fixture(scope="module")
def readers_files(stand_in, tmp_path_factory):
    """What the examples take for granted."""
    folder = tmp_path_factory.mktemp("files")
    text = held_out_prose()
    chat = {"messages": [{"role": "user", "content": "Tell me more."}, {"role": "assistant", "content": text}]}
    (folder / "keys.txt").write_text("0123456789abcdef")
    (folder / "wiki.txt").write_text(text)
    (folder / "chats.jsonl.gz").write_bytes(gzip.compress(json.dumps(chat).encode()))
    with (folder / "mail.csv").open("w") as file:
        csv.writer(file).writerows([("subject", "body"), ("Hello", text)])
    nybble.quantize(stand_in, folder / "smol-4bit", method="rtn", target="awq", progress=False)
    nybble.export(folder / "smol-4bit", folder / "smol-awq", format="awq", progress=False)
    return folder


def run_command(arguments):
    root = typer.main.get_command(app)
    name, *rest = arguments
    if name in ONLY_PARSED:
        root.commands[name].make_context(name, rest)
        return
    if "-o" in rest:  # a page does not know what the reader has made on other pages
        shutil.rmtree(rest[rest.index("-o") + 1], ignore_errors=True)
    assert not root.main(arguments, prog_name="nybble", standalone_mode=False)


@pytest.fixture
def reader(hub, tmp_path, monkeypatch):
    """An empty working folder, and a Hub that has the stand-in."""
    hub.use_in_this_process(monkeypatch, tmp_path / "home")
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


@pytest.mark.parametrize("page", list(filter(commands_of, PAGES)), ids=name_of)
def test_commands_succeed(page, reader, readers_files):
    shutil.copytree(readers_files, ".", dirs_exist_ok=True)
    for arguments in commands_of(page):
        run_command(arguments)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if code_of(page, "python") and page.name not in EXCERPTS], ids=name_of
)
def test_python_runs(page, reader, server):
    names = {}
    for code in code_of(page, "python"):
        exec(code.replace("http://localhost:8000", server.url), names)
