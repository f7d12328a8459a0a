"""LLM in a notebook: it takes Python's objects, and gives back what it has borrowed."""

import dataclasses
import gc
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import transformers

from nybble import LLM, NybbleError
from nybble_model.nn.decoder import Decoder
from nybble_server.text.request_builder import GenerationOptions
from nybble_server.worker import model_runner
from nybble_server.worker.startup import loader

GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}
TEXTS = ["A river runs through the old town.", "Hi", "Zürich is"]
SMALL = {"device": "cpu", "threads": 1, "max_model_len": 128}


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny, **SMALL) as llm:
        yield llm


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return transformers.AutoTokenizer.from_pretrained(tiny, pad_token="<|end|>")


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def thread_counts():
    """This thread's count, and that of a thread that begins now."""
    with ThreadPoolExecutor(1) as pool:
        return torch.get_num_threads(), pool.submit(torch.get_num_threads).result()


@pytest.fixture
def decoders(monkeypatch):
    """Weak references to each decoder that is loaded, with the garbage collector off so that only LLM frees them."""
    references = []
    load = Decoder.__init__

    def load_and_note(self, *arguments, **keywords):
        load(self, *arguments, **keywords)
        references.append(weakref.ref(self))

    monkeypatch.setattr(Decoder, "__init__", load_and_note)
    gc.disable()
    yield references
    gc.enable()


def test_only_the_engines_compute_on_their_own_thread_counts(tiny, three_threads, monkeypatch):
    seen = []
    pick_tokens = model_runner.pick_tokens
    monkeypatch.setattr(model_runner, "pick_tokens", lambda *a: seen.append(torch.get_num_threads()) or pick_tokens(*a))
    first = LLM(tiny, **SMALL)
    with LLM(tiny, **SMALL | {"backend": "reference", "threads": 2}) as second:
        assert thread_counts() == (3, 3)
        seen.clear()
        first.generate("a", max_tokens=1)
        first.close()  # before the one that was opened later
        second.generate("a", max_tokens=1)
        assert seen == [1, 2]
        torch.set_num_threads(4)
    assert thread_counts() == (4, 4)


def test_closing_frees_the_weights_and_refuses_every_call(tiny, decoders):
    with pytest.raises(ZeroDivisionError), LLM(tiny, **SMALL) as llm:
        unread = llm.stream_generate("a", **GREEDY)
        begun = llm.stream_chat("a", **GREEDY)
        next(begun)
        assert decoders[0]() is not None
        raise ZeroDivisionError
    assert decoders[0]() is None
    llm.close()
    for call in (
        llm.generate,
        llm.stream_generate,
        llm.chat,
        llm.stream_chat,
        lambda _: llm.__enter__(),
        lambda _: next(unread),
    ):
        with pytest.raises(NybbleError, match="has been closed"):
            call("a")


def test_a_failed_start_keeps_neither_threads_nor_weights(tiny_copy, three_threads, decoders, monkeypatch):
    def refuse(*_):
        raise NybbleError("No room.", "Make some.")

    (tiny_copy / "generation_config.json").write_text('{"temperature": 9}')
    with pytest.raises(NybbleError, match="bad setting") as late:  # both tracebacks are kept, as in a notebook
        LLM(tiny_copy, **SMALL)
    monkeypatch.setattr(loader, "fit_to_room", refuse)
    with pytest.raises(NybbleError, match="No room") as early:
        LLM(tiny_copy, **SMALL)
    assert late.tb and early.tb and [decoder() for decoder in decoders] == [None, None]
    assert thread_counts() == (3, 3)


@pytest.mark.parametrize(("side", "tensors"), list(itertools.product(["left", "right"], ["pt", "np", None])))
def test_a_tokenizers_output_gives_the_answers_of_its_texts(llm, tokenizer, side, tensors):
    expected = llm.generate(TEXTS, logprobs=0, **GREEDY)
    inputs = tokenizer(TEXTS, padding=True, padding_side=side, return_tensors=tensors, return_token_type_ids=True)
    assert llm.generate(inputs, logprobs=0, **GREEDY) == expected
    assert llm.generate(**inputs, logprobs=0, **GREEDY) == expected
    mask = torch.as_tensor(inputs["attention_mask"]).bool()
    assert llm.generate(inputs["input_ids"], attention_mask=mask, logprobs=0, **GREEDY) == expected


def test_one_dimension_gives_a_completion_and_two_give_a_list(llm, tokenizer):
    expected = llm.generate(TEXTS[0], **GREEDY)
    ids = tokenizer.encode(TEXTS[0])
    for single in (
        torch.tensor(ids),
        np.array(ids, np.uint16),
        list(torch.tensor(ids)),
        iter(ids),
        tokenizer(TEXTS[0]),
    ):
        assert llm.generate(single, **GREEDY) == expected
    rows = datasets.Dataset.from_dict({"text": TEXTS[:1], "input_ids": [ids]})
    tensors = [torch.tensor([ids]), [torch.tensor(ids)], [tokenizer(TEXTS[0], return_tensors="pt")]]
    for batch in (*tensors, rows["text"], rows.select_columns("input_ids"), pd.Series(TEXTS[:1]), np.array(TEXTS[:1])):
        assert llm.generate(batch, **GREEDY) == [expected]


def test_a_batch_may_be_larger_than_an_http_request(llm):
    completions = llm.generate([[5 + index % 2] for index in range(1100)], max_tokens=0, echo=True)
    assert [completion.token_ids for completion in completions] == [[5], [6]] * 550


