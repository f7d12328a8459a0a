"""A folder appears whole or not at all, and nobody else's file is lost."""

import contextlib
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import nybble
from nybble import NybbleError
from nybble_model.storage.file_errors import writing
from nybble_model.storage.hub import resolve_model
from nybble_model.storage.staging import JOURNAL, OutputTakenError, staged_folder

OURS = ["README.md", "config.json", "model.safetensors", "templates/a.jinja"]


def fill(folder):
    (folder / "templates").mkdir(exist_ok=True)
    for name in [JOURNAL, *OURS]:
        (folder / name).write_text("ours")


def texts(folder):
    return {path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("exists", [False, True])
def test_a_failed_write_leaves_nothing(tmp_path, exists):
    output = tmp_path / "out"
    if exists:
        output.mkdir()
    with pytest.raises(NybbleError, match="No space left.*free space"), staged_folder(output) as folder:
        (folder / "config.json").touch()
        with writing(folder):
            raise OSError(28, "No space left on device")
    assert list(tmp_path.rglob("*")) == [output] * exists


@pytest.mark.parametrize("exists", [False, True])
def test_the_lock_of_a_killed_writer_holds_nobody_up(tmp_path, exists):
    output = tmp_path / "out"
    if exists:
        output.mkdir()
    (output / ".nybble-partial.lock" if exists else tmp_path / ".out.nybble-partial.lock").touch()
    with staged_folder(output) as folder:
        (folder / "config.json").touch()
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "config.json"]


@pytest.mark.parametrize("exists", [False, True])
def test_one_of_several_racing_writers_wins_and_the_others_are_told(tmp_path, exists):
    output = tmp_path / "out"
    if exists:
        output.mkdir()

    def write(_):
        for _ in range(200):
            with contextlib.suppress(OutputTakenError):
                with staged_folder(output) as folder:
                    (folder / "config.json").touch()
                return "won"
        return "told"

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(write, range(4))) == ["told", "told", "told", "won"]
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "config.json"]


def test_an_existing_or_busy_output_is_left_alone(tmp_path):
    with staged_folder(tmp_path / "out") as folder:
        (folder / "ours").touch()
        with pytest.raises(NybbleError, match="Another process"), staged_folder(tmp_path / "out"):
            pass
    with pytest.raises(NybbleError, match="already exists"), staged_folder(tmp_path / "out"):
        pass
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "ours"]


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("name", OURS)
def test_a_file_that_is_put_in_the_output_during_a_run_is_kept_and_so_is_the_work(tmp_path, exists, name):
    output = tmp_path / "out"
    if exists:
        output.mkdir()
    top_name = name.split("/")[0]
    message = f"{top_name} was put there.*resumes"
    with pytest.raises(NybbleError, match=message), staged_folder(output, resumable=True) as folder:
        fill(folder)
        (output / name).parent.mkdir(parents=True, exist_ok=True)
        (output / name).write_text("theirs")
    with pytest.raises(NybbleError, match=f"holds '{top_name}'.*resumes"), staged_folder(output, resumable=True):
        pass
    assert (output / name).read_text() == "theirs"

    (output / top_name).rename(tmp_path / "aside")
    with staged_folder(output, resumable=True):
        pass
    assert texts(output) == dict.fromkeys(OURS, "ours")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["aside", "out"]


def test_a_file_of_another_name_stays_beside_the_model(tmp_path):
    with staged_folder(tmp_path / "out", resumable=True) as folder:
        fill(folder)
        (tmp_path / "out").mkdir()
        (tmp_path / "out" / "log").write_text("theirs")
    assert texts(tmp_path / "out") == dict.fromkeys(OURS, "ours") | {"log": "theirs"}


def test_a_half_published_file_that_was_then_edited_is_not_taken_back(tmp_path, monkeypatch):
    move = shutil.move

    def interrupted(path, target):
        if path.name == "config.json":
            raise KeyboardInterrupt
        move(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "move", interrupted)
        with staged_folder(tmp_path, resumable=True) as folder:
            fill(folder)
    (tmp_path / "README.md").write_text("theirs")
    with pytest.raises(NybbleError, match="holds 'README.md'"), staged_folder(tmp_path, resumable=True):
        pass
    assert (tmp_path / "README.md").read_text() == "theirs" and not (tmp_path / "model.safetensors").exists()


def test_a_link_in_place_of_the_staging_folder_or_the_output_is_not_followed(tmp_path):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs" / "file").write_text("theirs")
    (tmp_path / ".out.nybble-partial").symlink_to("theirs")
    with pytest.raises(NybbleError, match="is a link"), staged_folder(tmp_path / "out"):
        pass
    (tmp_path / "dangling").symlink_to("absent")
    with pytest.raises(NybbleError, match="already exists"), staged_folder(tmp_path / "dangling"):
        pass
    assert texts(tmp_path / "theirs") == {"file": "theirs"} and (tmp_path / "dangling").is_symlink()


@pytest.mark.parametrize("exists", [False, True])
def test_an_unfinished_output_is_not_taken_for_a_hub_id_or_a_damaged_model(tmp_path, exists):
    output = tmp_path / "out"
    if exists:
        output.mkdir()
    with staged_folder(output, resumable=True) as folder:
        (folder / JOURNAL).write_text("{}")
        with pytest.raises(NybbleError, match="unfinished `nybble quantize`"):
            resolve_model(output)


def test_an_output_that_is_the_model_itself_gets_no_advice_to_remove_it(tiny):
    with pytest.raises(NybbleError, match="not an empty folder") as refusal:
        nybble.export(tiny, tiny)
    assert "Remove" not in refusal.value.remedy
