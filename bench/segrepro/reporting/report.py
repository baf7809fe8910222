"""Writes every report from the store alone."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from segrepro.catalog.papers import Figure, Paper
from segrepro.catalog.targets import Target
from segrepro.display import as_html, data_frame
from segrepro.errors import InputError, SegreproError, unknown_name
from segrepro.formatting import counted
from segrepro.outputs import Outputs
from segrepro.progress import duration
from segrepro.reporting.outcomes import Outcomes
from segrepro.reporting.paper.bootstrap import Bootstrap
from segrepro.reporting.paper.cells import Cell, Exhibit, cells_csv, fill
from segrepro.reporting.paper.claims import Verdict, judge
from segrepro.reporting.paper.exhibits import (
    annotated,
    archive_name,
    departures,
    finished_runs,
    methods,
    results,
)
from segrepro.reporting.paper.figures import write_figure
from segrepro.reporting.paper.findings import claims_csv, findings, verdicts_table
from segrepro.reporting.paper.layout import lay_out
from segrepro.reporting.paper.manuscript import fits_a_manuscript, manuscript_notes, manuscript_tables
from segrepro.reporting.paper.overview import PaperReport, opening, overview, remark
from segrepro.reporting.paper.provenance import Provenance, total_seconds
from segrepro.reporting.paper.tables import grids
from segrepro.reporting.profile.curves import page_picture
from segrepro.reporting.render.document import Fold, Heading, Node, Paragraph, Picture, markdown, notes
from segrepro.reporting.render.folder import ReportFolder
from segrepro.reporting.render.html import Part, page
from segrepro.reporting.render.latex import latex
from segrepro.reporting.server import archive
from segrepro.table import Table

if TYPE_CHECKING:
    from pandas import DataFrame

_CURVES = "curves.png"


@dataclass(frozen=True)
class Summary:
    out: Path
    profile: str
    exhibits: Sequence[Exhibit]
    verdicts: Sequence[Verdict]
    targets: Sequence[Target] = ()
    """What was asked for. The report also holds the papers' other exhibits."""
    reused: bool | None = None
    """For `reproduce`: whether the store held every job already."""
    shortfall: SegreproError | None = None
    """Why some cells that were asked for are empty."""

    def __str__(self) -> str:
        exhibits, verdicts = self._asked_for()
        shown = [self.markdown(exhibit.layout.paper.name, exhibit.layout.name) for exhibit in exhibits]
        return "\n".join([*shown, *([self.verdicts_markdown(verdicts)] if verdicts else [])])

    def __repr__(self) -> str:
        return f"Summary({str(self.out)!r}, {counted(len(self.cells), 'cell')})"

    def _repr_html_(self) -> str:
        exhibits, verdicts = self._asked_for()
        parts: list[Table | str] = [remark(self.profile, exhibits)]
        for exhibit in exhibits:
            parts += [f"{exhibit.layout.paper.name}: {exhibit.layout.heading}", *grids(exhibit)]
        return as_html([*parts, *([verdicts_table(verdicts)] if verdicts else [])])

    def to_frame(self, of: Literal["cells", "claims"] = "cells") -> "DataFrame":
        """The rows of results.csv, or a row for each claim."""
        if of not in ("cells", "claims"):
            raise unknown_name("kind of row", of, ["cells", "claims"], "to_frame")
        return data_frame(self.as_json()[of])

    def _asked_for(self) -> tuple[list[Exhibit], list[Verdict]]:
        """Of several exhibits, those with no results are left out."""
        asked = {f"{target.paper.name}/{name}" for target in self.targets for name in target.exhibits}
        runs = {(target.paper.name, need.run) for target in self.targets for need in target.needs}
        exhibits = [
            each for each in self.exhibits if each.path in asked and (each.has_results or len(asked) == 1)
        ]
        return exhibits, [
            verdict
            for verdict in self.verdicts
            if any((verdict.paper, side.run) in runs for side in verdict.claim.higher)
            and (verdict.shown.effect or f"{verdict.paper}/claims" in asked)
        ]

    @property
    def cells(self) -> list[Cell]:
        return [cell for exhibit in self.exhibits for cell in exhibit.cells()]

    def exhibit(self, paper: str, name: str) -> Exhibit:
        return next(each for each in self.exhibits if each.path == f"{paper}/{name}")

    def markdown(self, paper: str, exhibit: str) -> str:
        """One exhibit for a terminal: its numbers and gaps, and the file that has the rest."""
        found = self.exhibit(paper, exhibit)
        standing = "stand-in" if self.profile == "demo" else f"{self.profile} profile"
        heading = Heading(2, f"{paper}: {found.layout.heading} ({standing})")
        return (
            f"{markdown([heading, *results(found)], underline='_{}_')}\nIn full: {self.out / found.path}.md\n"
        )

    def verdicts_markdown(self, verdicts: Sequence[Verdict]) -> str:
        """For a terminal: the verdicts, and for each open one its reasons and the command that settles it."""
        unsettled = [each for each in verdicts if not each.decided]
        reasons = notes("Why", [(each.claim.text, each.reasons) for each in unsettled])
        commands = list(dict.fromkeys(each.command for each in unsettled if each.command))
        settle = notes("To settle them", [("", commands)], code=True)
        return markdown([Heading(2, "Verdicts"), verdicts_table(verdicts), *reasons, *settle])

    def as_json(self) -> dict[str, Any]:
        return {
            "out": str(self.out),
            "profile": self.profile,
            **({} if self.reused is None else {"reused": self.reused}),
            "statuses": Counter(cell.status for cell in self.cells),
            "cells": [cell.record() for cell in self.cells],
            "claims": [verdict.record() for verdict in self.verdicts],
        }


