"""How far a score may move: hardly at all from the same weights, and by the seeds' spread from new ones."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

from segrepro.gate.entries import Entry, Finding, worsening

RESCORING_POINTS = 0.05
OTHER_ARITHMETIC_POINTS = 1.0
"""For the same weights on another device, or in another precision."""
RETRAINING_FLOOR_POINTS = 1.0
FALSE_ALARM = 1e-5
"""For each cell. A report has hundreds, all of which must pass, and its runs differ in their spread."""
MOST_DEVIATIONS = 8
"""With two or three seeds, Student's t would allow almost anything."""


@dataclass(frozen=True)
class _Pool:
    sd: float
    freedom: int


class Spread:
    """The baseline's seed spread, pooled over the runs that report one column under one protocol.

    A few seeds often agree by chance, so a run is never held tighter than its pool.
    """

    def __init__(self, baseline: Iterable[Entry]) -> None:
        runs: dict[tuple[str, str], dict[object, tuple[float, int]]] = {}
        for entry in baseline:
            if entry.seed_sd is not None and entry.seeds > 1:
                # Several tables may show one run, which counts once.
                run = entry.weights or (entry.place[0], entry.run)
                runs.setdefault(_pool_of(entry), {})[run] = entry.seed_sd, entry.seeds - 1
        self._pools = {}
        for pool, members in runs.items():
            freedom = sum(own for _, own in members.values())
            variance = sum(sd**2 * own for sd, own in members.values()) / freedom
            self._pools[pool] = _Pool(math.sqrt(variance), freedom)

    def tolerance(self, old: Entry, seeds: int) -> float | None:
        """For the mean of `seeds` new trainings. None if the baseline has one seed."""
        if old.seed_sd is None or old.seeds < 2 or old.value is None:
            return None
        from scipy.special import stdtrit

        pool = self._pools[_pool_of(old)]
        deviations = min(MOST_DEVIATIONS, -float(stdtrit(pool.freedom, FALSE_ALARM)))
        predicted = deviations * max(old.seed_sd, pool.sd) * math.sqrt(1 / seeds + 1 / old.seeds)
        # However wide the spread, half of the worst seed's score is a collapse.
        collapse = old.value - min(old.seed_values, default=old.value) / 2
        return max(RETRAINING_FLOOR_POINTS * old.point, min(predicted, collapse))


def judge_score(old: Entry, new: Entry, spread: Spread, points: float | None) -> Finding:
    """`points` is the user's own tolerance, which replaces every other."""
    if old.value is None:
        return Finding.of(old, new, "not compared", "the baseline never reached it")
    if points is None and len(old.weights) > 1 and old.seed_sd is None and new.weights != old.weights:
        return Finding.of(old, new, "not compared", "retrained, and it has no value for each seed")
    if new.value is None:
        return Finding.of(old, new, "regression", "it is no longer reached")
    if points is not None:
        return _no_worse(old, new, points * old.point, "--tolerance")
    if (expected := _from_the_same_weights(old, new)) is not None:
        return _rescored(old, new, expected)
    if old.kind == "class score":
        return Finding.of(old, new, "not compared", "retraining moves one class too much: its mean is gated")
    if (tolerance := spread.tolerance(old, new.seeds)) is not None:
        return _no_worse(old, new, tolerance, f"retrained; the spread of {old.seeds} seeds")
    rule = "retrained; the baseline has no seed spread, so give it seeds, or give --tolerance"
    return _no_worse(old, new, RESCORING_POINTS * old.point, rule if old.weights else "re-scored")


def _pool_of(entry: Entry) -> tuple[str, str]:
    return entry.column, entry.protocol


def _from_the_same_weights(old: Entry, new: Entry) -> float | None:
    """The baseline's score from the weights that `new` has, which may be only some of its seeds."""
    assert old.value is not None
    if not new.weights or not set(new.weights) <= set(old.weights):
        return None
    if set(new.weights) == set(old.weights):
        return old.value
    if len(old.seed_values) != len(old.weights):
        return None
    by_weights = dict(zip(old.weights, old.seed_values, strict=True))
    return old.value + fmean(by_weights[each] for each in new.weights) - fmean(old.seed_values)


def _rescored(old: Entry, new: Entry, expected: float) -> Finding:
    """A rise fails too: the weights learned nothing more, so the scoring has changed."""
    alike = (old.device, old.arithmetic) == (new.device, new.arithmetic)
    rule = "the same weights" if alike else "the same weights, on another device or in another precision"
    points = RESCORING_POINTS if alike else OTHER_ARITHMETIC_POINTS
    tolerance = points * old.point + old.rounding
    if abs(worsening(expected, new)) <= tolerance:
        return Finding(old.name, old.kind, "passed", rule, expected, new.value, tolerance)
    return Finding(old.name, old.kind, "regression", f"changed ({rule})", expected, new.value, tolerance)


def _no_worse(old: Entry, new: Entry, tolerance: float, rule: str) -> Finding:
    assert old.value is not None
    tolerance += old.rounding
    if worsening(old.value, new) <= tolerance:
        return Finding.of(old, new, "passed", rule, tolerance)
    return Finding.of(old, new, "regression", f"worse ({rule})", tolerance)
