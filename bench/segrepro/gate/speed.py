"""Sets a timing, or a time to convergence, against a stored one."""

from segrepro.gate.entries import Check, Entry

SLOWDOWN = 0.15
"""The share by which an iteration may lengthen."""
CONVERGENCE_SLOWDOWN = 0.25
CONVERGENCE_FLOOR_HOURS = 2 / 60
"""Training has no reference workload to show a busy machine, so small delays prove nothing."""
CONVERGENCE_DEVIATIONS = 3


def check_speed(old: Entry, new: Entry) -> Check:
    """The ratio of the two times decides, if the quick rounds and the reference workload agree with it."""
    assert old.value and new.value
    ratio = new.value / old.value if new.lower_is_better else old.value / new.value
    ratios = [ratio, ratio * new.quick_share / old.quick_share]
    if old.reference_seconds and new.reference_seconds:
        ratios.append(ratio * old.reference_seconds / new.reference_seconds)
    if max(ratios) <= 1 + SLOWDOWN:
        return Check.of(old, new, "passed", f"at most {SLOWDOWN:.0%} slower")
    if min(ratios) > 1 + SLOWDOWN:
        return Check.of(old, new, "regression", f"{ratio - 1:.0%} slower, and {SLOWDOWN:.0%} is allowed")
    reason = f"the machine's speed varied, so it takes {min(ratios):.2f} to {max(ratios):.2f} times as long"
    return Check.of(old, new, "inconclusive", f"{reason}: use `profile --against`")


def check_convergence(old: Entry, new: Entry) -> Check:
    assert old.value is not None
    if new.value is None and old.value < CONVERGENCE_FLOOR_HOURS:
        return Check.of(old, new, "inconclusive", "not reached, in a training too short to time")
    if new.value is None:
        return Check.of(old, new, "regression", "it no longer converges within its schedule")
    tolerance = old.rounding + max(
        CONVERGENCE_SLOWDOWN * old.value, CONVERGENCE_DEVIATIONS * (old.seed_sd or 0), CONVERGENCE_FLOOR_HOURS
    )
    if new.worse_than(old.value) > tolerance:
        return Check.of(old, new, "regression", "slower to converge", tolerance)
    if tolerance > max(old.value, CONVERGENCE_FLOOR_HOURS + old.rounding):
        return Check.of(
            old, new, "inconclusive", "its seeds disagree so much that twice as long would pass", tolerance
        )
    return Check.of(old, new, "passed", "no slower to converge", tolerance)
