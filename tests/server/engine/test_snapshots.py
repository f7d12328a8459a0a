"""Where the scheduler takes snapshots of recurrent state, against the stand-in worker. A block has 4 tokens."""

import random

import pytest

from nybble_model.planning.slots import FEWEST_SNAPSHOTS
from nybble_server.engine.plan import StateSlots
from tests.company import Oracle
from tests.server.engine.test_scheduler import Rig, next_token


def hybrid(num_snapshots=16, num_running=8, **changes):
    states = StateSlots(num_running=num_running, num_snapshots=num_snapshots, max_drafts=7)
    sizes = {"max_model_len": 1000, "num_blocks": 1000, "max_num_seqs": 8, "max_logits_per_step": 16}
    return Rig(**sizes | changes, states=states)


def answer_of(rig):
    return [output.token_id for output in rig.outputs[rig.num_added - 1]]


def num_computed(steps):
    return sum(count for step in steps for count in step.values())


def test_a_prompt_is_reused_from_its_end_or_from_a_message_start():
    rig, prompt = hybrid(), list(range(40))
    assert [rig.cached_tokens(prompt, message_starts=[10]) for _ in range(2)] == [0, 36]
    assert rig.cached_tokens([*prompt[:11], 1, 2]) == 8
    assert rig.cached_tokens(prompt, cache_salt="other") == 0


@pytest.mark.parametrize("num_blocks", [1000, 17])
def test_the_third_prompt_starts_where_two_have_parted(num_blocks):
    rig, stem = hybrid(num_blocks=num_blocks), list(range(30))
    assert [rig.cached_tokens(stem + [ending] * 9, 9) for ending in (1, 2, 3)] == [0, 0, 28]


@pytest.mark.parametrize("seed", range(6))
def test_an_answer_leaves_one_snapshot_at_its_last_block_even_among_drafts(seed):
    whole = [1, 2]
    while len(whole) < 30 + seed:
        whole.append(next_token(whole))
    rig = hybrid(drafter=Oracle({0: whole}, random.Random(seed), 50), rules={"max_draft_tokens": 7})
    rig.cached_tokens([1, 2], max_tokens=len(whole) - 2)
    load = rig.scheduler.load
    assert load.num_snapshots == 1 and load.num_accepted_tokens > 0
    assert rig.cached_tokens([*whole, 3]) == (len(whole) - 1) // 4 * 4


def test_samples_of_one_prompt_compute_it_once():
    rig = hybrid(max_tokens_per_step=200)
    for _ in range(5):
        rig.add(list(range(42)), 1, group_id=0, message_starts=[10, 30])
    assert num_computed(rig.finish()) == 42 + 4 * 2


def test_chats_that_arrive_together_compute_their_system_prompt_once():
    rig = hybrid(max_tokens_per_step=200)
    for question in range(5):
        rig.add([*range(40), question, question], 1, message_starts=[40])
    assert num_computed(rig.finish()) == 40 + 5 * 2


def test_a_request_goes_on_alone_if_the_one_that_it_waits_for_is_aborted():
    rig = hybrid()
    for _ in range(2):
        rig.add(list(range(42)), 1)
    assert rig.step() == {0: 16}
    rig.scheduler.remove(0)
    assert num_computed(rig.finish()) == 42 and 1 in rig.outputs


def test_a_full_batch_of_long_answers_does_not_evict_a_system_prompt():
    rig, system = hybrid(num_snapshots=4), list(range(20))
    rig.cached_tokens([*system, 1], message_starts=[20])
    for first in range(7):
        rig.add([first], 100)
    for _ in range(50):
        rig.step()
    assert rig.cached_tokens([*system, 2]) == 20


@pytest.mark.parametrize("header", [[48, 49], [48, 49, 49, 49, 49]])  # the longer one ends in another block
@pytest.mark.parametrize("calls_tools", [False, True])
def test_the_fewest_snapshots_keep_a_long_conversation_and_its_system_prompt(header, calls_tools):
    rig, system = hybrid(num_snapshots=FEWEST_SNAPSHOTS), list(range(20))
    history, answer_starts = list(system), []
    for turn in range(10):
        prompt = [*history, *[turn] * 13]
        answer_starts.append(len(prompt))
        starts = [len(system), answer_starts[0 if calls_tools else -1], len(prompt), len(history)]
        num_cached = rig.cached_tokens(prompt + header, 20, message_starts=starts)
        assert turn == 0 or num_cached > answer_starts[-2] - 4
        history = [*prompt, 48, *answer_of(rig)[10:]]  # without the reasoning
    assert rig.cached_tokens([*history[: answer_starts[0]], 30, 31]) == (32 if calls_tools else 20)


def test_without_snapshots_no_block_is_kept():
    rig = hybrid(num_snapshots=0)
    for first in range(5):
        rig.cached_tokens([first] * 9)
    assert max(block for _, block, _ in rig.memory) == 2 and rig.scheduler.load.num_queried_tokens == 0


def test_no_more_sequences_run_than_have_slots():
    rig = hybrid(num_snapshots=0, num_running=2)
    for first in range(5):
        rig.add([first] * 9, 5)
    assert max(map(len, rig.finish())) == 2 and set(rig.slots) == {0, 1}


def test_a_preempted_sequence_goes_on_from_the_end_of_its_prompt():
    rig = hybrid(max_model_len=64, num_blocks=16)
    rig.add([1] * 21, 16)
    rig.add([2] * 21, 30)
    steps = rig.finish()
    num_recomputed = num_computed(steps) - (20 + 16) - (20 + 30)
    assert rig.scheduler.load.num_preemptions == 1 and 0 < num_recomputed <= 12
