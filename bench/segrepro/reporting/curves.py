"""Training curves, as coordinates for the page's inline SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from segrepro.progress import duration
from segrepro.reporting.convergence import convergence
from segrepro.reporting.outcomes import Outcome, Stage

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


def curves(runs: Sequence[Outcome]) -> list[Curve]:
    stages = {stage.record.key: stage for run in runs for stages in run.stages for stage in stages}
    return [_curve(stage) for stage in stages.values() if stage.training.curve]


def _curve(stage: Stage) -> Curve:
    curve = stage.training.curve
    end = curve[-1].train_seconds
    score = _trace([(point.train_seconds, point.score) for point in curve], end)
    reached = convergence(stage.training)
    state = reached.state if reached.seconds is None else f"converged after {duration(reached.seconds)}"
    return Curve(
        title=stage.record.label,
        caption=f"{stage.training.steps:,} steps; {state if score.points else 'no held-out images'}",
        end=duration(end),
        score=score,
        loss=_trace([(point.train_seconds, point.loss) for point in curve], end),
    )


def _trace(pairs: list[tuple[float, float | None]], end: float) -> Trace:
    kept = [(seconds, value) for seconds, value in pairs if value is not None and math.isfinite(value)]
    top = max((value for _, value in kept), default=0)
    points = [(WIDTH * seconds / (end or 1), HEIGHT * (1 - value / (top or 1))) for seconds, value in kept]
    return Trace([(round(x, 1), round(y, 1)) for x, y in points], top)
