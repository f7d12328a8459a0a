"""The revision and the fingerprint that tell a canary from the old model."""

import json
import shutil
from pathlib import Path

import pytest

from nybble_model.storage import digests, provenance
from nybble_model.storage.provenance import read_provenance
from tests.models import edit_json

COMMIT = "0123456789abcdef" * 2 + "01234567"
FORMAT_1 = Path(__file__).parents[2] / "released" / "format-1"


def fingerprint(folder):
    return read_provenance(folder).fingerprint


def edit_manifest(folder, change):
    fields = json.loads((folder / "nybble.json").read_text())
    change(fields)
    (folder / "nybble.json").write_text(json.dumps(fields))


def test_a_copy_has_the_same_fingerprint_whatever_lies_beside_it(tiny, tiny_copy, packed, packed_copy):
    for copy in (tiny_copy, packed_copy):
        (copy / "README.md").write_text("A model.")
    edit_manifest(packed_copy, lambda fields: fields["cost"].update(seconds=1e6))
    assert read_provenance(tiny_copy) == read_provenance(tiny)
    assert read_provenance(packed_copy) == read_provenance(packed)
    assert len({fingerprint(tiny), fingerprint(packed), fingerprint(FORMAT_1)}) == 3


def test_one_bit_of_one_weight_changes_it(tiny, tiny_copy):
    data = bytearray((tiny_copy / "model.safetensors").read_bytes())
    data[len(data) // 2] ^= 1
    (tiny_copy / "model.safetensors").write_bytes(data)
    assert fingerprint(tiny_copy) != fingerprint(tiny)


def test_a_change_of_mode_while_the_weights_are_hashed_does_no_harm(tiny, tiny_copy, monkeypatch):
    expected = fingerprint(tiny)

    def digest_during_a_mount(path):
        path.chmod(0o660)
        return digests.bytes_digest(path)

    monkeypatch.setattr(digests, "_SETTLED_NS", -1)
    monkeypatch.setattr(digests, "_REMEMBERED_BYTES", 0)
    monkeypatch.setattr(provenance, "bytes_digest", digest_during_a_mount)
    assert fingerprint(tiny_copy) == expected


def test_a_checkpoints_checksums_stand_for_its_weights(packed, packed_copy):
    edit_manifest(packed_copy, lambda fields: fields["checksums"].update({min(fields["checksums"]): "crc32:00000000"}))
    assert fingerprint(packed_copy) != fingerprint(packed)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer_config.json"])
def test_the_files_that_decide_the_answers_change_it(tiny, tiny_copy, name):
    edit_json(tiny_copy / name, edited=True)
    assert fingerprint(tiny_copy) != fingerprint(tiny)


def test_a_snapshot_of_the_hub_has_its_commit_and_the_folders_fingerprint(tiny, tmp_path):
    snapshot = tmp_path / "models--a--b" / "snapshots" / COMMIT
    shutil.copytree(tiny, snapshot, copy_function=lambda source, link: Path(link).symlink_to(source))
    assert (read_provenance(snapshot).revision, read_provenance(tiny).revision) == (COMMIT, None)
    assert fingerprint(snapshot) == fingerprint(tiny)


def test_weights_in_the_hubs_cache_are_known_by_the_name_of_their_blob(tiny, tmp_path, monkeypatch):
    expected = fingerprint(tiny)
    snapshot = shutil.copytree(tiny, tmp_path / "snapshots" / COMMIT)
    weights = snapshot / "model.safetensors"
    blob = Path("../../blobs", digests.bytes_digest(weights))
    (tmp_path / "blobs").mkdir()
    weights.rename(snapshot / blob)
    weights.symlink_to(blob)
    monkeypatch.setattr(provenance, "remembered_digest", lambda *_: pytest.fail("the weights were read"))
    assert fingerprint(snapshot) == expected


def test_a_checkpoint_has_its_sources_commit_until_it_has_one_of_its_own(packed_copy, tmp_path):
    edit_manifest(packed_copy, lambda fields: fields["source"].update(revision="f" * 40))
    assert read_provenance(packed_copy).revision == "f" * 40
    assert read_provenance(shutil.copytree(packed_copy, tmp_path / "snapshots" / COMMIT)).revision == COMMIT
