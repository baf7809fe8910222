"""What the gate compares, whichever command measured it, and what it finds."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from segrepro.errors import InputError, NotComparableError, SegreproError

Kind = Literal["score", "class score", "size", "convergence", "speed"]
Verdict = Literal["regression", "bad input", "missing", "not comparable", "not compared", "new", "passed"]

EXIT_CODES: dict[Verdict, int] = {
    "bad input": InputError.exit_code,
    "regression": SegreproError.exit_code,
    "missing": NotComparableError.exit_code,
    "not comparable": NotComparableError.exit_code,
}
"""The verdicts that fail the gate. The first one found here gives the exit code."""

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

    measure: str = ""
    batch_size: int = 1
    samples: tuple[float, ...] = ()
    """Seconds of each iteration."""
    mean_seconds: float | None = None
    rounds: tuple[float, ...] = ()
    """Seconds of an iteration in each round."""
    reference: tuple[float, ...] = ()
    """Seconds of a fixed piece of arithmetic, before each round and after the last."""
    overhead: tuple[float, ...] = ()
    """The same, of many small operators."""
    cache: tuple[float, ...] = ()
    """The same, of reads from the cache that cores share."""

    @property
    def key(self) -> tuple[str, ...]:
        return (*self.place, self.column)

    @property
    def name(self) -> str:
        return " / ".join(filter(None, self.key))

    @property
    def fault(self) -> str:
        """Why it can neither pass nor be a baseline, whatever it is set against."""
        if self.value is not None and not math.isfinite(self.value):
            return "the result is NaN" if math.isnan(self.value) else "the result is infinite"
        return self.gap if self.broken else ""

    @property
    def has_result(self) -> bool:
        return self.value is not None or self.gap == NOT_REACHED


@dataclass(frozen=True)
class Results:
    path: Path
    source: str
    """What wrote it, in words. Only results from one kind of source can be compared."""
    entries: dict[tuple[str, ...], Entry]


@dataclass(frozen=True)
class Finding:
    name: str
    kind: Kind | None
    verdict: Verdict
    reason: str
    baseline: float | None = None
    value: float | None = None
    tolerance: float | None = None
    """In the value's own unit."""

    @classmethod
    def of(
        cls, old: Entry, new: Entry | None, verdict: Verdict, reason: str, tolerance: float | None = None
    ) -> "Finding":
        return cls(old.name, old.kind, verdict, reason, old.value, new.value if new else None, tolerance)


def worsening(before: float, new: Entry) -> float:
    assert new.value is not None
    return new.value - before if new.lower_is_better else before - new.value
