"""Sets an exhibit's cells out as tables. Stand-ins never share a table with published scores."""

from collections.abc import Callable, Hashable, Iterable

from segrepro.catalog import papers
from segrepro.catalog.papers import LOWER_IS_BETTER, Measure
from segrepro.reporting.paper.cells import Block, Cell, Exhibit, Line
from segrepro.table import Mark, Table, Text

KEY = (
    "The best value in a column is bold and the second best underlined. Published values are ranked among "
    "themselves, and results among those with the same protocol."
)

_Marks = dict[tuple[str, str], Mark]
"""By row and column."""
_Tier = tuple[str, dict[str, Text]]
"""One printed line of a row: what it shows, and its text by column."""


def grids(exhibit: Exhibit) -> list[Table]:
    return [grid for block in exhibit.blocks for grid in _block_grids(exhibit, block) if grid.rows]


def measured_marks(block: Block) -> _Marks:
    return _rank(
        (
            cell,
            (cell.status, found.scope, found.oracle),
            float(f"{found.value:{found.spec}}"),
            found.lower_is_better,
        )
        for line in block.lines
        for cell in line.cells.values()
        if (found := cell.reading) and found.value is not None
    )


def _block_grids(exhibit: Exhibit, block: Block) -> list[Table]:
    cells, ours = [cell for line in block.lines for cell in line.cells.values()], measured_marks(block)
    table = exhibit.layout.table
    theirs = _rank(
        (cell, None, float(cell.published), _lower_is_better(cell.column, table))
        for cell in cells
        if cell.published and cell.column not in table.quoted_columns
    )
    apart, together = [], []
    for line in block.lines:
        run = [cell for cell in line.cells.values() if cell.status != "quoted"]
        stands_in = exhibit.profile == "demo" or any(cell.status == "stand-in" for cell in run)
        # Sizes are measured even where a row's scores stand in.
        beside = [cell for cell in run if cell.status == "measured" or not stands_in]
        apart.append(
            (line, _results([cell for cell in run if stands_in and cell.status != "measured"], ours))
        )
        source = "published" if line.outcome else "quoted"
        published = _tier(source, line.cells.values(), lambda cell: cell.published, theirs)
        together.append(
            (line, [*_results(beside, ours), published, _tier("difference", beside, _difference)])
        )
    dataset = block.dataset if len(exhibit.blocks) > 1 else ""
    stand_ins = _grid(block, apart, f"Standing in for {dataset}" if dataset else "Stand-ins")
    only_published = any(cell.published for cell in cells) and all(
        cell.status != "measured" for cell in cells
    )
    if stand_ins.rows and only_published:
        dataset = f"As published, on {dataset}" if dataset else "As published"
    return [stand_ins, _grid(block, together, dataset)]


def _lower_is_better(column: str, table: papers.Table) -> bool:
    return (
        Measure.named(column).kind in LOWER_IS_BETTER
        if column in table.columns
        else table.per_class == "HD95"
    )


def _rank(entries: Iterable[tuple[Cell, Hashable, float, bool]]) -> _Marks:
    """Each entry is a cell, its ranking group, its printed value, and whether lower is better."""
    groups: dict[Hashable, list[tuple[Cell, float]]] = {}
    for cell, group, value, lower_is_better in entries:
        groups.setdefault((cell.column, group), []).append((cell, value if lower_is_better else -value))
    marks: _Marks = {}
    for members in groups.values():
        # Last place earns no mark, so a lone value has none and a pair has no second best.
        places = sorted({value for _, value in members})[:-1]
        for cell, value in members:
            if value in places[:2]:
                marks[cell.row, cell.column] = "best" if value == places[0] else "second"
    return marks


def _tier(
    name: str, cells: Iterable[Cell], show: Callable[[Cell], str], marks: _Marks | None = None
) -> _Tier:
    return name, {
        cell.column: Text(text, (marks or {}).get((cell.row, cell.column), ""))
        for cell in cells
        if (text := show(cell))
    }


def _results(cells: list[Cell], marks: _Marks) -> list[_Tier]:
    statuses = dict.fromkeys(cell.status for cell in cells)
    seeds = max((len(cell.reading.seeds) for cell in cells if cell.reading), default=0)
    spread = f", ± s.d. of {seeds} seeds" if seeds > 1 else ""
    return [
        *(
            _tier(name + spread, [cell for cell in cells if cell.status == name], value_text, marks)
            for name in statuses
        ),
        _tier("95% interval", cells, _interval),
    ]


def value_text(cell: Cell) -> str:
    if cell.reading is None:
        return "–"
    deviation = "" if cell.seed_sd is None else f" ± {cell.seed_sd:{cell.reading.spec}}"
    return cell.reading.unmet or f"{cell.reading.value:{cell.reading.spec}}{deviation}"


def _interval(cell: Cell) -> str:
    return "{:.1f}–{:.1f}".format(*cell.reading.interval) if cell.reading and cell.reading.interval else ""


def _difference(cell: Cell) -> str:
    return f"{cell.difference:+{cell.reading.spec}}" if cell.reading and cell.difference is not None else ""


def _label(line: Line) -> Text:
    return Text(line.label, latex=line.slot.row.latex)


def _grid(block: Block, lines: list[tuple[Line, list[_Tier]]], caption: str) -> Table:
    shown = [(line, kept) for line, tiers in lines if (kept := [tier for tier in tiers if tier[1]])]
    used = {column for _, tiers in shown for _, texts in tiers for column in texts}
    columns = [column for column in block.columns if column in used]
    if len(columns) == 1:
        return _one_column_grid(columns[0], shown, caption)
    rows = [
        ["" if position else _label(line), name, *map(texts.get, columns)]
        for line, tiers in shown
        for position, (name, texts) in enumerate(tiers)
    ]
    return Table(["Method", "Source", *columns], rows, 2, caption)


def _one_column_grid(column: str, shown: list[tuple[Line, list[_Tier]]], caption: str) -> Table:
    """A table of one measure, with a row's published and measured values side by side."""
    sourced = []
    for line, tiers in shown:
        texts = {"published" if name == "quoted" else name: by_column[column] for name, by_column in tiers}
        source = tiers[0][0]
        sourced.append(
            (
                line,
                source,
                {column if name == source != "published" else name: text for name, text in texts.items()},
            )
        )
    order = {column: 0, "95% interval": 1, "published": 3, "difference": 4}
    names = sorted(
        dict.fromkeys(name for *_, texts in sourced for name in texts), key=lambda name: order.get(name, 2)
    )
    rows = [[_label(line), source, *map(texts.get, names)] for line, source, texts in sourced]
    return Table(["Method", "Source", *([column] if names == ["published"] else names)], rows, 2, caption)
