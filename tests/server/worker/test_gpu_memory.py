"""Sizing a GPU's KV cache from what a trial leaves free, on a stand-in for the card, and running out of memory."""

import gc
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nybble import LLM, NybbleError
from nybble_model.compute import ComputeConfig
from nybble_server.config import EngineConfig
from nybble_server.engine.plan import Limits, PoolSize
from nybble_server.worker.memory_meter import MemoryMeter
from nybble_server.worker.startup.loader import start_engine
from nybble_server.worker.trial_steps import largest_plans
from tests.models import save_model
from tests.server.worker.stand_ins import SoundKernels, use_backend

MB = 10**6
TOTAL = 2000 * MB


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    """A token takes 512 bytes of KV cache."""
    folder = save_model(tmp_path_factory.mktemp("long"), max_position_embeddings=60_000, head_dim=32)
    gc.freeze()  # or each of a start's collections would walk all of transformers
    yield folder
    gc.unfreeze()


class Card:
    """Answers for torch.cuda. Graphs hold memory while they live, and steps until the cache is emptied."""

    def __init__(self, monkeypatch, *, others=0, graph_bytes=200 * MB, bytes_per_token=MB):
        self.others = others
        self.lasting = 0
        self.cached = 0
        card = self

        class Kernels(SoundKernels):
            def new_kv_cache(self, num_blocks, num_kv_heads, head_dim):
                cache = super().new_kv_cache(num_blocks, num_kv_heads, head_dim)
                card.hold(cache.keys, cache.nbytes)
                return cache

            def capture(self, forward, buffers):
                run = super().capture(forward, buffers)

                def replay(size):
                    card.cached = max(card.cached, size.num_tokens * bytes_per_token)
                    card.check_room()
                    return run(size)

                card.hold(replay, graph_bytes)
                return replay

        use_backend(monkeypatch, Kernels)
        for user in ("model_runner", "startup.loader"):
            monkeypatch.setattr(f"nybble_server.worker.{user}.MemoryMeter", lambda _: MemoryMeter(torch.device("cuda")))
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (self.free, TOTAL))
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: self.reserved)
        monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda _: self.reserved)
        monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
        monkeypatch.setattr(torch.cuda, "empty_cache", lambda: setattr(self, "cached", 0))

    @property
    def reserved(self):
        return self.lasting + self.cached

    @property
    def free(self):
        return TOTAL - self.others - self.reserved

    def hold(self, owner, nbytes):
        self.lasting += nbytes
        weakref.finalize(owner, lambda: setattr(self, "lasting", self.lasting - nbytes))
        self.check_room()

    def check_room(self):
        if self.free < 0:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB.")


def start(model, **settings):
    compute = ComputeConfig(backend="reference", device="cpu", threads=1)
    return start_engine(model, EngineConfig(compute=compute, verify=False, **settings))[0]


@pytest.mark.parametrize(
    ("others", "share", "expected"),
    [(0, 0.5, 1000 * MB), (500 * MB, 0.5, 1000 * MB), (800 * MB, 0.9, 1200 * MB - 2**28), (0, 1.0, TOTAL - 2**28)],
)
def test_the_cache_takes_what_graphs_and_the_largest_step_leave(long, monkeypatch, others, share, expected):
    card = Card(monkeypatch, others=others)
    workers = start(long, gpu_memory_utilization=share, max_num_seqs=128).workers
    for plan in largest_plans(workers.limits):
        assert not any(result.failed for result in workers.submit(plan).result())
    assert card.cached == 512 * MB
    assert expected - 10 * MB < card.reserved <= expected


def test_the_context_is_cut_to_the_measured_room_or_refused_if_it_was_asked_for(long, monkeypatch):
    Card(monkeypatch, graph_bytes=470 * MB)
    longest = start(long, gpu_memory_utilization=0.5).workers.limits.max_model_len
    assert 18_000 < longest < 36_000
    with pytest.raises(NybbleError, match=f"Pass --max-model-len {longest} or less"):
        start(long, gpu_memory_utilization=0.5, max_model_len=60_000)


@pytest.mark.parametrize(
    ("bytes_per_token", "message"),
    [(3.2 * MB, "lacks .* for any KV cache"), (4 * MB, "ran out of memory on cpu in a trial step of 512 tokens")],
)
def test_a_step_that_is_too_large_is_refused_at_the_start(long, monkeypatch, bytes_per_token, message):
    Card(monkeypatch, bytes_per_token=int(bytes_per_token))
    with pytest.raises(NybbleError, match=f"{message}.*Lower --max-num-batched-tokens"):
        start(long)
    assert start(long, max_num_batched_tokens=256).workers.limits.max_model_len == 60_000


@given(length=st.integers(2, 300), num_seqs=st.integers(1, 100), more_tokens=st.integers(0, 3000))
def test_the_trial_steps_reach_the_limits_and_keep_within_them(length, num_seqs, more_tokens):
    num_tokens = num_seqs + more_tokens
    limits = Limits(
        max_model_len=length,
        max_num_seqs=num_seqs,
        max_tokens_per_step=num_tokens,
        max_logits_per_step=min(num_tokens, max(num_seqs, 64)),
        pools=[PoolSize(1)],
        block_size=16,
    )
    prompts, decodes = largest_plans(limits)
    assert len(prompts) == len(decodes) == num_seqs
    assert sum(len(work.token_ids) for work in prompts) == min(num_tokens, num_seqs * length)
    assert sum(work.num_logits for work in prompts) == min(limits.max_logits_per_step, num_seqs * length)
    assert all(1 <= work.num_logits <= work.end <= length for work in prompts)


def behind_a_failed_capture():
    error = RuntimeError("CUDA error: operation failed due to a previous error during capture")
    error.__context__ = torch.OutOfMemoryError("CUDA out of memory.")
    return error


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB."),
        RuntimeError("CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        behind_a_failed_capture(),
    ],
)
@pytest.mark.parametrize(
    ("method", "verify", "message"),
    [
        ("load", False, "while loading.*fewer bits"),
        ("linear", True, "while loading.*fewer bits"),
        ("capture", False, "while making the KV cache.*Lower --gpu-memory-utilization"),
        ("sample", False, "in a step of 2 tokens.*Lower --gpu-memory-utilization"),
    ],
)
def test_any_librarys_lack_of_memory_gets_a_remedy(tiny, monkeypatch, error, method, verify, message):
    def fail(*args, **kwargs):
        raise error

    use_backend(monkeypatch, type("Failing", (SoundKernels,), {method: fail}))
    with pytest.raises(NybbleError, match=f"ran out of memory on cpu {message}"):
        LLM(tiny, backend="reference", device="cpu", threads=1, verify=verify).generate([3, 4], max_tokens=1)


def test_other_errors_are_not_blamed_on_memory(tiny, monkeypatch):
    def fail(*args, **kwargs):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    use_backend(monkeypatch, type("Failing", (SoundKernels,), {"load": fail}))
    with pytest.raises(RuntimeError, match="illegal memory access"):
        LLM(tiny, backend="reference", device="cpu", threads=1)
