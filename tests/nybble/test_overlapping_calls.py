"""Whatever happens to one call of an LLM, the others go on, on one rank and on two."""

import contextlib
import gc
import os
import random
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from nybble import LLM, NybbleError
from tests.processes import wait_for

GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module", params=[1, 2], ids=["one rank", "two ranks"])
def llm(request, long):
    sizes = {"max_model_len": 20_000, "max_num_seqs": 4, "tensor_parallel_size": request.param, "threads": 1}
    with contextlib.closing(LLM(long, device="cpu", **sizes)) as llm:
        yield llm


@contextlib.contextmanager
def streaming_meanwhile(llm):
    """Another thread streams the same answer again and again, and must get all of it every time."""
    expected = llm.chat("Hello", max_tokens=12, **GREEDY).text
    is_done = threading.Event()

    def stream():
        answers = []
        while not answers or not is_done.is_set():
            answers.append("".join(llm.stream_chat("Hello", max_tokens=12, **GREEDY)))
        return answers

    with ThreadPoolExecutor(1) as pool:
        answers = pool.submit(stream)
        try:
            yield
        finally:
            is_done.set()
        assert set(answers.result()) == {expected}
    assert llm.chat("Hello", max_tokens=12, **GREEDY).text == expected
    wait_for(lambda: llm._engine.scheduler.is_idle)


def test_an_interrupt_at_any_line_ends_only_its_own_call(llm):
    def interrupt_at(num_lines):
        def trace(frame, event, _):
            nonlocal num_lines
            num_lines -= event == "line"
            if num_lines < 0:
                raise KeyboardInterrupt  # which also ends the tracing
            return trace

        return trace

    tracebacks = []  # a notebook keeps them, and with them the call's generators
    with streaming_meanwhile(llm):
        for num_lines in random.Random(0).sample(range(600), 60):
            with pytest.raises(KeyboardInterrupt) as caught:
                sys.settrace(interrupt_at(num_lines))
                llm.generate([[5, 6, 7], [8]], **GREEDY)
            tracebacks.append(caught)


def test_a_real_ctrl_c_ends_a_call_that_waits(llm):
    def interrupt():
        wait_for(lambda: llm._engine.scheduler.load.num_running >= 3)
        os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with streaming_meanwhile(llm), pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            llm.generate([[5], [6], [7]], **GREEDY)
    finally:
        signal.signal(signal.SIGINT, previous)


WRONG = [
    ({"max_token": 2}, "generate\\(\\) got an unexpected keyword argument 'max_token'. Did you mean 'max_tokens'"),
    ({"logprobs": True}, "logprobs cannot be True. Give the number"),
    ({"max_tokens": 2.5}, "max_tokens cannot be 2.5. Expected `int"),
    ({"top_k": 1.0}, "top_k cannot be"),
    ({"seed": "1"}, "seed cannot be"),
    ({"temperature": "hot"}, "temperature cannot be"),
    ({"temperature": float("nan")}, "temperature cannot be"),
    ({"stop": [5]}, "stop cannot be"),
    ({"stop_token_ids": [1.5]}, "stop_token_ids cannot be"),
    ({"logit_bias": {1.5: 1}}, "logit_bias cannot be"),
    ({"priority": 0.5}, "priority cannot be"),
    ({"cache_salt": b"salt"}, "cache_salt cannot be"),
    ({"echo": "no"}, "echo cannot be"),
    ({"response_format": "json"}, "response_format cannot be"),
    ({"prompt": [5, 6.5]}, "prompt cannot be"),
    ({"prompt": [True]}, "prompt cannot be"),
    ({"prompt": ["a", None]}, r"prompt\[1\] cannot be"),
    ({"prompt": 5}, "prompt cannot be"),
    ({"prompt": []}, "prompt is empty"),
]


def test_a_wrong_argument_ends_only_its_own_call(llm):
    with streaming_meanwhile(llm):
        for keywords, message in WRONG:
            with pytest.raises(NybbleError, match=message):
                llm.generate(**{"prompt": "a"} | keywords)
        for keywords in ({"messages": None}, {"template": "{{ a }}"}, {"tools": print}, {"reasoning_effort": 1}):
            with pytest.raises(NybbleError, match=next(iter(keywords))):
                llm.chat(**{"messages": "a"} | keywords)
        with pytest.raises(NybbleError, match="Did you mean 'tools'"):
            llm.chat("a", tool=[])


def test_numpys_and_torchs_values_work_as_pythons_do(llm):
    expected = llm.generate([5, 6], max_tokens=4, seed=1, temperature=0.5, logit_bias={9: 2.0}, logprobs=1)
    options = {"max_tokens": np.int64(4), "seed": torch.tensor(1), "temperature": np.float32(0.5), "stop": None}
    options |= {"logit_bias": {np.int32(9): np.float64(2)}, "logprobs": np.int8(1)}
    assert llm.generate(np.array([5, 6]), **options) == expected
    assert llm.generate(torch.tensor([[5, 6]]), **options | {"logit_bias": {"9": 2}}) == [expected]


def test_a_stream_that_nobody_reads_pauses_the_engine_and_goes_on_later(llm):
    letter = llm.tokenizer.encode("q")[-1]
    stream = llm.stream_chat("Hi", max_tokens=200, logit_bias={letter: 100}, **GREEDY)
    first = next(stream)
    llm._engine_thread._wake()  # it may have paused already, before that piece was taken
    wait_for(lambda: not llm._engine_thread._has_reader())
    assert llm._engine.scheduler.load.num_running == 1
    assert first + "".join(stream) == "q" * 200


def test_a_failure_that_lasts_reaches_every_open_call(long, monkeypatch):
    def die(plan):
        raise NybbleError("Rank 1 died.", "Start again.")

    llm = LLM(long, device="cpu", threads=1, max_num_seqs=3, max_model_len=20_000)
    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(llm.generate, "a", **GREEDY) for _ in range(3)]
        wait_for(lambda: llm._engine.scheduler.load.num_running == 3)
        monkeypatch.setattr(llm._engine.workers, "submit", die)
        assert [call.exception().cause for call in calls] == ["Rank 1 died."] * 3


def test_closing_ends_open_calls_and_dropping_frees_the_engine(long):
    llm = LLM(long, device="cpu", threads=1, max_num_seqs=1)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(llm.generate, "a", **GREEDY)
        wait_for(lambda: llm._engine.scheduler.load.num_running)
        llm.close()
        with pytest.raises(NybbleError, match="has been closed"):
            call.result()

    other = LLM(long, device="cpu", threads=1, max_model_len=64)
    other.generate("a", max_tokens=1)
    engine = weakref.ref(other._engine)
    del other
    gc.collect()
    assert engine() is None
