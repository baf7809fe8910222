"""The schema of a paper: its runs, tables, figures and claims. docs/add-a-paper.md explains each field."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from segrepro.catalog.definitions import Definition, ModelDefinition, Recipe, RunDefinition, Size
from segrepro.errors import unknown_name

MEASURES = {
    "pAcc": "pacc",
    "mAcc": "macc",
    "mIU": "miou",
    "mIoU": "miou",
    "fwIU": "fwiou",
    "fwIoU": "fwiou",
    "mDice": "mdice",
    "HD95": "hd95",
    "mIU_all_classes": "miou_all",
    "mIU_common_classes": "miou_common",
    "boundary_mIU": "boundary",
    "precision": "precision",
    "recall": "recall",
    "break_even_recall": "break_even",
    "model_size_mib": "size_mib",
    "parameters": "parameters",
    "gflops": "gflops",
    "latency_ms": "latency_ms",
    "images_per_second": "images_per_second",
    "convergence_hours": "convergence",
    "hours_to_shared_score": "shared_convergence",
}
"""The names that a column may have, in any case, and what each one measures."""
SIZE_MEASURES = ("size_mib", "parameters")
SPEED_MEASURES = ("gflops", "latency_ms", "images_per_second")
SWEEP_MEASURES = ("break_even", "at_recall", "at_precision")
TARGET_MEASURES = ("steps", "gflop", "hours")
"""The cost of training to a held-out score that the column's name fixes."""
TIME_MEASURES = (*TARGET_MEASURES, "convergence", "shared_convergence")
LOWER_IS_BETTER = (*SIZE_MEASURES, *TIME_MEASURES, "gflops", "latency_ms", "hd95")
CLASS_COLUMNS = ("IoU", "Dice", "precision", "accuracy", "HD95")
"""What `per_class` may show."""

CLAIMS = "claims"
"""The target that runs all that a paper's verdicts need."""

_MEASURES_WITH_A_NUMBER = {
    r"recall@([1-9]\d*)": "proposal_recall",
    r"matchable_recall@([1-9]\d*)": "matchable_recall",
    r"mio?u@recall=(0?\.\d+)": "at_recall",
    r"mio?u@precision=(0?\.\d+)": "at_precision",
    **{rf"{unit}@mio?u=(\d\d?(?:\.\d+)?)": unit for unit in TARGET_MEASURES},
}
_EXAMPLE_MEASURES = ("recall@20", "mIU@recall=0.8", "mIU@precision=0.8", "steps@mIU=30", "hours@mIU=30")
_BUDGETS = ("data", "steps", "recipe")
_SCORERS = ("plain", "truth-filter", "crf", "sweep", "gallery")


@dataclass(frozen=True)
class Need:
    """One thing that a table or figure asks of a run. The planner gathers these into jobs."""

    label: str
    """What `--rows` matches."""
    run: str
    scorer: str = "plain"
    """One of the scorers of `store.results.Evaluation`; `speed`; or `size`, which needs no data."""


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
        raise _unknown("measure", name, [*MEASURES, *_EXAMPLE_MEASURES])

    def scorer(self, of_the_row: str) -> str:
        """The scorer that has to run for this measure."""
        if self.kind in SIZE_MEASURES:
            return "size"
        if self.kind in SPEED_MEASURES:
            return "speed"
        return "sweep" if self.kind in SWEEP_MEASURES else of_the_row


def _unknown(kind: str, name: str, known: Any) -> ValueError:
    # The catalog ends each message itself.
    return ValueError(str(unknown_name(kind, name, known)).removesuffix("."))


def _known_scorer(name: str) -> str:
    if name not in _SCORERS and not re.fullmatch(r"head:\S+", name):
        raise _unknown("scorer", name, [*_SCORERS, "head:NAME"])
    return name


def _known_class_column(name: bool | str) -> bool | str:
    spellings = {known.casefold(): known for known in CLASS_COLUMNS}
    if isinstance(name, str) and name.casefold() not in spellings:
        raise _unknown("score of a class", name, CLASS_COLUMNS)
    return spellings[name.casefold()] if isinstance(name, str) else name


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Scorer = Annotated[str, AfterValidator(_known_scorer)]
Texts = Annotated[tuple[str, ...], BeforeValidator(_listed)]
ExhibitKey = Annotated[str, Field(pattern=r"^\w[\w.-]*$", max_length=100)]


