"""`profile`: finds each model, measures it, and keeps the rows as a job. A timing is never reused."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from os import PathLike, fspath
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from torch import nn

from segrepro.catalog.catalog import Catalog
from segrepro.catalog.definitions import Profile, Recipe, validated
from segrepro.catalog.libraries import missing_library
from segrepro.catalog.models import FITTING, parameter_names
from segrepro.catalog.settings import names as setting_names
from segrepro.errors import InputError
from segrepro.execution import provenance
from segrepro.files import digest
from segrepro.gate.paired import SpeedComparison
from segrepro.hardware import Hardware
from segrepro.outputs import Outputs
from segrepro.profiling.conditions import DEFAULT_CLASSES, Conditions
from segrepro.profiling.given import profile_given
from segrepro.profiling.measure import Measurement, Subject, profile_model
from segrepro.profiling.rows import Row
from segrepro.profiling.size import size_without_weights
from segrepro.progress import say
from segrepro.protocols import MAX_CLASSES, Modality, Segmenter
from segrepro.readers.dataset import Dataset
from segrepro.reporting.profile.files import FILES, profile_files
from segrepro.reporting.profile.tables import Rows
from segrepro.store.results import JobRecord
from segrepro.store.run_result import RunResult
from segrepro.workflows.against import time_against
from segrepro.workflows.models import Model, ModelOrRun, is_model, is_ready, resolve_model, untrained
from segrepro.workflows.request import Location, Request

FULL_WIDTH: Profile = "paper"

_BLANK_LAYER_SCALE = 0.01

_Timed = tuple[Model, Recipe | None, dict[str, Any]]
"""A model, the recipe of its timed training step, and the facts that its rows state."""


def profile(
    model: Segmenter | nn.Module | ModelOrRun | Sequence[ModelOrRun] = (),
    *,
    classes: int | None = None,
    dataset: Dataset | Location | None = None,
    modality: Modality = "rgb",
    size_only: bool = False,
    out: Location | None = None,
    keep: bool = False,
    against: ModelOrRun | None = None,
    tolerance: float | None = None,
    **options: Any,
) -> list[Row] | SpeedComparison:
    """Measure size, FLOPs, latency, throughput and peak memory: a row for each combination of conditions.

    `model` is an adapter, any `nn.Module` from images to logits, which is left as it was, or one or more
    runs, names or paths as `segrepro profile` takes them. None at all means the whole catalog. `classes`
    defaults to the model's own, or else 21.

    `options` are batch_size, size, precision and mode, each one value or a list; measure, seconds, patience,
    device, workers and trace (a folder); and those of `--set`, or for a module those that `evaluate` takes.
    `out` receives the command's files. With `keep`, the rows go into the store, as the command's do.

    With `against`, it times `model` and that older one in turns, and returns whether `model` is slower by
    more than `tolerance` percent (10).
    """
    options |= {"classes": classes, "dataset": dataset, "modality": modality, "size_only": size_only}
    if against is not None:
        return time_against(model, against, tolerance, out, **options)
    if tolerance is not None:
        raise InputError("--tolerance needs --against.")
    return profile_rows(model, out=out, keep=keep, **options)


def profile_rows(
    model: Any,
    *,
    classes: int | None = None,
    dataset: Dataset | Location | None = None,
    modality: Modality = "rgb",
    size_only: bool = False,
    out: Location | None = None,
    keep: bool = False,
    measurement: Callable[..., Measurement] | None = None,
    **options: Any,
) -> Rows:
    """`measurement` replaces the usual way to take each row of a named model."""
    chosen = {name: options.pop(name) for name in Conditions.model_fields if name in options}
    conditions, request = validated(Conditions, chosen, "profile"), Request.parse(**options)
    outputs = Outputs(Path(out), FILES, inputs=[conditions.baseline]) if out else None
    if isinstance(dataset, str | PathLike):
        dataset = request.planner.dataset(request.catalog.dataset(fspath(dataset)))
        dataset.split(dataset.report_split)  # so that missing files stop this before any model is built
    if classes is not None and not 1 <= classes <= MAX_CLASSES:
        raise InputError(f"Give between 1 and {MAX_CLASSES:,} classes, not {classes}.")
    if dataset and classes not in (None, len(dataset.classes)):
        raise InputError(f"{dataset.name} has {len(dataset.classes)} classes. Leave out --classes {classes}.")
    classes, timed = len(dataset.classes) if dataset else classes, None if size_only else conditions
    if isinstance(model, str | PathLike | RunResult | list | tuple):
        models = _models(request, model if isinstance(model, list | tuple) else [model])
        rows = list(_rows(request, models, classes, dataset, timed, keep, measurement))
    else:
        request.settings.require_among(
            setting_names("model", [*FITTING, *Conditions.model_fields]), "profile"
        )
        recipe = request.catalog.recipe("default", FULL_WIDTH)
        rows = profile_given(model, classes, modality, request.settings, recipe, dataset, timed)
    if outputs:
        outputs.write(profile_files(rows, request.store))
    return Rows(rows)


def _models(request: Request, names: Sequence[ModelOrRun]) -> list[_Timed]:
    catalog, form = request.catalog, request.chosen_profile or FULL_WIDTH
    found: list[_Timed] = []
    facts: dict[str, Any]
    for name in dict.fromkeys(names or _catalog_models(catalog)):
        if not isinstance(name, RunResult) and is_model(catalog, fspath(name)):
            own = (definition := catalog.model(fspath(name))).own_recipe()
            model = untrained(replace(request, chosen_profile=form), fspath(name))
            recipe = catalog.recipe(own, form, str(definition.source)) if own else None
            facts = {"weights": "trained" if is_ready(catalog, fspath(name)) else "random", "profile": form}
        else:
            # Its settings are checked below, with those of the other models.
            model = resolve_model(request, name, accepted=request.settings.every_name()).first_seed()
            stored = model.run and model.run.store.record(model.run.key).identity["recipe"]
            recipe = (
                Recipe(**stored) if stored else None if model.run else catalog.recipe("default", FULL_WIDTH)
            )
            facts = {"weights": "trained", "run": model.key}
        if any(model.name == other.name for other, _, _ in found):
            raise InputError(
                f'Two of these models are named "{model.name}". Rename one, or profile them apart.'
            )
        found.append((model, recipe, facts))
    request.settings.require_among(
        parameter_names(*(model.spec for model, _, _ in found if not model.weights))
    )
    return found


def _rows(
    request: Request,
    models: Sequence[_Timed],
    asked: int | None,
    dataset: Dataset | None,
    conditions: Conditions | None,
    keep: bool,
    measurement: Callable[..., Measurement] | None,
) -> Iterator[Row]:
    """Measure each model. Without conditions, count only its size, for which no weights are built."""
    counts = [_class_count(model, asked) for model, _, _ in models]
    for place, ((model, recipe, facts), classes) in enumerate(zip(models, counts, strict=True), 1):
        if conditions is None:
            facts.update(size_without_weights(model.spec, classes) or (), weights="none")
            yield Row(model=model.name, classes=classes, **facts)
            continue
        hardware, started = Hardware.choose(conditions.device), time.perf_counter()
        say(f"Profiling {model.name} ({place}/{len(models)})")
        try:
            built = _built(model, classes, facts["weights"] == "random")
            subject = Subject(built, model.name, classes, model.spec.modality, recipe, facts)
            rows = profile_model(subject, conditions, dataset, measurement)
            del built, subject
        except InputError as error:
            if len(models) == 1:
                raise
            yield Row(model=model.name, status=f"failed: {error}", **facts)
            continue
        if keep:
            _keep(request, model, classes, conditions, hardware, rows, time.perf_counter() - started)
        yield from rows


def _built(model: Model, classes: int, random: bool) -> Any:
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        return _with_no_blank_layer(model.load(classes, pretrained=False)) if random else model.load(classes)


def _class_count(model: Model, asked: int | None) -> int:
    own = len(model.known_classes())
    if own and asked not in (None, own):
        raise InputError(
            f"{model.name} was trained for {own} classes, not {asked}. "
            "Leave out --classes, and give --dataset only if it has that many."
        )
    return own or asked or DEFAULT_CLASSES


def _catalog_models(catalog: Catalog) -> Iterator[str]:
    for name in sorted(catalog.model_files):
        if library := missing_library(catalog.model(name).adapter):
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
    model: Model,
    classes: int,
    conditions: Conditions,
    hardware: Hardware,
    rows: list[Row],
    seconds: float,
) -> None:
    identity = {
        "model": model.spec.model_dump(mode="json"),
        "classes": classes,
        "conditions": conditions.model_dump(mode="json"),
        "upstream": {"weights": model.key} if model.key else {},
        "attempt": uuid4().hex,
    }
    record = JobRecord(
        key=digest(identity),
        kind="profile",
        label=model.name,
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
    request.store.name(model.name, "profile", record.key)
