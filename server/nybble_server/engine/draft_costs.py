"""Measures, while serving, what it costs to make a draft token and to check it."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import fmean, linear_regression, median_low
from typing import NamedTuple

from nybble_server.engine.plan import Plan

_NUM_SAMPLES = 96  # the latest, so that costs follow the contexts' lengths and the machine's load
_MIN_SAMPLES = 3  # a first run is slow, since it touches its memory
_REFIT_INTERVAL = 8  # samples
_MAX_IDLE_STEPS = 256  # without a pass of the drafter, after which its times are doubted
_HOPE = 0.7  # the factor on them each time
# Of a plain token's time, what an accepted one saves: left to a later step, it would have had drafts' help there too.
_SAVED_SHARE = 0.87


class Line(NamedTuple):
    """The time of a forward pass, by its number of tokens."""

    fixed_s: float
    token_s: float


class Costs(NamedTuple):
    """One step's prices. Their unit is the time that an accepted draft token saves."""

    min_chance: float  # of checking a draft token, which thus pays if its chance is at least this
    draft_pass: float  # of a pass of the drafter, apart from its tokens
    draft_token: float  # of each token in such a pass


class _Timings:
    """The latest times of one kind of pass."""

    def __init__(self) -> None:
        self._samples: deque[tuple[int, float]] = deque(maxlen=_NUM_SAMPLES)
        self._line: Line | None = None
        self._num_unfitted = 0

    def add(self, num_tokens: int, seconds: float) -> None:
        self._samples.append((num_tokens, seconds))
        self._num_unfitted += 1

    def line(self, usual_ratio: float) -> Line | None:
        """None while there are too few. If all are of one size, `token_s` is `usual_ratio` times `fixed_s`."""
        if self._num_unfitted >= (_MIN_SAMPLES if self._num_unfitted == len(self._samples) else _REFIT_INTERVAL):
            self._line = self._fit(usual_ratio)
            self._num_unfitted = 0
        return self._line

    def doubt(self) -> None:
        """Forget the times, which may have been taken under load, and hope for a little better until there are new."""
        self._samples.clear()
        self._num_unfitted = 0
        if self._line is not None:
            self._line = Line(_HOPE * self._line.fixed_s, _HOPE * self._line.token_s)

    def _fit(self, usual_ratio: float) -> Line:
        """Least squares, in which each time is replaced by the median for its size, since some are far too long."""
        by_size = defaultdict(list)
        for size, seconds in self._samples:
            by_size[size].append(seconds)
        medians = {size: median_low(times) for size, times in by_size.items()}
        sizes = [size for size, _ in self._samples]
        times = [medians[size] for size in sizes]
        if len(sizes) - max(map(len, by_size.values())) >= _MIN_SAMPLES:
            token_s, fixed_s = linear_regression(sizes, times)
            if token_s > 0 and fixed_s > 0:
                return Line(fixed_s, token_s)
            if token_s <= 0:  # further tokens are lost in the noise
                return Line(fmean(times), 0.0)
        fixed_s = median_low(seconds / (1 + usual_ratio * size) for size, seconds in medians.items())
        return Line(fixed_s, usual_ratio * fixed_s)


class CostMeter:
    """Times the model's steps that only decode, by their number of streams, and the drafter's passes."""

    def __init__(self, token_cost: float, size_ratio: float, clock: Callable[[], float] = time.perf_counter) -> None:
        """Until they are measured, a token costs `Policy.token_cost`, and the drafter `size_ratio` of the model."""
        self._token_cost = token_cost
        self._size_ratio = size_ratio
        self._clock = clock
        self._steps: defaultdict[int, _Timings] = defaultdict(_Timings)
        self._passes = _Timings()
        self._num_idle_steps = 0
        self._running: Plan = []
        self._started_s = 0.0

    def start_step(self, plan: Plan) -> None:
        """Note a step that is about to run. Its drafts may still be added to it."""
        self._running = plan
        self._started_s = self._clock()

    def end_step(self, next_plan: Plan) -> None:
        """Time the step, if the next one has the same streams, so that the engine cannot have been idle between."""
        plan, self._running = self._running, []
        if plan and [work.request_id for work in plan] == [work.request_id for work in next_plan]:
            num_tokens = sum(len(work.token_ids) for work in plan)
            self._steps[len(plan)].add(num_tokens, self._clock() - self._started_s)
        self._num_idle_steps += 1
        if self._num_idle_steps % _MAX_IDLE_STEPS == 0:
            self._passes.doubt()

    @contextmanager
    def timing_pass(self, num_tokens: int) -> Iterator[None]:
        """Time a pass of the drafter."""
        started_s = self._clock()
        yield
        self._passes.add(num_tokens, self._clock() - started_s)
        self._num_idle_steps = 0

    def costs(self, num_streams: int) -> Costs | None:
        """The prices in a step of that many streams, once a few such have been timed."""
        step = self._steps[num_streams].line(self._token_cost)
        if step is None:
            return None
        draft = self._passes.line(step.token_s / step.fixed_s)
        if draft is None:
            draft = Line(self._size_ratio * step.fixed_s, self._size_ratio * step.token_s)
        saved_s = _SAVED_SHARE * (step.fixed_s / num_streams + step.token_s)
        return Costs(step.token_s / saved_s, draft.fixed_s / saved_s, draft.token_s / saved_s)