def guard_reports(outcomes: Outcomes, papers: Sequence[Paper], out: Path) -> None:
    """Refuse, before any work, a folder in which `write_reports` would replace a file of the user's."""
    names = ["README.md", "results.csv", "index.html"]
    for paper in _with_other_papers(papers, outcomes, ReportFolder(out)):
        names += ["claims.csv", "claims.png"] if paper.claims else []
        names.append(f"{paper.name}/{_CURVES}")
        for name, (_, table) in paper.contents().items():
            suffixes = ("md", "csv", "png" if isinstance(table, Figure) else "tex")
            names += [f"{paper.name}/{name}.{suffix}" for suffix in suffixes]
    Outputs(out, names)


def write_reports(outcomes: Outcomes, papers: Sequence[Paper], out: Path) -> Summary:
    """Write all of `papers`, and of any other paper that the store has run in this profile."""
    catalog, profile = outcomes.catalog, outcomes.profile
    folder, provenance = ReportFolder(out), Provenance(outcomes)
    bootstrap = Bootstrap(folder)
    reports = []
    for paper in _with_other_papers(papers, outcomes, folder):
        layouts = lay_out(catalog, paper)
        filled = [fill(layout, outcomes, bootstrap) for layout in layouts]
        reports.append(PaperReport(paper, filled, judge(paper, layouts, outcomes, bootstrap)))
    title = f"Results of the {profile} profile"
    exhibits = [exhibit for report in reports for exhibit in report.exhibits]
    verdicts = [verdict for report in reports for verdict in report.verdicts]
    readme = [*opening(profile, exhibits, title), *findings(verdicts, folder)]
    readme += [Heading(2, "About these runs"), *map(Paragraph, folder.notes)] if folder.notes else []
    parts = [Part(list(readme))]
    for report in reports:
        pictures = {exhibit.path: _picture(exhibit, folder) for exhibit in report.exhibits}
        introduction = overview(report, {path for path, picture in pictures.items() if picture})
        readme += introduction
        parts.append(Part(introduction, report.paper.name, in_menu=True))
        for exhibit in report.exhibits:
            _copy_archives(exhibit, outcomes, folder)
            heading, shown = Heading(3, exhibit.layout.heading), annotated(exhibit, pictures[exhibit.path])
            nodes = [*shown, *methods(exhibit)]
            _write_exhibit(exhibit, nodes, folder, provenance)
            empty = Fold(f"{heading.text} (no results)", nodes)
            parts.append(Part([heading, *nodes] if exhibit.has_results else [empty], exhibit.path))
            if exhibit.has_results and any(exhibit.cells()):
                readme += [heading, *(_from_the_readme(node, exhibit) for node in shown)]
        if runs := finished_runs(report.exhibits):
            took = duration(total_seconds(runs))
            total = Paragraph(
                f"Training and evaluating these took {took} in all, besides caching any features."
            )
            described = [Heading(3, "Runs"), total, *provenance.describe(runs)]
            reproduces = any(exhibit.layout.reproduces for exhibit in report.exhibits)
            readme += [*described, *departures([(run.run, run) for run in runs], reproduces)]
            parts.append(Part(described))
            if curves := page_picture(runs, f"{report.paper.name}/{_CURVES}", folder):
                parts.append(Part([Heading(3, "Training curves"), curves]))

    summary = Summary(out, profile, exhibits, verdicts)
    folder.write("README.md", markdown(readme))
    folder.write("results.csv", cells_csv(summary.cells))
    folder.write("claims.csv", claims_csv(summary.verdicts) if summary.verdicts else None)
    folder.write(
        "index.html", page(f"Stand-in: {title}" if profile == "demo" else title, parts), private=True
    )
    folder.close()
    return summary


