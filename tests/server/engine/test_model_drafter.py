"""When a draft model is used, on simulated workers with a simulated clock."""

import math
import random

import pytest

from nybble_server.engine.draft_cache import DrafterShape
from nybble_server.engine.draft_costs import CostMeter
from nybble_server.engine.messages import Request
from nybble_server.engine.model_drafter import ModelDrafter
from nybble_server.engine.plan import Limits, PoolSize, Result, Score
from nybble_server.engine.sampling_params import SamplingParams
from nybble_server.engine.scheduler import Scheduler
from tests.company import policy

LIMITS = Limits(
    max_model_len=4096,
    max_num_seqs=32,
    max_tokens_per_step=512,
    max_logits_per_step=64,
    pools=[PoolSize(2048)],
    block_size=16,
)


def speedup(
    accuracy, *, confidence=0.99, token_cost=0.1, draft_cost=0.1, num_streams=1, num_tokens=600, prompt_length=10
):
    """Over plain decoding. The token at position p is p.

    Costs are shares of a step's fixed part, and the meter starts from wrong guesses of them.
    """
    rng = random.Random(0)
    now = 0.0

    def draft(plan):
        nonlocal now
        now += draft_cost * (1 + token_cost * sum(len(work.token_ids) for work in plan))
        tokens = [work.end if rng.random() < accuracy(work.end) else 0 for work in plan]
        results = [Result(token_ids=[token], scores=[Score(math.log(confidence), [], 0)]) for token in tokens]
        return [result if work.num_logits else Result() for work, result in zip(plan, results, strict=True)]

    def drawn(work):
        first = work.end - work.num_draft
        wrong = (index for index, token in enumerate(work.draft) if token != first + index)
        return Result(token_ids=list(range(first, first + 1 + next(wrong, work.num_draft))) if work.num_draws else [])

    meter = CostMeter(token_cost=0.3, size_ratio=0.05, clock=lambda: now)
    drafter = ModelDrafter(draft, DrafterShape(is_head=False, max_length=4096), LIMITS, meter)
    scheduler = Scheduler(LIMITS, policy(max_draft_tokens=7, token_cost=0.3), drafter)
    for id_ in range(num_streams):
        params = SamplingParams(max_tokens=num_tokens, temperature=0)
        scheduler.add(Request(id=id_, prompt=list(range(prompt_length)), params=params, cache_salt=str(id_)), 0)
    while not scheduler.is_idle:
        plan = scheduler.plan(0)
        now += any(work.start >= prompt_length for work in plan) * (
            1 + token_cost * sum(len(w.token_ids) for w in plan)
        )
        scheduler.update(plan, list(map(drawn, plan)))
    return (num_tokens - 1) * (1 + token_cost * num_streams) / now


def test_a_good_draft_model_saves_time():
    assert speedup(lambda _: 0.9) > 2
    assert speedup(lambda _: 0.6) > 1.3


@pytest.mark.parametrize(
    ("accuracy", "settings"),
    [
        (0.0, {}),
        (0.0, {"confidence": 0.05}),
        (0.3, {"token_cost": 0.7}),
        (0.9, {"draft_cost": 1.0}),
        (0.6, {"num_streams": 30, "num_tokens": 200, "token_cost": 0.3}),
        (0.9, {"prompt_length": 3000, "num_tokens": 20}),
    ],
    ids=["wrong", "unsure", "dear to check", "slow", "full batch", "long prompt and short answer"],
)
def test_drafting_backs_off_where_it_does_not_pay(accuracy, settings):
    assert speedup(lambda _: accuracy, **settings) > 0.95


def test_it_resumes_when_the_text_becomes_easy():
    assert speedup(lambda position: float(position > 300), num_tokens=2000) > 1.8
