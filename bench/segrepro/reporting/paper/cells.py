"""Fills an exhibit's cells from the store, and lists them as results.csv does."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from statistics import stdev
from typing import Any, Literal

from segrepro.catalog.papers import SIZE_MEASURES, TIME_MEASURES, Measure
from segrepro.reporting.outcomes import Outcomes
from segrepro.reporting.paper.bootstrap import Bootstrap
from segrepro.reporting.paper.layout import Layout, Slot
from segrepro.reporting.paper.measures import read, read_class
from segrepro.reporting.paper.reading import Reading
from segrepro.reporting.server import server_scores
from segrepro.store.run_result import Absent, RunResult
from segrepro.table import Table

Status = Literal["measured", "stand-in", "quoted", "missing", "failed", "awaiting-server"]

COLUMNS = (
    *("paper", "table", "dataset", "row", "column", "published", "measured", "low", "high", "status"),
    *("profile", "protocol", "deviations", "device", "run", "difference", "seeds", "seed_sd", "note"),
    *("seed_values", "weights", "arithmetic"),
)


@dataclass(frozen=True)
class Cell:
    paper: str
    exhibit: str
    """As a target: `table6`."""
    table: str
    """As published.csv spells it: `T6`."""
    dataset: str
    row: str
    column: str
    profile: str
    status: Status
    published: str = ""
    """With the digits that the paper prints."""
    run: str = ""
    deviations: tuple[str, ...] = ()
    reading: Reading | None = None
    difference: float | None = None
    """Measured − published."""
    note: str = ""
    weights: str = ""
    """A digest of each seed's weights, by which `check` tells re-scoring from retraining."""
    arithmetic: str = ""
    """The precision that it was evaluated in."""

    @property
    def measured(self) -> float | str | None:
        if self.reading is None:
            return None
        return "not reached" if self.reading.value is None else self.reading.value

    @property
    def seed_sd(self) -> float | None:
        return stdev(self.reading.seeds) if self.reading and len(self.reading.seeds) > 1 else None

    def record(self) -> dict[str, Any]:
        """Its row of results.csv, with None for an empty field."""
        fields = {name: getattr(self, name, None) for name in COLUMNS}
        fields["deviations"] = " | ".join(self.deviations)
        if self.reading:
            fields["low"], fields["high"] = self.reading.interval or (None, None)
            fields |= {"protocol": self.reading.protocol, "device": self.reading.device}
            fields["seeds"] = len(self.reading.seeds) or None
            if len(self.reading.seeds) > 1:
                fields["seed_values"] = " | ".join(f"{value:.6f}" for value in self.reading.seeds)
        return {
            name: round(value, 6) + 0.0 if isinstance(value, float) else None if value == "" else value
            for name, value in fields.items()
        }


@dataclass(frozen=True)
class Line:
    slot: Slot
    outcome: RunResult | None
    """None for a quotation."""
    cells: dict[str, Cell]
    """By column."""

    @property
    def label(self) -> str:
        return self.slot.row.label

    @property
    def finished(self) -> RunResult | None:
        return self.outcome if self.outcome and not self.outcome.absent else None


@dataclass(frozen=True)
class Block:
    """An exhibit's rows on one dataset."""

    dataset: str
    columns: tuple[str, ...]
    lines: tuple[Line, ...]


@dataclass(frozen=True)
class Exhibit:
    layout: Layout
    profile: str
    blocks: tuple[Block, ...]

    @property
    def path(self) -> str:
        """The path of the exhibit's files in the report's folder, without a suffix."""
        return f"{self.layout.paper.name}/{self.layout.name}"

    @property
    def has_results(self) -> bool:
        return any(line.finished for line in self.lines()) or any(cell.reading for cell in self.cells())

    def lines(self) -> Iterator[Line]:
        return (line for block in self.blocks for line in block.lines)

    def cells(self) -> Iterator[Cell]:
        return (cell for line in self.lines() for cell in line.cells.values())


