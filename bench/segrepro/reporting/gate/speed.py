"""Whether a timing has slowed by more than noise and a busy machine explain.

Other work only ever adds time, so a slowdown counts only when the quick iterations show it too.
"""

import numpy as np

from segrepro.reporting.gate.entries import Entry, Finding, worsening

SLOWDOWN = 0.15
"""The share by which an iteration may lengthen."""
CONVERGENCE_SLOWDOWN = 0.25
CONVERGENCE_FLOOR_HOURS = 2 / 60
"""Training has no reference workload to show a busy machine, so small delays prove nothing."""
CONVERGENCE_DEVIATIONS = 3

_COMPARED_QUANTILES = ((0.05, 0.25), (0.25, 0.5))
"""New against old. The gap between them costs a steady timing little, and grows with its noise."""
_QUICK, _TYPICAL = 0.1, 0.5
_SHORT_IN_REFERENCES = 3
_UNSTEADY = 1.1
_PAUSED = 1.5
_BUSY = 1.2


def other_hardware(old: Entry, new: Entry | None) -> Finding:
    return Finding.of(old, new, "not compared", f"timed on other hardware than {old.device or 'its own'}")


def judge_speed(old: Entry, new: Entry) -> Finding:
    assert old.value is not None and new.value is not None
    if min(old.value, new.value) <= 0:
        return Finding.of(old, new, "regression", "a timing must be above 0")
    ratio = min(_time(new, now) / _time(old, before) for now, before in _COMPARED_QUANTILES)
    allowed = (1 + SLOWDOWN) * (1 + old.rounding / old.value + new.rounding / new.value)
    if ratio <= allowed:
        return Finding.of(old, new, "passed", f"at most {SLOWDOWN:.0%} slower")
    slower = f"iterations take {ratio - 1:.0%} longer"
    if ratio <= allowed * _load(old, new) or _is_unsteady(old, new):
        reason = f"{slower}, which a busy machine explains: profile again on a quiet one"
        return Finding.of(old, new, "not compared", reason)
    return Finding.of(old, new, "regression", f"slower: {slower}, and {SLOWDOWN:.0%} is allowed")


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
    unpaused = np.minimum(entry.reference, _PAUSED * _quick(entry.reference))
    return float(np.mean(entry.reference) / np.mean(unpaused))


def _time(entry: Entry, quantile: float) -> float:
    """Proportional to that quantile of its samples. A latency is from their median, a rate their mean."""
    assert entry.value is not None
    stated = entry.value if entry.lower_is_better else 1 / entry.value
    if not entry.samples:
        return stated
    centre = np.median(entry.samples) if entry.lower_is_better else np.mean(entry.samples)
    return float(stated * np.quantile(entry.samples, quantile) / centre)


def _is_short(entry: Entry) -> bool:
    """Iterations about as brief as the reference often run uninterrupted, however busy the machine is."""
    return _quick(entry.samples) <= _SHORT_IN_REFERENCES * _quick(entry.reference)


def _load(old: Entry, new: Entry) -> float:
    """By how much the machine alone may have lengthened the quick iterations."""
    if not (old.reference and new.reference and new.samples):
        return 1.0
    after, before = (np.quantile(entry.reference, (_QUICK, _TYPICAL)) for entry in (new, old))
    slower_cores = max(1.0, *(after / before).tolist())
    if _is_short(new):
        return slower_cores
    # A few brief references catch only some of the interruptions that every long iteration suffers.
    return slower_cores * _interruption(new) ** 2


def _is_unsteady(old: Entry, new: Entry) -> bool:
    """Slower code is steadily slow. Iterations that vary far more than they did were interrupted."""
    if not (old.samples and new.samples and new.reference):
        return False
    before, after = (np.quantile(entry.samples, 0.75) / min(entry.samples) for entry in (old, new))
    return bool(after > _UNSTEADY * before)


def _quick(seconds: tuple[float, ...]) -> float:
    return float(np.quantile(seconds, _QUICK))
