"""What README.md and index.html say about a whole paper."""

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass

from segrepro.catalog.papers import Paper
from segrepro.reporting.paper.cells import Exhibit
from segrepro.reporting.paper.claims import Verdict
from segrepro.reporting.paper.exhibits import finished_runs
from segrepro.reporting.render.document import Banner, Fold, Heading, Node, Paragraph, notes
from segrepro.reporting.wording import about_profile
from segrepro.table import Table, Text


@dataclass(frozen=True)
class PaperReport:
    paper: Paper
    exhibits: Sequence[Exhibit]
    verdicts: Sequence[Verdict]


def remark(profile: str, exhibits: Sequence[Exhibit]) -> str:
    """What the profile means for these exhibits."""
    proxies = {exhibit.layout.paper.proxy for exhibit in exhibits}
    if profile != "demo" and len(proxies) == 1 and all(proxies):
        return f"A proxy study, which reproduces no paper: {proxies.pop()}."
    return about_profile(
        profile,
        reproduces=any(exhibit.layout.reproduces for exhibit in exhibits),
        generated=any(run.binding.generated for run in finished_runs(exhibits)),
    )


def opening(profile: str, exhibits: Sequence[Exhibit], title: str) -> list[Node]:
    """The demo's warning comes before even the title."""
    said = remark(profile, exhibits)
    return [Banner(said), Heading(1, title)] if profile == "demo" else [Heading(1, title), Paragraph(said)]


def overview(report: PaperReport, drawn: Container[str]) -> list[Node]:
    """`drawn` holds the paths of the exhibits that have a picture."""
    paper = report.paper
    found, empty = (
        [
            [Text(exhibit.layout.heading, link=exhibit.path), _state(exhibit, drawn)]
            for exhibit in report.exhibits
            if exhibit.has_results == wanted
        ]
        for wanted in (True, False)
    )
    header = ["Contents", "Cells"]
    return [
        Heading(2, paper.title or paper.name),
        *([Paragraph(paper.citation)] if paper.citation else []),
        *([Table(header, found, labels=2)] if found else []),
        *([Fold(f"With no results ({len(empty)})", [Table(header, empty, labels=2)])] if empty else []),
        *notes("Errata that concern no one table", [("", paper.errata)]),
    ]


def _state(exhibit: Exhibit, drawn: Container[str]) -> str:
    statuses = Counter(cell.status for cell in exhibit.cells())
    if statuses:
        return ", ".join(f"{number} {status}" for status, number in sorted(statuses.items()))
    if exhibit.path in drawn:
        return "pictures"
    return "no pictures in this store" if exhibit.has_results else "missing"
