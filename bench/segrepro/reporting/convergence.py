"""Time to convergence, from a training curve. The OA-Seg paper leaves the term undefined."""

from dataclasses import dataclass
from typing import Literal

from segrepro.store.results import Training

SHARE_OF_BEST = 0.99

State = Literal["converged", "still improving", "not reached"]


@dataclass(frozen=True)
class Convergence:
    state: State
    seconds: float | None
    """Training seconds at the first point that reached the target. None unless it converged."""
    after_seconds: float
    """When the score was last seen below the target, so the true time lies between this and `seconds`."""


def best_score(training: Training) -> float | None:
    return max((point.score for point in training.curve if point.score is not None), default=None)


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
