"""The schema of a paper: its runs, tables, figures and claims. docs/add-a-paper.md explains each field."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, model_validator

from segrepro.catalog.definitions import Definition, RunDefinition
from segrepro.errors import unknown_name

MEASURES = {
    "pAcc": "pacc",
    "mAcc": "macc",
    "mIU": "miou",
    "mIoU": "miou",
    "fwIU": "fwiou",
    "fwIoU": "fwiou",
    "mIU_all_classes": "miou_all",
    "boundary_mIU": "boundary",
    "precision": "precision",
    "recall": "recall",
    "break_even_recall": "break_even",
    "model_size_mib": "size_mib",
    "parameters": "parameters",
    "convergence_hours": "convergence",
    "hours_to_shared_score": "shared_convergence",
}
"""The names that a column may have, in any case, and what each one measures."""
SIZE_MEASURES = ("size_mib", "parameters")
SWEEP_MEASURES = ("break_even", "at_recall", "at_precision")

_MEASURES_WITH_A_NUMBER = {
    r"recall@([1-9]\d*)": "proposal_recall",
    r"mio?u@recall=(0?\.\d+)": "at_recall",
    r"mio?u@precision=(0?\.\d+)": "at_precision",
}
_SCORERS = ("plain", "truth-filter", "crf", "sweep", "gallery")


@dataclass(frozen=True)
class Need:
    """One thing that a table or figure asks of a run. The planner gathers these into jobs."""

    label: str
    """What `--rows` matches."""
    run: str
    scorer: str = "plain"
    """One of the evaluator's scorers (see `store.results.Evaluation`), or `size`, which needs no data."""


@dataclass(frozen=True)
class Measure:
    """What a column or a claim reads from a run."""

    kind: str
    argument: float = 0

    @classmethod
    def named(cls, name: str) -> "Measure":
        for known, kind in MEASURES.items():
            if known.casefold() == name.casefold():
                return cls(kind)
        for pattern, kind in _MEASURES_WITH_A_NUMBER.items():
            if match := re.fullmatch(pattern, name.casefold()):
                return cls(kind, float(match[1]))
        raise _unknown("measure", name, [*MEASURES, "recall@20", "mIU@recall=0.8", "mIU@precision=0.8"])

    def scorer(self, of_the_row: str) -> str:
        """The scorer that has to run for this measure."""
        if self.kind in SIZE_MEASURES:
            return "size"
        return "sweep" if self.kind in SWEEP_MEASURES else of_the_row


def _unknown(kind: str, name: str, known: Any) -> ValueError:
    # The catalog ends each message itself.
    return ValueError(str(unknown_name(kind, name, known)).removesuffix("."))


def _known_scorer(name: str) -> str:
    if name not in _SCORERS and not re.fullmatch(r"head:\S+", name):
        raise _unknown("scorer", name, [*_SCORERS, "head:NAME"])
    return name


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Scorer = Annotated[str, AfterValidator(_known_scorer)]
Texts = Annotated[tuple[str, ...], BeforeValidator(_listed)]
ExhibitKey = Annotated[str, Field(pattern=r"^\w[\w.-]*$", max_length=100)]


class Row(Definition):
    label: Annotated[str, Field(min_length=1)]
    run: str | None = None
    """A row with no run is a quotation."""
    scorer: Scorer = "plain"
    dataset: str = ""
    """As published.csv spells it. Defaults to the table's, then to the run's."""
    columns: Texts = ()
    """Those of the table's columns that this row fills. Defaults to all."""
    published: dict[str, float] = {}
    """By column, for a paper with no published.csv."""
    size_of: str | None = None
    """The run whose size is counted, where that is only a part of this one."""
    stand_in: str | None = None
    """For a row that a server scores: the run that fills it when the data is generated or partial."""


class Table(Definition):
    noun: ClassVar[str] = "table"

    title: str = ""
    rows: Annotated[tuple[Row, ...], Field(min_length=1)]
    dataset: str = ""
    columns: Texts = ("pAcc", "mAcc", "mIU", "fwIU")
    quoted_columns: Texts = ()
    """Those of the columns that are never measured."""
    per_class: bool = False
    """Put each class's IoU before the columns."""
    beside: Annotated[str, Field(pattern=r"^.+:[\w.-]+$")] | None = None
    """Another paper's table, as `holistic:table6`, whose rows and columns come first."""
    notes: Texts = ()
    errata: Texts = ()

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        for column in self.columns:
            if column not in self.quoted_columns:
                Measure.named(column)
        seen = set()
        for row in self.rows:
            if (row.dataset or self.dataset, row.label) in seen:
                raise ValueError(f'two rows are labelled "{row.label}": rename one, or give each its dataset')
            seen.add((row.dataset or self.dataset, row.label))
            for column in row.columns:
                if column not in self.columns:
                    raise _unknown("column", column, self.columns)
        return self

    def scorers(self, row: Row) -> list[str]:
        measured = [column for column in row.columns or self.columns if column not in self.quoted_columns]
        scorers = [Measure.named(column).scorer(row.scorer) for column in measured]
        return [*scorers, row.scorer] if self.per_class else scorers

    def needs(self) -> list[Need]:
        needs = (
            Need(row.label, row.size_of if row.size_of and scorer == "size" else run, scorer)
            for row in self.rows
            for run in filter(None, [row.run, row.stand_in])
            for scorer in self.scorers(row)
        )
        return list(dict.fromkeys(needs))


