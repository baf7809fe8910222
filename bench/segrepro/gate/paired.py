"""Whether one model is slower than another, from timings that were taken in pairs."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from statistics import median
from typing import TYPE_CHECKING, Any

from segrepro.gate.entries import EXIT_CODES, Grade
from segrepro.table import Table

if TYPE_CHECKING:
    import pandas

ERROR_CHANCE = 0.001
"""That the true ratio lies beyond one end of an interval. Small, as a comparison looks many times."""
FEWEST_PAIRS = 10
"""With fewer, even pairs that all agree could do so by that chance."""
PROCESS_SPREAD = 4.0
"""In percentage points, how far one pair of processes may be from the usual ratio, whatever its number of
turns: each process has its own places in memory, and so in the caches."""
MOST_PROCESS_PAIRS = 5


def median_interval(values: Sequence[float]) -> tuple[float, float]:
    """The sign test's interval, which assumes nothing of the noise. It needs FEWEST_PAIRS values."""
    from scipy.special import bdtr

    count, ranked = len(values), sorted(values)
    rank = sum(bdtr(range(count // 2), count, 0.5) <= ERROR_CHANCE) - 1
    return (ranked[rank], ranked[-1 - rank]) if rank >= 0 else (0.0, math.inf)


@dataclass(frozen=True)
class PairedTiming:
    """One measure under one set of conditions. Times are of one iteration, and shares are in percent."""

    measure: str
    batch_size: int
    size: str
    precision: str
    mode: str
    grade: Grade
    reason: str = ""
    old_ms: float | None = None
    new_ms: float | None = None
    slower_by: float | None = None
    """The median over the pairs. It is negative if the new model is faster."""
    low: float | None = None
    high: float | None = None
    pairs: int = 0
    process_pairs: int = 1

    @property
    def subject(self) -> tuple[str, int, str, str, str]:
        return self.measure, self.batch_size, self.size, self.precision, self.mode


def compare_pairs(new: Sequence[float], old: Sequence[float], tolerance: float) -> dict[str, Any]:
    """The fields of a `PairedTiming` that its seconds decide."""
    ratios = [after / before for after, before in zip(new, old, strict=True)]
    slower_by, low, high = (100 * (ratio - 1) for ratio in (median(ratios), *median_interval(ratios)))
    grade = "passed" if high <= tolerance else "regression" if low > tolerance else "inconclusive"
    return {
        "grade": grade,
        "reason": "too near the tolerance for this noise: raise --patience" * (grade == "inconclusive"),
        "old_ms": 1000 * median(old),
        "new_ms": 1000 * median(new),
        **{"slower_by": slower_by, "low": low, "high": high, "pairs": len(ratios)},
    }


def settled(attempts: Sequence[PairedTiming], tolerance: float) -> PairedTiming | None:
    """The verdict of the pairs of processes that have timed one subject, or None if another must.

    One pair decides if it is far from the tolerance. Otherwise a grade needs a lead of two pairs.
    """
    last, slowdowns = attempts[-1], [each.slower_by for each in attempts if each.slower_by is not None]
    if last.slower_by is None or (len(attempts) == 1 and abs(last.slower_by - tolerance) > PROCESS_SPREAD):
        return last
    grades = [each.grade for each in attempts]
    lead = grades.count("regression") - grades.count("passed")
    if abs(lead) + MOST_PROCESS_PAIRS - len(attempts) >= 2 > abs(lead) and grades.count("inconclusive") < 3:
        return None
    grade: Grade = "inconclusive" if abs(lead) < 2 else "regression" if lead > 0 else "passed"
    return replace(
        sorted(attempts, key=lambda each: each.slower_by or 0)[len(attempts) // 2],
        grade=grade,
        reason="too near the tolerance to tell" * (grade == "inconclusive"),
        slower_by=median(slowdowns),
        low=min(each.low or 0 for each in attempts),
        high=max(each.high or 0 for each in attempts),
        pairs=sum(each.pairs for each in attempts),
        process_pairs=len(attempts),
    )


@dataclass(frozen=True)
class SpeedComparison:
    """What `profile NEW --against OLD` found."""

    new: str
    old: str
    device: str
    tolerance: float
    timings: tuple[PairedTiming, ...]

    @property
    def exit_code(self) -> int:
        """0 passed, 1 slower or broken, 3 the timings cannot tell."""
        grades = {timing.grade for timing in self.timings}
        return next((code for grade, code in EXIT_CODES.items() if grade in grades), 0)

    @property
    def passed(self) -> bool:
        return self.exit_code == 0

    def as_json(self) -> dict[str, Any]:
        return {"passed": self.passed, "exit_code": self.exit_code, **asdict(self)}

    def to_frame(self) -> "pandas.DataFrame":
        import pandas

        return pandas.DataFrame(map(asdict, self.timings))

    def table(self) -> Table:
        header = "Measure", "Conditions", "Grade", "Old ms", "New ms", "Slower by", "Interval", "Pairs"
        rows = [
            [
                each.measure,
                f"batch {each.batch_size}, {each.size}, {each.precision}, {each.mode}",
                ": ".join(filter(None, [each.grade, each.reason])),
                *([None] * 5 if not each.pairs else _figures(each)),
            ]
            for each in self.timings
        ]
        outcome = {0: "passed", 1: "failed"}.get(self.exit_code, "cannot tell")
        caption = (
            f"{self.new} against {self.old} on {self.device}, with {self.tolerance:g}% allowed ({outcome})"
        )
        return Table(header, rows, labels=3, caption=caption)

    def __str__(self) -> str:
        return self.table().markdown()


def _figures(timing: PairedTiming) -> list[object]:
    times = f"{timing.old_ms:.4g}", f"{timing.new_ms:.4g}"
    pairs = f"{timing.pairs}" + f", in {timing.process_pairs} pairs of processes" * (timing.process_pairs > 1)
    return [*times, f"{timing.slower_by:+.1f}%", f"{timing.low:+.1f} to {timing.high:+.1f}", pairs]
