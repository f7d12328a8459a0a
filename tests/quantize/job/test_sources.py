"""A source is known by its content, a job never mixes two, and unfinished work is never thrown away."""

import errno
import hashlib
import json
import os
import shutil
import stat
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save

import nybble
from nybble import NybbleError
from nybble.locate import locate_model
from nybble_model.checkpoint import Checkpoint
from nybble_model.compute import ComputeConfig
from nybble_model.storage import digests, writer
from nybble_quantize.calibration.stream import Stream
from nybble_quantize.job import layer_quantizer
from nybble_server.config import ModelConfig
from tests.models import edit_json

QUICK = {"samples": 0, "progress": False}
ONE_WINDOW = {"windows": 1, "seq_len": 64, "progress": False}


@pytest.fixture(autouse=True)
def _quick_and_apart(monkeypatch, tmp_path_factory):
    monkeypatch.setattr("nybble_quantize.quality.evidence.MAX_TOKENS", 512)
    monkeypatch.setenv("NYBBLE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


def retrain(folder, *, by_rename=False):
    """Other weights, with the old path, size and time."""
    path = folder / "model.safetensors"
    before = path.stat()
    tensors = load_file(path)
    tensors["model.layers.1.mlp.down_proj.weight"] = -tensors["model.layers.1.mlp.down_proj.weight"]
    data = save(tensors, metadata={"format": "pt"})
    assert len(data) == before.st_size
    written = folder / "new" if by_rename else path
    written.write_bytes(data)
    os.utime(written, ns=(before.st_atime_ns, before.st_mtime_ns))
    written.replace(path)


def after_call(monkeypatch, owner, name, action, *, number=2):
    """Run `action` once, when that function has returned for that many times."""
    function, calls = getattr(owner, name), []

    def watched(*arguments):
        result = function(*arguments)
        calls.append(None)
        if len(calls) == number:
            action()
        return result

    monkeypatch.setattr(owner, name, watched)


def interrupt():
    raise KeyboardInterrupt


def killed_run(source, output, **settings):
    """The staging folder of a run that was stopped with two steps done."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        after_call(patch, writer.ShardWriter, "write", interrupt, number=3)
        nybble.quantize(source, output, **settings)
    return output.with_name(f".{output.name}.nybble-partial")


def contents(folder, pattern="*"):
    return {path.name: path.read_bytes() for path in folder.glob(pattern)}


@pytest.mark.parametrize(
    "change",
    [
        retrain,
        lambda folder: retrain(folder, by_rename=True),
        lambda folder: edit_json(folder / "config.json", rms_norm_eps=0.1),
        lambda folder: edit_json(folder / "tokenizer_config.json", eos_token="a"),
        lambda folder: (folder / "added_tokens.json").write_text("{}"),
    ],
)
@pytest.mark.parametrize("job", ["quantize", "export", "evaluate"])
def test_a_source_that_changes_during_a_job_is_an_error(tiny_copy, tmp_path, monkeypatch, job, change):
    after_call(monkeypatch, writer.ShardWriter, "write", lambda: change(tiny_copy))
    if job == "evaluate":
        after_call(monkeypatch, Stream, "advance", lambda: change(tiny_copy), number=1)
    with pytest.raises(NybbleError, match="changed while it was being read"):
        if job == "evaluate":
            nybble.evaluate(tiny_copy, **ONE_WINDOW)
        else:
            getattr(nybble, job)(tiny_copy, tmp_path / "out", **(QUICK if job == "quantize" else {}))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_an_opened_model_never_reads_a_file_that_took_its_place(tiny_copy, name):
    if name.endswith(".bin"):
        torch.save(load_file(tiny_copy / "model.safetensors"), tiny_copy / name)
        (tiny_copy / "model.safetensors").unlink()
    head = Checkpoint(tiny_copy).matrices["lm_head"]
    Path(shutil.copy2(tiny_copy / name, tiny_copy / "new")).replace(tiny_copy / name)
    with pytest.raises(NybbleError, match=f"{name} changed while"):
        head.read()


def test_a_new_mode_for_the_source_does_not_stop_a_run(tiny_copy, tmp_path, monkeypatch):
    after_call(monkeypatch, writer.ShardWriter, "write", lambda: [path.chmod(0o400) for path in tiny_copy.iterdir()])
    assert nybble.inspect(nybble.quantize(tiny_copy, tmp_path / "out", **QUICK))["format"] == "nybble"


@pytest.mark.parametrize("failing", ["model.safetensors", "tokenizer.json", "model-00001-of-00004.safetensors"])
def test_a_passing_read_error_is_called_so_and_loses_no_work(tiny, tmp_path, monkeypatch, failing):
    expected = contents(nybble.quantize(tiny, tmp_path / "whole", **QUICK), "*.safetensors")
    staging = killed_run(tiny, tmp_path / "q", **QUICK)
    open_path = Path.open

    def flaky(path, mode="r", *arguments, **options):
        if path.name == failing and "r" in mode:
            raise OSError(errno.EIO, "Input/output error")
        return open_path(path, mode, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(NybbleError, match=f"^Cannot read .*{failing}: Input.*resumes"):
        start_failing = partial(patch.setattr, Path, "open", flaky)
        after_call(patch, layer_quantizer.LayerQuantizer, "__init__", start_failing, number=1)
        nybble.quantize(tiny, tmp_path / "q", **QUICK)
    assert len(json.loads((staging / "journal.json").read_text())["entries"]) >= 2
    assert contents(nybble.quantize(tiny, tmp_path / "q", **QUICK), "*.safetensors") == expected


def test_another_command_for_a_killed_runs_output_is_refused_with_the_difference(tiny, tiny_copy, tmp_path):
    (tmp_path / "text.txt").write_text("Some text. " * 50)
    settings = {"bits": 3, "calibration": tmp_path / "text.txt", "samples": 2, "seq_len": 32, "progress": False}
    staging = killed_run(tiny_copy, tmp_path / "q", **settings)
    before = contents(staging)
    for changes, difference in [
        ({"bits": None}, ": --bits was 3 and is now 4. "),
        ({"overrides": ["lm_head=8"]}, ": --override was not given and is now lm_head=8. "),
        ({"method": "gptq", "samples": 1}, ": --method was auto and is now gptq; --samples was 2 and is now 1. "),
        ({"calibration": None}, ": the text of --calibration has changed. "),
    ]:
        with pytest.raises(NybbleError, match=f"{difference}.*delete {staging} to start over"):
            nybble.quantize(tiny_copy, tmp_path / "q", **settings | changes)
    with pytest.raises(NybbleError, match="unfinished `nybble quantize`"):
        nybble.export(tiny_copy, tmp_path / "q")
    retrain(tiny_copy)
    with pytest.raises(NybbleError, match=": the source's weights or config has changed"):
        nybble.quantize(tiny_copy, tmp_path / "q", **settings)
    assert contents(staging) == before
    # The same model in another place, and the same settings in other words
    nybble.quantize(tiny, tmp_path / "q", **settings | {"bits": 3.0, "device": "cpu", "allocation": "measured"})
    assert not staging.exists()


def test_the_journal_of_another_version_is_left_alone(tiny, tmp_path):
    staging = killed_run(tiny, tmp_path / "q", **QUICK)
    edit_json(staging / "journal.json", identity="a hash")
    before = contents(staging)
    with pytest.raises(NybbleError, match="another version"):
        nybble.quantize(tiny, tmp_path / "q", **QUICK)
    assert contents(staging) == before


def test_the_copy_for_bits_follows_the_content_and_is_private(tiny, tiny_copy):
    def cached(**settings):
        return locate_model(tiny_copy, ModelConfig(bits=4, **settings), ComputeConfig())

    first = cached()
    assert all(stat.S_IMODE(path.stat().st_mode) & 0o077 == 0 for path in [first, *first.iterdir()])
    (tiny_copy / "model.safetensors").touch()
    assert cached() == first
    retrain(tiny_copy)
    assert contents(cached(), "*.safetensors") != contents(first, "*.safetensors")


def test_a_large_file_is_hashed_once_until_it_is_written_to(tiny_copy, monkeypatch):
    path, reads = tiny_copy / "model.safetensors", []

    def counted(path):
        reads.append(path)
        return digests.bytes_digest(path)

    monkeypatch.setattr(digests, "_REMEMBERED_BYTES", 0)
    monkeypatch.setattr(digests, "_SETTLED_NS", -(10**9))
    for num_reads in (1, 2):
        expected = hashlib.sha256(path.read_bytes()).hexdigest()
        assert [digests.remembered_digest(path, counted) for _ in range(2)] == [expected] * 2
        assert len(reads) == num_reads
        stamp = digests.FileStamp.of(path)
        retrain(tiny_copy)
        while digests.FileStamp.of(path) == stamp:  # within one tick of the file system's clock
            os.utime(path, ns=(0, stamp.mtime_ns))


def test_eval_finds_the_original_by_its_content_and_does_without_it(tiny_copy, tmp_path, monkeypatch, caplog):
    packed = nybble.quantize(tiny_copy, tmp_path / "elsewhere" / "q", **QUICK)
    expected = nybble.evaluate(packed, against=tiny_copy, **ONE_WINDOW)
    alone = expected | {"kl": None, "top1": None, "original_perplexity": None}
    edit_json(tiny_copy / "generation_config.json", temperature=0.5)
    assert nybble.evaluate(packed, **ONE_WINDOW) == expected

    beside = tiny_copy.rename(packed.with_name(tiny_copy.name))
    assert nybble.evaluate(packed, **ONE_WINDOW) == expected and not caplog.messages
    retrain(beside)
    assert nybble.evaluate(packed, **ONE_WINDOW) == alone
    assert nybble.evaluate(packed, against=beside, **ONE_WINDOW)["kl"] > expected["kl"]
    shutil.rmtree(beside)
    assert nybble.evaluate(packed, **ONE_WINDOW) == alone
    assert ["is not the one" in message for message in caplog.messages] == [True, True, False]


def test_the_source_of_a_version_1_checkpoint_is_known_by_its_perplexity(tiny_copy, tmp_path):
    packed = nybble.quantize(tiny_copy, tmp_path / "q", **QUICK)
    source = {"model": str(tiny_copy), "revision": None}
    edit_json(packed / "nybble.json", format_version=1, source=source, files=..., sensitivity_kind=...)
    assert nybble.evaluate(packed, **ONE_WINDOW)["kl"] > 0
    retrain(tiny_copy)
    assert nybble.evaluate(packed, **ONE_WINDOW)["kl"] is None


@pytest.mark.parametrize(("allocation", "kind"), [("auto", "estimated"), ("measured", "measured")])
def test_sensitivities_are_named_as_what_they_are(tiny, tmp_path, allocation, kind):
    settings = {"method": "gptq", "group_size": 64, "samples": 2, "seq_len": 32, "progress": False}
    packed = nybble.quantize(tiny, tmp_path / "q", allocation=allocation, **settings)
    assert nybble.inspect(packed)["sensitivity_kind"] == kind
    assert f"{kind} sensitivity" in (packed / "README.md").read_text()
    assert ("Estimated sensitivity" in (packed / "report.html").read_text()) == (kind == "estimated")
