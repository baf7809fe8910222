"""Turns resolved runs into jobs, each listed after the jobs it needs."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from segrepro.catalog.code import Code
from segrepro.catalog.definitions import DatasetDefinition, FeatureView
from segrepro.catalog.hooks import hook_identity
from segrepro.catalog.identity import contents_digest, dataset_identity, model_code, model_identity
from segrepro.catalog.models import ModelSpec
from segrepro.catalog.papers import Timing
from segrepro.catalog.runs import Run
from segrepro.errors import InputError
from segrepro.files import digest, read_text, write_text
from segrepro.planning.features import evaluation_view, trunk_identity
from segrepro.planning.jobs import DataSource, Job, JobData, job_key
from segrepro.readers.dataset import Dataset, Split
from segrepro.store.results import JobKind
from segrepro.store.store import CHECKPOINT, WEIGHTS, Store

_CODE_NOTE = "code.txt"


class Planner:
    def __init__(
        self, store: Store, data: Path | None, allow_partial: bool = False, fresh: bool = False
    ) -> None:
        self.jobs: dict[str, Job] = {}
        self._store = store
        self._data = data and data.resolve()
        self._allow_partial = allow_partial
        self._fresh = fresh
        self._code: dict[str, Code] = {}
        self._datasets: dict[str, Dataset] = {}
        self.contents = cache(contents_digest)

    def dataset(self, definition: DatasetDefinition) -> Dataset:
        described = definition.model_dump_json()
        if described not in self._datasets:
            self._datasets[described] = self._source(definition).open(self._store)
        return self._datasets[described]

    def code(self, model: ModelSpec) -> Code:
        described = model.model_dump_json()
        if described not in self._code:
            self._code[described] = model_code(model)
        return self._code[described]

    def split(self, run: Run, name: str | None = None) -> Split:
        """A split of the run's dataset, by default the one that it reports. Raises if files are missing."""
        dataset = self.dataset(run.dataset)
        return dataset.split(name or run.split or dataset.report_split, run.model.modality)

    def train(self, run: Run, seed: int) -> Job | None:
        """The job that leaves the run's weights. None for a model that is ready as it is."""
        run = self._with_range(run)
        stages = {f"parts.{key}": self.train(part, seed) for key, part in run.parts.items()}
        if run.start_from:
            stages["start_from"] = self.train(run.start_from, seed)
            if stages["start_from"] is None:
                raise InputError(
                    f'Run "{run.name}" starts from "{run.start_from.name}", which trains nothing.'
                )
        if run.proposals:
            stages["proposals"] = self._propose(run.proposals, seed, run, "train")
        upstream = {role: job.key for role, job in stages.items() if job}
        if run.recipe is None and not upstream:
            return None
        identity: dict[str, Any] = {
            "recipe": run.recipe and run.recipe.model_dump(mode="json", exclude_defaults=True),
            "seed": seed,
            **hook_identity(run.recipe),
        }
        split, view = self.split(run, "train"), FeatureView()
        if run.recipe and run.recipe.cache_features:
            identity["trunk"], view = trunk_identity(run, seed, self.contents), run.recipe.view
            upstream["features"] = self._features(run, split, identity["trunk"], view)
            if run.recipe.flip:
                flipped = view.model_copy(update={"flip": True})
                upstream["flipped_features"] = self._features(run, split, identity["trunk"], flipped)
        return self._add("train", run, split, identity, upstream, recipe=run.recipe, seed=seed, view=view)

    def train_and_evaluate(self, run: Run, seed: int, scorers: Iterable[str]) -> Job:
        split, run = self.split(run), self._with_range(run)
        trained = self.train(run, seed)
        proposer = run if run.proposes else next((part for part in run.parts.values() if part.proposes), None)
        proposals = None
        # A composed model that trains on may move its proposer away from the stored boxes.
        if proposer is run or (proposer and run.recipe is None):
            assert proposer is not None
            proposals = self._propose(proposer, seed, run, split.name, run.evaluation.max_images)
        return self.evaluate(
            run, trained.key if trained else None, scorers, proposals.key if proposals else None
        )

    def evaluate(
        self, run: Run, weights: str | None, scorers: Iterable[str] = (), proposals: str | None = None
    ) -> Job:
        """`weights` is the train job to evaluate."""
        split = self.split(run)
        gathered = tuple(sorted({"plain", *scorers}))
        identity = {
            "dataset": run.dataset.name,
            "split": split.name,
            "partial": split.partial,
            **run.dataset.mean_rule,
            "options": run.evaluation.model_dump(mode="json", exclude_defaults=True),
            "scorers": gathered,
        }
        upstream = {role: key for role, key in {"weights": weights, "proposals": proposals}.items() if key}
        cached = {} if proposals else self._cached_input(run, split, upstream)
        fields = {"options": run.evaluation, "scorers": gathered, **cached}
        return self._add("evaluate", run, split, identity, upstream, **fields)

    def speed(self, run: Run, weights: str | None, timing: Timing) -> Job:
        """Times the forward pass of the train job `weights`."""
        identity = {"timing": timing.model_dump(mode="json"), "split": self.split(run).name}
        return self._add("speed", run, self.split(run), identity, {"weights": weights} if weights else {})

    def size(self, model: ModelSpec, classes: int) -> Job:
        identity = {"model": model_identity(model, self.contents), "classes": classes}
        identity |= self._code_identity("size", model)
        sources = self.code(model).sources_digest()
        job = Job(
            kind="size", label=model.name, identity=identity, model=model, classes=classes, sources=sources
        )
        return self.jobs.setdefault(job.key, job)

    def _with_range(self, run: Run) -> Run:
        """A model that trains on images other than 8-bit RGB takes the range that is measured on them."""
        if run.model.pixel_range or not any(each.recipe for each in (run, *run.parts.values())):
            return run
        measured = self.split(run, "train").measured_range
        return (
            replace(run, model=run.model.model_copy(update={"measured_range": measured})) if measured else run
        )

    def _propose(self, proposer: Run, seed: int, user: Run, split: str, max_images: int | None = None) -> Job:
        """The boxes are for the images of the run that uses them, whatever the proposer was trained on."""
        trained = self.train(proposer, seed)
        run = replace(self._with_range(proposer), dataset=user.dataset)
        options = run.evaluation.model_copy(update={"max_images": max_images})
        upstream = {"weights": trained.key} if trained else {}
        identity = {"max_images": max_images}
        cached = self._cached_input(replace(run, evaluation=options), self.split(run, split), upstream)
        return self._add(
            "propose", run, self.split(run, split), identity, upstream, options=options, **cached
        )

    def _cached_input(self, run: Run, split: Split, upstream: dict[str, str]) -> dict[str, Any]:
        """Weights that were trained on cached features are tested on them: add that job to `upstream`."""
        key, view = upstream.get("weights"), evaluation_view(run)
        if key is None or view is None:
            return {}
        trained = self.jobs.get(key) or self._store.record(key)
        if "trunk" not in trained.identity:
            return {}
        if key not in self.jobs:  # a stored run holds its trunk, whose first source may be out of reach
            weights = (self._store.folder(key) / WEIGHTS).resolve()
            run = replace(run, model=run.model.model_copy(update={"weights": weights}))
        upstream["features"] = self._features(run, split, trained.identity["trunk"], view)
        return {"view": view}

    def _features(self, run: Run, split: Split, trunk: dict[str, Any], view: FeatureView) -> str:
        """The key leaves out the head and the recipe, so that every run on this trunk shares the job."""
        identity = {"model": trunk, "view": view.model_dump(mode="json", exclude_defaults=True)}
        name = run.model.parameters.get("trunk", run.model.name)
        run = replace(run, name=f"of {name}{', flipped,' if view.flip else ''}")
        return self._add("features", run, split, identity, {}, view=view, seed=trunk.get("seed", 0)).key

    def _add(
        self,
        kind: JobKind,
        run: Run,
        split: Split,
        identity: dict[str, Any],
        upstream: dict[str, str],
        **fields: Any,
    ) -> Job:
        has_own_model = "weights" not in upstream and "model" not in identity
        shared: dict[str, Any] = {
            "model": model_identity(run.model, self.contents) if has_own_model else None,
            "data": dataset_identity(run.dataset) | {"fingerprint": split.fingerprint},
            "precision": run.options.precision,
            "upstream": upstream,
        }
        if run.model.pixel_range:
            shared["pixel_range"] = [list(pair) for pair in run.model.pixel_range]
        seed = f", seed {fields['seed']}" if fields.get("seed") else ""
        identity = shared | identity | self._code_identity(kind, run.model)
        job = Job(
            kind=kind,
            label=f"{run.name} on {run.dataset.name}/{split.name}{seed}",
            identity=self._adopting_format_1(kind, identity),
            sources=self.code(run.model).sources_digest(),
            requested=run.requested,
            model=run.model,
            classes=len(split.dataset.classes),
            data=JobData(
                source=self._source(run.dataset),
                split=split.name,
                modality=split.modality,
                fingerprint=split.fingerprint,
                images=len(split),
                pixel_range=run.model.pixel_range,
            ),
            precision=run.options.precision,
            upstream=upstream,
            **fields,
        )
        return self.jobs.setdefault(job.key, job)

    def _code_identity(self, kind: JobKind, model: ModelSpec) -> dict[str, Any]:
        """The code that a job's key covers. For a built-in model, `version` stands for it."""
        predicts = kind in ("evaluate", "propose", "speed")
        code = self.code(model).identity(training=not predicts)
        if predicts and model.version != 1:  # stored weights may be run by a later version
            code.append(f"version {model.version}")
        return {"code": code} if code else {}

    def _adopting_format_1(self, kind: JobKind, identity: dict[str, Any]) -> dict[str, Any]:
        """Version 0.1 hashed only the file at `code_path`. Its trainings, and its scores that came without
        weights, are taken to be of the code that first meets them. That is noted, so later edits show."""
        earlier = {name: value for name, value in identity.items() if name != "code"}
        key, code, store = job_key(kind, earlier), digest(identity.get("code")), self._store
        weights, note = identity["upstream"].get("weights"), store.folder(key) / _CODE_NOTE
        costly = kind == "train" or (weights and not (store.folder(weights) / WEIGHTS).exists())
        if not costly or earlier == identity or self._fresh or store.folder(job_key(kind, identity)).exists():
            return identity
        done = store.state(key) == "done"
        is_old = store.record(key).requested is None if done else (store.folder(key) / CHECKPOINT).exists()
        if is_old and not note.exists():
            write_text(note, code)
        return earlier if note.exists() and read_text(note) == code else identity

    def _source(self, definition: DatasetDefinition) -> DataSource:
        return DataSource(definition=definition, folder=self._data, allow_partial=self._allow_partial)


def with_upstream(jobs: dict[str, Job], keys: Iterable[str]) -> dict[str, Job]:
    """The jobs of `keys` and all that they need, in running order."""
    wanted = set(keys)
    for key in reversed(jobs):
        if key in wanted:
            wanted.update(jobs[key].needs)
    return {key: job for key, job in jobs.items() if key in wanted}
