"""Models with recurrent state on the real CPU back end: the same bits as plain decoding, and what is reused."""

import random

import pytest
from msgspec.structs import replace

import nybble
from nybble import LLM
from nybble_server.engine.core import Engine
from nybble_server.engine.grammar_compiler import GrammarCompiler
from nybble_server.engine.messages import Request
from nybble_server.engine.sampling_params import SamplingParams
from nybble_server.engine.scheduler import Scheduler
from nybble_server.worker.input_buffers import InputBuffers
from tests.company import Oracle, check_same_bits, drive, policy
from tests.models import VOCAB, held_out_prose, random_ids, save_model, save_tokenizer

# Like Qwen3.5's, it opens the reasoning itself, and keeps only that since the user's last message.
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% set last = namespace(user=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index %}{% endif %}{% endfor %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.index > last.user %}<think>\n{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|end|>\n{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n<think>\n{% endif %}"
)
BLOCK = 16


@pytest.fixture(scope="module", params=["qwen3_5_text", "lfm2"])
def folder(request, tmp_path_factory):
    dense = save_model(tmp_path_factory.mktemp("dense"), request.param, max_position_embeddings=2048)
    save_tokenizer(dense, TEMPLATE)
    return nybble.quantize(dense, tmp_path_factory.mktemp("packed"), method="rtn", group_size=32, progress=False)


@pytest.fixture(scope="module")
def warm(folder):
    with LLM(folder, device="cpu", threads=2, max_num_seqs=5, prefix_cache_snapshots=4) as llm:
        yield llm


@pytest.fixture(scope="module")
def cold(folder):
    with LLM(folder, device="cpu", threads=1, enable_prefix_caching=False, num_speculative_tokens=0) as llm:
        yield llm


@pytest.fixture(scope="module")
def workers(folder):
    """For schedulers of the tests' own."""
    with LLM(folder, device="cpu", threads=1, max_num_seqs=5, prefix_cache_snapshots=6) as llm:
        yield llm._engine.workers


@pytest.fixture(scope="module")
def grammars(warm):
    return GrammarCompiler(warm.tokenizer.to_json(), VOCAB)


class Chat:
    """A conversation on both servers, whose answers must have the same bits."""

    def __init__(self, warm, cold, seed):
        self._warm, self._cold, self._rng = warm, cold, random.Random(seed)
        self._prose = held_out_prose()
        self.messages = [{"role": "system", "content": self._prose[:400]}]

    def length(self):
        """Of the history so far, in tokens."""
        return len(self._warm.tokenizer.encode(self._warm.tokenizer.render_chat(self.messages)))

    def turn(self, role):
        """Add a message and its answer, and return the tokens that came from the cache."""
        start = self._rng.randrange(len(self._prose) - 100)
        self.messages.append({"role": role, "content": self._prose[start : start + self._rng.randint(40, 100)]})
        options = {"max_tokens": self._rng.randint(20, 40), "seed": start, "logprobs": 2, "ignore_eos": True}
        scheduler = self._warm._engine.scheduler
        num_hits = scheduler.load.num_hit_tokens
        answer = self._warm.chat(self.messages, **options)
        assert answer == self._cold.chat(self.messages, **options)
        assert scheduler.load.num_snapshots <= 4
        self.answer_start = self.length()
        reasoning, content = (
            self._warm.tokenizer.decode(ids) for ids in (answer.token_ids[:-8], answer.token_ids[-8:])
        )
        self.messages.append({"role": "assistant", "reasoning_content": reasoning, "content": content})
        return scheduler.load.num_hit_tokens - num_hits


def test_ten_turns_compute_only_what_is_new_and_a_second_chat_reuses_the_system_prompt(warm, cold):
    chat = Chat(warm, cold, seed=0)
    system_length = chat.length()
    chat.turn("user")
    for _ in range(9):
        answer_start = chat.answer_start
        assert chat.turn("user") > answer_start - BLOCK
    assert Chat(warm, cold, seed=1).turn("user") > system_length - BLOCK > 100


def test_a_long_run_of_tool_calls_keeps_the_snapshot_before_it(warm, cold):
    chat = Chat(warm, cold, seed=2)
    chat.turn("user")
    run_start = chat.answer_start
    for _ in range(5):
        answer_start = chat.answer_start
        assert chat.turn("tool") > answer_start - BLOCK
    assert chat.turn("user") > run_start - BLOCK


def test_a_request_has_the_same_bits_in_any_company(workers, grammars):
    check_same_bits(workers, grammars, seed=0, num_requests=16)


def test_so_it_has_with_drafts_laid_out_for_a_cuda_graph(folder, grammars, monkeypatch):
    def splitting(*arguments, split_drafts):
        return InputBuffers(*arguments, split_drafts=True)

    monkeypatch.setattr("nybble_server.worker.model_runner.InputBuffers", splitting)
    with LLM(folder, device="cpu", threads=1, max_num_seqs=5) as llm:
        check_same_bits(llm._engine.workers, grammars, seed=5, num_requests=8)


def test_a_snapshot_is_used_only_at_the_position_where_it_was_taken(workers, cold, grammars):
    def ask(id_, prompt, max_tokens):
        return Request(id=id_, prompt=prompt, params=SamplingParams(max_tokens=max_tokens, seed=id_, logprobs=1))

    def whole(request):
        return request.prompt + [output.token_id for output in expected[request.id]]

    firsts = [ask(id_, random_ids(150, seed=id_), 30) for id_ in range(2)]
    expected = drive(cold._engine, firsts)
    laters = [ask(2 + first.id, [*first.prompt, 7, 8, 9], 5) for first in firsts]
    laters += [ask(4 + first.id, [*whole(first), 7, 8, 9], 5) for first in firsts]
    expected |= drive(cold._engine, laters)

    drafter = Oracle({request.id: whole(request) for request in firsts + laters}, random.Random(0))
    scheduler = Scheduler(replace(workers.limits, max_tokens_per_step=37), policy(max_draft_tokens=7), drafter)
    engine = Engine(workers, scheduler, grammars)
    told = drive(engine, firsts)
    for request in laters:
        told |= drive(engine, [request])
    assert told == expected and scheduler.load.num_hit_tokens == 2 * 176 + 2 * 144


def test_the_memory_is_as_planned(folder, warm):
    warm.generate([random_ids(40, seed) for seed in range(8)], max_tokens=40, ignore_eos=True)
    slot_bytes = nybble.inspect(folder)["memory"]["state_bytes_per_sequence"]
    (memory,) = warm._engine.workers.memory()
    assert memory.state_bytes % slot_bytes == 0 and 6 <= memory.state_bytes // slot_bytes <= 5 + 4


@pytest.mark.parametrize("folder", ["qwen3_5_text"], indirect=True)
def test_pipeline_stages_keep_the_same_bits_with_several_steps_in_flight(folder, grammars):
    sizes = {"pipeline_parallel_size": 2, "max_num_seqs": 5}
    with LLM(folder, device="cpu", verify=False, **sizes) as llm:
        check_same_bits(llm._engine.workers, grammars, seed=2, num_requests=7)
