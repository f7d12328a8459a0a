"""Drives the workers with the scheduler's plans."""

import time

from nybble_server.engine.messages import Abort, Output, ToEngine
from nybble_server.engine.plan import Workers
from nybble_server.engine.scheduler import Scheduler


class Engine:
    def __init__(self, workers: Workers) -> None:
        self.workers = workers
        self.scheduler = Scheduler(workers.limits)

    def receive(self, message: ToEngine) -> None:
        if isinstance(message, Abort):
            self.scheduler.remove(message.id)
        else:
            self.scheduler.add(message, time.monotonic())

    def step(self) -> list[Output]:
        plan = self.scheduler.plan(time.monotonic())
        return self.scheduler.update(plan, self.workers.submit(plan).result()) if plan else []
