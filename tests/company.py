"""Runs random requests alone and then in the worst company, on real workers, and compares every bit."""

import random
from collections import defaultdict

from llguidance import LLMatcher
from msgspec.structs import replace

from nybble_server.engine.core import Engine
from nybble_server.engine.drafts import PromptLookup
from nybble_server.engine.messages import Abort, Request
from nybble_server.engine.sampling_params import SamplingParams
from nybble_server.engine.scheduler import Policy, Scheduler
from tests.models import VOCAB

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 12}, "sizes": {"type": "array", "items": {"enum": [1, 20]}}},
    "required": ["name", "sizes"],
    "additionalProperties": False,
}
GRAMMARS = [
    LLMatcher.grammar_from_json_schema(SCHEMA, overrides={"whitespace_flexible": False}),
    LLMatcher.grammar_from_regex(r"(the|and|of)( (the|and|of))*"),
    LLMatcher.grammar_from_lark('start: head "!" /[a-c]{20}/\nhead[stop="e"]: /[a-z ]*/'),  # cannot be rolled back
]


def policy(**changes):
    settings = {"prefix_caching": True, "num_kept_blocks": 1000, "max_prompt_tokens_beside_streams": 1000}
    return Policy(**settings | {"max_draft_tokens": 0, "token_cost": 0.0} | changes)


class Oracle:
    """A drafter that knows the answers and gets some of their tokens wrong."""

    def __init__(self, wholes, rng, vocab_size=VOCAB):
        self._wholes, self._rng, self._vocab_size = wholes, rng, vocab_size

    def propose(self, requests, min_chance):
        rng, drafts = self._rng, []
        for request_id, tokens, max_tokens, _ in requests:
            rest = [*self._wholes[request_id][len(tokens) :], 5, 5][: rng.randint(0, max_tokens)]
            drafts.append([token if rng.random() < 0.8 else rng.randrange(self._vocab_size) for token in rest])
        return drafts

    def forget(self, request_id):
        pass


def random_requests(rng, count):
    stems, requests = [rng.choices(range(2, VOCAB), k=60) for _ in range(2)], []
    for id_ in range(count):
        options = {"max_tokens": rng.randint(1, 45), "seed": id_, "logprobs": 2, "stop_token_ids": [1, 9]}
        for choice in (
            {"temperature": 0},
            {"temperature": 0.7, "top_p": 0.9, "top_k": 30},
            {"repetition_penalty": 1.3},
            {"presence_penalty": 0.4, "frequency_penalty": 0.3},
            {"logit_bias": {9: 6.0}, "min_tokens": options["max_tokens"] // 2},
            {"prompt_logprobs": 3},
            {"grammar": rng.choice(GRAMMARS)},
        ):
            options |= choice if rng.random() < 0.3 else {}
        prompt = rng.choice(stems)[: rng.randint(1, 60)] + rng.choices(range(2, VOCAB), k=rng.choice([0, 5]))
        requests.append(Request(id=id_, prompt=prompt, params=SamplingParams(**options), priority=rng.randint(0, 2)))
    return requests


def drive(engine, requests, rng=None):
    """All at once, or with `rng` at random times and with aborts. Gives what each finished request was told."""
    coming, told, finished = list(requests), defaultdict(list), set()
    while coming or not engine.scheduler.is_idle:
        while coming and (rng is None or rng.random() < 0.4):
            engine.receive(coming.pop(0))
        if rng and engine.scheduler.load.num_running and rng.random() < 0.05:
            engine.receive(Abort(rng.choice(requests).id))
        for output in engine.step().outputs:
            assert output.id not in finished
            told[output.id].append(replace(output, queued_s=None, num_cached_tokens=0))
            finished |= {output.id} if output.finish_reason else set()
    load = engine.scheduler.load
    assert (load.num_running, load.num_waiting, load.kv_usage) == (0, 0, 0)
    return {id_: told[id_] for id_ in finished}


def check_same_bits(workers, grammars, seed, num_requests=24, make_drafter=None):
    rng = random.Random(seed)
    requests, alone = random_requests(rng, num_requests), {}
    for request in requests:
        plain = Scheduler(workers.limits, policy(prefix_caching=False), PromptLookup())
        alone |= drive(Engine(workers, plain, grammars), [request])
    assert not any(outputs[-1].failure for outputs in alone.values())

    wholes = {r.id: r.prompt + [o.token_id for o in alone[r.id] if o.token_id is not None] for r in requests}
    sizes = {"max_num_seqs": 5, "max_tokens_per_step": rng.randint(12, 25), "max_logits_per_step": rng.randint(8, 12)}
    pools = [replace(pool, num_blocks=9) for pool in workers.limits.pools]
    tight = replace(workers.limits, max_model_len=112, pools=pools, **sizes)
    drafter = make_drafter(workers, tight) if make_drafter else Oracle(wholes, rng)
    scheduler = Scheduler(tight, policy(max_draft_tokens=5, max_prompt_tokens_beside_streams=11), drafter)
    for _ in range(10):  # until the company has been as bad as intended
        together = drive(Engine(workers, scheduler, grammars), requests, rng)
        assert together and together == {id_: alone[id_] for id_ in together}
        load = scheduler.load
        assert scheduler.caches.states is None or scheduler.caches.states.pool.num_used == 0
        if load.num_preemptions and load.num_hit_tokens and 0 < load.num_accepted_tokens < load.num_draft_tokens:
            return
    raise AssertionError(f"too easy: {load}")