class Section(Table):
    """Numbers that a paper gives in its text."""

    noun: ClassVar[str] = "section"


class Figure(Table):
    """A picture of its rows' results, with one panel for each dataset or sweep."""

    noun: ClassVar[str] = "figure"

    kind: Literal["sweep", "bars", "gallery", "proposals"]

    @model_validator(mode="before")
    @classmethod
    def _with_default_columns(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        defaults = {"sweep": ("mIU", "break_even_recall"), "bars": ("pAcc", "mIU")}
        return {"columns": defaults.get(str(fields.get("kind")), ())} | fields

    def scorers(self, row: Row) -> list[str]:
        plotted = {"sweep": [] if row.columns else ["sweep"], "gallery": ["gallery"], "proposals": ["plain"]}
        return super().scorers(row) + plotted.get(self.kind, [])


class Side(Definition):
    """One side of a claim: a run, or a published number. A plain string names a run."""

    run: str | None = None
    scorer: Scorer = "plain"
    metric: str | None = None
    """Defaults to the claim's."""
    published: float | dict[str, float] | None = None
    """One number, or one for each of the claim's metrics."""
    label: str = ""

    @model_validator(mode="before")
    @classmethod
    def _from_a_name(cls, fields: Any) -> Any:
        return {"run": fields} if isinstance(fields, str) else fields

    @model_validator(mode="after")
    def _is_one_thing(self) -> Self:
        if (self.run is None) == (self.published is None):
            raise ValueError("give either run or published")
        return self

    def quoted(self, metric: str) -> float | None:
        if not isinstance(self.published, dict):
            return self.published
        if metric not in self.published:
            raise ValueError(f"published has no {metric}: give a number for each of the claim's metrics")
        return self.published[metric]


Sides = Annotated[tuple[Side, ...], BeforeValidator(_listed)]


class Claim(Definition):
    """Holds when each of `higher` exceeds `ratio` times each of `lower`, in each metric."""

    text: str
    section: str = ""
    higher: Sides = ()
    lower: Sides = ()
    metric: Annotated[Texts, Field(min_length=1)] = ("mIU",)
    ratio: PositiveFloat = 1.0
    untested: str = ""
    """Why no run can test it."""

    @model_validator(mode="after")
    def _can_be_judged(self) -> Self:
        if bool(self.untested) == bool(self.higher and self.lower):
            raise ValueError("give both higher and lower, or say in untested why no run can test it")
        for higher, lower, metric in self.comparisons():
            if None not in (higher.quoted(metric), lower.quoted(metric)):
                raise ValueError("one side of each comparison must be a run")
        return self

    def comparisons(self) -> Iterator[tuple[Side, Side, str]]:
        return ((high, low, metric) for high in self.higher for low in self.lower for metric in self.metric)


class Paper(Definition):
    """All the TOML files of one folder under reproductions/, or one TOML file."""

    name: str
    source: Path
    title: str = ""
    citation: str = ""
    runs: dict[str, RunDefinition] = {}
    tables: dict[ExhibitKey, Table] = {}
    figures: dict[ExhibitKey, Figure] = {}
    sections: dict[ExhibitKey, Section] = {}
    claims: tuple[Claim, ...] = ()
    errata: Texts = ()
    """Those that concern no one table."""

    @model_validator(mode="after")
    def _claims_rest_on_exhibits(self) -> Self:
        # Claims ask for no work of their own, so that a narrowed target stays narrow.
        needed = {(need.run, need.scorer) for needs in self.exhibits().values() for need in needs}
        needed |= {(run, "plain") for run, scorer in needed if scorer != "size"}
        for claim in self.claims:
            for higher, lower, metric in claim.comparisons():
                for side in (higher, lower):
                    scorer = Measure.named(side.metric or metric).scorer(side.scorer)
                    if side.run and side.run not in self.runs:
                        raise _unknown("run in a claim,", side.run, self.runs)
                    if side.run and (side.run, scorer) not in needed:
                        raise ValueError(
                            f'the claim "{claim.text}" needs run "{side.run}" with the scorer "{scorer}", '
                            "which no table or figure shows: add a row for it"
                        )
        return self

    def contents(self) -> dict[str, tuple[str, Table]]:
        """Each exhibit's key and definition, by its name as a target: `table6`, `table-mine`, `figure2`."""
        return {
            f"{table.noun}{'' if key[0].isdigit() else '-'}{key}": (key, table)
            for group in (self.tables, self.figures, self.sections)
            for key, table in group.items()
        }

    def exhibits(self) -> dict[str, list[Need]]:
        """What each target needs."""
        return {name: table.needs() for name, (_, table) in self.contents().items()}
