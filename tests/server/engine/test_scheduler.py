"""The scheduler against a stand-in worker that keeps a real paged memory, with no model."""

import random
from concurrent.futures import Future

import pytest

from nybble_server.engine.drafts import DraftRequest, PromptLookup
from nybble_server.engine.messages import Request
from nybble_server.engine.plan import Limits, PoolSize, Result, Score, StateSlots
from nybble_server.engine.sampling_params import SamplingParams
from nybble_server.engine.scheduler import Scheduler
from tests.company import Oracle, policy


def next_token(context):
    return hash(tuple(context)) % 50


class Rig:
    def __init__(self, drafter=None, rules=None, model=next_token, num_blocks=16, windowed=(), **changes):
        """`windowed` holds the pools beside that of full attention, which `num_blocks=0` leaves out."""
        self.pools = [PoolSize(num_blocks), *windowed] if num_blocks else list(windowed)
        settings = {"max_model_len": 64, "max_num_seqs": 4, "max_tokens_per_step": 16, "max_logits_per_step": 6}
        limits = Limits(**settings | {"pools": self.pools, "block_size": 4} | changes)
        self.scheduler = Scheduler(limits, policy(**rules or {}), drafter or PromptLookup())
        self.model, self.memory, self.outputs, self.num_added = model, {}, {}, 0
        self.limits, self.slots = limits, {}

    def add(self, prompt, max_tokens=16, score_prompt=False, **fields):
        num_alternatives = 0 if score_prompt else None
        params = SamplingParams(max_tokens=max_tokens, logprobs=num_alternatives, prompt_logprobs=num_alternatives)
        self.scheduler.add(Request(id=self.num_added, prompt=prompt, params=params, **fields), 0)
        self.num_added += 1

    def run(self, plan):
        """Each result depends on the whole context as read back from memory, so any mix-up of blocks shows."""
        results = []
        for work in plan:
            context = self.read_context(work)
            if self.limits.states:
                self.move_state(work, context, plan)
            rows = [self.model(context[: p + 1]) for p in range(work.end - work.num_logits, work.end)]
            while work.num_draft and rows[:-1] != work.draft[: len(rows) - 1]:
                rows.pop()
            scores = [Score(row, [], 1) for row in rows if work.params.logprobs is not None]
            results.append(Result(token_ids=rows[work.num_logits - work.num_draws :], scores=scores))
        return results

    def read_context(self, work):
        """Write the work's tokens to every pool, and read back what each pool's layers would attend to.

        Like a key, an entry depends on all the tokens up to it: it is that prefix.
        """
        contexts = []
        for group, (pool, table) in enumerate(zip(self.pools, work.block_tables, strict=True)):
            first = max(0, work.start - pool.window + 1) if pool.window else 0
            slots = {p: (group, table[p // 4], p % 4) for p in range(first, work.end)}
            assert all(block < pool.num_blocks for _, block, _ in slots.values())
            prefix = self.memory[slots[work.start - 1]] if work.start else []
            for position, token in enumerate(work.token_ids, work.start):
                prefix = self.memory[slots[position]] = [*prefix, token]
            assert all(self.memory[slot] == prefix[: position + 1] for position, slot in slots.items())
            contexts.append(prefix)
        assert all(context == contexts[0] for context in contexts)
        return contexts[0]

    def move_state(self, work, context, plan):
        """Follow `StateTable`'s rules. A state is the tokens that made it, and the drafts that are saved with it."""
        move, others = work.state, [other.state for other in plan if other is not work]
        assert move.slot < self.limits.states.num_slots
        assert all(move.slot not in (other.source, other.slot) for other in others)
        tokens, drafts = ([], []) if move.source is None else self.slots[move.source]
        assert move.num_accepted <= len(drafts) and tokens + drafts[: move.num_accepted] == context[: work.start]
        self.slots[move.slot] = (context[: work.end - work.num_draft], work.draft)

    def fail(self, plan):
        """The step breaks off, and leaves the slots that it was writing in no known state."""
        for work in plan:
            if work.state:
                self.slots[work.state.slot] = None
        self.scheduler.take_back(plan)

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
    assert rig.cached_tokens([2] * 9) == 0 and max(block for _, block, _ in rig.memory) < 6 + 3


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
        return PromptLookup().propose([DraftRequest(0, tokens, 3)], 0)[0]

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


def test_a_windowed_pool_holds_only_the_window_however_long_the_sequence():
    rig = Rig(max_model_len=400, num_blocks=100, windowed=[PoolSize(100, window=10)])
    rig.add(list(range(200)), 150)
    num_used = []
    while not rig.scheduler.is_idle:
        rig.step()
        num_used.append([pool.num_used for pool in rig.scheduler.kv_cache.pools])
    full, windowed = zip(*num_used, strict=True)
    assert max(full) == 87 and max(windowed) <= (10 + 16) / 4 and max(windowed[1:]) == 3 and num_used[-1] == [0, 0]


def test_a_prefix_is_reused_only_as_far_as_the_windowed_pool_still_has_its_end():
    rig, prompt = Rig(num_blocks=64, windowed=[PoolSize(7, window=6)]), list(range(60))
    assert [rig.cached_tokens(prompt) for _ in range(2)] == [0, 56]
    assert rig.cached_tokens([*prompt[:12], 1]) == 0  # those blocks of the small pool have been reused

    rig = Rig(num_blocks=64, windowed=[PoolSize(64, window=6)])
    assert [rig.cached_tokens(tokens) for tokens in (prompt, [*prompt[:12], 1])] == [0, 12]


@pytest.mark.parametrize("priority", [0, -1])
def test_a_tight_windowed_pool_shortens_a_prompts_chunks_and_neither_stalls_nor_repeats_it(priority):
    rig = Rig(max_model_len=1000, num_blocks=0, windowed=[PoolSize(9, window=8)])
    rig.add([1, 2], 900)
    rig.step()
    rig.add(list(range(400)), 1, priority=priority)
    chunks = [rig.step().get(1, 0) for _ in range(60)]
    assert sum(chunks) == 400 and 1 in rig.outputs and rig.scheduler.load.num_preemptions == 0


def test_an_urgent_prompt_with_no_room_in_a_windowed_pool_preempts_a_stream():
    rig = Rig(max_model_len=1000, max_tokens_per_step=4, num_blocks=0, windowed=[PoolSize(14, window=40)])
    rig.add([1], 900)
    rig.step()
    rig.add(list(range(400)), 1, priority=-1)
    for _ in range(200):
        rig.step()
    assert 1 in rig.outputs and rig.scheduler.load.num_preemptions > 0


# A windowed pool here is as small as the memory plan ever makes one: the window, two blocks and the steps in flight.
POOLS = {
    "full": lambda depth: {},
    "windowed": lambda depth: {"num_blocks": 0, "windowed": [PoolSize(min(16, 2 + 2 + 4 * depth), window=7)]},
    "both": lambda depth: {"num_blocks": 24, "windowed": [PoolSize(min(16, 3 + 2 + 4 * depth), window=9)]},
    "recurrent": lambda depth: {"num_blocks": 24, "states": StateSlots(num_running=4, num_snapshots=6, max_drafts=3)},
    "few slots": lambda depth: (
        POOLS["both"](depth) | {"states": StateSlots(num_running=3, num_snapshots=2, max_drafts=3)}
    ),
}


@pytest.mark.parametrize("pools", POOLS)
@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("seed", range(20))
def test_random_arrivals_aborts_and_preemptions_change_no_answer_and_leak_nothing(seed, depth, pools):
    rng, wholes = random.Random(seed), {}
    rules = {"max_draft_tokens": seed % 4, "prefix_caching": seed % 5 > 0, "num_kept_blocks": rng.randint(1, 16)}
    rig = Rig(Oracle(wholes, rng, 50), rules, max_plans_in_flight=depth, **POOLS[pools](depth))
    scheduler, requests, aborted, in_flight = rig.scheduler, [], set(), []
    stems = [rng.choices(range(50), k=30) for _ in range(3)]
    for step in range(5000):
        if len(requests) < 40 and rng.random() < 0.3:
            scored, prompt = rng.random() < 0.3, rng.choice(stems)[: rng.randint(1, 30)]
            params = SamplingParams(
                max_tokens=rng.randint(not scored, 34),
                stop_token_ids=[7],
                logprobs=0 if scored else None,
                prompt_logprobs=0 if scored else None,
            )
            answer = []
            while len(answer) < params.max_tokens and answer[-1:] != [7]:
                answer.append(next_token(prompt + answer))
            wholes[len(requests)] = prompt + answer
            fields = {"priority": rng.randint(0, 2), "message_starts": [n for n in (9, 17) if n < len(prompt)]}
            requests.append(Request(id=len(requests), prompt=prompt, params=params, **fields))
            scheduler.add(requests[-1], step)
        plan = scheduler.plan(step)
        assert sum(work.end - work.start for work in plan) <= 16 and len(plan) <= 4
        assert sum(work.num_logits for work in plan) <= 6
        if rng.random() < 0.05:
            rig.fail(plan)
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
    assert (load.num_running, load.num_waiting, load.kv_usage) == (0, 0, 0)
    if rig.limits.states:
        assert scheduler.caches.states.pool.num_used == 0 and load.num_snapshots <= rig.limits.states.num_snapshots
    assert load.num_preemptions > 0 or pools != "full"
    assert bool(load.num_hit_tokens) == rules["prefix_caching"]
    assert bool(load.num_accepted_tokens) == bool(rules["max_draft_tokens"])
    for request in (request for request in requests if request.id not in aborted):
        prompt, own = request.prompt, rig.outputs[request.id]
        expected = wholes[request.id][len(prompt) :]
        assert [output.token_id for output in own] == (expected or [None])
        assert [o.finish_reason for o in own if o.finish_reason] == ["stop" if expected[-1:] == [7] else "length"]
        if request.params.prompt_logprobs is not None:
            assert [s.logprob for s in own[0].prompt_scores] == [next_token(prompt[:n]) for n in range(1, len(prompt))]
