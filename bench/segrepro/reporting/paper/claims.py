"""A verdict on each claim of a paper. docs/verdicts.md states the rule."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from segrepro.catalog.papers import Claim, Paper
from segrepro.metrics.effects import TAIL, holm
from segrepro.reporting.fairness import Obstacle
from segrepro.reporting.outcomes import Outcomes
from segrepro.reporting.paper.bootstrap import Bootstrap
from segrepro.reporting.paper.comparisons import POINTS, Comparer, Comparison
from segrepro.reporting.paper.layout import Layout
from segrepro.reporting.paper.settling import Settling

Finding = Literal[
    "supported", "contradicted", "seen in a proxy", "not seen in a proxy", "inconclusive", "not tested"
]

_IN_FAVOUR = ("supported", "seen in a proxy")
_OPEN = ("inconclusive", "not tested")


@dataclass(frozen=True)
class Verdict:
    paper: str
    claim: Claim
    comparisons: tuple[Comparison, ...]
    finding: Finding
    shown: Comparison
    """The comparison that tells most against the claim."""
    reasons: tuple[str, ...] = ()
    """Why it is open."""
    needs: str = ""
    """The data and hardware that would settle it."""
    command: str = ""

    @property
    def decided(self) -> bool:
        return self.finding not in _OPEN

    @property
    def in_favour(self) -> bool:
        return self.finding in _IN_FAVOUR

    @property
    def basis(self) -> str:
        return " / ".join(dict.fromkeys(each.basis for each in self.comparisons if each.basis))

    @property
    def evidence(self) -> str:
        """The shown comparison's numbers, and why they leave the claim open."""
        count = len(self.comparisons)
        opening = f"The least favourable of {count} comparisons is " if count > 1 else ""
        numbers = f"{opening}{self.shown.subject}: {_numbers(self.shown)}" if self.shown.effect else ""
        return "; ".join(filter(None, [numbers, *self.reasons]))

    def record(self, comparison: Comparison | None = None) -> dict[str, Any]:
        """Its row of claims.csv for one comparison. Without one, its summary in JSON."""
        one = comparison or self.shown
        finding = self.finding if self.in_favour or one is self.shown else "inconclusive"
        evidence = [_numbers(one) if one.effect else "", *(each.reason for each in one.obstacles)]
        low, high = one.effect.interval if one.effect else (None, None)
        numbers = {"effect": one.effect.value if one.effect else None, "low": low, "high": high}
        numbers["published_effect"] = one.published_effect
        return {
            "paper": self.paper,
            "section": self.claim.section,
            "claim": self.claim.text,
            "verdict": self.finding,
            "comparison": one.subject,
            "finding": finding if one.effect else "not tested",
            "evidence": "; ".join(filter(None, evidence)) if comparison else self.evidence,
            "basis": one.basis if comparison else self.basis,
            "seeds": one.seeds or None,
            **{name: _finite(number) for name, number in numbers.items()},
            "unit": one.unit,
            "reason": "; ".join(self.reasons),
            "needs": self.needs,
            "command": self.command,
        }


def judge(paper: Paper, layouts: Sequence[Layout], outcomes: Outcomes, bootstrap: Bootstrap) -> list[Verdict]:
    comparer, settling = Comparer(paper, layouts, outcomes, bootstrap), Settling(paper, outcomes)
    compared = [
        tuple(comparer.compare(claim, *sides) for sides in claim.comparisons())
        or (Comparison("", "", None, obstacles=(Obstacle(claim.untested),)),)
        for claim in paper.claims
    ]
    verdicts = []
    for claim, comparisons, (finding, shown) in zip(paper.claims, compared, decide(compared), strict=True):
        verdict = Verdict(paper.name, claim, comparisons, finding, shown)
        if not verdict.decided:
            obstacles = [obstacle for each in comparisons for obstacle in each.obstacles]
            reasons = [obstacle.reason for obstacle in obstacles] or [_why_unresolved(shown)]
            verdict = replace(verdict, reasons=tuple(dict.fromkeys(reasons)))
            if not claim.untested:
                command = settling.command(claim, obstacles, 0 if obstacles else shown.seeds)
                verdict = replace(verdict, needs=settling.needs(claim), command=command)
        verdicts.append(verdict)
    return verdicts


