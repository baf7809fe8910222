"""Sets each result against its baseline."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from segrepro.errors import InputError
from segrepro.gate.accuracy import Spread, judge_score
from segrepro.gate.entries import EXIT_CODES, Entry, Finding, Results, Verdict
from segrepro.gate.inputs import read_results
from segrepro.gate.speed import judge_convergence, judge_speed, other_hardware, passing_seconds

GFLOPS_SHARE = 0.01
"""Versions of torch differ in which small operators they count."""

_LAST_DIGIT = 1e-9


@dataclass(frozen=True)
class Gate:
    results: Path
    baseline: Path
    findings: list[Finding]

    def having(self, *verdicts: Verdict) -> list[Finding]:
        return [each for verdict in verdicts for each in self.findings if each.verdict == verdict]

    @property
    def failures(self) -> list[Finding]:
        """The gravest first."""
        return self.having(*EXIT_CODES)

    @property
    def exit_code(self) -> int:
        return next((EXIT_CODES[failure.verdict] for failure in self.failures), 0)


def check(results: Path, baseline: Path, tolerance: float | None = None) -> Gate:
    """Bad input is a finding too, so that the summary of an earlier pass never outlives it."""
    try:
        findings = _findings(read_results(results), _read_baseline(baseline), tolerance)
    except InputError as error:
        findings = [Finding("input", None, "bad input", str(error))]
    return Gate(results, baseline, findings)


def speed_limits(baseline: Path) -> dict[tuple[str, ...], float]:
    """The seconds at which an iteration passes, by its row's place, its measure and its device."""
    read = _read_baseline(baseline)
    timed = [entry for entry in read.entries.values() if entry.kind == "speed" and entry.value]
    if not timed:
        raise InputError(
            f"{baseline} holds {read.source} with no timings. Give what `segrepro profile` wrote."
        )
    return {(*entry.place, entry.measure, entry.device): passing_seconds(entry) for entry in timed}


def require_sound(results: Results) -> None:
    """Raise unless these results can be a baseline."""
    if faulty := [entry for entry in results.entries.values() if entry.fault]:
        more = f" (and {len(faulty) - 1} more)" if faulty[1:] else ""
        raise InputError(
            f"{results.path} cannot be a baseline. {faulty[0].name}: {faulty[0].fault}{more}. "
            "Accept results from a run that works."
        )
    if not any(entry.value is not None for entry in results.entries.values()):
        raise InputError(f"{results.path} cannot be a baseline: it has no values. Accept a finished run's.")


def _read_baseline(path: Path) -> Results:
    if not path.exists():
        raise InputError(f"No baseline at {path}. Check the path, or start one with `check --accept`.")
    baseline = read_results(path)
    require_sound(baseline)
    return baseline


def _findings(results: Results, baseline: Results, tolerance: float | None) -> list[Finding]:
    if results.source != baseline.source:
        reason = f"{results.path} holds {results.source}, and {baseline.path} holds {baseline.source}"
        return [Finding("results", None, "not comparable", reason)]
    spread = Spread(baseline.entries.values())
    gated = {key: entry for key, entry in baseline.entries.items() if entry.has_result}
    findings = [_judge(old, results, spread, tolerance) for old in gated.values()]
    findings += _unexpected(results, gated)
    if not any(finding.verdict in ("passed", *EXIT_CODES) for finding in findings):
        findings.append(Finding("results", None, "not comparable", "nothing could be compared"))
    return findings


def _unexpected(results: Results, gated: dict[tuple[str, ...], Entry]) -> Iterator[Finding]:
    for key, new in results.entries.items():
        if key not in gated and new.fault:
            yield Finding(new.name, new.kind, _verdict_of_a_fault(new), new.fault)
        elif key not in gated and new.has_result:
            yield Finding(new.name, new.kind, "new", "not in the baseline", value=new.value)


def _verdict_of_a_fault(new: Entry) -> Verdict:
    return "regression" if new.value is not None or new.gap.startswith("failed") else "missing"


def _judge(old: Entry, results: Results, spread: Spread, tolerance: float | None) -> Finding:
    new = results.entries.get(old.key)
    if new and new.fault:
        return Finding.of(old, None, _verdict_of_a_fault(new), new.fault)
    if _is_from_other_hardware(old, new, results):
        return other_hardware(old, new)
    if new and new.gap.startswith("out of memory"):
        return Finding.of(old, new, "regression", new.gap)
    if new is None or not new.has_result:
        return Finding.of(old, new, "missing", new.gap if new else "the results have no such row")
    if old.protocol != new.protocol:
        reason = f'another protocol: "{new.protocol}", where the baseline has "{old.protocol}"'
        return Finding.of(old, new, "not comparable", reason)
    if old.kind == "size":
        return _judge_size(old, new)
    if old.kind == "speed":
        return judge_speed(old, new)
    if old.kind == "convergence":
        return judge_convergence(old, new)
    return judge_score(old, new, spread, tolerance)


def _is_from_other_hardware(old: Entry, new: Entry | None, results: Results) -> bool:
    if old.kind == "convergence":
        return bool(new and new.has_result and (new.device != old.device or not old.device))
    if old.kind != "speed":
        return False
    if new:
        return new.device != old.device or not old.device
    # Another device may choose another precision, which names another row.
    devices = {each.device for each in results.entries.values() if each.place[0] == old.place[0]} - {""}
    return bool(devices) and old.device not in devices


def _judge_size(old: Entry, new: Entry) -> Finding:
    assert old.value is not None and new.value is not None
    share = GFLOPS_SHARE if old.column == "gflops" else _LAST_DIGIT
    tolerance = max(old.rounding, new.rounding) + share * old.value
    if abs(new.value - old.value) <= tolerance:
        return Finding.of(old, new, "passed", "unchanged", tolerance)
    return Finding.of(old, new, "regression", "larger" if new.value > old.value else "smaller", tolerance)
