"""An embedding has the same bits under any schedule, and reuses only the prefixes that it does not pool."""

import random

import pytest
from msgspec.structs import replace

from nybble import LLM
from nybble_server.engine.core import Engine
from nybble_server.engine.drafts import PromptLookup
from nybble_server.engine.messages import Abort, Request
from nybble_server.engine.sampling_params import PoolingParams, SamplingParams
from nybble_server.engine.scheduler import Scheduler
from tests.company import policy
from tests.models import random_ids, save_model


class Pipelined:
    """The workers, with other limits. They take several plans before the first one's results are read."""

    def __init__(self, workers, **limits):
        self.limits = replace(workers.limits, **limits)
        self.submit = workers.submit


@pytest.fixture(scope="module", params=["gemma3_text", "qwen3_5_text"])
def engine(request, tmp_path_factory):
    """One with sliding windows, and one with recurrent state."""
    folder = save_model(tmp_path_factory.mktemp("model"), request.param)
    settings = {"runner": "pooling", "pooler_config": {"pooling_type": "MEAN"}, "max_num_seqs": 4}
    with LLM(folder, device="cpu", threads=1, progress=False, **settings) as llm:
        yield llm._engine


def new_engine(engine, **limits):
    workers = Pipelined(engine.workers, **limits)
    return Engine(workers, Scheduler(workers.limits, policy(), PromptLookup()), engine.grammars)


def make_request(id_, prompt, start, group_id=None):
    pooling = PoolingParams(start=start, normalize=True)
    return Request(id=id_, prompt=prompt, params=SamplingParams(max_tokens=0), pooling=pooling, group_id=group_id)


def run(engine, request):
    engine.receive(request)
    while not (outputs := engine.step().outputs):
        pass
    return outputs[0]


def test_any_schedule_gives_the_bits_of_an_input_alone(engine):
    rng = random.Random(0)
    shared = random_ids(70)
    requests = []
    for id_ in range(24):
        prompt = shared[: rng.choice([0, 40, 70])] + random_ids(rng.randint(1, 40), seed=id_ + 1)
        start = rng.choice([0, rng.randrange(len(prompt)), len(prompt) - 1])
        requests.append(make_request(id_, prompt, start, group_id=-1 if id_ < 12 else None))
    expected = {request.id: run(new_engine(engine), request).embedding for request in requests}

    num_preemptions = 0
    for max_tokens, num_stages in ((7, 1), (19, 3), (33, 2)):
        busy = new_engine(engine, max_tokens_per_step=max_tokens, max_plans_in_flight=num_stages, max_num_seqs=2)
        arrivals = [requests[:12], *([request] for request in requests[12:]), [Abort(5)]]
        actual = {}
        while arrivals or not busy.scheduler.is_idle:
            for message in arrivals.pop(0) if arrivals else ():
                busy.receive(message)
            for _ in range(2):
                actual |= {output.id: output.embedding for output in busy.step().outputs}
        assert {5: expected[5]} | actual == expected
        load = busy.scheduler.load
        assert load.kv_usage == 0 and load.num_hit_tokens > 0
        num_preemptions += load.num_preemptions
    assert num_preemptions > 0


def test_only_what_is_not_pooled_comes_from_the_prefix_cache(engine):
    for start, num_reused in ((0, 0), (40, 32), (69, 64)):
        own = new_engine(engine)
        outputs = [run(own, make_request(id_, random_ids(70), start)) for id_ in range(3)]
        assert outputs[-1].num_cached_tokens == num_reused and outputs[-1].embedding == outputs[0].embedding
