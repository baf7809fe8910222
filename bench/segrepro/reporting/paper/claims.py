"""A verdict on each claim of a paper, from the runs that its tables needed anyway."""

import math
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Literal

from segrepro.catalog.catalog import is_path_parameter
from segrepro.catalog.papers import Claim, Measure, Paper, Side
from segrepro.catalog.settings import RunOptions
from segrepro.formatting import counted
from segrepro.metrics.scores import METRICS
from segrepro.reporting.outcomes import Absent, Outcome, Outcomes, without_paths
from segrepro.reporting.paper.bootstrap import Bootstrap
from segrepro.reporting.paper.measures import Reading, read
from segrepro.reporting.wording import grouped

Finding = Literal["supported", "contradicted", "inconclusive", "not tested"]


@dataclass(frozen=True)
class Comparison:
    subject: str
    finding: Finding
    evidence: str
    basis: str = ""
    """The data and profile that it rests on."""
    margin: float = 0.0
    """The least by which its interval lets the claim hold. Below 0, the most by which the claim may fail."""


@dataclass(frozen=True)
class Verdict:
    paper: str
    claim: Claim
    comparisons: tuple[Comparison, ...]

    @property
    def finding(self) -> Finding:
        """One counter-example contradicts a claim. Support needs every comparison."""
        findings = {comparison.finding for comparison in self.comparisons}
        if "contradicted" in findings:
            return "contradicted"
        return findings.pop() if len(findings) == 1 else "inconclusive"

    @property
    def evidence(self) -> str:
        """Of the least favourable of the comparisons that decide it."""
        if self.finding == "not tested":
            return self.comparisons[0].evidence
        tested = [each for each in self.comparisons if each.finding != "not tested"]
        shown = min(tested, key=lambda each: (each.finding != self.finding, each.margin))
        text = f"{shown.subject}: {shown.evidence}"
        if len(self.comparisons) == 1:
            return text
        findings = [each.finding for each in self.comparisons]
        tally = ", ".join(f"{findings.count(finding)} {finding}" for finding in dict.fromkeys(findings))
        return f"Of {len(findings)} comparisons, {tally}. The least favourable is {text}"

    @property
    def basis(self) -> str:
        return " / ".join(dict.fromkeys(each.basis for each in self.comparisons if each.basis))


def judge(paper: Paper, claim: Claim, outcomes: Outcomes, bootstrap: Bootstrap) -> Verdict:
    comparisons = tuple(
        _compare(paper, sides, metric, claim.ratio, outcomes, bootstrap)
        for *sides, metric in claim.comparisons()
    )
    return Verdict(paper.name, claim, comparisons or (Comparison("", "not tested", claim.untested),))


def _compare(
    paper: Paper, sides: list[Side], metric: str, ratio: float, outcomes: Outcomes, bootstrap: Bootstrap
) -> Comparison:
    subject = " against ".join(_name(side, metric) for side in sides)
    subject += "" if any(side.metric for side in sides) else f", {metric}"
    runs = [outcomes.of(paper, side.run) for side in sides if side.run]
    quoted = len(runs) < len(sides)
    readings, measured = [], []
    for side in sides:
        if (published := side.quoted(metric)) is not None:
            readings.append(Reading(published, "", "", bounds=(published, published)))
            continue
        outcome = outcomes.of(paper, str(side.run))
        found = read(bootstrap, outcome, side.scorer, Measure.named(side.metric or metric), runs)
        if isinstance(found, Absent):
            return Comparison(subject, "not tested", f"no result ({found.reason.partition(':')[0]})")
        if reason := _no_verdict(outcome, found, quoted):
            return Comparison(subject, "not tested", reason)
        readings.append(found)
        measured.append(found)
    if len({reading.scope for reading in measured}) > 1:
        return Comparison(subject, "not tested", "the two runs differ in protocol or in hardware")

    higher, lower = readings
    finding, evidence, margin = _weigh(higher, lower, ratio, bootstrap)
    if finding == "contradicted" and quoted and not _is_as_published(runs[0], measured[0]):
        finding, evidence = (
            "inconclusive",
            f"{evidence}; only the paper's recipe can refute a published score",
        )
    return Comparison(subject, finding, evidence, _basis(runs, measured), margin)


