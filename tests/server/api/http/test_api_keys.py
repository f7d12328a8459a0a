"""Several keys, and a key file that changes under a running server."""

import os
import random

import pytest
from starlette.datastructures import Headers

from nybble_model.errors import NybbleError
from nybble_server.api.http import api_keys
from nybble_server.api.http.api_keys import MAX_FILE_BYTES, ApiKeys, KeyFile
from tests.processes import request, wait_for
from tests.server.api.scripted import scripted

OLD, NEW, FIXED = "sk-old-4711", "sk-new#0815==", "sk-fixed"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "keys").write_text(f"{OLD}\n")
    return tmp_path / "keys"


@pytest.fixture
def said(monkeypatch):
    lines = []
    for level in ("info", "error"):
        monkeypatch.setattr(api_keys.log, level, lambda text, *values: lines.append(text % values))
    return lines


def accepted(file, *candidates):
    keys = ApiKeys((), file)
    return [key for key in candidates if keys.find_fault(Headers({"x-api-key": key})) is None]


def settle(file):
    file.poll()
    file.poll()


@pytest.mark.parametrize(
    "data",
    [
        f"{OLD}\n{NEW}".encode(),
        f"{OLD}\r\n{NEW}\r\n".encode("utf-8-sig"),
        f"{OLD}\r\n{NEW}\r\n".encode("utf-16"),
        f"{OLD}\r{NEW}\r".encode(),
        f"# Zoë's keys, 2 of them\n\n  {OLD}\t# until May\n{NEW}\u00a0\n#sk-revoked\n{OLD}\n".encode(),
    ],
)
def test_a_file_is_read_as_people_save_it(path, data):
    path.write_bytes(data)
    file = KeyFile(path)
    assert len(file.digests) == 2
    assert accepted(file, OLD, NEW, "sk-revoked", "#sk-revoked", "#", "") == [OLD, NEW]


@pytest.mark.parametrize("line", ["{} {}", "{},{}", '"{}"', "{};", "alice: {}", "- {}", "{}\u200b", "“{}”"])
def test_a_line_that_is_not_plainly_one_key_is_named_and_not_quoted(path, line):
    path.write_text("# keys\n" + line.format(OLD, NEW))
    with pytest.raises(NybbleError, match="Line 2 of the key file") as refusal:
        KeyFile(path)
    assert "sk-" not in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "words"),
    [("", "is empty"), (" \n", "is empty"), ("# none", "only comments"), ("k" * (MAX_FILE_BYTES + 1), "larger")],
    ids=["empty", "blank", "comments", "large"],
)
def test_a_server_does_not_start_on_a_file_without_keys(path, text, words):
    path.write_text(text)
    with pytest.raises(NybbleError, match=words):
        KeyFile(path)


def test_only_a_regular_file_will_do(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, words in {"pipe": "not a regular file", ".": "not a regular file", "absent": "Cannot read"}.items():
        with pytest.raises(NybbleError, match=words):
            KeyFile(tmp_path / name)


@pytest.mark.parametrize("data", [None, b"", b"\n", OLD[:4].encode(), b"\0" * 12, b"sk-\xff\xfe", b"sk-a sk-b"])
def test_an_unusable_file_leaves_the_earlier_keys_until_it_is_mended(path, said, data):
    file = KeyFile(path)
    path.unlink()
    if data is not None:
        path.write_bytes(data)
    settle(file)
    settle(file)
    assert accepted(file, OLD, OLD[:4], "", "sk-a") == [OLD]
    assert file.fault and len(said) == 1 and "sk-" not in said[0]

    path.write_text(OLD)
    settle(file)
    assert file.fault is None and accepted(file, OLD) == [OLD]


def test_no_beginning_of_a_key_is_accepted_while_the_file_is_written(path):
    file = KeyFile(path)
    beginnings = [NEW[:length] for length in range(len(NEW))]
    for beginning in beginnings:
        path.write_text(beginning)
        file.poll()
        assert accepted(file, OLD, *beginnings) == [OLD]
    path.write_text(NEW)
    settle(file)
    assert accepted(file, OLD, NEW, *beginnings) == [NEW]


def test_a_file_that_is_cut_anywhere_accepts_no_key_that_it_never_held(path):
    rng = random.Random(0)
    keys = [rng.randbytes(6).hex() for _ in range(3)]
    text = f"# team\n{keys[0]}  # alice\n{keys[1]}\n{keys[2]}\n"
    for length in range(len(text)):
        path.write_text(text)
        file = KeyFile(path)
        whole = file.digests
        path.write_text(text[:length])
        settle(file)
        assert file.digests <= whole


def test_a_shorter_key_is_taken_once_its_line_has_ended(path):
    file = KeyFile(path)
    path.write_text(OLD[:-1] + "\n")
    settle(file)
    assert accepted(file, OLD, OLD[:-1]) == [OLD[:-1]]


def test_commenting_out_every_key_refuses_everyone(path):
    file = KeyFile(path)
    path.write_text(f"# {OLD}\n")
    settle(file)
    assert accepted(file, OLD, "", "#") == [] and file.fault is None
    assert ApiKeys((), file).find_fault(Headers()) == "missing"


def test_keys_rotate_as_kubernetes_swaps_a_secret(tmp_path, monkeypatch):
    monkeypatch.setattr(api_keys, "POLL_INTERVAL_S", 0.02)
    volume = tmp_path / "secret"

    def publish(version, text):
        (volume / version).mkdir(parents=True)
        (volume / version / "keys").write_text(text)
        (volume / "..data_tmp").symlink_to(version)
        (volume / "..data_tmp").replace(volume / "..data")

    publish("..1", OLD)
    (volume / "keys").symlink_to("..data/keys")
    with scripted(tmp_path / "model", "qwen3", api_key=[FIXED, "sk-other"], api_key_file=volume / "keys") as model:

        def status(key):
            return request(f"{model.url}/v1/models", headers={"Authorization": f"Bearer {key}"})[0]

        def metrics():
            return request(f"{model.url}/metrics")[1].decode()

        assert [status(key) for key in (FIXED, "sk-other", OLD, NEW, OLD[:-1], "")] == [200, 200, 200, 401, 401, 401]
        assert 'nybble_api_key_refusals_total{reason="wrong"} 2.0' in metrics()
        assert 'nybble_api_key_refusals_total{reason="missing"} 1.0' in metrics()

        publish("..2", f"{OLD}\n{NEW}")
        wait_for(lambda: "nybble_api_keys 4.0" in metrics())
        assert [status(OLD), status(NEW)] == [200, 200]
        publish("..3", "")
        wait_for(lambda: "nybble_api_key_file_ok 0.0" in metrics())
        assert [status(OLD), status(NEW), status("")] == [200, 200, 401]
        publish("..4", NEW)
        wait_for(lambda: "nybble_api_key_file_ok 1.0" in metrics())
        assert [status(OLD), status(NEW), status(FIXED)] == [401, 200, 200]
        assert "sk-" not in metrics() + repr(model.state.config)
