"""A request with many sequences, a long prompt or a slow grammar keeps no other from running."""

import random
from collections import Counter
from concurrent.futures import Future

import pytest

from nybble_server.engine import held_results, scheduler
from nybble_server.engine.messages import Request
from nybble_server.engine.sampling_params import SamplingParams
from tests.server.engine.test_scheduler import Rig, next_token

ROOMY = {"num_blocks": 4000, "max_model_len": 1000}


def add_group(rig, prompts, max_tokens, **fields):
    ids = range(rig.num_added, rig.num_added + len(prompts))
    for prompt in prompts:
        rig.add(prompt, max_tokens, group_id=ids[0], **fields)
    return ids


def steps_until_answered(rig, prompt):
    id_ = rig.num_added
    rig.add(prompt, 1)
    count = 0
    while id_ not in rig.outputs:
        rig.step()
        count += 1
    return count


@pytest.mark.parametrize("priority", [0, -5])
@pytest.mark.parametrize(
    ("prompts", "fields", "sizes"),
    [
        ([[1]] * 200, {}, ROOMY),
        ([[index % 50] * 30 for index in range(200)], {}, ROOMY),
        ([[1] * 900], {}, ROOMY),
        ([[1] * 900] * 8, {"score_prompt": True}, ROOMY),
        ([[index] * 5 for index in range(50)], {}, {"num_blocks": 16, "max_num_seqs": 16}),
    ],
    ids=["samples", "prompts", "one long prompt", "scored", "all the blocks"],
)
def test_a_newcomer_is_answered_at_once_beside_any_one_request(prompts, fields, sizes, priority):
    rig = Rig(**sizes)
    add_group(rig, prompts, 50, priority=priority, **fields)
    for _ in range(6):
        rig.step()
    assert steps_until_answered(rig, [7] * 6) == 1


def test_a_short_prompt_passes_several_long_ones_and_so_does_a_cached_one():
    rig, history = Rig(**ROOMY), list(range(50)) * 19
    rig.cached_tokens(history)
    for token in range(3):
        rig.add([token] * 900, 1)
    rig.step()
    assert steps_until_answered(rig, [7] * 6) == steps_until_answered(rig, [*history, 7]) == 1


def test_prompts_of_one_length_go_strictly_in_order():
    rig = Rig(**ROOMY)
    for token in range(3):
        rig.add([token] * 32, 1)
    assert rig.finish() == [{id_: 16} for id_ in (0, 0, 1, 1, 2, 2)]


def test_requests_get_equal_shares_of_the_batch_whatever_their_size():
    rig = Rig(max_num_seqs=6, **ROOMY)
    groups = []
    for size in (100, 3, 30):
        groups.append(add_group(rig, [[size]] * size, 200))
        last = [rig.step() for _ in range(8)][-1]
        assert [sum(id_ in group for id_ in last) for group in groups] == [6 // len(groups)] * len(groups)


def test_requests_take_turns_at_a_single_place():
    rig = Rig(max_num_seqs=1)
    add_group(rig, [[1]] * 3, 2)
    add_group(rig, [[2]] * 2, 2)
    rig.finish()
    assert rig.scheduler.take_started() == [0, 3, 1, 4, 2]


def test_samples_that_take_over_places_compute_their_prompt_once():
    rig = Rig(max_num_seqs=6, **ROOMY)
    add_group(rig, [[1]] * 6, 200)
    rig.step()
    ids = add_group(rig, [[2] * 201] * 3, 50)
    computed = sum((Counter(step) for step in rig.finish()), Counter())
    assert sum(computed[id_] for id_ in ids) <= 201 + 3 * 50 + 2 * 16


def test_a_step_starts_only_so_many_cached_prompts(monkeypatch):
    monkeypatch.setattr(scheduler, "_MAX_ADMITTED_ITEMS", 1000)
    rig = Rig(**ROOMY)
    rig.cached_tokens([1] * 601)
    add_group(rig, [[1] * 601] * 4, 9)
    assert [len(rig.step()) for _ in range(2)] == [2, 4]


def test_tokens_of_slow_grammars_are_taken_in_a_few_at_a_time_and_by_request(monkeypatch):
    class Slow:
        is_slow, mask, failure = True, b"\xff", None

        def advance(self, token_id):
            pass

    monkeypatch.setattr(held_results, "_TIME_SLICE_S", 0)
    rig, compiled = Rig(max_num_seqs=6, **ROOMY), Future()
    compiled.set_result(Slow())
    for id_, group_id in zip(range(10, 15), [10, 10, 10, 10, 14], strict=True):
        rig.scheduler.add(Request(id=id_, group_id=group_id, prompt=[1], params=SamplingParams()), 0, compiled)
    rig.scheduler.sweep(0)
    rig.add([1], 16)
    for _ in range(16):
        rig.step()
    assert [len(rig.outputs[id_]) for id_ in (0, 10, 11, 12, 13, 14)] == [16, 2, 2, 2, 2, 8]
    rig.scheduler.remove(11)
    rig.finish()
    assert [len(rig.outputs[id_]) for id_ in range(10, 15)] == [16, 2, 16, 16, 16]


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("seed", range(10))
def test_random_groups_all_finish_with_the_answers_they_get_alone(seed, depth):
    rng, rig, asked, in_flight = random.Random(seed), Rig(max_num_seqs=6, max_plans_in_flight=depth), {}, []
    for step in range(20_000):
        if len(asked) < 40 and rng.random() < 0.2:
            prompts = [[rng.randrange(3)] * rng.randint(1, 30) for _ in range(rng.choice([1, 1, 3, 9]))]
            ids = add_group(rig, prompts, rng.randint(1, 30), priority=rng.randint(0, 1))
            asked |= zip(ids, prompts, strict=True)
        plan = rig.scheduler.plan(step)
        in_flight.append((plan, rig.run(plan)))
        if len(in_flight) == depth:
            rig.update(*in_flight.pop(0))
        if len(asked) >= 40 and rig.scheduler.is_idle:
            break
    assert rig.scheduler.is_idle and rig.scheduler.load.kv_usage == 0
    for id_, prompt in asked.items():
        answer = [output.token_id for output in rig.outputs[id_]]
        assert answer == [next_token(prompt + answer[:length]) for length in range(len(answer))]
