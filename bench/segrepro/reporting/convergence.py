"""Time to convergence, from a training curve. The OA-Seg paper leaves the term undefined."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from segrepro.store.results import Point, Training

SHARE_OF_BEST = 0.99

State = Literal["converged", "still improving", "not reached"]


@dataclass(frozen=True)
class Convergence:
    state: State
    seconds: float | None
    """Training seconds at the first point that reached the target. None unless it converged."""
    after_seconds: float
    """When the score was last seen below the target, so the true time lies between this and `seconds`."""


CHECKS = 3
"""How many validations in a row must reach the target, so that one lucky score is not convergence."""


@dataclass(frozen=True)
class Cost:
    steps: int
    gflop: float | None
    """None if a stage did not count its arithmetic."""
    seconds: float


@dataclass(frozen=True)
class Progress:
    cost: Cost | None
    """Up to the first of the checks that held the target. None if it was not reached."""
    after: Cost
    """Up to the last check that fell short, so the true cost is more than this."""


def time_to_target(stages: Sequence[Training], target: float, checks: int = CHECKS) -> Progress:
    """Of one seed's trainings, earliest first. The target is the last's, and the others count in full."""
    below, streak = None, []
    for point in (point for point in stages[-1].curve if point.score is not None):
        if point.score and point.score >= target:
            streak.append(point)
        else:
            below, streak = point, []
        if len(streak) == checks:
            return Progress(_cost(stages, streak[0]), _cost(stages, below))
    return Progress(None, _cost(stages, below))


def best_score(training: Training, checks: int = 1) -> float | None:
    """The highest held-out score that it held for `checks` validations in a row."""
    scores = [point.score for point in training.curve if point.score is not None]
    return max((min(scores[end - checks : end]) for end in range(checks, len(scores) + 1)), default=None)


def _cost(stages: Sequence[Training], until: Point | None) -> Cost:
    steps = [*(stage.steps for stage in stages[:-1]), until.step if until else 0]
    gflop = [
        n * stage.step_gflop for n, stage in zip(steps, stages, strict=True) if stage.step_gflop is not None
    ]
    seconds = sum(stage.train_seconds for stage in stages[:-1]) + (until.train_seconds if until else 0)
    return Cost(sum(steps), sum(gflop) if len(gflop) == len(stages) else None, seconds)


def convergence(training: Training, target: float | None = None) -> Convergence:
    """When the held-out score first reached `target`, or by default 99% of the run's own best.

    A run that comes that close to its best only at its last point was still improving when its schedule
    ended. One that never scored above 0, or has no held-out scores, reached nothing.
    """
    scored = [(point.train_seconds, point.score) for point in training.curve if point.score is not None]
    goal = SHARE_OF_BEST * (best_score(training) or 0) if target is None else target
    after = 0.0
    for position, (seconds, score) in enumerate(scored, 1):
        if score >= goal and score > 0:
            if target is None and position == len(scored):
                return Convergence("still improving", None, after)
            return Convergence("converged", seconds, after)
        after = seconds
    return Convergence("not reached", None, after)


def in_turn(stages: list[Convergence]) -> Convergence:
    """Of a model whose stages are trained one after another."""
    after = sum(stage.after_seconds for stage in stages)
    for state in ("not reached", "still improving"):
        if any(stage.state == state for stage in stages):
            return Convergence(state, None, after)
    return Convergence("converged", sum(stage.seconds or 0 for stage in stages), after)