def decide(claims: Sequence[Sequence[Comparison]]) -> list[tuple[Finding, Comparison]]:
    """Each claim's finding, and its least favourable comparison, with Holm's correction over them all.

    A claim holds only if every comparison does, so its p-value is their largest. One comparison refutes it,
    so the smallest p-value against it is multiplied by their number. Each direction gets half of the 5%.
    """
    family = [index for index, claim in enumerate(claims) if any(not each.obstacles for each in claim)]
    in_favour = holm([max(map(_p_in_favour, claims[index])) for index in family])
    against = holm([len(claims[index]) * min(map(_p_against, claims[index])) for index in family])
    corrected = dict(zip(family, zip(in_favour, against, strict=True), strict=True))
    decisions: list[tuple[Finding, Comparison]] = []
    for index, claim in enumerate(claims):
        p_in_favour, p_against = corrected.get(index, (1.0, 1.0))
        worst = min(claim, key=_low_end) if len(claim) > 1 else claim[0]
        if p_in_favour <= TAIL:
            decisions.append(("seen in a proxy" if any(each.proxy for each in claim) else "supported", worst))
        elif p_against <= TAIL:
            worst = min(claim, key=_p_against)
            decisions.append(("not seen in a proxy" if worst.proxy else "contradicted", worst))
        else:
            decisions.append(("inconclusive" if worst.effect else "not tested", worst))
    return decisions


def shown_effect(comparison: Comparison, value: float | None) -> str:
    return "" if value is None else f"{value:+{'.2f' if comparison.unit == POINTS else '.4g'}}"


def shown_interval(comparison: Comparison) -> str:
    """Empty for a count, which has none."""
    low, high = comparison.effect.interval if comparison.effect else (0, 0)
    return f"{shown_effect(comparison, low)} to {shown_effect(comparison, high)}" if low < high else ""


def _low_end(comparison: Comparison) -> float:
    return comparison.effect.interval[0] if comparison.effect else float("inf")


def _p_in_favour(comparison: Comparison) -> float:
    return comparison.effect.p_above() if comparison.effect and not comparison.obstacles else 1.0


def _p_against(comparison: Comparison) -> float:
    if not comparison.effect or comparison.obstacles or comparison.refuted_below is None:
        return 1.0
    return comparison.effect.p_below(comparison.refuted_below)


def _why_unresolved(comparison: Comparison) -> str:
    assert comparison.effect
    effect, (low, high) = comparison.effect, comparison.effect.interval
    if high < 0 and comparison.refuted_below is None:
        return "only the paper's recipe can refute a published score"
    if min(effect.p_above(), _p_against(comparison)) <= TAIL:
        return "it does not survive Holm's correction for the claims judged with it"
    if low <= 0 <= high and -effect.above <= effect.value <= effect.below and comparison.unit == POINTS:
        return "the interval includes 0 over images alone, so it may take a larger test set"
    return "the interval includes 0" if low <= 0 <= high else "there are too few images"


def _numbers(comparison: Comparison) -> str:
    assert comparison.effect
    details = [
        (interval := shown_interval(comparison)) and f"95% interval {interval}",
        (published := shown_effect(comparison, comparison.published_effect)) and f"paper {published}",
    ]
    bracket = f" ({', '.join(filter(None, details))})" if any(details) else ""
    return f"{comparison.values}; effect {shown_effect(comparison, comparison.effect.value)}{bracket}"


def _finite(number: float | None) -> float | None:
    return round(number, 6) + 0.0 if number is not None and abs(number) < float("inf") else None
