"""The text of one table, figure or section."""

import shlex
from collections.abc import Sequence

from segrepro.catalog.papers import Figure
from segrepro.reporting.paper.cells import Exhibit, Line
from segrepro.reporting.paper.tables import KEY, grids
from segrepro.reporting.render.document import Node, Paragraph, Picture, notes
from segrepro.reporting.server import archive
from segrepro.reporting.wording import CHANGED_SETTINGS, DEPARTURES, grouped
from segrepro.store.run_result import RunResult
from segrepro.table import Table, Text

_EVERY_ROW = "Every row"
_ASSUMED = (
    'A value marked "paper" is that of the paper profile, which also fixes what the paper leaves open. '
    "For its built-in papers, segrepro lists those choices in docs/departures.md."
)


def results(exhibit: Exhibit) -> list[Node]:
    """The numbers, and what must be known to read them."""
    gaps, stand_ins, remarks = [], [], []
    for line in exhibit.lines():
        name = _name(exhibit, line)
        cells = [cell for cell in line.cells.values() if cell.status != "quoted"]
        gaps += [(name, "" if cell.reading else cell.note) for cell in cells]
        if line.outcome and not cells:
            gaps.append((name, line.outcome.absent.reason if line.outcome.absent else ""))
        if line.outcome and exhibit.profile != "demo":
            stand_ins.append((name, (line.finished and line.finished.binding.stand_in) or ""))
        if line.finished and line.finished.run != line.slot.row.run:
            remarks.append(
                (name, f"filled from the run {line.finished.run}, since no server scores this data")
            )
        if line.slot.borrowed and line.slot.row.run and not line.outcome:
            remarks.append((name, f"quoted until you reproduce {exhibit.layout.table.beside}"))
        if any(cell.reading and cell.reading.oracle for cell in cells):
            remarks.append((name, "given each image's true classes, so not ranked with the other results"))
    uncompared = ", which are not compared with published scores" if exhibit.layout.reproduces else ""
    return [
        *grids(exhibit),
        *notes("Not measured", grouped(gaps, _EVERY_ROW)),
        *notes(f"Stand-ins{uncompared}", grouped(stand_ins, _EVERY_ROW)),
        *notes("How to read it", grouped(remarks)),
        *_server_steps(exhibit),
    ]


def annotated(exhibit: Exhibit, picture: Picture | None) -> list[Node]:
    """The results, with their picture, key, notes and errata."""
    table, shown = exhibit.layout.table, results(exhibit)
    opening: list[Node] = [picture] if picture else []
    if isinstance(table, Figure) and not picture and exhibit.has_results:
        opening = [Paragraph("The store holds nothing to draw this from. Exported runs keep no images.")]
    grid_count = sum(isinstance(node, Table) for node in shown)
    marked = any(
        isinstance(cell, Text) and cell.mark
        for node in shown
        if isinstance(node, Table)
        for row in node.rows
        for cell in row
    )
    named = [(_name(exhibit, line), line) for line in exhibit.lines()]
    readings = [(name, cell.reading) for name, line in named for cell in line.cells.values() if cell.reading]
    remarks = [(name, reading.note) for name, reading in readings] + [
        (name, f"published value {value.note}")
        for name, line in named
        for value in line.slot.published.values()
        if value.note
    ]
    return [
        *opening,
        *shown[:grid_count],
        *([Paragraph(KEY)] if marked else []),
        *shown[grid_count:],
        *notes("Notes", [("", table.notes), *grouped(remarks)]),
        *notes("Errata in the paper", [("", table.errata)]),
    ]


def methods(exhibit: Exhibit) -> list[Node]:
    named = [(_name(exhibit, line), line) for line in exhibit.lines()]
    runs = [(name, line.finished) for name, line in named if line.finished]
    protocols = [(name, protocol) for name, line in named for protocol in _protocols(line)]
    return [*departures(runs, exhibit.layout.reproduces), *notes("Protocol", grouped(protocols, "Every run"))]


def departures(runs: Sequence[tuple[str, RunResult]], reproduces: bool) -> list[Node]:
    """The section that lists how runs, each given with its label, depart from the paper."""
    departed = grouped(((name, each) for name, run in runs for each in ("", *run.deviations)), "Every run")
    if departed and reproduces:
        departed.append(("", [_ASSUMED]))
    return notes(DEPARTURES if reproduces else CHANGED_SETTINGS, departed)


def finished_runs(exhibits: Sequence[Exhibit]) -> list[RunResult]:
    return list(dict.fromkeys(line.finished for each in exhibits for line in each.lines() if line.finished))


def archive_name(exhibit: Exhibit, line: Line) -> str:
    """Beside the exhibit's own files."""
    run = "".join(
        letter if letter.isalnum() else "-" for letter in f"{line.slot.row.run}-{line.slot.row.scorer}"
    )
    return f"{exhibit.layout.name}-{run}.tar.gz"


def _name(exhibit: Exhibit, line: Line) -> str:
    namesakes = sum(other.label == line.label for other in exhibit.lines())
    return f"{line.label} ({line.slot.dataset})" if namesakes > 1 else line.label


def _protocols(line: Line) -> list[str]:
    """Where a row has several, each names its columns."""
    used = grouped((cell.column, cell.reading.protocol) for cell in line.cells.values() if cell.reading)
    return [f"{protocol} ({columns})" if len(used) > 1 else protocol for columns, (protocol,) in used]


def _server_steps(exhibit: Exhibit) -> list[Node]:
    steps = []
    for line in exhibit.lines():
        if line.finished and any(cell.status == "awaiting-server" for cell in line.cells.values()):
            upload = f"Upload {exhibit.layout.paper.name}/{archive_name(exhibit, line)} to the server."
            if not archive(line.finished, line.slot.row.scorer).exists():
                upload = "Upload its archive, which is only in the store that ran it."
            pair = shlex.quote(f"{line.label}=FILE")
            command = f"segrepro report --profile {exhibit.profile} --server-result {pair}"
            steps.append(
                (_name(exhibit, line), [upload, f"Save the scores as a text file, and run: {command}"])
            )
    return notes("To fill these cells", steps)