class Row(Definition):
    label: Annotated[str, Field(min_length=1)]
    latex: str = ""
    """The label in LaTeX, which is written as it is."""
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
    per_class: Annotated[bool | str, AfterValidator(_known_class_column)] = False
    """Put each class's IoU, or another of CLASS_COLUMNS, before the columns."""
    latex_label: Annotated[str, Field(pattern=r"^[A-Za-z0-9:._-]*$")] = ""
    """For \\ref. Defaults to tab:PAPER-KEY."""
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

    @property
    def class_score(self) -> str:
        return self.per_class if isinstance(self.per_class, str) else CLASS_COLUMNS[0]

    def shows_hd95(self, row: Row) -> bool:
        return self.per_class == "HD95" or "hd95" in {*map(str.casefold, row.columns or self.columns)}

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

    def measure(self, of_the_claim: str) -> Measure:
        return Measure.named(self.metric or of_the_claim)

    def is_learnt(self, of_the_claim: str) -> bool:
        """It reads one head or branch of a network, whose standing beside the others depends on training."""
        return self.scorer.startswith("head:") or self.measure(of_the_claim).kind in ("precision", "recall")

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
    proxy: str = ""
    """How its runs differ from those that the paper makes the claim about."""
    published_effect: float | dict[str, float] | None = None
    """The paper's higher − ratio × lower, or one for each metric, where the tables here do not give it."""
    unequal: Texts = ()
    """What the sides are meant to differ in: `data`, `steps`, the whole `recipe`, or one of its fields."""
    fixed_weights: bool = False
    """It is about these very weights, such as two released checkpoints, and not the methods behind them."""

    @model_validator(mode="after")
    def _can_be_judged(self) -> Self:
        if bool(self.untested) == bool(self.higher and self.lower):
            raise ValueError("give both higher and lower, or say in untested why no run can test it")
        for higher, lower, metric in self.comparisons():
            if {higher.measure(metric).kind, lower.measure(metric).kind} & {*SPEED_MEASURES, "hd95"}:
                raise ValueError("HD95 and speed have no interval to judge by: show them in a table instead")
            if None not in (higher.quoted(metric), lower.quoted(metric)):
                raise ValueError("one side of each comparison must be a run")
        for name in set(self.unequal) - {*_BUDGETS, *Recipe.model_fields}:
            raise _unknown("entry of unequal,", name, [*_BUDGETS, *Recipe.model_fields])
        for metric in self.published_effect if isinstance(self.published_effect, dict) else ():
            if metric not in self.metric:
                raise _unknown("metric in published_effect,", metric, self.metric)
        return self

    def comparisons(self) -> Iterator[tuple[Side, Side, str]]:
        return ((high, low, metric) for high in self.higher for low in self.lower for metric in self.metric)


def toml_files(source: Path) -> list[Path]:
    return [source] if source.is_file() else sorted(source.glob("[!.]*.toml"))


class Timing(Definition):
    """How the runs are timed for the columns of SPEED_MEASURES."""

    size: Size | None = None
    """Defaults to that of the scored split's median image."""
    batch_size: PositiveInt = 1


