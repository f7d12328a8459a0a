"""Drives the workers with the scheduler's plans."""

import time
from collections import deque
from concurrent.futures import FIRST_COMPLETED, wait

from nybble_model.adapters.files import NoAdapterError
from nybble_server.engine.adapter_registry import AdapterRegistry
from nybble_server.engine.grammar_compiler import GrammarCompiler
from nybble_server.engine.messages import (
    Abort,
    Failure,
    LoadAdapter,
    Output,
    Request,
    Siblings,
    ToEngine,
    UnloadAdapter,
    Update,
)
from nybble_server.engine.plan import Pending, Plan, Result, Workers
from nybble_server.engine.scheduler import Scheduler

_COMPILE_WAIT_S = 0.005  # with nothing else to do; new requests are not read meanwhile


class Engine:
    """The inference loop: `receive` requests and aborts, and call `step` for their outputs."""

    def __init__(self, workers: Workers, scheduler: Scheduler, grammars: GrammarCompiler) -> None:
        self.workers = workers
        self.scheduler = scheduler
        self.grammars = grammars
        self.adapters: AdapterRegistry | None = None  # if LoRA is on
        self._in_flight: deque[tuple[Plan, Pending]] = deque()
        self._refusals: list[Output] = []

    @property
    def is_idle(self) -> bool:
        """Whether there is nothing to do until the next message."""
        return self.scheduler.is_idle and not (self.adapters and self.adapters.reads)

    def receive(self, message: ToEngine) -> None:
        """Queue requests, abort them, or change the LoRA adapters."""
        match message:
            case Abort():
                for request_id in range(message.id, message.id + message.count):
                    self.scheduler.remove(request_id)
            case Request():
                self._add(message)
            case Siblings():
                for request in message.requests():
                    self._add(request)
            case LoadAdapter() | UnloadAdapter():
                assert self.adapters is not None
                self.adapters.receive(message)

    def step(self) -> Update:
        """Fill the pipeline, then wait for its oldest plan."""
        scheduler = self.scheduler
        self._fill_pipeline()
        plan: Plan = []
        results: list[Result] = []
        if self._in_flight:
            plan, pending = self._in_flight[0]
            results = pending.result()  # if this raises, the plan is there for the next step
            self._in_flight.popleft()
        elif scheduler.compiling:
            wait(scheduler.compiling.values(), _COMPILE_WAIT_S, FIRST_COMPLETED)
        elif self.adapters is not None:
            wait(self.adapters.reads[:1], _COMPILE_WAIT_S)
        update = Update(
            outputs=scheduler.update(plan, results) + scheduler.sweep(time.monotonic()),
            load=scheduler.load,
            memory=None,
            started=scheduler.take_started(),
            num_step_tokens=sum(len(work.token_ids) for work in plan),
        )
        if self.adapters is not None:
            update.outputs += self._refusals
            self._refusals = []
            update.adapter_replies = self.adapters.poll()
            self.adapters.drop_retired(scheduler.adapter_keys)
        return update

    def _add(self, request: Request) -> None:
        assert self.adapters is not None or request.adapter is None
        try:
            adapter_key = None if self.adapters is None else self.adapters.key_of(request.adapter)
        except NoAdapterError as error:  # it was unloaded while the request was on its way
            failure = Failure("model_not_found", error.cause, error.remedy)
            self._refusals.append(Output(id=request.id, finish_reason="error", failure=failure))
            return
        params = request.params
        grammar = None if params.grammar is None else self.grammars.submit(params.grammar, params.stop_token_ids)
        self.scheduler.add(request, time.monotonic(), grammar, adapter_key)

    def _fill_pipeline(self) -> None:
        while len(self._in_flight) < self.workers.limits.max_plans_in_flight:
            plan = self.scheduler.plan(time.monotonic())
            if not plan:
                return
            try:
                self._in_flight.append((plan, self.workers.submit(plan)))
            except BaseException:  # such as lack of memory, after which the Python API uses the engine again
                self.scheduler.take_back(plan)
                raise
