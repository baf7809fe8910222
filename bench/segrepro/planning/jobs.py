"""A unit of work, complete enough to hand to another process."""

from pathlib import Path
from typing import Any

from segrepro.catalog.definitions import (
    DatasetDefinition,
    Definition,
    EvaluationOptions,
    FeatureView,
    Precision,
    Recipe,
)
from segrepro.catalog.models import ModelSpec
from segrepro.errors import InputError
from segrepro.files import digest
from segrepro.protocols import Modality, PixelRange
from segrepro.readers.dataset import Dataset, Split, open_dataset
from segrepro.store.results import JobKind
from segrepro.store.store import Store

VERSIONS: dict[JobKind, int] = {"train": 1, "propose": 1, "evaluate": 1, "size": 1, "features": 1, "speed": 1}
"""Raised by any change to the harness that changes the numbers of that kind of job."""


def job_key(kind: JobKind, identity: dict[str, Any]) -> str:
    return digest({"kind": kind, "version": VERSIONS[kind], **identity})


class DataSource(Definition):
    definition: DatasetDefinition
    folder: Path | None
    allow_partial: bool

    def open(self, store: Store) -> Dataset:
        memo = store.cache("fingerprints")
        return open_dataset(self.definition, self.folder, allow_partial=self.allow_partial, cache=memo)


class JobData(Definition):
    source: DataSource
    split: str
    modality: Modality
    fingerprint: str
    images: int
    pixel_range: PixelRange | None = None

    def open(self, store: Store) -> Split:
        split = self.source.open(store).split(self.split, self.modality)
        if split.fingerprint != self.fingerprint:
            raise InputError(
                f"{split.dataset.name}/{split.name} changed after planning. Run the command again."
            )
        return split.within(self.pixel_range)


class Job(Definition):
    kind: JobKind
    label: str
    identity: dict[str, Any]
    """Everything that decides the job's numbers, and nothing else. Equal identities are one job."""
    model: ModelSpec
    classes: int
    data: JobData | None = None
    precision: Precision = "auto"
    seed: int = 0
    recipe: Recipe | None = None
    """A train job without one only joins its trained parts into one model."""
    options: EvaluationOptions = EvaluationOptions()
    scorers: tuple[str, ...] = ()
    view: FeatureView = FeatureView()
    """Of a features job; or of the unflipped features that another job reads."""
    sources: str = ""
    """A digest of the user's Python files when the job was planned."""
    requested: dict[str, Any] = {}
    """The profile and settings that it was planned under. They stay out of its key."""
    upstream: dict[str, str] = {}
    """The keys of the jobs it needs, by role: `weights`, `proposals`, `start_from`, `parts.<name>`,
    `features` or `flipped_features`."""

    @property
    def key(self) -> str:
        return job_key(self.kind, self.identity)

    @property
    def needs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.upstream.values()))