def fill(layout: Layout, outcomes: Outcomes, bootstrap: Bootstrap) -> Exhibit:
    datasets: dict[str, list[Slot]] = {}
    for slot in layout.slots:
        datasets.setdefault(slot.dataset, []).append(slot)
    blocks = tuple(_block(layout, slots, outcomes, bootstrap) for slots in datasets.values())
    return Exhibit(layout, outcomes.profile, blocks)


def cells_csv(cells: Iterable[Cell]) -> str:
    return Table(COLUMNS, [list(cell.record().values()) for cell in cells]).csv()


def _block(layout: Layout, slots: list[Slot], outcomes: Outcomes, bootstrap: Bootstrap) -> Block:
    table = layout.table
    runs = [_outcome(slot, outcomes) for slot in slots]
    peers = [outcome for outcome in runs if outcome]
    classes: list[str] = []
    if table.per_class:
        printed = [name for slot in slots for name in slot.published if name not in table.columns]
        own = [name for outcome in peers for found in outcome.evaluations[:1] for name in found.classes]
        classes = [name for name in dict.fromkeys(printed or own) if name not in table.columns]
    lines = []
    for slot, outcome in zip(slots, runs, strict=True):
        cells = {}
        for column in (*classes, *slot.columns):
            source, found, comparable = outcome, None, True
            if outcome and column in classes:
                # A generated class is not the published one, even if it has the same name.
                if not (outcome.binding.generated and column in slot.published):
                    found = read_class(bootstrap, outcome, slot.row.scorer, column, table.class_score)
            elif outcome and column not in table.quoted_columns:
                what = Measure.named(column)
                sized = slot.row.size_of if what.kind in SIZE_MEASURES else None
                source = outcomes.of(slot.paper, sized) if sized else outcome
                found = read(bootstrap, source, slot.row.scorer, what, peers)
                # A time says little beside one from unknown hardware.
                comparable = what.kind not in (*TIME_MEASURES, "latency_ms", "images_per_second")
            if slot.borrowed and isinstance(found, Absent):
                found = None
            if found or column in slot.published:
                cells[column] = _cell(layout, slot, column, outcomes.profile, source, found, comparable)
        lines.append(Line(slot, outcome, cells))
    return Block(slots[0].dataset, (*classes, *table.columns), tuple(lines))


def _outcome(slot: Slot, outcomes: Outcomes) -> RunResult | None:
    if not slot.row.run:
        return None
    outcome = outcomes.of(slot.paper, slot.row.run)
    if slot.row.stand_in and not _speaks_for_itself(outcome, slot.row.scorer):
        substitute = outcomes.of(slot.paper, slot.row.stand_in)
        outcome = substitute if substitute.binding.stand_in else outcome
    # Another paper's row that nobody has run is not this paper's gap: it is quoted.
    unmeasured = outcome.absent and isinstance(outcome.size, Absent)
    return None if slot.borrowed and unmeasured else outcome


def _speaks_for_itself(outcome: RunResult, scorer: str) -> bool:
    """A stand-in never hides a failure, or scores that the user has fetched from the server."""
    if outcome.absent:
        return outcome.absent.status == "failed"
    return server_scores(outcome, scorer) is not None


def _cell(
    layout: Layout,
    slot: Slot,
    column: str,
    profile: str,
    outcome: RunResult | None,
    found: Reading | Absent | None,
    comparable: bool,
) -> Cell:
    published = slot.published[column].value if column in slot.published else ""
    place = (layout.paper.name, layout.name, layout.short_name, slot.dataset, slot.row.label, column, profile)
    if outcome is None or found is None:
        return Cell(*place, "quoted", published, note=slot.published[column].note)
    if isinstance(found, Absent):
        return Cell(*place, found.status, published, outcome.run, note=found.reason)
    difference = None
    if published and comparable and found.value is not None and not found.stand_in and profile != "demo":
        difference = found.value - float(published)
    records = () if found.of_size else outcome.records
    return Cell(
        *place,
        "stand-in" if found.stand_in else "measured",
        published,
        outcome.run,
        outcome.binding.size_deviations if found.of_size else outcome.deviations,
        found,
        difference,
        "; ".join(filter(None, [found.stand_in, found.note])),
        " | ".join(record.result["weights"] for record in records if "weights" in record.result),
        " + ".join(sorted({record.precision for record in records})),
    )
