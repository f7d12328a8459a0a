"""Drives the workers with the scheduler's plans."""

import time
from collections import deque
from concurrent.futures import FIRST_COMPLETED, wait

import msgspec

from nybble_server.engine.grammar_matcher import GrammarCompiler
from nybble_server.engine.messages import Abort, ToEngine, Update
from nybble_server.engine.plan import Pending, Plan, Workers
from nybble_server.engine.scheduler import Scheduler

_COMPILE_WAIT_S = 0.005  # with nothing else to do; new requests are not read meanwhile


class Engine:
    def __init__(self, workers: Workers, scheduler: Scheduler, grammars: GrammarCompiler) -> None:
        self.workers, self.scheduler, self._grammars = workers, scheduler, grammars
        self._in_flight: deque[tuple[Plan, Pending]] = deque()

    def receive(self, message: ToEngine) -> None:
        if isinstance(message, Abort):
            self.scheduler.remove(message.id)
            return
        params, guide = message.params, None
        if params.grammar is not None:
            guide = self._grammars.guide(params.grammar, params.stop_token_ids)
            # Or its text would go to every rank in every step.
            message = msgspec.structs.replace(message, params=msgspec.structs.replace(params, grammar=None))
        self.scheduler.add(message, time.monotonic(), guide)

    def step(self) -> Update:
        """Fill the pipeline, then wait for its oldest plan."""
        scheduler, depth = self.scheduler, self.workers.limits.max_plans_in_flight
        while len(self._in_flight) < depth and (plan := scheduler.plan(time.monotonic())):
            try:
                self._in_flight.append((plan, self.workers.submit(plan)))
            except BaseException:  # Ctrl-C in the Python API, after which the engine is used again
                scheduler.take_back(plan)
                raise
        plan, results = [], []
        if self._in_flight:
            results = self._in_flight[0][1].result()  # if this is interrupted, the plan is there for the next step
            plan, _ = self._in_flight.popleft()
        elif scheduler.compiling:
            wait(scheduler.compiling.values(), _COMPILE_WAIT_S, FIRST_COMPLETED)
        return Update(
            outputs=scheduler.update(plan, results) + scheduler.sweep(time.monotonic()),
            load=scheduler.load,
            memory=None,
            started=scheduler.take_started(),
            num_step_tokens=sum(len(work.token_ids) for work in plan),
        )
