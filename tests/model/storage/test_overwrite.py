"""`overwrite` replaces an earlier checkpoint, and nothing else, once the new one is whole."""

import shutil
from pathlib import Path

import pytest

import nybble
from nybble import NybbleError
from nybble_model.storage.manifest import read_manifest
from nybble_model.storage.staging import JOURNAL, staged_folder

FORMAT_1 = Path(__file__).parents[2] / "released" / "format-1"


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and ".nybble-partial" not in str(path))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def fill(folder):
    for name in (JOURNAL, "README.md", "config.json"):
        (folder / name).write_text("new")


def test_quantize_replaces_its_checkpoint_only_when_asked(tiny_copy, packed_copy):
    options = {"method": "rtn", "bits": 3, "group_size": 64, "progress": False, "threads": 1}
    with pytest.raises(NybbleError, match="overwrite=True"):
        nybble.quantize(tiny_copy, packed_copy, **options)
    with pytest.raises(NybbleError, match="already quantized"):
        nybble.quantize(packed_copy, packed_copy, overwrite=True, **options)
    with pytest.raises(NybbleError, match="replaces only a nybble checkpoint"):
        nybble.quantize(tiny_copy, tiny_copy, overwrite=True, **options)

    (tiny_copy / "LICENSE-MODEL").write_text("Terms")
    card = packed_copy / "README.md"
    card.write_text(card.read_text() + "My own words")
    nybble.quantize(tiny_copy, packed_copy, overwrite=True, **options)
    assert read_manifest(packed_copy).recipe.bits == 3
    assert "My own words" in card.read_text() and "gptq" not in card.read_text()
    assert not list(packed_copy.glob(".*"))
    with staged_folder(packed_copy, overwrite=True) as folder:
        fill(folder)
    assert contents(packed_copy) == {"README.md": b"new", "config.json": b"new"}


def test_a_checkpoint_of_format_1_is_replaced(tmp_path):
    output = shutil.copytree(FORMAT_1, tmp_path / "out", ignore=shutil.ignore_patterns("expected.json"))
    with staged_folder(output, overwrite=True) as folder:
        fill(folder)
    assert set(contents(output)) == {"README.md", "config.json"}


@pytest.mark.parametrize(
    "name", ["notes.txt", "my_licence_notes.md", "runs/a.csv", ".git/HEAD", "model-00009-of-00009.safetensors"]
)
def test_a_folder_with_anything_else_is_left_alone(packed_copy, name):
    (packed_copy / name).parent.mkdir(exist_ok=True)
    (packed_copy / name).write_text("theirs")
    before = contents(packed_copy)
    with pytest.raises(NybbleError, match="not part of its checkpoint"), staged_folder(packed_copy, overwrite=True):
        pass
    assert contents(packed_copy) == before


def test_a_failed_run_leaves_the_earlier_checkpoint(packed_copy):
    before = contents(packed_copy)
    with pytest.raises(KeyboardInterrupt), staged_folder(packed_copy, overwrite=True, resumable=True) as folder:
        fill(folder)
        raise KeyboardInterrupt
    assert contents(packed_copy) == before


def test_an_interruption_at_any_move_loses_neither_checkpoint(packed, tmp_path, monkeypatch):
    before = contents(packed)
    move = shutil.move
    for num_moves in range(len(before) + 2):
        output = shutil.copytree(packed, tmp_path / str(num_moves))
        allowed = list(range(num_moves))

        def interrupted(path, target, allowed=allowed):
            if not allowed:
                raise KeyboardInterrupt
            allowed.pop()
            move(path, target)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(shutil, "move", interrupted)
            with staged_folder(output, overwrite=True, resumable=True) as folder:
                fill(folder)
        with staged_folder(output, overwrite=True, resumable=True):
            assert contents(output) == before
        assert contents(output) == {"README.md": b"new", "config.json": b"new"}