@pytest.mark.parametrize("seed", range(4))
def test_a_stream_joins_to_the_text_of_generate(llm, tokenizer, seed):
    options = {"seed": seed, "max_tokens": 30, "echo": seed == 1, "stop": "e" if seed == 2 else None}
    expected = llm.generate(TEXTS[2], **options).text
    pieces = list(llm.stream_generate(TEXTS[2], **options))
    assert "".join(pieces) == expected and all(pieces) and (len(pieces) > 1 or seed == 2)
    assert list(llm.stream_generate(**tokenizer(TEXTS[2], return_tensors="pt"), **options)) == pieces


def test_a_batch_of_chats_runs_together_and_gives_each_ones_answer(llm, monkeypatch):
    system = {"role": "system", "content": "Be brief."}
    conversations = [TEXTS[0], [system, {"role": "user", "content": "Hi"}], ({"role": "user", "content": "é"},)]
    expected = [llm.chat(conversation, logprobs=1, **GREEDY) for conversation in conversations]
    sizes = []
    submit = llm._engine.workers.submit
    monkeypatch.setattr(llm._engine.workers, "submit", lambda plan: sizes.append(len(plan)) or submit(plan))
    assert llm.chat(iter(conversations), logprobs=1, **GREEDY) == expected and max(sizes) == 3
    assert llm.chat(TEXTS[:1], logprobs=1, **GREEDY) == expected[:1]


WRONG = [
    ("generate", {"prompt": None}, "prompt cannot be None"),
    ("generate", {"prompt": torch.ones(2)}, "prompt cannot be"),
    ("generate", {"prompt": torch.tensor(5)}, "prompt cannot be"),
    ("generate", {"prompt": torch.ones(1, 1, 2, dtype=torch.long)}, r"prompt\[0\] cannot be"),
    ("generate", {"prompt": torch.ones(2, dtype=torch.long, device="meta")}, "prompt cannot be"),
    ("generate", {"prompt": bytearray(b"ab")}, "prompt cannot be"),
    ("generate", {"prompt": {"a", "b"}}, "prompt cannot be"),
    ("generate", {"prompt": pd.DataFrame({"text": ["a"]})}, "prompt cannot be"),
    ("generate", {"prompt": [{"role": "user", "content": "a"}]}, r"prompt\[0\] is a dict without input_ids.*use chat"),
    ("generate", {"prompt": ["a", ""]}, r"In prompt\[1\]: The prompt is empty"),
    ("generate", {"prompt": [[5], [-100]]}, r"In prompt\[1\]: prompt has the token id -100"),
    ("generate", {"prompt": {"input_ids": [5], "pixel_values": [1]}}, "prompt has 'pixel_values'"),
    ("generate", {"prompt": [5, 6], "attention_mask": [1]}, "attention_mask has another shape"),
    ("generate", {"prompt": [5, 6], "attention_mask": [1, 2]}, "attention_mask holds other values"),
    ("generate", {"prompt": [5], "attention_mask": "1"}, "attention_mask cannot be"),
    ("generate", {"prompt": [5], "input_ids": [5]}, "prompt and input_ids"),
    ("generate", {"prompt": "a", "stream": True}, "stream_generate"),
    ("generate", {"prompt": "a", "prompt_logprobs": True}, "prompt_logprobs cannot be True"),
    ("stream_generate", {"prompt": ["a", "b"]}, "prompt is a batch of 2"),
    ("stream_generate", {"prompt": "a", "logprobs": 0}, "takes no logprobs. Use generate"),
    ("stream_chat", {"messages": ["a", "b"]}, "messages is a batch of 2"),
    ("chat", {"messages": []}, "messages is empty"),
    ("chat", {"messages": ["a", 5]}, r"messages\[1\] cannot be 5"),
    ("chat", {"messages": ["a", [{"content": "b"}]]}, r"In messages\[1\]: A message has no role"),
    ("chat", {"messages": [{"role": "user", "content": "a"}, "b"]}, r"messages\[1\] cannot be 'b'"),
    ("chat", {"messages": [{"role": "assistant", "tool_calls": 5}]}, r"messages\[0\] has tool_calls"),
    ("chat", {"messages": "a", "template": {"x": print}}, "template has a wrong value"),
]


@pytest.mark.parametrize(("method", "keywords", "message"), WRONG)
def test_a_wrong_argument_is_named(llm, method, keywords, message):
    with pytest.raises(NybbleError, match=message):
        getattr(llm, method)(**keywords)


def test_no_argument_of_any_type_raises_anything_but_an_error_that_names_it(llm):
    values = [
        object(),
        print,
        int,
        np.ndarray,
        1.5,
        -3,
        True,
        "x",
        b"x",
        [object()],
        {1: 2},
        {"a": object()},
        np.ones((2, 2)),
    ]
    names = [field.name for field in dataclasses.fields(GenerationOptions)]
    calls = [(llm.generate, "prompt", name) for name in ("prompt", "attention_mask", *names)]
    chat_names = ("messages", "tools", "tool_choice", "parallel_tool_calls", "reasoning_effort", "template")
    calls += [(llm.chat, "messages", name) for name in chat_names]
    for (method, first, name), value in itertools.product(calls, values):
        if (name, type(value)) == ("grammar", str):  # compiling one takes a process
            continue
        try:
            method(**{first: [5] if first == "prompt" else "a", "max_tokens": 1} | {name: value})
        except NybbleError as error:
            assert name in str(error), (name, value)


def test_a_loaded_model_is_refused_with_a_remedy():
    with pytest.raises(NybbleError, match="model cannot be of type Linear.*nybble.quantize"):
        LLM(torch.nn.Linear(1, 1))
