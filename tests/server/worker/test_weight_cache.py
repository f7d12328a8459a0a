"""Engines that map their weights: the same bits, a second start that reads no matrix, and experts left on disk."""

import contextlib
import dataclasses
import errno
import gc
import logging
import mmap
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import nybble
from nybble import NybbleError
from nybble_kernels.cpu.backend import CpuBackend
from nybble_kernels.cpu.weight_writer import WeightWriter
from nybble_model.checkpoint import Checkpoint
from nybble_model.compute import ComputeConfig
from nybble_model.planning.memory import Workload, plan_memory
from nybble_model.planning.paging import expert_bytes
from nybble_model.storage.weight_cache import CacheEntry, bytes_in_use
from nybble_server.config import EngineConfig
from nybble_server.engine.messages import Request
from nybble_server.engine.sampling_params import SamplingParams
from nybble_server.worker import model_runner, weight_names
from nybble_server.worker.rounding_survey import RoundingSurvey
from nybble_server.worker.startup import loader
from tests.company import drive
from tests.models import save_model

GGUF = Path(__file__).parents[2] / "model/gguf/fixtures"
SIZES = {"max_model_len": 32, "max_num_seqs": 2, "max_num_batched_tokens": 32}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("NYBBLE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [])  # the tests' folder may be in memory
    return tmp_path / "cache" / f"weights-{os.getuid()}"


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    source = save_model(tmp_path_factory.mktemp("source"), "mixtral", num_local_experts=16)
    return nybble.quantize(source, tmp_path_factory.mktemp("mixture"), method="rtn", samples=0, progress=False)


@pytest.fixture(scope="module")
def expected(mixture):
    return answer(start(mixture, "off"))


def start(folder, weight_cache="on", compute=None, **settings):
    compute = ComputeConfig(device="cpu", threads=1, **compute or {})
    return loader.start_engine(folder, EngineConfig(compute=compute, weight_cache=weight_cache, **SIZES | settings))[0]


def answer(engine):
    params = SamplingParams(max_tokens=6, temperature=0, logprobs=3, prompt_logprobs=1)
    return drive(engine, [Request(id=0, prompt=list(range(3, 29)), params=params)])


def forbid(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail(f"{name} was called"))


def the_file(cache):
    (path,) = cache.glob("*.weights")
    return path


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    with path.open("r+b") as file:
        file.write(data)


def first_expert_offset(engine):
    layers = engine.workers._runner._weights.cache._weights.file.index.layers
    return next(own[0].panels.offset for own in layers.values() if own[0].is_routed)


def leave_room_for(share_of_experts, folder, monkeypatch):
    checkpoint = Checkpoint(folder)
    (rank,) = plan_memory(checkpoint, Workload(on_gpu=False, activation_bytes=4, **SIZES), 1, [0]).ranks
    experts = expert_bytes(checkpoint, rank.shard)
    nbytes = (rank.weights_bytes + rank.working_bytes - (1 - share_of_experts) * experts.total) / 0.9
    monkeypatch.setattr("nybble_server.worker.memory_meter.free_memory_bytes", lambda **_: nbytes)


@pytest.mark.parametrize("name", ["deepseek2", "gpt-oss", "gemma4-experts", "gpt2", "qwen35moe"])
def test_a_gguf_file_gives_the_same_bits_from_the_cache_with_nothing_repacked(name, monkeypatch):
    monkeypatch.setattr(loader, "GrammarCompiler", lambda *_: None)  # these files have no tokenizer
    config = EngineConfig(compute=ComputeConfig(device="cpu", threads=1), **SIZES)

    def answer_with(weight_cache):
        own_config = dataclasses.replace(config, weight_cache=weight_cache)
        return answer(loader.start_engine(GGUF / f"{name}.gguf", own_config, lambda: "")[0])

    in_memory = answer_with("off")
    assert answer_with("on") == in_memory
    forbid(monkeypatch, CpuBackend, "load")
    assert answer_with("on") == in_memory


def test_a_second_start_reads_no_matrix_and_repeats_no_check(mixture, expected, monkeypatch, caplog):
    assert answer(start(mixture)) == expected and "probe is within" in caplog.text
    verified = []
    monkeypatch.setattr("nybble_model.storage.tensor_store.TensorStore.verify", lambda _, sums: verified.extend(sums))
    forbid(monkeypatch, CpuBackend, "load")
    forbid(monkeypatch, model_runner, "check_experts")
    forbid(monkeypatch, RoundingSurvey, "run")
    forbid(monkeypatch, loader, "replay_probe")
    assert answer(start(mixture)) == expected and "passed the start-up checks before" in caplog.text
    assert "model.norm.weight" in verified and not any(name.endswith(".codes") for name in verified)


def test_checks_are_repeated_unless_they_passed_with_these_settings_and_bits(mixture, cache, monkeypatch, caplog):
    def is_checked_anew(**settings):
        caplog.clear()
        start(mixture, **settings)
        return "experts match the probe" in caplog.text and "probe is within" in caplog.text

    def fail(*_):
        raise NybbleError("The probe failed.", "")

    start(mixture, verify=False)
    with monkeypatch.context() as failing, pytest.raises(NybbleError):
        failing.setattr(loader, "replay_probe", fail)
        start(mixture)
    assert is_checked_anew() and not is_checked_anew()
    flip(the_file(cache).with_suffix(".checks"), 5)
    assert is_checked_anew()
    monkeypatch.setattr(RoundingSurvey, "sample", lambda _: [0.0])
    assert is_checked_anew() and is_checked_anew(compute={"activations": "float"})
    assert "Writing" not in caplog.text


def test_a_file_is_stale_once_the_source_or_the_build_changes(tiny_copy, cache, monkeypatch):
    before = answer(start(tiny_copy))
    weights = tiny_copy / "model.safetensors"
    status = weights.stat()
    flip(weights, status.st_size // 2 // 4 * 4 + 2)
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    gc.collect()
    assert before != answer(start(tiny_copy)) == answer(start(tiny_copy, "off"))
    earlier = the_file(cache)
    monkeypatch.setattr(weight_names, "_build_digest", lambda _: "another")
    gc.collect()
    start(tiny_copy)
    assert the_file(cache) != earlier


def test_a_damaged_file_is_written_again_or_restored(mixture, expected, cache, caplog):
    expert_offset = first_expert_offset(start(mixture))
    path = the_file(cache)
    sound = path.read_bytes()
    for offset, said in [(9, "will be written again"), (-50, "will be written again"), (expert_offset, "restored")]:
        caplog.clear()
        flip(path, offset)
        assert answer(start(mixture)) == expected
        assert said in caplog.text and path.read_bytes() == sound


def test_damage_that_cannot_be_mended_stops_the_answer_and_the_next_start_recovers(mixture, expected, cache, tmp_path):
    copy = shutil.copytree(mixture, tmp_path / "copy")
    engine = start(copy)
    flip(the_file(cache), first_expert_offset(engine))
    copy.rename(tmp_path / "moved")
    with pytest.raises(NybbleError, match="expert 0 of .* cannot be restored .* Start again"):
        answer(engine)
    engine = start(tmp_path / "moved")
    flip(the_file(cache), 9)
    with pytest.raises(NybbleError, match="is damaged: .* Start again"):
        answer(engine)
    assert answer(start(tmp_path / "moved")) == expected


def test_a_finished_file_serves_from_a_read_only_folder(mixture, expected, monkeypatch, caplog):
    def read_only(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    start(mixture, verify=False)
    monkeypatch.setattr("nybble_model.storage.weight_cache._open_private", read_only)
    monkeypatch.setattr(os, "utime", read_only)
    assert answer(start(mixture)) == expected and "will repeat the start-up checks" in caplog.text


def test_replicas_that_start_together_write_one_file_and_release_it(mixture, expected, cache, caplog):
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: answer(start(mixture)), range(3))) == [expected] * 3
    assert caplog.text.count("Writing the repacked") == 1
    assert sorted(path.suffix for path in cache.iterdir()) == ["", ".checks", ".weights"]
    gc.collect()
    assert bytes_in_use() == 0


@pytest.mark.parametrize("fault", ["read-only", "fills up", "bound"])
def test_a_cache_that_cannot_be_written_is_refused_with_the_remedy(mixture, cache, fault, monkeypatch):
    def fail(*_):
        number = errno.EROFS if fault == "read-only" else errno.ENOSPC
        raise OSError(number, os.strerror(number))

    settings = {"weight_cache_bytes": 1000} if fault == "bound" else {}
    if fault != "bound":
        monkeypatch.setattr(*((CacheEntry, "_claim") if fault == "read-only" else (WeightWriter, "_flush")), fail)
    cause = {"read-only": "Read-only", "fills up": "No space", "bound": "--weight-cache-bytes"}[fault]
    with pytest.raises(NybbleError, match=f"{cause}.* leave out --weight-cache on"):
        start(mixture, **settings)
    leave_room_for(0.8, mixture, monkeypatch)
    with pytest.raises(NybbleError, match="does not fit in memory without the cache"):
        start(mixture, "auto", **settings)
    assert {path.name for path in cache.iterdir()} <= {"lock"}


def test_a_mixture_starts_with_room_for_some_of_its_experts(mixture, expected, monkeypatch, caplog):
    leave_room_for(0.5, mixture, monkeypatch)
    engine = start(mixture, "auto")
    assert answer(engine) == expected and "read from the disk when tokens choose them" in caplog.text
    assert engine.workers.memory()[0].mapped.read_bytes is not None
    with pytest.raises(NybbleError, match="does not fit.* Without --weight-cache off"):
        start(mixture, "off")
    monkeypatch.setattr(CacheEntry, "is_in_memory", True)
    with pytest.raises(NybbleError, match="in memory, not on a disk"):
        start(mixture, "auto")
    leave_room_for(0.1, mixture, monkeypatch)
    with pytest.raises(NybbleError, match="even with experts left on disk.* Use fewer bits"):
        start(mixture, "auto")


@pytest.mark.skipif(not psutil.LINUX, reason="reads the process's memory map")
def test_only_resident_weights_count_as_memory(mixture, cache):
    engine = start(mixture)
    whole = start(mixture, "off").workers.memory()[0].weights_bytes
    weights = engine.workers._runner._weights.cache
    weights._weights.file._mapping.madvise(mmap.MADV_DONTNEED)
    weights._meter._next_walk_s, weights._meter._others_bytes = 0, None
    (memory,) = engine.workers.memory()
    assert memory.all_weights_bytes == whole and memory.weights_bytes < whole / 4
    answer(engine)
    assert engine.workers.memory()[0].weights_bytes > whole / 2


def test_each_rank_has_a_file_and_all_recall_their_checks(mixture, cache, caplog):
    answers = []
    for _ in range(2):
        engine = start(mixture, tensor_parallel_size=2)
        with contextlib.closing(engine.workers):
            answers.append(answer(engine))
    assert answers[0] == answers[1] and len(list(cache.glob("*.weights"))) == 2
    assert caplog.text.count("probe is within") == caplog.text.count("passed the start-up checks before") == 1


def test_a_model_that_fits_is_not_mapped_unasked_and_other_back_ends_refuse(mixture, cache):
    assert start(mixture, "auto").workers.memory()[0].mapped is None and not cache.exists()
    with pytest.raises(NybbleError, match="reference back end has no weight cache"):
        start(mixture, compute={"backend": "reference"})
    with pytest.raises(NybbleError, match="no use with --weight-cache off"):
        EngineConfig(weight_cache="off", weight_cache_bytes=5)
