"""The scheduler against a stand-in worker that keeps a real paged memory, with no model."""

import random
from concurrent.futures import Future

import pytest

from nybble_server.engine.drafts import Ask, PromptLookup
from nybble_server.engine.messages import Request
from nybble_server.engine.plan import Limits, Result, Score
from nybble_server.engine.sampling_params import SamplingParams
from nybble_server.engine.scheduler import Scheduler
from tests.company import Oracle, policy


def next_token(context):
    return hash(tuple(context)) % 50


class Rig:
    def __init__(self, drafter=None, rules=None, model=next_token, **changes):
        settings = {"max_model_len": 64, "max_num_seqs": 4, "max_tokens_per_step": 16, "max_logits_per_step": 6}
        limits = Limits(**settings | {"num_blocks": 16, "block_size": 4} | changes)
        self.scheduler = Scheduler(limits, policy(**rules or {}), drafter or PromptLookup())
        self.model, self.memory, self.outputs, self.num_added = model, {}, {}, 0

    def add(self, prompt, max_tokens=16, score_prompt=False, **fields):
        params = SamplingParams(max_tokens=max_tokens, score_prompt=score_prompt, logprobs=0 if score_prompt else None)
        self.scheduler.add(Request(id=self.num_added, prompt=prompt, params=params, **fields), 0)
        self.num_added += 1

    def run(self, plan):
        """Each result depends on the whole context as read back from memory, so any mix-up of blocks shows."""
        results = []
        for work in plan:
            slots = [(work.blocks[p // 4], p % 4) for p in range(work.end)]
            self.memory |= zip(slots[work.start :], work.token_ids, strict=True)
            context = [self.memory[slot] for slot in slots]
            rows = [self.model(context[: p + 1]) for p in range(work.end - work.num_logits, work.end)]
            while work.num_draft and rows[:-1] != work.draft[: len(rows) - 1]:
                rows.pop()
            scores = [Score(row, []) for row in rows if work.params.logprobs is not None]
            results.append(Result(token_ids=rows[work.num_logits - work.num_draws :], scores=scores))
        return results

    def update(self, plan, results):
        for output in self.scheduler.update(plan, results):
            self.outputs.setdefault(output.id, []).append(output)

    def step(self):
        plan = self.scheduler.plan(0)
        self.update(plan, self.run(plan))
        return {work.request_id: len(work.token_ids) for work in plan}

    def finish(self):
        steps = []
        while not self.scheduler.is_idle:
            steps.append(self.step())
        return steps

    def cached_tokens(self, prompt, max_tokens=1, **fields):
        self.add(prompt, max_tokens, **fields)
        self.finish()
        return self.outputs[self.num_added - 1][0].num_cached_tokens


@pytest.mark.parametrize(("budget", "chunks"), [(1000, [14, 15, 11, 1]), (8, [14, 8, 8, 8])])
def test_a_long_prompt_is_chunked_without_stalling_a_stream(budget, chunks):
    rig = Rig(rules={"max_prompt_tokens_beside_streams": budget})
    rig.add([1, 2])
    rig.add([3] * 40)
    assert [rig.step() for _ in range(4)] == [{0: own, 1: size} for own, size in zip([2, 1, 1, 1], chunks, strict=True)]


def test_sequences_are_spread_so_that_every_stage_has_a_plan():
    rig = Rig(max_plans_in_flight=2)
    for _ in range(4):
        rig.add([1])
    assert [[work.request_id for work in rig.scheduler.plan(0)] for _ in range(3)] == [[0, 1], [2, 3], []]


def test_a_lower_priority_value_starts_first_and_overtakes_a_prompt_but_not_a_stream():
    rig = Rig(max_num_seqs=1)
    for priority in (0, 5, -1, 0):
        rig.add([1], priority=priority)
    rig.finish()
    assert rig.scheduler.take_started() == [2, 0, 3, 1]

    rig = Rig(num_blocks=32)
    rig.add([1])
    rig.add([2] * 40)
    rig.step()
    rig.add([3] * 20, priority=-1)
    assert [rig.step() for _ in range(2)] == [{0: 1, 2: 15}, {0: 1, 2: 5, 1: 10}]


def test_the_last_in_priority_is_preempted_though_it_is_older():
    rig = Rig()
    rig.add([1], 60, priority=1)
    rig.step()
    rig.add([2], 60)
    assert all(1 in step for step in rig.finish()[:60]) and rig.scheduler.load.num_preemptions == 1


def test_only_a_request_that_has_not_started_fails_at_its_deadline():
    rig = Rig(max_num_seqs=2)
    for prompt in ([1], [2], [3]):
        rig.add(prompt, 60, queue_timeout_s=5)
    rig.add([4])
    compiling = Future()
    rig.scheduler.add(Request(id=9, prompt=[5], params=SamplingParams(), queue_timeout_s=5), 0, compiling)
    while not rig.scheduler.load.num_preemptions:
        rig.step()
    assert rig.scheduler.sweep(5) == []
    assert {(o.id, o.failure.kind) for o in rig.scheduler.sweep(6)} == {(2, "queue_timeout"), (9, "queue_timeout")}
    rig.finish()
    assert rig.scheduler.take_started() == [0, 1, 3] and compiling.cancelled()


def test_the_cache_gives_whole_blocks_of_an_equal_beginning_with_an_equal_salt():
    rig, prompt = Rig(num_blocks=64), list(range(12))
    assert [rig.cached_tokens(prompt) for _ in range(2)] == [0, 8]  # the last token is always computed
    assert rig.cached_tokens([*prompt, 1]) == 12
    assert rig.cached_tokens([*prompt[:7], 40, *prompt[8:]]) == 4
    assert rig.cached_tokens(prompt[4:]) == 0
    assert [rig.cached_tokens(prompt, cache_salt=salt) for salt in ("a", "", "None", "a")] == [0, 0, 0, 8]
    before = rig.scheduler.load
    assert rig.cached_tokens(prompt, score_prompt=True) == 0 and rig.scheduler.load == before
    assert (before.num_queried_tokens, before.num_hit_tokens) == (105, 32)


def test_the_next_turn_of_a_chat_finds_the_answer_cached_too():
    rig = Rig()
    rig.cached_tokens([1, 2], max_tokens=15)
    assert rig.cached_tokens([1, 2, *(output.token_id for output in rig.outputs[0]), 3]) == 16


def test_the_cache_drops_the_longest_unused_rather_than_grow_past_its_size():
    rig = Rig(rules={"num_kept_blocks": 6}, num_blocks=1000)
    for other in range(2, 40):
        assert rig.cached_tokens([1] * 9) == 8 * (other > 2)
        assert rig.cached_tokens([other] * 9) == 0
    assert rig.cached_tokens([2] * 9) == 0 and max(block for block, _ in rig.memory) < 6 + 3


def test_recomputation_after_a_preemption_is_not_counted_as_hits():
    rig = Rig()
    for first in range(16):
        rig.add([first] * 10, 40)
    rig.finish()
    load = rig.scheduler.load
    assert load.num_preemptions > 0 and (load.num_queried_tokens, load.num_hit_tokens) == (160, 0)
    assert not any(output.num_cached_tokens for outputs in rig.outputs.values() for output in outputs)


def test_prompt_lookup_follows_the_longest_match_and_goes_round_a_loop():
    def draft(tokens):
        return PromptLookup().propose([Ask(0, tokens, 3)], 0)[0]

    assert draft([1, 2, 3, 4, 5, 6, 9, 2, 3, 7, 1, 2, 3]) == [4, 5, 6]
    assert draft([0, 7, 8, 7, 8]) == [7, 8, 7]
    assert draft([1, 2, 3, 2]) == draft([1]) == []


def test_drafts_shorten_a_copy_and_die_out_where_they_fail():
    def steps(model, prompt, num_streams=1):
        sizes = {"max_model_len": 600, "num_blocks": 3000, "max_tokens_per_step": 4000, "max_logits_per_step": 200}
        rig = Rig(rules={"max_draft_tokens": 7, "token_cost": 0.4}, model=model, max_num_seqs=20, **sizes)
        for _ in range(num_streams):
            rig.add(prompt, 200)
        return len(rig.finish()), rig.scheduler.load.num_draft_tokens / num_streams

    def copies(context):
        return context[-200]

    def breaks_every_match(context):
        return min(range(50), key=lambda token: bytes(context).count(bytes([*context[-2:], token])))

    assert steps(copies, list(range(200)))[0] < 40
    every_pair = [token for first in range(12) for second in range(12) for token in (first, second)]
    assert steps(breaks_every_match, every_pair)[1] <= 4
    alone, together = (steps(lambda c: next_token(c) % 3, [0], num_streams)[1] for num_streams in (1, 20))
    assert together < alone / 10


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("seed", range(20))
def test_random_arrivals_aborts_and_preemptions_change_no_answer_and_leak_no_block(seed, depth):
    rng, wholes = random.Random(seed), {}
    rules = {"max_draft_tokens": seed % 4, "prefix_caching": seed % 5 > 0, "num_kept_blocks": rng.randint(1, 16)}
    rig = Rig(Oracle(wholes, rng, 50), rules, max_plans_in_flight=depth)
    scheduler, requests, aborted, in_flight = rig.scheduler, [], set(), []
    stems = [rng.choices(range(50), k=30) for _ in range(3)]
    for step in range(5000):
        if len(requests) < 40 and rng.random() < 0.3:
            scored, prompt = rng.random() < 0.3, rng.choice(stems)[: rng.randint(1, 30)]
            params = SamplingParams(
                max_tokens=rng.randint(not scored, 34),
                stop_token_ids=[7],
                logprobs=0 if scored else None,
                score_prompt=scored,
            )
            answer = []
            while len(answer) < params.max_tokens and answer[-1:] != [7]:
                answer.append(next_token(prompt + answer))
            wholes[len(requests)] = prompt + answer
            requests.append(Request(id=len(requests), prompt=prompt, params=params, priority=rng.randint(0, 2)))
            scheduler.add(requests[-1], step)
        plan = scheduler.plan(step)
        assert sum(work.end - work.start for work in plan) <= 16 and len(plan) <= 4
        assert sum(work.num_logits for work in plan) <= 6
        if rng.random() < 0.05:
            scheduler.take_back(plan)
            continue
        in_flight.append((plan, rig.run(plan)))
        if requests and rng.random() < 0.03:
            aborted.add(victim := rng.choice(requests).id)
            scheduler.remove(victim)
        if len(in_flight) == depth:
            rig.update(*in_flight.pop(0))
        if len(requests) == 40 and scheduler.is_idle:
            break

    load = scheduler.load
    assert (load.num_running, load.num_waiting, load.num_used_blocks) == (0, 0, 0) and load.num_preemptions > 0
    assert bool(load.num_hit_tokens) == rules["prefix_caching"]
    assert bool(load.num_accepted_tokens) == bool(rules["max_draft_tokens"])
    for request in (request for request in requests if request.id not in aborted):
        prompt, own = request.prompt, rig.outputs[request.id]
        expected = wholes[request.id][len(prompt) :]
        assert [output.token_id for output in own] == (expected or [None])
        assert [o.finish_reason for o in own if o.finish_reason] == ["stop" if expected[-1:] == [7] else "length"]
        if request.params.score_prompt:
            assert [s.logprob for s in own[0].prompt_scores] == [next_token(prompt[:n]) for n in range(1, len(prompt))]