def _is_as_published(outcome: Outcome, reading: Reading) -> bool:
    binding = outcome.binding
    if binding.profile != "paper":
        return False
    if reading.of_size:
        return not binding.size_deviations
    names = (key.rpartition(".")[2] for key in binding.settings)
    return all(name in RunOptions.model_fields or is_path_parameter(name) for name in names)


def _name(side: Side, metric: str) -> str:
    name = side.label or side.run or f"the published {side.quoted(metric):g}"
    details = filter(None, [side.scorer != "plain" and side.scorer, side.metric])
    return name if side.label else " ".join([name, *(f"({detail})" for detail in details)])


def _no_verdict(outcome: Outcome, reading: Reading, against_published: bool) -> str | None:
    if reading.of_size:
        return None
    if outcome.binding.generated or outcome.binding.profile == "demo":
        return "demo runs and generated data give no verdict"
    if outcome.capped:
        return "a run that was cut short gives no verdict"
    return (
        "a stand-in is never set against a published score"
        if reading.stand_in and against_published
        else None
    )


def _weigh(higher: Reading, lower: Reading, ratio: float, bootstrap: Bootstrap) -> tuple[Finding, str, float]:
    first, second = higher.paired, lower.paired
    if first and second and ratio == 1 and first.metric == second.metric:
        estimates = bootstrap.differences(first.counted, second.counted, first.average)
        difference, low, high = estimates[list(METRICS).index(first.metric)]
        evidence = f"{difference:+.2f} (paired 95% interval {low:+.2f} to {high:+.2f})"
    else:
        (higher_low, higher_high), (lower_low, lower_high) = _range(higher), _range(lower)
        low, high = higher_low - ratio * lower_high, higher_high - ratio * lower_low
        evidence = f"{_shown(higher)} against {_shown(lower)}"
        if ratio != 1 and higher.value and lower.value:
            evidence += f", a ratio of {higher.value / lower.value:.2f} where {ratio:g} is needed"
    if spread := _over_seeds(higher, lower, ratio):
        evidence += f"; over seeds, {spread[0]:+{higher.spec}} to {spread[1]:+{higher.spec}}"
        low, high = min(low, spread[0]), max(high, spread[1])
    return "supported" if low > 0 else "contradicted" if high < 0 else "inconclusive", evidence, low


def _range(reading: Reading) -> tuple[float, float]:
    return reading.interval or reading.bounds or (-math.inf, math.inf)


def _shown(reading: Reading) -> str:
    if reading.value is None:
        return reading.unmet
    low, high = _range(reading)
    bounded = f" ({low:{reading.spec}} to {high:{reading.spec}})" if 0 < high - low < math.inf else ""
    return f"{reading.value:{reading.spec}}{bounded}"


def _over_seeds(higher: Reading, lower: Reading, ratio: float) -> tuple[float, float] | None:
    """Student's 95% interval for the difference, with equal seeds paired. A lone value is held fixed."""
    most = max(len(higher.seeds), len(lower.seeds))
    if most < 2 or higher.value is None or lower.value is None:
        return None
    from scipy.special import stdtrit

    firsts, seconds = (side.seeds if len(side.seeds) > 1 else [side.value] * most for side in (higher, lower))
    differences = [a - ratio * b for a, b in zip(firsts, seconds, strict=False)]  # type: ignore[operator]
    margin = float(stdtrit(len(differences) - 1, 0.975)) * stdev(differences) / math.sqrt(len(differences))
    return fmean(differences) - margin, fmean(differences) + margin


def _basis(runs: list[Outcome], readings: list[Reading]) -> str:
    if readings[0].of_size:
        changed = dict.fromkeys(reading.note for reading in readings if reading.note)
        return "; ".join(["parameter counts, which need no data", *changed])
    protocol = runs[0].evaluations[0].protocol
    data = f"{protocol.dataset}/{protocol.split}, {counted(protocol.images, 'image')}"
    subset = " (a subset, so a stand-in)" if any(reading.stand_in for reading in readings) else ""
    seeds = max(1, min(len(reading.seeds) for reading in readings))
    settings = [
        f"{names} with {' '.join(options)}"
        for names, options in grouped(
            (run.run, without_paths(f"--set {key}={value}"))
            for run in runs
            for key, value in run.binding.settings.items()
        )
    ]
    return "; ".join([data + subset, f"{runs[0].binding.profile} profile", counted(seeds, "seed"), *settings])
