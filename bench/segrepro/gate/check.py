"""Sets each result against its baseline."""

import math
from dataclasses import dataclass
from pathlib import Path

from segrepro.errors import InputError
from segrepro.gate.accuracy import Spread, check_score
from segrepro.gate.entries import EXIT_CODES, NOT_REACHED, Check, Entry, Grade
from segrepro.gate.inputs import Results, read_results
from segrepro.gate.speed import check_convergence, check_speed

GFLOPS_SHARE = 0.01
"""Versions of torch differ in which small operators they count."""

_LAST_DIGIT = 1e-9


@dataclass(frozen=True)
class Gate:
    title: str
    """What was set against what."""
    checks: list[Check]

    def having(self, *grades: Grade) -> list[Check]:
        return [each for grade in grades for each in self.checks if each.grade == grade]

    @property
    def failures(self) -> list[Check]:
        """The gravest first."""
        return self.having(*EXIT_CODES)

    @property
    def exit_code(self) -> int:
        return next((EXIT_CODES[failure.grade] for failure in self.failures), 0)


def check(results: Path, baseline: Path, tolerance: float | None = None) -> Gate:
    """Bad input is graded too, so that the summary of an earlier pass never outlives it."""
    try:
        if tolerance is not None and math.isnan(tolerance):
            raise InputError("--tolerance: nan is not a number of points.")
        new = read_results(results)
        if not baseline.exists():
            raise InputError(
                f"No baseline at {baseline}. Check the path, or start one with `check --accept`."
            )
        checks = _checks(new, read_results(baseline), tolerance)
    except InputError as error:
        checks = [Check("input", None, "bad input", str(error))]
    return Gate(f"{results.name} against {baseline.name}", checks)


def gated_entries(baseline: Results) -> dict[tuple[str, ...], Entry]:
    """Those that have a value. Raises unless these results can be a baseline."""
    if faulty := [entry for entry in baseline.entries.values() if entry.fault]:
        more = f" (and {len(faulty) - 1} more)" if faulty[1:] else ""
        raise InputError(
            f"{baseline.path} cannot be a baseline. {faulty[0].name}: {faulty[0].fault}{more}. "
            "Accept results from a run that works."
        )
    if gated := {key: entry for key, entry in baseline.entries.items() if entry.value is not None}:
        return gated
    raise InputError(f"{baseline.path} cannot be a baseline: it has no values. Accept a finished run's.")


def _checks(results: Results, baseline: Results, tolerance: float | None) -> list[Check]:
    gated = gated_entries(baseline)
    if results.source != baseline.source:
        reason = f"{results.path} holds {results.source}, and {baseline.path} holds {baseline.source}"
        return [Check("results", None, "not comparable", reason)]
    spread = Spread(gated.values())
    checks = [_check(old, results.entries.get(key), spread, tolerance) for key, old in gated.items()]
    for key, new in results.entries.items():
        if key not in gated and new.fault:
            checks.append(Check(new.name, new.kind, _grade_of_a_fault(new), new.fault))
        elif key not in gated and new.value is not None:
            checks.append(Check(new.name, new.kind, "new", "not in the baseline", value=new.value))
    return checks


def _grade_of_a_fault(new: Entry) -> Grade:
    return "regression" if new.value is not None or new.gap.startswith("failed") else "missing"


def _check(old: Entry, new: Entry | None, spread: Spread, tolerance: float | None) -> Check:
    if new is None:
        return Check.of(old, new, "missing", "the results have no such row")
    if new.fault:
        return Check.of(old, None, _grade_of_a_fault(new), new.fault)
    is_timed = old.kind == "speed" or (old.kind == "convergence" and "hours" in old.column.casefold())
    if is_timed and (new.value is not None or new.device) and (new.device != old.device or not old.device):
        return Check.of(old, new, "inconclusive", f"timed on other hardware than {old.device or 'its own'}")
    if new.value is None and new.gap != NOT_REACHED:
        return Check.of(old, new, "regression" if new.gap.startswith("out of memory") else "missing", new.gap)
    if old.protocol != new.protocol:
        reason = f'another protocol: "{new.protocol}", where the baseline has "{old.protocol}"'
        return Check.of(old, new, "not comparable", reason)
    if old.kind == "score":
        return check_score(old, new, spread, tolerance)
    return {"size": _check_size, "speed": check_speed, "convergence": check_convergence}[old.kind](old, new)


def _check_size(old: Entry, new: Entry) -> Check:
    assert old.value is not None
    if new.value is None:
        return Check.of(old, new, "missing", new.gap)
    share = GFLOPS_SHARE if old.column == "gflops" else _LAST_DIGIT
    tolerance = max(old.rounding, new.rounding) + share * old.value
    if abs(new.value - old.value) <= tolerance:
        return Check.of(old, new, "passed", "unchanged", tolerance)
    return Check.of(old, new, "regression", "larger" if new.value > old.value else "smaller", tolerance)
