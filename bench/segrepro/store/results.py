"""What finished jobs leave in the store. These records are the store's format: extend, never redefine."""

import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from segrepro.files import replacing
from segrepro.metrics.counts import Counts, SparseCounts, from_entries
from segrepro.protocols import Average, MeanRule

JobKind = Literal["train", "propose", "evaluate", "size", "profile", "features", "speed"]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Protocol(Record):
    """The conditions of a score. Results are ranked together only when `comparable`."""

    dataset: str
    split: str
    classes: int
    average: Average
    images: int
    partial: bool = False
    """Only some of the split's images were scored."""
    fingerprint: str = ""
    """Of the scored images and their truth."""
    options: dict[str, Any] = {}
    """Evaluation options that differ from the defaults; for `score`, its void and label map."""

    excluded: tuple[int, ...] = ()
    """The classes that are counted, but left out of the means."""
    duplicates: int = 0
    """How many scored photos the benchmark's own training split holds too. Older results do not say, so
    it is left out of `scope` and of `str`, by which results and baselines are matched."""

    @property
    def rule(self) -> MeanRule:
        return (self.average, self.excluded) if self.excluded else self.average

    @property
    def scope(self) -> str:
        """The truth and the rule. Test-time options belong to the method being compared."""
        return self.model_dump_json(exclude={"options", "duplicates"})

    def comparable(self, other: "Protocol") -> bool:
        return self.scope == other.scope

    def __str__(self) -> str:
        scope = f"{self.images} images" + (" (partial)" if self.partial else "")
        parts = [f"{self.dataset}/{self.split}".strip("/"), scope, f"{self.classes} classes"]
        rule = f"average={self.average}" + (" (overridden)" if "average" in self.options else "")
        rule += f" without class {', '.join(map(str, self.excluded))}" if self.excluded else ""
        options = [f"{name}={value}" for name, value in sorted(self.options.items()) if name != "average"]
        return "; ".join(filter(None, [*parts, rule, *options]))


class _EvaluationHeader(Record):
    ids: tuple[str, ...]
    classes: tuple[str, ...]
    protocol: Protocol


@dataclass(frozen=True)
class Evaluation:
    """One forward pass over a split, seen through each scorer that was asked for.

    | Scorer | Leaves |
    |---|---|
    | `plain` (always) | `counts["plain"]`; `arrays["confusion"]`, (C, C) truth by prediction; |
    | | `arrays["label_logits"]`, (images, C), if the model gives them |
    | `head:<name>`, `truth-filter`, `crf` | `counts[scorer]` |
    | the `boundary` option | `counts["boundary"]`, of the pixels near each class's boundary |
    | the `hd95` option | `arrays["hd95"]`, (n, 3): image, class and distance, for each class that it holds |
    | `sweep` | `arrays["sweep/counts"]`, (R, A, 3, C), for `sweep/removed` (R,) by `sweep/added` (A,), |
    | | with `sweep/precision` and `sweep/recall`, (R, A) |
    | `gallery` | `gallery/<n>-{image,truth,prediction}.png` as attachments, for the nth id |

    A split without labels has no counts, and has the attachments `submission-<scorer>.tar.gz`.
    A Proposer has none either: `arrays["proposals/found"]`, (images, n), counts the objects that its top
    1..n proposals find, of `arrays["proposals/objects"]`, (images,).
    """

    ids: tuple[str, ...]
    classes: tuple[str, ...]
    protocol: Protocol
    counts: dict[str, Counts]
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    attachments: dict[str, bytes] = field(default_factory=dict)
    """The files that are saved beside it, by name. They are not loaded with it."""

    def files(self) -> dict[str, bytes]:
        named: dict[str, Any] = {f"arrays/{name}": array for name, array in self.arrays.items()}
        for name, counts in self.counts.items():
            named |= (
                {f"sparse/{name}": counts.entries}
                if isinstance(counts, SparseCounts)
                else {f"counts/{name}": counts}
            )
        np.savez_compressed(arrays := io.BytesIO(), **named)
        header = _EvaluationHeader(
            ids=self.ids, classes=self.classes, protocol=self.protocol
        ).model_dump_json()
        return self.attachments | {"evaluation.npz": arrays.getvalue(), "evaluation.json": header.encode()}

    def save(self, folder: Path) -> None:
        for name, content in self.files().items():
            with replacing(folder / name) as draft:
                draft.write_bytes(content)

    @classmethod
    def load(cls, folder: Path) -> "Evaluation":
        header = _EvaluationHeader.model_validate_json((folder / "evaluation.json").read_bytes())
        groups: dict[str, dict[str, Any]] = {"counts": {}, "sparse": {}, "arrays": {}}
        with np.load(folder / "evaluation.npz") as stored:
            for name in stored.files:
                group, _, member = name.partition("/")
                groups[group][member] = stored[name]
        shape = len(header.ids), len(header.classes)
        sparse = {name: from_entries(entries, *shape) for name, entries in groups["sparse"].items()}
        return cls(header.ids, header.classes, header.protocol, groups["counts"] | sparse, groups["arrays"])