def _picture(exhibit: Exhibit, folder: ReportFolder) -> Picture | None:
    table = exhibit.layout.table
    return write_figure(exhibit, table, folder) if isinstance(table, Figure) else None


def _from_the_readme(node: Node, exhibit: Exhibit) -> Node:
    """README.md lies one folder above an exhibit's picture."""
    return replace(node, name=f"{exhibit.path}.png") if isinstance(node, Picture) else node


def _write_exhibit(exhibit: Exhibit, nodes: list[Node], folder: ReportFolder, provenance: Provenance) -> None:
    layout, table = exhibit.layout, exhibit.layout.table
    users_notes = folder.notes if exhibit.has_results else []
    if not isinstance(table, Figure):
        folder.write(f"{exhibit.path}.csv", cells_csv(exhibit.cells()))
        folder.write(f"{exhibit.path}.tex", _latex(exhibit, users_notes))
    runs = provenance.describe(finished_runs([exhibit]))
    source_line = Paragraph(". ".join(filter(None, [layout.paper.title, layout.paper.citation])))
    document = [
        *opening(exhibit.profile, [exhibit], layout.heading),
        *map(Paragraph, users_notes),
        *([source_line] if source_line.text else []),
        *nodes,
        *([Heading(2, "Runs"), *runs] if runs else []),
    ]
    folder.write(f"{exhibit.path}.md", markdown(document))


def _latex(exhibit: Exhibit, users_notes: Sequence[str]) -> str:
    layout, table, said = exhibit.layout, exhibit.layout.table, remark(exhibit.profile, [exhibit])
    footnotes = [*table.notes, *(f"Erratum in the paper: {erratum}" for erratum in table.errata)]
    plain = fits_a_manuscript(exhibit)
    # Beside a paper's numbers, or in the demo, a reader must be told which profile this is.
    caption = [
        table.title or layout.heading,
        *([said] if layout.reproduces or exhibit.profile == "demo" else []),
    ]
    return latex(
        ". ".join(part.rstrip(".") for part in caption) + ".",
        table.latex_label or "tab:" + re.sub(r"[^A-Za-z0-9.-]+", "-", f"{layout.paper.name}-{layout.key}"),
        manuscript_tables(exhibit) if plain else grids(exhibit),
        [*(manuscript_notes(exhibit) if plain else []), *footnotes],
        [said, *users_notes],
    )


def _copy_archives(exhibit: Exhibit, outcomes: Outcomes, folder: ReportFolder) -> None:
    for line in exhibit.lines():
        if line.slot.row.run:
            run = outcomes.of(line.slot.paper, line.slot.row.run)
            source = run.unlabelled and archive(run, line.slot.row.scorer)
            content = source.read_bytes() if source and source.exists() else None
            folder.write(f"{exhibit.layout.paper.name}/{archive_name(exhibit, line)}", content, private=True)


def _with_other_papers(papers: Sequence[Paper], outcomes: Outcomes, folder: ReportFolder) -> list[Paper]:
    """The catalog's papers in its order, then the others by name."""
    catalog, found = outcomes.catalog, {paper.name: paper for paper in papers}
    # Bindings do not say where a paper outside the catalog is defined, so the report's folder remembers.
    sources = folder.recall("sources") or {}
    for name in outcomes.papers() - found.keys():
        if name in catalog.paper_sources:
            found[name] = catalog.paper(name)
        elif name in sources:
            # Its file may since have been removed or broken, which is no fault in the papers asked for.
            with suppress(InputError):
                paper = catalog.paper(str(folder.root.resolve() / sources[name]))
                lay_out(catalog, paper)
                found[name] = paper
    outside = sorted(found.keys() - catalog.paper_sources.keys())
    folder.keep(
        "sources", {name: os.path.relpath(found[name].source, folder.root.resolve()) for name in outside}
    )
    return [found[name] for name in [*catalog.paper_sources, *outside] if name in found]
