"""Drives the workers with the scheduler's plans."""

import time
from collections import deque
from concurrent.futures import Future

from nybble_server.engine.messages import Abort, Output, ToEngine
from nybble_server.engine.plan import Plan, Result, Workers
from nybble_server.engine.scheduler import Scheduler


class Engine:
    def __init__(self, workers: Workers) -> None:
        self.workers = workers
        self.scheduler = Scheduler(workers.limits)
        self._in_flight: deque[tuple[Plan, Future[list[Result]]]] = deque()

    def receive(self, message: ToEngine) -> None:
        if isinstance(message, Abort):
            self.scheduler.remove(message.id)
        else:
            self.scheduler.add(message, time.monotonic())

    def step(self) -> list[Output]:
        """Fill the pipeline, then wait for its oldest plan."""
        depth = self.workers.limits.max_plans_in_flight
        while len(self._in_flight) < depth and (plan := self.scheduler.plan(time.monotonic())):
            try:
                self._in_flight.append((plan, self.workers.submit(plan)))
            except BaseException:  # Ctrl-C in the Python API, after which the engine is used again
                self.scheduler.take_back(plan)
                raise
        if not self._in_flight:
            return []
        plan, future = self._in_flight[0]
        results = future.result()  # if this is interrupted, the plan is still there for the next step
        self._in_flight.popleft()
        return self.scheduler.expire(time.monotonic()) + self.scheduler.update(plan, results)
