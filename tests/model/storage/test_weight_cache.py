"""The weight cache's folder: its bound, its locks and its privacy."""

import os
import shutil
import stat
import threading

import pytest

from nybble_model.storage.weight_cache import CacheEntry, CacheError, bytes_in_use


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NYBBLE_CACHE_DIR", str(tmp_path))
    return tmp_path / f"weights-{os.getuid()}"


def add(name, nbytes=100, most_bytes=300):
    entry = CacheEntry(name, most_bytes)
    with entry.writing() as file:
        entry.reserve(nbytes)
        entry.publish(file)
    entry.open().close()
    return entry


def names(folder):
    return sorted(path.name.removesuffix(".weights") for path in folder.iterdir() if path.name != "lock")


def test_the_least_recently_used_file_that_no_server_maps_is_evicted_with_its_record(folder):
    a, b, c = add("a-1"), add("b-1"), add("c-1")
    c.write_checks(b"passed")
    with a.open():
        c.open().close()
        b.open().close()
        add("d-1")
        assert names(folder) == ["a-1", "b-1", "d-1"]
        assert bytes_in_use() == 100 and bytes_in_use(other_than="a-") == 0
        with pytest.raises(CacheError, match="running servers use .* Pass --weight-cache-bytes 1g"):
            add("e-1", 201)
        assert names(folder) == ["a-1", "b-1", "d-1"]  # nothing went in vain


def test_a_file_that_is_being_written_counts_and_one_that_was_abandoned_goes(folder):
    entry = CacheEntry("a-1", 300)
    (folder / "killed-1.partial").write_bytes(bytes(300))
    with entry.writing():
        entry.reserve(250)
        assert names(folder) == ["a-1.partial"] and entry.open() is None
        with pytest.raises(CacheError):
            add("b-1")
    assert names(folder) == []


def test_a_stale_file_goes_once_no_server_maps_it(folder):
    with add("a-1", 1).open():
        add("a-2", 1)
        assert names(folder) == ["a-1", "a-2"]
    add("a-3", 1)
    assert names(folder) == ["a-3"]


def test_a_full_disk_is_made_room_on_or_named(folder, monkeypatch):
    add("a-1")
    usage = shutil.disk_usage(folder)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(total=1000, free=60))
    with pytest.raises(CacheError, match="The disk of .* lacks .* Set NYBBLE_CACHE_DIR"):
        add("b-1", 111)
    add("b-1", 110)
    assert names(folder) == ["b-1"]


def test_a_second_writer_waits_and_then_finds_the_first_ones_file():
    first, second = CacheEntry("a-1", 300), CacheEntry("a-1", 300)
    seen = []

    def follow():
        with second.writing(), second.open() as file:
            seen.append(file.read())

    follower = threading.Thread(target=follow)
    with first.writing() as file:
        follower.start()
        follower.join(0.2)
        file.write(b"whole")
        file.flush()
        first.publish(file)
    follower.join()
    assert seen == [b"whole"]


def test_its_files_are_private_and_a_folder_that_others_could_fill_is_refused(folder, tmp_path):
    add("a-1").write_checks(b"passed")
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}
    folder.chmod(0o770)
    CacheEntry("a-1", 300)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    folder.chmod(0o777)
    with pytest.raises(PermissionError):
        CacheEntry("a-1", 300)
    folder.rename(tmp_path / "elsewhere").chmod(0o700)
    folder.symlink_to(tmp_path / "elsewhere")
    with pytest.raises(PermissionError):
        CacheEntry("a-1", 300)
