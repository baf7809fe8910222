"""What README.md and index.html say about a whole paper."""

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import get_args

from segrepro.catalog.papers import Paper
from segrepro.reporting.paper.cells import Exhibit
from segrepro.reporting.paper.claims import Finding, Verdict
from segrepro.reporting.paper.exhibits import finished_runs
from segrepro.reporting.render.document import Banner, Heading, Node, Paragraph, notes
from segrepro.reporting.wording import about_profile, grouped
from segrepro.table import Table, Text

_HOW_JUDGED = (
    "A claim is supported or contradicted only when its 95% interval over images, and over seeds where "
    "there are several, lies to one side. With one seed, a verdict says nothing of how another training "
    "would fare. claims.csv lists every comparison."
)


@dataclass(frozen=True)
class PaperReport:
    paper: Paper
    exhibits: Sequence[Exhibit]
    verdicts: Sequence[Verdict]


def remark(profile: str, exhibits: Sequence[Exhibit]) -> str:
    """What the profile means for these exhibits."""
    return about_profile(
        profile,
        reproduces=any(exhibit.layout.reproduces for exhibit in exhibits),
        generated=any(run.binding.generated for run in finished_runs(exhibits)),
    )


def opening(profile: str, exhibits: Sequence[Exhibit], title: str, users_notes: Sequence[str]) -> list[Node]:
    """The demo's warning comes before even the title."""
    said, noted = remark(profile, exhibits), map(Paragraph, users_notes)
    if profile == "demo":
        return [Banner(said), Heading(1, title), *noted]
    return [Heading(1, title), Paragraph(said), *noted]


def tally(reports: Sequence[PaperReport]) -> list[Node]:
    """How many claims of each paper have each verdict."""
    findings = get_args(Finding)
    rows = [
        [report.paper.title or report.paper.name, *(str(found[finding]) for finding in findings)]
        for report in reports
        if (found := Counter(verdict.finding for verdict in report.verdicts))
    ]
    return [Table(["Claims of", *findings], rows, labels=1)] if rows else []


def overview(report: PaperReport, drawn: Container[str]) -> list[Node]:
    """`drawn` holds the paths of the exhibits that have a picture."""
    paper = report.paper
    contents = [
        [Text(exhibit.layout.heading, link=exhibit.path), _state(exhibit, drawn)]
        for exhibit in report.exhibits
    ]
    return [
        Heading(2, paper.title or paper.name),
        *([Paragraph(paper.citation)] if paper.citation else []),
        *([Table(["Contents", "Cells"], contents, labels=2)] if contents else []),
        *_claims(report.verdicts),
        *notes("Errata that concern no one table", [("", paper.errata)]),
    ]


def claims_csv(verdicts: Sequence[Verdict]) -> str:
    rows = [
        [
            each.paper,
            each.claim.section,
            each.claim.text,
            each.finding,
            one.subject,
            one.finding,
            one.evidence,
            one.basis,
        ]
        for each in verdicts
        for one in each.comparisons
    ]
    return Table(
        ["paper", "section", "claim", "verdict", "comparison", "finding", "evidence", "basis"], rows
    ).csv()


def _state(exhibit: Exhibit, drawn: Container[str]) -> str:
    statuses = Counter(cell.status for cell in exhibit.cells())
    if statuses:
        return ", ".join(f"{number} {status}" for status, number in sorted(statuses.items()))
    if exhibit.path in drawn:
        return "pictures"
    return "no pictures in this store" if exhibit.has_results else "missing"


def _claims(verdicts: Sequence[Verdict]) -> list[Node]:
    if not verdicts:
        return []
    tested = [
        [_stated(verdict), Text(verdict.finding, "best"), verdict.evidence, verdict.basis]
        for verdict in verdicts
        if verdict.finding != "not tested"
    ]
    untested = [
        (reason, _stated(verdict))
        for verdict in verdicts
        if verdict.finding == "not tested" and (reason := verdict.evidence)
    ]
    table: list[Node] = [
        Table(["Claim", "Verdict", "Evidence", "Rests on"], tested, labels=4),
        Paragraph(_HOW_JUDGED),
    ]
    return [Heading(3, "Claims"), *(table if tested else []), *notes("Not tested", grouped(untested))]


def _stated(verdict: Verdict) -> str:
    return verdict.claim.text + (f" (§{verdict.claim.section})" if verdict.claim.section else "")
