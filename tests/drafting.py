"""Engines whose draft model or head drafts whenever it can, whatever that costs."""

from nybble_model.compute import ComputeConfig
from nybble_server.config import EngineConfig
from nybble_server.config.speculation import parse_speculative_config
from nybble_server.engine.core import Engine
from nybble_server.engine.draft_cache import DrafterShape
from nybble_server.engine.draft_costs import CostMeter, Costs
from nybble_server.engine.drafts import PromptLookup
from nybble_server.engine.model_drafter import ModelDrafter
from nybble_server.engine.scheduler import Scheduler
from nybble_server.worker.startup.loader import start_engine
from tests.company import policy


class Free(CostMeter):
    def __init__(self):
        super().__init__(0, 0)

    def costs(self, num_streams):
        return Costs(min_chance=0, draft_pass=0, draft_token=0)


class NoLookup(PromptLookup):
    def propose(self, requests, min_chance):
        return [[] for _ in requests]

    def first_chance(self, request_id):
        return 0


def start(folder, speculation, compute=None, **settings):
    config = speculation and parse_speculative_config(speculation)
    compute = ComputeConfig(device="cpu", threads=1, **compute or {})
    return start_engine(folder, EngineConfig(compute=compute, speculative_config=config, **settings))[0]


def eager_drafter(workers, limits, *, looks_up=True, **shape):
    shape = DrafterShape(**{"is_head": False, "max_length": limits.max_model_len} | shape)
    drafter = ModelDrafter(workers.draft, shape, limits, Free())
    if not looks_up:
        drafter._lookup = NoLookup()
    return drafter


def drafting_engine(workers, grammars, *, limits=None, max_draft_tokens=4, **options):
    limits = limits or workers.limits
    drafter = eager_drafter(workers, limits, **options)
    return Engine(workers, Scheduler(limits, policy(max_draft_tokens=max_draft_tokens), drafter), grammars)
