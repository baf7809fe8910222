"""Training curves, as coordinates for the page's inline SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from segrepro.progress import duration
from segrepro.reporting.convergence import convergence
from segrepro.store.run_result import RunResult, Stage

WIDTH, HEIGHT = 200, 100


@dataclass(frozen=True)
class Trace:
    points: list[tuple[float, float]]
    top: float
    """The value at the top edge. The bottom edge is 0."""


@dataclass(frozen=True)
class Curve:
    title: str
    caption: str
    end: str
    score: Trace
    loss: Trace


def curves(runs: Sequence[RunResult]) -> list[Curve]:
    stages = {stage.record.key: stage for run in runs for stages in run.stages for stage in stages}
    drawn = [stage for stage in stages.values() if stage.training.curve]
    # One scale for every score, so that twins can be compared by eye.
    top = _top([point.score for stage in drawn for point in stage.training.curve])
    return [_curve(stage, top) for stage in drawn]


def _curve(stage: Stage, top_score: float) -> Curve:
    curve = stage.training.curve
    end = curve[-1].train_seconds
    score = _trace([(point.train_seconds, point.score) for point in curve], end, top_score)
    reached = convergence(stage.training)
    state = reached.state if reached.seconds is None else f"converged after {duration(reached.seconds)}"
    last, losses = curve[-1], [(point.train_seconds, point.loss) for point in curve]
    ending = "no held-out score" if last.score is None else f"last score {last.score:.1f}; {state}"
    return Curve(
        title=stage.record.label,
        caption=f"{stage.training.steps:,} steps; {ending}",
        end=duration(end),
        score=score,
        loss=_trace(losses, end, _top([loss for _, loss in losses])),
    )


def _top(values: Sequence[float | None]) -> float:
    """The greatest, rounded up to one digit so that it reads as an axis and not as a result."""
    most = max((value for value in values if value is not None and 0 < value < math.inf), default=1)
    unit = 10 ** math.floor(math.log10(most))
    return math.ceil(most / unit) * unit


def _trace(pairs: Sequence[tuple[float, float | None]], end: float, top: float) -> Trace:
    kept = [(seconds, value) for seconds, value in pairs if value is not None and math.isfinite(value)]
    points = [(WIDTH * seconds / (end or 1), HEIGHT * (1 - value / top)) for seconds, value in kept]
    return Trace([(round(x, 1), round(y, 1)) for x, y in points], top)
