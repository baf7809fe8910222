"""What the gate compares, whichever command measured it, and how each comparison is graded."""

import math
from dataclasses import dataclass
from typing import Literal

Kind = Literal["score", "size", "convergence", "speed"]
Grade = Literal["bad input", "regression", "missing", "not comparable", "inconclusive", "passed", "new"]

EXIT_CODES: dict[Grade, int] = {
    "bad input": 2,
    "regression": 1,
    "missing": 3,
    "not comparable": 3,
    "inconclusive": 3,
}
"""The grades that fail the gate. The first one found here gives the exit code."""

NOT_REACHED = "not reached"


@dataclass(frozen=True)
class Entry:
    """One number, and the conditions that it was measured under."""

    place: tuple[str, ...]
    column: str
    kind: Kind
    value: float | None = None
    gap: str = ""
    """Why it has no value."""
    broken: bool = False
    """Its job failed, or it claims a result that it does not have."""
    rounding: float = 0.0
    """How far the printed digits may be from the value."""
    lower_is_better: bool = False
    point: float = 1.0
    """One percentage point, in its own unit."""
    protocol: str = ""
    device: str = ""
    arithmetic: str = ""
    run: str = ""
    weights: tuple[str, ...] = ()
    """One digest for each seed."""
    seeds: int = 1
    seed_sd: float | None = None
    seed_values: tuple[float, ...] = ()
    quick_share: float = 1.0
    """Of a timing: its quick rounds, as a share of the time that `value` states."""
    reference_seconds: float | None = None
    """Of a timing: what the profiler's fixed workload took beside it."""

    @property
    def key(self) -> tuple[str, ...]:
        return (*self.place, self.column)

    @property
    def name(self) -> str:
        return " / ".join(filter(None, self.key))

    @property
    def fault(self) -> str:
        """Why it can neither pass nor be a baseline, whatever it is set against."""
        if self.value is None:
            return self.gap if self.broken else ""
        if not math.isfinite(self.value):
            return "the result is NaN" if math.isnan(self.value) else "the result is infinite"
        return "a timing must be above 0" if self.kind == "speed" and self.value <= 0 else ""

    def worse_than(self, before: float) -> float:
        """By how much. Negative if it is better."""
        assert self.value is not None
        return self.value - before if self.lower_is_better else before - self.value


@dataclass(frozen=True)
class Check:
    """One entry, graded against its baseline."""

    name: str
    kind: Kind | None
    grade: Grade
    reason: str
    baseline: float | None = None
    value: float | None = None
    tolerance: float | None = None
    """In the value's own unit."""

    @classmethod
    def of(
        cls, old: Entry, new: Entry | None, grade: Grade, reason: str, tolerance: float | None = None
    ) -> "Check":
        return cls(old.name, old.kind, grade, reason, old.value, new.value if new else None, tolerance)
