"""The schema of a paper: its runs, tables, figures and claims."""

from dataclasses import dataclass
from pathlib import Path

from segrepro.catalog.definitions import Definition, RunDefinition


@dataclass(frozen=True)
class Need:
    """One thing that a table or figure asks of a run. The planner gathers these into jobs."""

    label: str
    """What `--rows` matches."""
    run: str
    scorer: str = "plain"
    """One of the evaluator's scorers (see `store.results.Evaluation`), or `size`, which needs no data."""


class Row(Definition):
    label: str
    run: str | None = None
    """A row with no run is a quotation."""
    scorer: str = "plain"


class Table(Definition):
    title: str = ""
    rows: tuple[Row, ...]

    def needs(self) -> list[Need]:
        return [Need(row.label, row.run, row.scorer) for row in self.rows if row.run]


class Paper(Definition):
    """All the TOML files of one folder under reproductions/, or one TOML file."""

    name: str
    source: Path
    title: str = ""
    runs: dict[str, RunDefinition] = {}
    tables: dict[str, Table] = {}

    def exhibits(self) -> dict[str, list[Need]]:
        """What each target (`table6`, `figure2`) needs."""
        return {f"table{number}": table.needs() for number, table in self.tables.items()}