class Point(Record):
    step: int
    train_seconds: float
    """By the harness's clock: compilation counts; validation, checkpoints and pauses do not."""
    loss: float
    """The mean since the previous point."""
    score: float | None
    """Percent, on held-out training images: mIU, or a Proposer's recall. None with no such images."""
    losses: dict[str, float] = {}
    """The mean of each named loss, where there are several or the recipe names its own."""


class Training(Record):
    """A train job's `result`."""

    steps: int
    images_per_step: int
    train_seconds: float
    feature_seconds: float = 0.0
    """The part of `train_seconds` that cached the trunk's features, which other runs may share."""
    step_gflop: float | None = None
    """Of a mean step, forward and backward. Counted only where there is a held-out curve."""
    class_images: tuple[int, ...] = ()
    """How many of the images that it trained on hold each class."""
    padded_to: tuple[tuple[int, int], ...] = ()
    """The heights and widths to which a GPU padded images of many sizes, so as to compile its step."""
    selected_step: int
    curve: tuple[Point, ...]


class Size(Record):
    """A size job's `result`."""

    parameters: int
    size_mib: float
    """Of the parameters in float32."""


class JobRecord(Record):
    """Written last, which marks the job as done."""

    key: str
    kind: JobKind
    label: str
    identity: dict[str, Any]
    """What the key hashes: the resolved definition, seed, data fingerprint and upstream keys."""
    requested: dict[str, Any] | None = None
    """The profile and settings of the command that ran it. Version 0.1 did not record them."""
    needs: tuple[str, ...] = ()
    device: str
    precision: str
    settings: dict[str, Any] = {}
    """What the adapter chose for itself, such as the proposal network's back end."""
    versions: dict[str, str] = {}
    commit: str | None = None
    finished: str
    wall_seconds: float
    cpu_seconds: float | None = None
    """The processor time of the job's process, over all its threads."""
    gflop_per_second: float | None = None
    """By the plan's own estimate of the work, which lets later plans learn this machine's speed."""
    result: dict[str, Any] = {}


class Binding(Record):
    """The jobs that one run of a paper resolved to, so that reports need no data, weights or torch."""

    paper: str
    run: str
    profile: str
    digest: str
    """Of the run's resolved definition. When today's differs, the binding is stale."""
    code: str = ""
    """A digest of the user's Python files behind it."""
    own_definitions: str | None = None
    """A digest of those of its definitions that are not built in."""
    variant: str = ""
    """Set for a result that is kept beside the run's main one: a trial, or one under other settings."""
    trial: bool = False
    """It was cut short, in its steps or its images."""
    settings: dict[str, Any] = {}
    """The command's `--set`."""
    command: str = ""
    evaluations: tuple[str, ...] = ()
    """One key for each seed."""
    trainings: tuple[tuple[str, ...], ...] = ()
    """For each seed, the key of every stage that the model was trained in, earliest first."""
    weights: tuple[str, ...] = ()
    """For each seed, the job that holds the evaluated weights."""
    size: str | None = None
    """The job that counts its parameters."""
    speed: str | None = None
    """The job that times its first seed."""
    full_width: bool = True
    """That job counts the `paper` profile's network. Otherwise it counts the one that was scored."""
    size_deviations: tuple[str, ...] = ()
    """How `--set` changed the network that was counted."""
    missing: str | None = None
    """Which files the run lacks."""
    stand_in: str | None = None
    """Why the result is never compared with a published one."""
    only_a_subset: bool = False
    """It stands in for no reason but that its dataset is a declared subset, so it may test a claim."""
    generated: bool = False
    """The data is the demo's, so it supports no verdict."""
    deviations: tuple[str, ...] = ()