class Paper(Definition):
    """All the TOML files of one folder under reproductions/, or one TOML file."""

    name: str
    source: Path
    title: str = ""
    citation: str = ""
    proxy: str = ""
    """For a study that tests a paper's claims on other data or networks: how it differs from the paper."""
    on_request: bool = False
    """It runs only when a command names it."""
    models: dict[str, ModelDefinition] = {}
    """Those that it defines for its own runs."""
    runs: dict[str, RunDefinition] = {}
    tables: dict[ExhibitKey, Table] = {}
    figures: dict[ExhibitKey, Figure] = {}
    sections: dict[ExhibitKey, Section] = {}
    claims: tuple[Claim, ...] = ()
    errata: Texts = ()
    """Those that concern no one table."""
    timing: Timing = Timing()

    @model_validator(mode="after")
    def _measuring_hd95(self) -> Self:
        """A table's column is reason enough to measure it."""
        shown = (
            row.run for _, table in self.contents().values() for row in table.rows if table.shows_hd95(row)
        )
        for name in self.runs.keys() & shown:
            self.runs[name] = self.runs[name].model_copy(update={"set": {"hd95": True} | self.runs[name].set})
        return self

    @model_validator(mode="after")
    def _with_doubled_runs(self) -> Self:
        for control in {run.control for run in self.runs.values() if run.control} - self.runs.keys():
            raise _unknown("control run", control, self.runs)
        for _, side, _ in self._measured_sides():
            if side.run not in self.runs:
                raise _unknown("run in a claim,", str(side.run), self.runs)
        needed = {need.run for need in self._claims_needs()}
        for name in [name for name in self.runs if doubled(name) in needed]:
            self._add_doubled(name)
        return self

    def _add_doubled(self, name: str) -> str:
        run = self.runs.get(name)
        if run and doubled(name) not in self.runs:
            self.runs[doubled(name)] = run  # Parts may name each other, which the resolver refuses.
            # A proposer stays as it is, so that only the segmenter's schedule changes.
            parts = {
                key: part if key == "proposer" else self._add_doubled(part) for key, part in run.parts.items()
            }
            changes = {"schedule_factor": 2 * run.schedule_factor, "max_seeds": 1, "parts": parts}
            self.runs[doubled(name)] = run.model_copy(update=changes)
        return doubled(name) if run else name

    @property
    def is_own_study(self) -> bool:
        """It answers to no paper: it cites none, quotes no table of its own, and is no proxy for one."""
        return not (
            self.citation
            or self.proxy
            or (self.source / "published.csv").is_file()
            or any(row.published for _, table in self.contents().values() for row in table.rows)
            or any(claim.proxy or claim.published_effect is not None for claim in self.claims)
        )

    @property
    def folder(self) -> Path:
        """The one that its relative paths start from."""
        return self.source if self.source.is_dir() else self.source.parent

    @property
    def files(self) -> list[Path]:
        return toml_files(self.source)

    def contents(self) -> dict[str, tuple[str, Table]]:
        """Each exhibit's key and definition, by its name as a target: `table6`, `table-mine`, `figure2`."""
        return {
            f"{table.noun}{'' if key[0].isdigit() else '-'}{key}": (key, table)
            for group in (self.tables, self.figures, self.sections)
            for key, table in group.items()
        }

    def exhibits(self) -> dict[str, list[Need]]:
        """What each target needs: the tables and figures, and then the claims."""
        shown = {name: table.needs() for name, (_, table) in self.contents().items()}
        return shown | ({CLAIMS: self._claims_needs()} if self.claims else {})

    def controls(self, name: str) -> dict[str, str]:
        """The control of a run, and those of the runs that it takes its parts or proposals from."""
        run = self.runs[name]
        stages = [name, run.proposals or "", *run.parts.values()]
        return {
            each: control for each in stages if each in self.runs and (control := self.runs[each].control)
        }

    def _measured_sides(self) -> Iterator[tuple[bool, Side, Measure]]:
        """Each side that is a run, after whether training sets it apart from the other side."""
        for claim in self.claims:
            for higher, lower, metric in claim.comparisons():
                for side in (side for side in (higher, lower) if side.run):
                    learnt = higher.run != lower.run or higher.is_learnt(metric) or lower.is_learnt(metric)
                    yield learnt and not claim.fixed_weights, side, side.measure(metric)

    def _claims_needs(self) -> list[Need]:
        """The runs that are compared and, unless this is one's own study, their controls and doubled runs."""
        needs, checked = [], not self.is_own_study
        for trained_apart, side, measure in self._measured_sides():
            run, scorer = str(side.run), measure.scorer(side.scorer)
            needs.append(Need(run, run, scorer))
            if checked and scorer != "size":
                for stage, control in self.controls(run).items():
                    needs += [Need(run, stage), Need(run, control)]
                if trained_apart and measure.kind not in TIME_MEASURES:
                    needs.append(Need(run, doubled(run), scorer))
        return list(dict.fromkeys(needs))


def doubled(run: str) -> str:
    """The name of a run's twin on a schedule twice as long, which shows whether a difference has settled."""
    return f"{run}-doubled"
