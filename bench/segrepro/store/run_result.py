"""A run's results under every seed, read from the store when they are first needed."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from segrepro.store.portable import without_paths
from segrepro.store.results import Binding, Evaluation, JobRecord, Size, Training
from segrepro.store.store import CHECKPOINT, WEIGHTS, Store


@dataclass(frozen=True)
class Absent:
    """Why there is no value."""

    status: Literal["missing", "failed", "awaiting-server"]
    reason: str


@dataclass(frozen=True)
class Stage:
    """One training job of a run."""

    record: JobRecord
    training: Training


@dataclass(frozen=True, eq=False, repr=False)
class RunResult:
    """A run of a paper, or one from `train` or `evaluate`. Its tuples have one entry for each seed."""

    store: Store
    name: str
    binding: Binding
    """The keys of its jobs. A run outside any paper has an empty `paper`."""
    reused: bool = False
    """The command that returned it found its jobs already done."""
    withheld: Absent | None = None
    """Why it shows no value, whatever the store holds."""

    def __repr__(self) -> str:
        return f"RunResult({self.name!r}, key={self.key!r})"

    @property
    def run(self) -> str:
        """Its name within its paper."""
        return self.binding.run

    @property
    def keys(self) -> tuple[str, ...]:
        """The keys of all the jobs that it refers to, earliest first. Some may be unfinished."""
        binding = self.binding
        stages = [key for seed in binding.trainings for key in seed]
        every = [*stages, *binding.weights, *binding.evaluations, binding.size, binding.speed]
        return tuple(dict.fromkeys(filter(None, every)))

    @property
    def key(self) -> str:
        """The key of its first seed's training or, if it trained nothing, of its evaluation."""
        return next(iter(self.binding.weights or self.binding.evaluations or self.keys), "")

    @property
    def weights(self) -> tuple[Path, ...]:
        return tuple(self.store.folder(key) / WEIGHTS for key in self.binding.weights)

    @property
    def holds_work(self) -> bool:
        """Whether it has a finished training or score, or a checkpoint."""
        keys = (*self.binding.weights, *self.binding.evaluations)
        return any(self.store.state(key) == "done" for key in keys) or any(
            (self.store.folder(key) / name).exists() for key in self.keys for name in (CHECKPOINT, WEIGHTS)
        )

    def by_seed(self) -> list["RunResult"]:
        """A run for each seed, named NAME-seedN. With one seed, that is this run."""
        binding, runs = self.binding, []
        for index, key in enumerate(binding.weights if len(binding.weights) > 1 else ()):
            done = self.store.state(key) == "done"
            seed = self.store.record(key).identity.get("seed", index) if done else index
            fields = ("weights", "trainings", "evaluations")
            own = {field: getattr(binding, field)[index : index + 1] for field in fields}
            runs.append(replace(self, name=f"{self.name}-seed{seed}", binding=binding.model_copy(update=own)))
        return runs or [self]

    @cached_property
    def absent(self) -> Absent | None:
        """Why it has no scores."""
        binding = self.binding
        if self.withheld or binding.missing:
            return self.withheld or Absent("missing", f"lacks data: {binding.missing}")
        trainings = [key for stages in binding.trainings for key in stages]
        return self._unfinished([*trainings, *binding.evaluations] if binding.evaluations else [])

    @cached_property
    def size(self) -> Size | Absent:
        key = self.binding.size
        return self.withheld or self._unfinished([key] if key else []) or self.store.size(str(key))

    @cached_property
    def speed(self) -> JobRecord | Absent:
        key = self.binding.speed
        return self.withheld or self._unfinished([key] if key else []) or self.store.record(str(key))

    @cached_property
    def evaluations(self) -> tuple[Evaluation, ...]:
        return tuple(map(self.store.evaluation, self._scored))

    @cached_property
    def records(self) -> tuple[JobRecord, ...]:
        """The record of each seed's evaluation job."""
        return tuple(map(self.store.record, self._scored))

    @property
    def folders(self) -> tuple[Path, ...]:
        """The folder of each seed's evaluation job."""
        return tuple(map(self.store.folder, self._scored))

    @cached_property
    def stages(self) -> tuple[tuple[Stage, ...], ...]:
        """The training stages of each seed that has finished, earliest first."""
        finished = (keys for keys in self.binding.trainings if not keys or not self._unfinished(list(keys)))
        records = (map(self.store.record, keys) for keys in finished)
        # A job that only puts trained parts together takes no steps.
        return tuple(
            tuple(Stage(each, self.store.training(each.key)) for each in seed if each.result.get("steps"))
            for seed in records
        )

    @property
    def unlabelled(self) -> bool:
        """Whether its split has no labels, so that only an evaluation server can score it."""
        return any(not found.counts and "proposals/found" not in found.arrays for found in self.evaluations)

    @property
    def capped(self) -> bool:
        """Whether it is a stand-in for another reason than that its dataset is a declared subset."""
        return bool(self.binding.stand_in) and not self.binding.only_a_subset

    @property
    def jobs(self) -> list[JobRecord]:
        """The records of the jobs that trained and evaluated it."""
        return [*(stage.record for stages in self.stages for stage in stages), *self.records]

    @property
    def deviations(self) -> tuple[str, ...]:
        """Its departures from the paper: the plan's, and any reduced precision that a job chose."""
        reduced = sorted({record.precision for record in self.jobs} - {"float32"})
        chosen = [
            "int8 in the frozen linear layers" if name == "int8" else f"{name} arithmetic, on float32 weights"
            for name in reduced
        ]
        if any(record.result.get("padded_to") for record in self.jobs):
            chosen.append("training images padded with void to a few shapes, for compiling")
        return (*self.binding.deviations, *chosen)

    def origin(self) -> dict[str, Any]:
        """What `evaluate --json` says of where its scores came from."""
        first = self.records[0]
        weights = " | ".join(
            record.result["weights"] for record in self.records if "weights" in record.result
        )
        about = {"run": self.name, "key": first.key, "weights": weights or None, "reused": self.reused}
        return about | {"device": first.device, "precision": first.precision}

    def as_json(self) -> Any:
        """What `train --json` prints: one object, or a list of one for each seed."""
        summaries = []
        for index, seed in enumerate(self.by_seed()):
            record = self.store.record(seed.key)
            about = {
                "run": seed.name if index else self.name,
                "key": seed.key,
                "weights": str(seed.weights[0]),
            }
            summaries.append(about | {"device": record.device, "reused": self.reused} | record.result)
        return summaries[0] if len(summaries) == 1 else summaries

    @property
    def _scored(self) -> tuple[str, ...]:
        return () if self.absent else self.binding.evaluations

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
