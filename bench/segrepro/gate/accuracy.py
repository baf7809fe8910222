"""How far a score may move: hardly at all from the same weights, and by the seeds' spread from new ones."""

import math
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

from segrepro.gate.entries import Check, Entry

RESCORING_POINTS = 0.05
OTHER_ARITHMETIC_POINTS = 1.0
"""For the same weights on another device, or in another precision."""
RETRAINING_FLOOR_POINTS = 1.0
WIDEST_POINTS = 5
"""Staying within a wider tolerance than this shows too little to count as a pass."""
COLLAPSE_POINTS = 20
"""A score this far below the worst seed's, or under half of it, fails however wide the spread."""
FALSE_ALARM = 1e-5
"""For each cell. A report has hundreds, all of which must pass, and its runs differ in their spread."""
MOST_DEVIATIONS = 8
"""With two or three seeds, Student's t would allow almost anything."""


class Spread:
    """The baseline's seed spread, pooled over the runs that report one column under one protocol.

    A few seeds often agree by chance, so a run is never held tighter than its pool.
    """

    def __init__(self, baseline: Iterable[Entry]) -> None:
        runs: dict[tuple[str, str], dict[object, tuple[float, int]]] = defaultdict(dict)
        for entry in baseline:
            if entry.seed_sd is not None and entry.seeds > 1:
                # Several tables may show one run, which counts once.
                run = entry.weights or (entry.place[0], entry.run)
                runs[entry.column, entry.protocol][run] = entry.seed_sd, entry.seeds - 1
        self._pools = {}
        for pool, members in runs.items():
            freedom = sum(own for _, own in members.values())
            self._pools[pool] = math.sqrt(sum(sd**2 * own for sd, own in members.values()) / freedom), freedom

    def tolerance(self, old: Entry, seeds: int) -> float | None:
        """The fall allowed in the mean of `seeds` new trainings. None if the baseline has one seed."""
        if old.seed_sd is None or old.seeds < 2 or old.value is None:
            return None
        from scipy.special import stdtrit

        pooled_sd, freedom = self._pools[old.column, old.protocol]
        deviations = min(MOST_DEVIATIONS, -float(stdtrit(freedom, FALSE_ALARM)))
        predicted = deviations * max(old.seed_sd, pooled_sd) * math.sqrt(1 / seeds + 1 / old.seeds)
        worst = min(old.seed_values, default=old.value)
        collapse = old.value - worst + min(worst / 2, COLLAPSE_POINTS * old.point)
        return max(RETRAINING_FLOOR_POINTS * old.point, min(predicted, collapse))


def check_score(old: Entry, new: Entry, spread: Spread, points: float | None) -> Check:
    """`points` is the user's own tolerance, which replaces every other and may be of any width."""
    assert old.value is not None
    if points is None and len(old.weights) > 1 and old.seed_sd is None and new.weights != old.weights:
        return Check.of(old, new, "inconclusive", "retrained, and the baseline has no value for each seed")
    if new.value is None:
        return Check.of(old, new, "regression", "it is no longer reached")
    expected, same_weights = old.value, False
    if points is not None:
        tolerance, rule = points * old.point, "--tolerance"
    elif (rescored := _from_the_same_weights(old, new)) is not None:
        expected, same_weights = rescored, True
        tolerance, rule = RESCORING_POINTS * old.point, "the same weights"
        if (old.device, old.arithmetic) != (new.device, new.arithmetic):
            tolerance, rule = OTHER_ARITHMETIC_POINTS * old.point, f"{rule}, on another device or precision"
    elif (by_seeds := spread.tolerance(old, new.seeds)) is not None:
        tolerance, rule = by_seeds, f"retrained; the spread of {old.seeds} seeds"
    else:
        no_spread = "retrained; the baseline has no seed spread, so give it seeds, or give --tolerance"
        tolerance, rule = RESCORING_POINTS * old.point, no_spread if old.weights else "re-scored"
    tolerance += old.rounding
    values, fall = (expected, new.value, tolerance), new.worse_than(expected)
    # From the same weights a rise fails too: they learned nothing more, so the scoring has changed.
    if (abs(fall) if same_weights else fall) > tolerance:
        return Check(
            old.name, old.kind, "regression", f"{'changed' if same_weights else 'worse'} ({rule})", *values
        )
    if points is None and tolerance > WIDEST_POINTS * old.point:
        advice = f"a fall of {WIDEST_POINTS} points would pass: gate fixed weights, or give --tolerance"
        return Check(old.name, old.kind, "inconclusive", f"{advice} ({rule})", *values)
    return Check(old.name, old.kind, "passed", rule, *values)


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
