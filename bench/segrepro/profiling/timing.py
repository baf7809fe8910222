"""Times repeated work within a budget, with reference workloads in between."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from segrepro.profiling.rows import quick
from segrepro.progress import duration, say
from segrepro.scoring.protocol import evenly_spaced

Iteration = Callable[[], Iterable[str]]
"""Does the work once, and yields the name of each of its stages as that ends."""
References = dict[str, Callable[[], object]]
"""The same work whatever is being timed, so its time tells of the machine alone."""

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
        """Until every mark so far can be read."""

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


def stopwatch_for(device: torch.device) -> Stopwatch:
    return CudaStopwatch(device) if device.type == "cuda" else Stopwatch()


@dataclass
class Timing:
    seconds: list[float] = field(default_factory=list)
    stages: dict[str, list[float]] = field(default_factory=dict)
    rounds: list[float] = field(default_factory=list)
    """Each one's quickest iteration, or its mean where iterations overlap and so borrow each other's time."""
    references: dict[str, list[float]] = field(default_factory=dict)
    """Before each round, and after the last."""

    def share(self, stage: str) -> float:
        return sum(self.stages[stage]) / sum(self.seconds)

    def kept(self, series: list[float]) -> list[float]:
        """Of `seconds` or a stage: iterations evenly spaced by rank, since work may repeat in cycles."""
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
    references: References,
    *,
    warm_seconds: float = 0.0,
    overlap: bool = False,
) -> Timing:
    """Warm up, then time iterations for `budget` seconds, in rounds with `references` between them.

    `warm_seconds` is how long the work has run already. With `overlap`, an iteration may be queued before
    the one before it has finished, as in training; without, each sample is a latency.
    """
    warm_until = watch.now() + _WARM_UP_SHARE * budget - warm_seconds
    while watch.now() < warm_until:
        time_once(lambda: run(iteration), watch)

    timing = Timing()
    round_seconds = min(budget / _FEWEST_ROUNDS, max(_ROUND_SECONDS, budget / _MOST_ROUNDS))
    while True:
        for name, reference in references.items():
            reference()  # brings it back into the caches that the work has filled
            timing.references.setdefault(name, []).append(time_once(reference, watch))
        count, spent = len(timing.seconds), sum(timing.seconds)
        if spent >= budget * (1 if count >= FEWEST_SAMPLES else OVERRUN):
            return timing
        # Rounds are counted out, because the host's clock says nothing of work that is only queued.
        fitting = math.ceil(min(round_seconds, budget - spent) * count / spent) if count else 1
        _round(iteration, max(1, fitting), watch, overlap, timing)


def quickest_attempt(
    attempt: Callable[[], Timing], patience: float, enough: float, watch: Stopwatch, what: str
) -> tuple[Timing, int]:
    """Repeat until iterations take `enough` seconds or less, or patience ends. Also counts the attempts.

    A shared machine can be slow for many seconds on end, but slower code is never quick.
    """
    end = watch.now() + patience
    best, attempts = attempt(), 1
    while quick(best.rounds) > enough and watch.now() < end:
        if attempts == 1:
            say(f"Repeating {what} for up to {duration(patience)}")
        best = min(best, attempt(), key=lambda timing: quick(timing.rounds))
        attempts += 1
    return best, attempts


def _round(iteration: Iteration, count: int, watch: Stopwatch, overlap: bool, timing: Timing) -> None:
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


def reference_workloads(device: torch.device) -> References:
    """One for each thing that work can wait on. A neighbour may slow any of them and spare the others."""
    generator = torch.Generator().manual_seed(0)
    large, small, weight = (
        torch.randn(shape, generator=generator).to(device, memory_format=torch.channels_last)
        for shape in ((1, 32, 64, 64), (2, 32, 4, 4), (32, 32, 3, 3))
    )
    block = nn.Conv2d(32, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU()
    layers = nn.Sequential(*block * 12).to(device).eval().requires_grad_(False)
    block[0].weight.copy_(weight / 12)  # keeps the values' size, and so clear of slow denormal numbers
    table = torch.zeros(2**20, device=device)  # more than a core's own cache holds
    scattered = torch.randint(len(table), (2**15,), generator=generator).to(device)
    return {
        "arithmetic": lambda: F.conv2d(F.conv2d(large, weight, padding=1).relu_(), weight, padding=1),
        "overhead": lambda: layers(small),
        "cache": lambda: table[scattered],
    }
