"""`profile`: finds each model, measures it, and keeps the rows as a job. A timing is never reused."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from torch import nn

from segrepro.adapters.support.libraries import lacking
from segrepro.catalog.catalog import Catalog, anchored
from segrepro.catalog.definitions import Profile, Recipe
from segrepro.catalog.models import specify
from segrepro.catalog.settings import check_known, for_model
from segrepro.errors import InputError
from segrepro.execution import provenance
from segrepro.files import digest
from segrepro.hardware import Hardware
from segrepro.planning.bindings import Request
from segrepro.profiling.conditions import DEFAULT_CLASSES, Conditions
from segrepro.profiling.measure import Subject, profile_model
from segrepro.profiling.rows import Row
from segrepro.profiling.size import size_without_weights
from segrepro.progress import say
from segrepro.protocols import MAX_CLASSES
from segrepro.readers.dataset import Dataset
from segrepro.store.results import JobRecord
from segrepro.workflows.models import Reference, is_model, is_ready, refer

FULL_WIDTH: Profile = "paper"

_BLANK_LAYER_SCALE = 0.01


@dataclass(frozen=True)
class _Found:
    reference: Reference
    classes: int
    recipe: Recipe | None
    facts: dict[str, Any]

    @property
    def name(self) -> str:
        return self.reference.name

    def subject(self) -> Subject:
        reference = self.reference
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            if self.facts["weights"] == "random":
                model = _with_no_blank_layer(reference.load(self.classes, pretrained=False))
            else:
                model = reference.load(self.classes)
        return Subject(model, self.name, self.classes, reference.spec.modality, self.recipe, self.facts)


def sizes(request: Request, names: Sequence[str], classes: int | None, dataset: Dataset | None) -> list[Row]:
    """Builds no weights, and stores nothing. No names means the whole catalog."""
    rows = []
    for found in _find(request, names, classes, dataset):
        size = size_without_weights(found.reference.spec, found.classes)
        facts: dict[str, Any] = found.facts | {"weights": "none"} | dict(size or ())
        rows.append(Row(model=found.name, classes=found.classes, **facts))
    return rows


def profile(
    request: Request,
    names: Sequence[str],
    classes: int | None,
    dataset: Dataset | None,
    conditions: Conditions,
    *,
    keep: bool = True,
) -> list[Row]:
    """Each model's rows go into the store as soon as they are measured, unless `keep` is false."""
    hardware = Hardware.choose(conditions.device)
    models, rows = _find(request, names, classes, dataset), []
    for place, found in enumerate(models, 1):
        say(f"Profiling {found.name} ({place}/{len(models)})")
        started = time.perf_counter()
        try:
            measured = profile_model(found.subject(), conditions, dataset)
        except InputError as error:
            if len(models) == 1:
                raise
            rows.append(Row(model=found.name, status=f"failed: {error}", **found.facts))
            continue
        if keep:
            _keep(request, found, conditions, hardware, measured, time.perf_counter() - started)
        rows += measured
    return rows


def open_named(request: Request, dataset: str | None) -> Dataset | None:
    if dataset is None:
        return None
    opened = request.planner().dataset(request.catalog.dataset(dataset))
    opened.split(opened.report_split)  # so that missing files stop the command before any model is built
    return opened


def classes_asked(classes: int | None, dataset: Dataset | None) -> int | None:
    if classes is not None and not 1 <= classes <= MAX_CLASSES:
        raise InputError(f"Give between 1 and {MAX_CLASSES:,} classes, not {classes}.")
    if dataset and classes not in (None, len(dataset.classes)):
        raise InputError(f"{dataset.name} has {len(dataset.classes)} classes. Leave out --classes {classes}.")
    return len(dataset.classes) if dataset else classes


def _find(
    request: Request, names: Sequence[str], classes: int | None, dataset: Dataset | None
) -> list[_Found]:
    classes = classes_asked(classes, dataset)
    found = [
        (_defined if is_model(request.catalog, name) else _trained)(request, name, classes)
        for name in dict.fromkeys(names or _catalog_models(request.catalog))
    ]
    changeable = [each.reference.spec for each in found if not each.reference.weights]
    check_known(request.settings, changeable, "--set", scopes=())
    shown = [each.name for each in found]
    for twice in {name for name in shown if shown.count(name) > 1}:
        raise InputError(f'Two of these models are named "{twice}". Rename one, or profile them apart.')
    return found


def _defined(request: Request, name: str, classes: int | None) -> _Found:
    catalog, form = request.catalog, request.chosen_profile or FULL_WIDTH
    model = catalog.model(name)
    spec = specify(catalog, model, form, for_model(anchored(request.settings, Path.cwd())))
    recipe = catalog.recipe(model.own_recipe(), form, str(model.source)) if model.own_recipe() else None
    reference = Reference(model.name, spec)
    facts = {"weights": "trained" if is_ready(catalog, name) else "random", "profile": form}
    return _Found(reference, _class_count(reference, classes), recipe, facts)


def _trained(request: Request, name: str, classes: int | None) -> _Found:
    reference = refer(request, name)
    recipe: Recipe | None = request.catalog.recipe("default", FULL_WIDTH)
    if reference.key:
        stored = request.store.record(reference.key).identity.get("recipe")
        recipe = Recipe.model_validate(stored) if stored else None
    return _Found(
        reference, _class_count(reference, classes), recipe, {"weights": "trained", "run": reference.key}
    )


def _class_count(reference: Reference, asked: int | None) -> int:
    own = len(reference.known_classes())
    if own and asked not in (None, own):
        raise InputError(
            f"{reference.name} was trained for {own} classes, not {asked}. "
            "Leave out --classes, and give --dataset only if it has that many."
        )
    return own or asked or DEFAULT_CLASSES


def _catalog_models(catalog: Catalog) -> Iterator[str]:
    for name in sorted(catalog.model_files):
        if library := lacking(catalog.model(name).adapter):
            say(f"Leaving out {name}, which needs: {library.install}")
        else:
            yield name


def _with_no_blank_layer(model: Any) -> Any:
    """Scoring layers start at zero, and a device is not as fast or as slow on zeros as on real values."""
    for weight in model.parameters() if isinstance(model, nn.Module) else ():
        if weight.dim() > 1 and not weight.any():
            nn.init.normal_(weight, std=_BLANK_LAYER_SCALE)
    return model


def _keep(
    request: Request,
    found: _Found,
    conditions: Conditions,
    hardware: Hardware,
    rows: list[Row],
    seconds: float,
) -> None:
    identity = {
        "model": found.reference.spec.model_dump(mode="json"),
        "classes": found.classes,
        "conditions": conditions.model_dump(mode="json"),
        "upstream": {"weights": found.reference.key} if found.reference.key else {},
        "attempt": uuid4().hex,
    }
    record = JobRecord(
        key=digest(identity),
        kind="profile",
        label=found.name,
        identity=identity,
        device=hardware.name,
        precision=", ".join(dict.fromkeys(str(row.precision) for row in rows)),
        versions=provenance.versions(),
        commit=provenance.commit(),
        finished=datetime.now(UTC).isoformat(timespec="seconds"),
        wall_seconds=seconds,
        result={"rows": [row.model_dump(mode="json") for row in rows]},
    )
    request.store.create()
    request.store.finish(record)
    request.store.name(found.name, "profile", record.key)
