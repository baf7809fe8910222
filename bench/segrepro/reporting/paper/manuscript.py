"""An exhibit as it goes into one's own paper: a row for each method, and nothing else."""

from segrepro.catalog.papers import Measure
from segrepro.formatting import abbreviated
from segrepro.reporting.paper.cells import Block, Cell, Exhibit
from segrepro.reporting.paper.tables import measured_marks, value_text
from segrepro.table import Table, Text

_HEADINGS = {
    "parameters": "Parameters",
    "size_mib": "Size (MiB)",
    "gflops": "GFLOPs",
    "latency_ms": "Latency (ms)",
    "images_per_second": "Images/s",
    "hd95": "HD95 (px)",
    "boundary": "Boundary IoU",
}
_FOOTNOTED = {"quoted": "*", "stand-in": "†"}


def fits_a_manuscript(exhibit: Exhibit) -> bool:
    """A replication has two values in a cell, and stand-ins never share a table with published scores."""
    statuses = {cell.status for cell in exhibit.cells()}
    replicates = any(cell.published and cell.status != "quoted" for cell in exhibit.cells())
    return not replicates and not {"quoted", "stand-in"} <= statuses


def manuscript_tables(exhibit: Exhibit) -> list[Table]:
    return [_table(exhibit, block) for block in exhibit.blocks if any(line.cells for line in block.lines)]


def manuscript_notes(exhibit: Exhibit) -> list[str]:
    """What a reader needs to know of its numbers."""
    cells, table = list(exhibit.cells()), exhibit.layout.table
    readings = [cell.reading for cell in cells if cell.reading]
    seeds = " or ".join(map(str, sorted({len(each.seeds) for each in readings} - {0, 1})))
    stand_ins = "; ".join(dict.fromkeys(each.stand_in for each in readings if each.stand_in))
    oracles = ", ".join(dict.fromkeys(cell.row for cell in cells if cell.reading and cell.reading.oracle))
    notes = [
        seeds and f"Mean ± standard deviation over {seeds} seeds.",
        table.per_class and f"Classes show {table.class_score}.",
        *dict.fromkeys(
            f"Speed is of {each.protocol}, on {each.device}." if each.device else f"GFLOPs are {each.note}."
            for each in readings
            if each.of_speed
        ),
        oracles and f"Given each image's true classes: {oracles}.",
        any(cell.status == "quoted" for cell in cells) and "* As published.",
        stand_ins and f"† Stand-in: {stand_ins}.",
    ]
    return [" ".join(note for note in notes if isinstance(note, str) and note)]


def _table(exhibit: Exhibit, block: Block) -> Table:
    table, marks = exhibit.layout.table, measured_marks(block)
    columns = [column for column in block.columns if any(column in line.cells for line in block.lines)]
    kinds = {name: Measure.named(name).kind for name in table.columns if name not in table.quoted_columns}

    def shown(cell: Cell | None) -> Text:
        if cell is None or cell.status == "quoted":
            return Text(cell.published if cell else "–")
        text = value_text(cell)
        if cell.reading and cell.column not in table.columns:
            text = f"{cell.reading.value:.1f}"
        if cell.reading and cell.reading.value and kinds.get(cell.column) == "parameters":
            text = abbreviated(cell.reading.value)
        return Text(text, marks.get((cell.row, cell.column), ""))

    rows = []
    for line in block.lines:
        signs = "".join(
            _FOOTNOTED[each]
            for each in _FOOTNOTED
            if any(cell.status == each for cell in line.cells.values())
        )
        own = line.slot.row.latex
        rows.append(
            [Text(line.label + signs, latex=own and own + signs), *map(shown, map(line.cells.get, columns))]
        )
    header = [
        _HEADINGS.get(kinds.get(name, ""), name) if name in table.columns else Text(name, upright=True)
        for name in columns
    ]
    return Table(["Method", *header], rows, 1, block.dataset if len(exhibit.blocks) > 1 else "")
