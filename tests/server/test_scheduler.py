"""The scheduler against a stand-in worker that keeps a real paged memory, with no model."""

import random

import pytest

from nybble_server.engine.messages import Abort, Request, ToEngine, Unframer, frame
from nybble_server.engine.params import SamplingParams
from nybble_server.engine.plan import Limits, Result, Score
from nybble_server.engine.scheduler import Scheduler


def limits(**changes):
    settings = {"max_model_len": 64, "max_num_seqs": 4, "max_tokens_per_step": 16, "max_logits_per_step": 6}
    return Limits(**settings | {"num_blocks": 16, "block_size": 4} | changes)


def next_token(context):
    return hash(tuple(context)) % 50


def run(plan, memory):
    """Each result depends on the whole context as read back from `memory`, so any mix-up of blocks shows."""
    results = []
    for work in plan:
        slots = [(work.blocks[p // 4], p % 4) for p in range(work.end)]
        memory |= zip(slots[work.start :], work.token_ids, strict=True)
        context = [memory[slot] for slot in slots]
        scores = [Score(next_token(context[: p + 1]), []) for p in range(work.end - work.num_logits, work.end)]
        token_id = next_token(context) if work.draws else None
        results.append(Result(token_id=token_id, scores=scores if work.params.logprobs is not None else []))
    return results


def test_a_long_prompt_is_chunked_without_stalling_a_stream():
    scheduler, memory = Scheduler(limits()), {}
    scheduler.add(Request(id=0, prompt=[1, 2], params=SamplingParams()), 0)
    scheduler.add(Request(id=1, prompt=[3] * 40, params=SamplingParams()), 0)
    sizes = []
    for _ in range(4):
        plan = scheduler.plan(0)
        sizes.append([work.end - work.start for work in plan])
        scheduler.update(plan, run(plan, memory))
    assert sizes == [[2, 14], [1, 15], [1, 11], [1, 1]]


def test_sequences_are_spread_so_that_every_stage_has_a_plan():
    scheduler = Scheduler(limits(max_plans_in_flight=2))
    for id_ in range(4):
        scheduler.add(Request(id=id_, prompt=[1], params=SamplingParams()), 0)
    assert [[work.request_id for work in scheduler.plan(0)] for _ in range(3)] == [[0, 1], [2, 3], []]


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("seed", range(20))
def test_random_arrivals_aborts_and_preemptions_change_no_answer_and_leak_no_block(seed, depth):
    rng, scheduler, memory = random.Random(seed), Scheduler(limits(max_plans_in_flight=depth)), {}
    requests, outputs, aborted, in_flight = [], {}, set(), []
    for step in range(5000):
        if len(requests) < 40 and rng.random() < 0.3:
            scored = rng.random() < 0.3
            params = SamplingParams(
                max_tokens=rng.randint(not scored, 34),
                stop_token_ids=[7],
                logprobs=0 if scored else None,
                score_prompt=scored,
            )
            requests.append(
                Request(id=len(requests), prompt=rng.choices(range(50), k=rng.randint(1, 30)), params=params)
            )
            scheduler.add(requests[-1], step)
        plan = scheduler.plan(step)
        assert sum(work.end - work.start for work in plan) <= 16 and len(plan) <= 4
        assert sum(work.num_logits for work in plan) <= 6
        in_flight.append((plan, run(plan, memory)))
        if requests and rng.random() < 0.03:
            aborted.add(victim := rng.choice(requests).id)
            scheduler.remove(victim)
        for output in scheduler.update(*in_flight.pop(0)) if len(in_flight) == depth else ():
            outputs.setdefault(output.id, []).append(output)
        if len(requests) == 40 and scheduler.is_idle:
            break

    load = scheduler.load
    assert (load.num_running, load.num_waiting, load.num_used_blocks) == (0, 0, 0) and load.num_preemptions > 0
    for request in (request for request in requests if request.id not in aborted):
        prompt, expected = request.prompt, []
        while len(expected) < request.params.max_tokens and expected[-1:] != [7]:
            expected.append(next_token(prompt + expected))
        own = outputs[request.id]
        assert [output.token_id for output in own] == (expected or [None])
        assert [o.finish_reason for o in own if o.finish_reason] == ["stop" if expected[-1:] == [7] else "length"]
        if request.params.score_prompt:
            assert [s.logprob for s in own[0].prompt_scores] == [next_token(prompt[:n]) for n in range(1, len(prompt))]


def test_messages_survive_any_split_of_their_bytes():
    messages = [Request(id=1, prompt=[5], params=SamplingParams(seed=2**64 - 1, logit_bias={3: -1.5})), Abort(1)]
    data = b"".join(map(frame, messages))
    for size in range(1, len(data) + 1):
        unframer = Unframer(ToEngine)
        assert [m for i in range(0, len(data), size) for m in unframer.feed(data[i : i + size])] == messages
