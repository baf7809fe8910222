"""What the store holds for each run of a paper."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Literal

from segrepro.catalog.catalog import Catalog
from segrepro.catalog.papers import Paper
from segrepro.catalog.runs import is_current
from segrepro.catalog.targets import Target
from segrepro.errors import NotComparableError
from segrepro.store.results import Binding, Evaluation, JobRecord, Size, Training
from segrepro.store.store import Store

_ABSOLUTE_PATH = re.compile(r"""(?<![\w.:/~…*)\]}>])(?:[A-Za-z]:\\|/(?=[^\s/'"]+/))[^\s'"]*[^\s'".,;:)]""")


@dataclass(frozen=True)
class Absent:
    """Why there is no value."""

    status: Literal["missing", "failed", "awaiting-server"]
    reason: str


@dataclass(frozen=True)
class Stage:
    record: JobRecord
    training: Training


@dataclass(frozen=True, eq=False)
class Outcome:
    """One run in one profile. Its tuples have one entry for each seed, and are empty when it is `absent`."""

    paper: Paper
    run: str
    binding: Binding
    absent: Absent | None
    size: Size | Absent
    evaluations: tuple[Evaluation, ...] = ()
    records: tuple[JobRecord, ...] = ()
    folders: tuple[Path, ...] = ()
    stages: tuple[tuple[Stage, ...], ...] = ()

    @property
    def unlabelled(self) -> bool:
        """Only an evaluation server can score it."""
        return any(not found.counts and "proposals/found" not in found.arrays for found in self.evaluations)

    @property
    def capped(self) -> bool:
        """It stands in for some other reason than that its dataset is a declared subset."""
        return bool(self.binding.stand_in) and not self.binding.only_a_subset

    @property
    def jobs(self) -> list[JobRecord]:
        """Those that trained and evaluated it."""
        return [*(stage.record for stages in self.stages for stage in stages), *self.records]

    @property
    def deviations(self) -> tuple[str, ...]:
        """The plan's, and the precision, which the machine chooses once a job runs."""
        reduced = sorted({record.precision for record in self.jobs} - {"float32"})
        return (*self.binding.deviations, *(f"{name} arithmetic, on float32 weights" for name in reduced))


class Outcomes:
    """Reads each job once, however many runs and tables share it."""

    def __init__(self, catalog: Catalog, store: Store, profile: str) -> None:
        self.catalog, self.store, self.profile = catalog, store, profile
        self._found: dict[tuple[str, str], Outcome] = {}
        self._evaluation, self._record = cache(store.evaluation), cache(store.record)

    def of(self, paper: Paper, run: str) -> Outcome:
        if (paper.name, run) not in self._found:
            self._found[paper.name, run] = self._load(paper, run)
        return self._found[paper.name, run]

    def papers(self) -> set[str]:
        """The names of those with a run in this profile."""
        return {binding.paper for binding in self.store.bindings() if binding.profile == self.profile}

    def require_some(self, targets: Sequence[Target]) -> None:
        """Raise unless one of the runs asked for has finished or failed, and say where to look instead."""
        asked = {(target.paper.name, need.run): target.paper for target in targets for need in target.needs}
        found = [self.of(paper, run) for (_, run), paper in asked.items()]
        gaps = [run.absent for run in found if run.absent and isinstance(run.size, Absent)]
        if not found or len(gaps) < len(found) or any(gap.status == "failed" for gap in gaps):
            return
        bindings = self.store.bindings()
        others = sorted(
            {each.profile for each in bindings if (each.paper, each.run) in asked} - {self.profile}
        )
        strangers = sorted(self.papers() - {target.paper.name for target in targets})
        if others:
            fix = f"It has other profiles: add {' or '.join(f'--profile {other}' for other in others)}."
        elif strangers:
            fix = f"It has runs of {', '.join(strangers)}: name that paper, or its file, as the target."
        else:
            fix = "Run `segrepro reproduce` first, or choose another --store."
        reasons = "; ".join(sorted({gap.reason.partition(":")[0] for gap in gaps}))
        raise NotComparableError(
            f"{self.store.root} has nothing to report in the {self.profile} profile ({reasons}). {fix}"
        )

    def _load(self, paper: Paper, run: str) -> Outcome:
        binding = self.store.binding(self.profile, paper.name, run)
        if binding is None or not is_current(self.catalog, paper, binding):
            reason = "stale: its definition has changed since it ran" if binding else "not run yet"
            blank = Binding(paper=paper.name, run=run, profile=self.profile, digest="")
            return Outcome(paper, run, blank, Absent("missing", reason), Absent("missing", reason))
        binding = portable(binding)
        size = self._unfinished([binding.size] if binding.size else []) or self.store.size(str(binding.size))
        trainings = [key for stages in binding.trainings for key in stages]
        if binding.missing:
            absent: Absent | None = Absent("missing", f"lacks data: {binding.missing}")
        else:
            absent = self._unfinished([*trainings, *binding.evaluations] if binding.evaluations else [])
        outcome = Outcome(paper, run, binding, absent, size)
        if absent:
            return outcome
        return replace(
            outcome,
            evaluations=tuple(map(self._evaluation, binding.evaluations)),
            records=tuple(map(self._record, binding.evaluations)),
            folders=tuple(map(self.store.folder, binding.evaluations)),
            stages=tuple(map(self._stages, binding.trainings)),
        )

    def _stages(self, keys: tuple[str, ...]) -> tuple[Stage, ...]:
        # A job that only puts trained parts together takes no steps.
        records = (record for record in map(self._record, keys) if record.result.get("steps"))
        return tuple(Stage(record, Training.model_validate(record.result)) for record in records)

    def _unfinished(self, keys: list[str]) -> Absent | None:
        if not keys:
            return Absent("missing", "not run yet")
        states = {key: self.store.state(key) for key in keys}
        for key, state in states.items():
            if state == "failed":
                # Of a traceback, the last line names the cause.
                cause = self.store.failure(key).strip().rpartition("\n")[2]
                return Absent("failed", f"job {key} failed: {without_paths(cause)}")
        return Absent("missing", "its jobs are pending") if "pending" in states.values() else None


def without_paths(text: str, data_name: str = "") -> str:
    """Reports get shared, so an absolute path keeps only its last part, or its place in the data folder."""
    return _ABSOLUTE_PATH.sub(lambda path: _tail(path[0], data_name), text)


def _tail(path: str, data_name: str = "") -> str:
    parts = [part for part in re.split(r"[/\\]", path) if part]
    start = parts.index(data_name) if data_name in parts else -1
    return "/".join(["…", *parts[start:]])


def portable(binding: Binding) -> Binding:
    words = shlex.split(binding.command)
    data_name = next((Path(value).name for option, value in pairwise(words) if option == "--data"), "")
    shortened = [_tail(word) if word.startswith("/") else without_paths(word) for word in words]
    return binding.model_copy(
        update={
            "command": " ".join(map(_quoted, shortened)),
            "missing": binding.missing and without_paths(binding.missing, data_name).replace("`", '"'),
            "stand_in": binding.stand_in and without_paths(binding.stand_in),
            "deviations": tuple(map(without_paths, binding.deviations)),
            "size_deviations": tuple(map(without_paths, binding.size_deviations)),
        }
    )


def _quoted(word: str) -> str:
    return "…/" + shlex.quote(word[2:]) if word.startswith("…/") else shlex.quote(word)
