"""What training costs until the held-out score reaches a target and holds it: steps, FLOPs and seconds."""

from collections.abc import Sequence
from dataclasses import dataclass

from segrepro.store.results import Point, Training

CHECKS = 3
"""How many validations in a row must reach the target, so that one lucky score is not convergence."""


@dataclass(frozen=True)
class Cost:
    steps: int
    gflop: float | None
    """None if a stage did not count its arithmetic."""
    seconds: float


@dataclass(frozen=True)
class Convergence:
    cost: Cost | None
    """Up to the first of the checks that held the target. None if it was not reached."""
    after: Cost
    """Up to the last check that fell short, so the true cost is more than this."""


def convergence(stages: Sequence[Training], target: float, checks: int = CHECKS) -> Convergence:
    """Of one seed's trainings, earliest first. The target is the last's, and the others count in full."""
    below, streak = None, []
    for point in (point for point in stages[-1].curve if point.score is not None):
        if point.score and point.score >= target:
            streak.append(point)
        else:
            below, streak = point, []
        if len(streak) == checks:
            return Convergence(_cost(stages, streak[0]), _cost(stages, below))
    return Convergence(None, _cost(stages, below))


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
