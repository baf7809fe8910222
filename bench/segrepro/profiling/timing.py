"""Times repeated work within a budget, with a fixed reference workload in between."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean
from typing import Any

import torch
from torch.nn import functional as F

from segrepro.profiling.rows import quick
from segrepro.scoring.protocol import evenly_spaced

Iteration = Callable[[], Iterable[str]]
"""Does the work once, and yields the name of each of its stages as that ends."""

FEWEST_SAMPLES = 3
MOST_SAMPLES = 200
"""How many are kept. More would not fit in a spreadsheet's cell."""
OVERRUN = 3
"""How many budgets slow work may take to reach FEWEST_SAMPLES."""

_WARM_UP_SHARE = 0.1
_FEWEST_ROUNDS, _MOST_ROUNDS = 10, 100
_ROUND_SECONDS = 0.05  # a shared machine's speed seldom changes within this


class Stopwatch:
    """Reads the host's clock, which is right where work is done by the time that its call returns."""

    def now(self) -> float:
        return time.perf_counter()

    def mark(self) -> Any:
        return self.now()

    def wait(self) -> None:
        """Wait until every timing event so far can be read."""

    def between(self, start: Any, end: Any) -> float:
        return end - start


class CudaStopwatch(Stopwatch):
    """Marks are events in the GPU's queue, so making one never stalls it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def mark(self) -> Any:
        return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))

    def wait(self) -> None:
        torch.cuda.synchronize(self._device)

    def between(self, start: Any, end: Any) -> float:
        return start.elapsed_time(end) / 1000


class MpsStopwatch(Stopwatch):
    """Each mark waits for Apple's GPU, so stages do not overlap as they would in a run."""

    def mark(self) -> Any:
        torch.mps.synchronize()
        return self.now()


def stopwatch_for(device: torch.device) -> Stopwatch:
    if device.type == "mps":
        return MpsStopwatch()
    return CudaStopwatch(device) if device.type == "cuda" else Stopwatch()


@dataclass
class Timing:
    seconds: list[float] = field(default_factory=list)
    stages: dict[str, list[float]] = field(default_factory=dict)
    rounds: list[float] = field(default_factory=list)
    """Each one's quickest iteration, or its mean where iterations overlap and so borrow each other's time."""
    reference: list[float] = field(default_factory=list)
    """Seconds of the reference workload before each round, and after the last."""

    def share(self, stage: str) -> float:
        return sum(self.stages[stage]) / sum(self.seconds)

    def kept(self, series: list[float]) -> list[float]:
        """The timings to store, evenly spaced by rank, since work may repeat in cycles."""
        ranked = sorted(range(len(self.seconds)), key=self.seconds.__getitem__)
        chosen = sorted(ranked[rank] for rank in evenly_spaced(len(ranked), MOST_SAMPLES))
        return [series[index] for index in chosen if index < len(series)]


def run(iteration: Iteration) -> None:
    for _ in iteration():
        pass


def time_once(work: Callable[[], object], watch: Stopwatch) -> float:
    watch.wait()
    start = watch.mark()
    work()
    end = watch.mark()
    watch.wait()
    return watch.between(start, end)


def sample(
    iteration: Iteration,
    budget: float,
    watch: Stopwatch,
    reference: Callable[[], object],
    *,
    warm_seconds: float = 0.0,
    overlap: bool = False,
) -> Timing:
    """Warm up, then time iterations for `budget` seconds, in rounds with `reference` between them.

    `warm_seconds` is how long the work has run already. With `overlap`, an iteration may be queued before
    the one before it has finished, as in training; without, each sample is a latency.
    """
    warm_until = watch.now() + _WARM_UP_SHARE * budget - warm_seconds
    while watch.now() < warm_until:
        time_once(lambda: run(iteration), watch)

    timing = Timing()
    round_seconds = min(budget / _FEWEST_ROUNDS, max(_ROUND_SECONDS, budget / _MOST_ROUNDS))
    while True:
        reference()  # brings it back into the caches that the work has filled
        timing.reference.append(time_once(reference, watch))
        count, spent = len(timing.seconds), sum(timing.seconds)
        if spent >= budget * (1 if count >= FEWEST_SAMPLES else OVERRUN):
            return timing
        # Rounds are counted out, because the host's clock says nothing of work that is only queued.
        fitting = math.ceil(min(round_seconds, budget - spent) * count / spent) if count else 1
        time_round(iteration, max(1, fitting), watch, overlap, timing)


def quickest_attempt(attempt: Callable[[], Timing], patience: float, watch: Stopwatch) -> tuple[Timing, int]:
    """The quickest of the attempts that start within `patience` seconds, and how many there were."""
    end, attempts = watch.now() + patience, [attempt()]
    while watch.now() < end:
        attempts.append(attempt())
    return min(attempts, key=lambda timing: quick(timing.rounds)), len(attempts)


def time_round(iteration: Iteration, count: int, watch: Stopwatch, overlap: bool, timing: Timing) -> None:
    """Time `count` iterations, and add them to `timing`."""
    marked: list[list[tuple[str, Any]]] = []
    for _ in range(count):
        marked.append([("", watch.mark()), *((stage, watch.mark()) for stage in iteration())])
        if not overlap:
            watch.wait()
    watch.wait()
    for marks in marked:
        stages: dict[str, float] = defaultdict(float)
        for (_, start), (stage, finish) in pairwise(marks):
            stages[stage] += watch.between(start, finish)
        timing.seconds.append(sum(stages.values()))
        for stage, taken in stages.items():
            timing.stages.setdefault(stage, []).append(taken)
    timing.rounds.append((fmean if overlap else min)(timing.seconds[-count:]))


def reference_workload(device: torch.device) -> Callable[[], object]:
    """The same two convolutions whatever is being timed, so their time shows the machine's own speed."""
    generator = torch.Generator().manual_seed(0)
    features, weight = (
        torch.randn(shape, generator=generator).to(device, memory_format=torch.channels_last)
        for shape in ((1, 32, 64, 64), (32, 32, 3, 3))
    )
    return lambda: F.conv2d(F.conv2d(features, weight, padding=1).relu_(), weight, padding=1)
