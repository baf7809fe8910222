"""Joins a paper's tables to its published numbers, and to the tables that they stand beside."""

import re
import unicodedata
from dataclasses import dataclass, field, replace

from segrepro.catalog.catalog import Catalog
from segrepro.catalog.papers import Measure, Paper, Row, Table
from segrepro.errors import InputError, unknown_name
from segrepro.reporting.paper.published import Published, read_published

_PREFIXES = {"table": "T", "figure": "Fig", "section": "S"}


@dataclass(frozen=True)
class Slot:
    """A row in its place."""

    row: Row
    paper: Paper
    """The one that defines its run."""
    dataset: str
    columns: tuple[str, ...]
    published: dict[str, Published] = field(default_factory=dict)
    """By column."""
    borrowed: bool = False


@dataclass(frozen=True)
class Layout:
    paper: Paper
    name: str
    """As a target: `table6`."""
    key: str
    table: Table
    slots: tuple[Slot, ...]
    reproduces: bool = True
    """False throughout a user's own study, which cites no paper and quotes no number."""

    @property
    def short_name(self) -> str:
        """The exhibit's name in published.csv and results.csv: `T6`, `Fig2`, `S5.5`."""
        return _PREFIXES[self.table.noun] + self.name.removeprefix(self.table.noun)

    @property
    def heading(self) -> str:
        if not self.key[0].isdigit():
            return self.table.title or self.key
        return ". ".join(filter(None, [f"{self.table.noun.capitalize()} {self.key}", self.table.title]))


def lay_out(catalog: Catalog, paper: Paper) -> list[Layout]:
    """Every exhibit of a paper. Raises InputError for a fault in any, and needs no results to find it."""
    layouts = [_beside(catalog, layout) if layout.table.beside else layout for layout in _own_layouts(paper)]
    for layout in layouts:
        for slot in layout.slots:
            if not slot.row.run and not slot.published:
                raise InputError(
                    f'{paper.source}, {layout.name}: the row "{slot.row.label}" has no run and no published '
                    "value. Give it a run, or a value such as published = { mIU = 41.2 }."
                )
    quotes = any(slot.published for layout in layouts for slot in layout.slots)
    return [replace(layout, reproduces=quotes or bool(paper.citation)) for layout in layouts]


def _own_layouts(paper: Paper) -> list[Layout]:
    layouts = [
        Layout(paper, name, key, table, tuple(_slot(paper, table, row) for row in table.rows))
        for name, (key, table) in paper.contents().items()
    ]
    by_spelling = {layout.key.casefold(): layout for layout in layouts if layout.table.noun == "table"}
    for layout in layouts:
        by_spelling |= {_plain(name): layout for name in (layout.name, layout.short_name)}
    source = paper.source / "published.csv"
    for value in read_published(source) if source.is_file() else []:
        if _plain(value.table) not in by_spelling:
            raise unknown_name("table", value.table, [layout.short_name for layout in layouts], value.where)
        layout = by_spelling[_plain(value.table)]
        _place(value, _slot_of(value, layout), layout.table)
    for layout in layouts:
        for slot in layout.slots if not layout.table.beside else ():
            _place_inline(slot, layout)
    return layouts


def _plain(name: str) -> str:
    return re.sub(r"\.?\s+", "", name.casefold())


def _spelling(label: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", label).split())


def _slot(paper: Paper, table: Table, row: Row) -> Slot:
    dataset = row.dataset or table.dataset or (paper.runs[row.run].dataset if row.run else "")
    if not dataset:
        datasets = (paper.runs[other.run].dataset for other in table.rows if other.run and not other.dataset)
        dataset = next(datasets, "")
    return Slot(row, paper, dataset, row.columns or table.columns)


def _slot_of(value: Published, layout: Layout) -> Slot:
    labelled = [slot for slot in layout.slots if _spelling(slot.row.label) == _spelling(value.row)]
    if not labelled:
        raise unknown_name("row", value.row, {slot.row.label for slot in layout.slots}, value.where)
    matches = [slot for slot in labelled if value.dataset in ("", slot.dataset)]
    if len(matches) != 1:
        raise unknown_name("dataset", value.dataset, [slot.dataset for slot in labelled], value.where)
    return matches[0]


def _place(value: Published, slot: Slot, table: Table) -> None:
    column = next((name for name in slot.columns if name.casefold() == value.column.casefold()), None)
    if column is None and not table.per_class:
        raise unknown_name("column", value.column, slot.columns, value.where)
    if earlier := slot.published.get(column or value.column):
        raise InputError(f"{value.where}: this cell already has a value, at {earlier.where}. Keep one.")
    slot.published[column or value.column] = value


def _place_inline(slot: Slot, layout: Layout) -> None:
    where = f'{layout.paper.source}, {layout.name}, row "{slot.row.label}"'
    for column, number in slot.row.published.items():
        value = Published(layout.name, slot.dataset, slot.row.label, column, f"{number:.15g}", "", where)
        _place(value, slot, layout.table)


def _beside(catalog: Catalog, layout: Layout) -> Layout:
    base, own = _base(catalog, layout), layout.table
    inherited = {"title", "columns", "quoted_columns"} - own.model_fields_set
    table = own.model_copy(
        update={name: getattr(base.table, name) for name in inherited}
        | {"per_class": own.per_class or base.table.per_class}
        | {"notes": base.table.notes + own.notes, "errata": base.table.errata + own.errata}
    )
    slots = [replace(slot, columns=slot.row.columns or table.columns, borrowed=True) for slot in base.slots]
    taken = {(slot.dataset, slot.row.label) for slot in slots}
    spellings = {slot.paper.runs[slot.row.run].dataset: slot.dataset for slot in slots if slot.row.run}
    for slot in layout.slots:
        dataset = spellings.get(slot.dataset, slot.dataset or slots[0].dataset)
        if (dataset, slot.row.label) in taken:
            raise InputError(
                f'{layout.paper.source}: {own.beside} already has a row "{slot.row.label}". Rename yours.'
            )
        # An inherited column may need a scorer that this paper's plan never asked for.
        planned = own.scorers(slot.row)
        columns = tuple(
            column
            for column in slot.row.columns or table.columns
            if column in table.quoted_columns or Measure.named(column).scorer(slot.row.scorer) in planned
        )
        slots.append(replace(slot, dataset=dataset, columns=columns))
    joined = replace(layout, table=table, slots=tuple(slots))
    for slot in slots[len(base.slots) :]:
        _place_inline(slot, joined)
    return joined


def _base(catalog: Catalog, layout: Layout) -> Layout:
    where = f"{layout.paper.source}, {layout.name}.beside"
    paper, _, exhibit = str(layout.table.beside).rpartition(":")
    if paper not in catalog.paper_sources:
        raise unknown_name("paper", paper, catalog.paper_sources, where)
    bases = {base.name: base for base in _own_layouts(catalog.paper(paper)) if not base.table.beside}
    if exhibit not in bases:
        raise unknown_name("table", exhibit, bases, where)
    return bases[exhibit]
