"""Times a model in short turns, each when it is asked for, so that two processes can alternate."""

import math
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean, median
from typing import Any

from segrepro.evaluation.predictor import evaluating
from segrepro.profiling.conditions import Case
from segrepro.profiling.measure import Measurement
from segrepro.profiling.timing import Iteration, Stopwatch, Timing, time_round
from segrepro.profiling.workloads import Workloads, compiled

TURN_SECONDS = 0.02
"""A shared machine's speed seldom changes between two turns this short. A turn has at least one iteration."""
_WARM_UP_ITERATIONS, _WARM_UP_SECONDS = 2, 0.1
_SCHEDULER = Path("/proc/thread-self/schedstat")

Serve = Callable[[Case, str, Callable[[], float]], None]
"""Given a measure and a function that takes one turn of it, calls that as often as the other process asks."""


class UnqueuedStopwatch(Stopwatch):
    """Stops while this thread is ready to run and its core is taken. Sleeping and I/O still count.

    On a busy machine that wait is most of a timing's noise. Linux keeps its total, in nanoseconds.
    """

    def __init__(self) -> None:
        self._totals = _SCHEDULER.open("rb", buffering=0)

    def mark(self) -> float:
        while True:
            queued, now = self._queued(), time.perf_counter()
            if queued == self._queued():  # or else a wait fell between the two readings
                return now - queued

    def _queued(self) -> float:
        return int(os.pread(self._totals.fileno(), 80, 0).split()[1]) / 1e9


class InTurns(Measurement):
    """Goes through a row's measures as a profile does, but takes nothing except their times."""

    def __init__(self, serve: Serve, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._serve = serve
        if self._hardware.device.type == "cpu" and _SCHEDULER.exists():
            self._watch = UnqueuedStopwatch()

    def _forward(self, work: Workloads, modes: ExitStack) -> None:
        with evaluating(self._model, self._hardware):
            if self._case.mode == "compiled":
                modes.enter_context(compiled(self._model))
            self._found["latency_ms"] = 1000 * median(self._sample("forward", work.forward(), 0).seconds)

    def _timed(self, name: str, iteration: Iteration, held: Callable[[], Any], cold: bool) -> Timing:
        return self._sample(name, iteration, 0)

    def _sample(self, name: str, iteration: Iteration, warm_seconds: float) -> Timing:
        timing, overlap = Timing(), name != "forward"

        def turn() -> float:
            """As in a profile, a latency is a median, and overlapping iterations have only a mean."""
            count = math.ceil(TURN_SECONDS / median(timing.seconds[-9:]))
            time_round(iteration, count, self._watch, overlap, timing)
            return (fmean if overlap else median)(timing.seconds[-count:])

        # The first iteration compiles and allocates, so it does not count towards the warm-up's time.
        while len(timing.seconds) < _WARM_UP_ITERATIONS or sum(timing.seconds[1:]) < _WARM_UP_SECONDS:
            time_round(iteration, 1, self._watch, overlap, timing)
        self._serve(self._case, name, turn)
        return timing
