"""Whether a timing has slowed by more than noise and a busy machine explain.

Other work only ever adds time, so a slowdown counts only when the quick iterations show it too.
"""

import numpy as np

from segrepro.gate.entries import Entry, Finding, worsening
from segrepro.profiling.rows import quick

SLOWDOWN = 0.15
"""The share by which an iteration may lengthen."""
CONVERGENCE_SLOWDOWN = 0.25
CONVERGENCE_FLOOR_HOURS = 2 / 60
"""Training has no reference workload to show a busy machine, so small delays prove nothing."""
CONVERGENCE_DEVIATIONS = 3

_BASELINE_QUANTILE = 0.25
"""Set against the new timing's quickest. The gap costs a steady baseline little, and grows with its noise."""
_CACHE_POWER, _MOST_FOR_THE_CACHE = 0.25, 1.3
"""Reads from a shared cache can take six times as long, and a step that brings in new data then 1.5 times."""
_SHORT_IN_REFERENCES = 5
_UNSTEADY, _UNSTEADY_POWER = 1.1, 5
"""Rivals for a core lengthen every long iteration far more than they spread them."""
_PAUSED = 1.5
_BUSY = 1.2


def other_hardware(old: Entry, new: Entry | None) -> Finding:
    return Finding.of(old, new, "not compared", f"timed on other hardware than {old.device or 'its own'}")


def judge_speed(old: Entry, new: Entry) -> Finding:
    assert old.value is not None and new.value is not None
    if min(old.value, new.value) <= 0:
        return Finding.of(old, new, "regression", "a timing must be above 0")
    ratio = quick(_rounds(new)) / _usual(old)
    allowed = (1 + SLOWDOWN) * (1 + old.rounding / old.value + new.rounding / new.value)
    if ratio <= allowed:
        quicker = max(_reference_speedups(old, new), default=1.0)
        if quicker > _BUSY and quicker * ratio > allowed:
            reason = (
                f"the machine was {quicker - 1:.0%} slower for the baseline, which may hide a slowdown: "
                "record the baseline again"
            )
            return Finding.of(old, new, "not compared", reason)
        return Finding.of(old, new, "passed", f"its quick rounds are at most {SLOWDOWN:.0%} slower")
    slower = f"iterations take {ratio - 1:.0%} longer"
    if _unexplained(ratio, old, new) <= allowed:
        reason = f"{slower}, which a busy machine explains: wait longer with `profile --patience`"
        return Finding.of(old, new, "not compared", reason)
    return Finding.of(old, new, "regression", f"slower: {slower}, and {SLOWDOWN:.0%} is allowed")


def passing_seconds(old: Entry) -> float:
    """The longest that a new timing's quick iterations may take."""
    return (1 + SLOWDOWN) * _usual(old)


def judge_convergence(old: Entry, new: Entry) -> Finding:
    if old.value is None:
        return Finding.of(old, new, "not compared", "the baseline never converged")
    if new.value is None:
        if old.value < CONVERGENCE_FLOOR_HOURS:
            return Finding.of(old, new, "not compared", "not reached, in a training too short to time")
        return Finding.of(old, new, "regression", "it no longer converges within its schedule")
    tolerance = old.rounding + max(
        CONVERGENCE_SLOWDOWN * old.value, CONVERGENCE_DEVIATIONS * (old.seed_sd or 0), CONVERGENCE_FLOOR_HOURS
    )
    if worsening(old.value, new) > tolerance:
        return Finding.of(old, new, "regression", "slower to converge", tolerance)
    return Finding.of(old, new, "passed", "no slower to converge", tolerance)


def was_busy(entry: Entry) -> bool:
    return bool(entry.reference) and _interruption(entry) > _BUSY


def _interruption(entry: Entry) -> float:
    """The reference's time, over what it would be with no pauses. Its ordinary jitter does not count."""
    unpaused = np.minimum(entry.reference, _PAUSED * quick(entry.reference))
    return float(np.mean(entry.reference) / np.mean(unpaused))


def _rounds(entry: Entry) -> list[float]:
    """The seconds of an iteration in each round, in proportion to the value that the entry states."""
    assert entry.value is not None
    stated = entry.value / 1000 if entry.lower_is_better else entry.batch_size / entry.value
    if not entry.samples:
        return [stated]
    # A latency is the median of its samples, and a rate is from their mean.
    centre = (
        np.median(entry.samples) if entry.lower_is_better else entry.mean_seconds or np.mean(entry.samples)
    )
    return [float(seconds * stated / centre) for seconds in entry.rounds or entry.samples]


def _usual(old: Entry) -> float:
    return float(np.quantile(_rounds(old), _BASELINE_QUANTILE))


def _reference_speedups(old: Entry, new: Entry) -> list[float]:
    pairs = (old.reference, new.reference), (old.overhead, new.overhead)
    return [quick(before) / quick(now) for before, now in pairs if before and now]


def _unexplained(ratio: float, old: Entry, new: Entry) -> float:
    """What is left of a slowdown after the kindest reading of the reference workloads."""
    readings = [ratio, *(ratio * speedup for speedup in _reference_speedups(old, new))]
    if all(len(entry.overhead) == len(_rounds(entry)) + 1 for entry in (old, new)):
        readings += (_beside_overhead(new) / _beside_overhead(old)).tolist()
    left = min(readings)
    if _is_long(new):
        # A few brief references catch only some of the interruptions that every long iteration suffers.
        left /= max(_interruption(new) ** 2, _unsteadiness(old, new) ** _UNSTEADY_POWER)
    if new.measure != "forward" and old.cache and new.cache:
        crowding = float(np.median(new.cache)) / min(quick(old.cache), quick(new.cache))
        left /= min(crowding**_CACHE_POWER, _MOST_FOR_THE_CACHE)
    return left


def _is_long(entry: Entry) -> bool:
    """Iterations about as brief as the reference often run uninterrupted, however busy the machine is."""
    return bool(entry.reference) and quick(_rounds(entry)) > _SHORT_IN_REFERENCES * quick(entry.reference)


def _unsteadiness(old: Entry, new: Entry) -> float:
    """Slower code is steadily slow. Rounds that vary far more than they did were interrupted."""
    before, after = (np.quantile(rounds, 0.75) / quick(rounds) for rounds in map(_rounds, (old, new)))
    return float(after / before) if after > _UNSTEADY * before else 1.0


def _beside_overhead(entry: Entry) -> np.ndarray:
    """A typical round over the quicker, and over the mean, of the references on either side of it."""
    sides = np.array([entry.overhead[:-1], entry.overhead[1:]])
    return np.median(np.array(_rounds(entry)) / [sides.min(axis=0), sides.mean(axis=0)], axis=1)
