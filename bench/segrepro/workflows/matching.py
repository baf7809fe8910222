"""Which stored run a model's definition stands for. Its identity decides, and never a name or a stem."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from segrepro.adapters.support.weights import images_trained_on, read_metadata
from segrepro.catalog.definitions import (
    DatasetDefinition,
    ModelDefinition,
    Profile,
    Recipe,
    RunDefinition,
    validated,
)
from segrepro.catalog.identity import dataset_identity, model_identity, paths_of
from segrepro.catalog.models import ModelSpec, specify
from segrepro.catalog.runs import Run
from segrepro.catalog.settings import PRECISION, Settings, names
from segrepro.errors import InputError, MissingDataError
from segrepro.progress import say
from segrepro.store.results import JobRecord
from segrepro.store.run_result import RunResult
from segrepro.store.runs import loose_run, stored_runs
from segrepro.workflows.model_files import locate
from segrepro.workflows.request import Request

_EDITED, _SAME_CODE, _EXACT = range(3)


def run_to_train(
    request: Request, model: str | ModelDefinition, dataset: str, recipe: str | None = None
) -> Run:
    """What `train MODEL --dataset D` asks for."""
    definition = request.catalog.model(model) if isinstance(model, str) else model
    if recipe is None and definition.recipe is None:
        recipe = "default"  # asking to train a model with weights means fine-tuning it
    run = RunDefinition(model=definition.name, dataset=dataset, recipe=recipe)
    return request.resolver().resolve(definition.name, run, definition)


def matching_run(
    request: Request, model: str, dataset: DatasetDefinition | None, chosen: Settings
) -> RunResult:
    """The run of this definition that was trained on this data, with the `chosen` settings.

    One that `train` would reuse under this request comes first. One whose code has been edited since comes
    last, and only if it was trained from the very same file.
    """
    store, exact = request.store, _exact_keys(request, model, dataset)
    runs = [run for run in stored_runs(store) if run.weights and store.state(run.key) == "done"]
    if chosen.only(names("run", ["seed"])):
        runs = [seed for run in runs for seed in run.by_seed()]
    known = {key for run in runs for key in run.binding.weights}
    # A run that has lost its name is meant only if it is asked for exactly.
    runs += [loose_run(store, key, [key]) for key in exact - known if store.state(key) == "done"]
    # Of names for the same weights, prefer that of `train`, and the one with most seeds.
    runs.sort(key=lambda run: (not run.binding.paper, len(run.weights)))
    ranked = {run: _rank(request, model, run, exact) for run in {run.key: run for run in runs}.values()}
    ranks = {run: rank for run, rank in ranked.items() if rank is not None}
    fitting = [run for run in ranks if _has_settings(run, chosen) and _trained_on(request, run, dataset)]
    best = [run for run in fitting if ranks[run] == max(map(ranks.__getitem__, fitting))]
    name = request.catalog.model(model).name
    if len(best) > 1:
        raise InputError(f'Several runs of "{name}" fit. Name one of them:\n{_listed(best)}')
    if best:
        edited = " Its code has changed since it was trained." if ranks[best[0]] == _EDITED else ""
        say(f"Using the run {best[0].name} ({best[0].key}).{edited}")
        return best[0]
    adapter = request.catalog.model(model).adapter
    others = [run for run in ranked if run in ranks or _record(run).identity["model"]["adapter"] == adapter]
    fault = f'Model "{name}" has no weights of its own, and no run has this definition'
    fault += f" in the {request.chosen_profile} profile" if request.chosen_profile else ""
    fault += f", trained on {dataset.name} as it is now" if dataset else ""
    fault += ", that has these settings" if chosen else ""
    listed = (
        f", or name one of these runs:\n{_listed(others)}{_leaks(request, others, dataset)}"
        if others
        else "."
    )
    raise InputError(f"{fault}. Run `segrepro train {model}` first{listed}")


def _exact_keys(request: Request, model: str, dataset: DatasetDefinition | None) -> set[str]:
    keys = set()
    for settings in (request.settings, request.settings.without(PRECISION)) if dataset else ():
        assert dataset is not None
        # Evaluating needs no training images, and no recipe.
        with suppress(InputError):
            run = run_to_train(
                replace(request, settings=settings), model, str(dataset.source or dataset.root)
            )
            keys |= {job.key for job in [request.planner.train(run, run.options.seed)] if job}
    request.planner.jobs.clear()  # they were planned only for their keys
    return keys


def _record(run: RunResult) -> JobRecord:
    return run.store.record(run.key)


def _rank(request: Request, model: str, run: RunResult, exact: set[str]) -> int | None:
    """How closely a run fits the definition, or None if it is of another one or another profile."""
    if run.key in exact:
        return _EXACT
    record, definition = _record(run), request.catalog.model(model)
    if record.identity["model"]["adapter"] != definition.adapter:
        return None
    requested = record.requested or {}
    profiles = [requested["profile"]] if requested else get_args(Profile)
    settings = Settings.parse(requested.get("settings", {})) | request.settings
    for profile in filter(lambda each: request.chosen_profile in (None, each), profiles):
        spec = specify(request.catalog, definition, profile, settings)
        with suppress(InputError):  # a file that its settings named may be gone
            identity = model_identity(spec, request.planner.contents)
            code = request.planner.code(spec).identity(training=True)
            if identity == record.identity["model"] and code == record.identity.get("code", code):
                return _SAME_CODE
            if _less_code(identity) == _less_code(record.identity["model"]) and _same_code_files(spec, run):
                return _EDITED
    return None


def _less_code(identity: dict[str, Any]) -> dict[str, Any]:
    parts = {key: _less_code(part) for key, part in identity["parts"].items()}
    return identity | {"version": 0, "parameters": identity["parameters"] | {"code_path": ""}, "parts": parts}


def _same_code_files(spec: ModelSpec, run: RunResult) -> bool:
    stored = read_metadata(run.weights[0]) if run.weights[0].exists() else None
    then = paths_of(ModelSpec.model_validate(stored["model"])) if stored else {}
    return all(
        label in then and locate(run, label, then[label]).resolve() == Path(path)
        for label, path in paths_of(spec).items()
        if label.endswith("code_path")
    )


def _has_settings(run: RunResult, chosen: Settings) -> bool:
    """Whether the settings of training would leave the run's own as they are."""
    given = Settings.parse((_record(run).requested or {}).get("settings", {}))
    options = dict(given.run_options()) | {"seed": _record(run).identity["seed"]}
    recipes = [Recipe(**stage.record.identity["recipe"]) for stage in run.stages[0]]
    return chosen.over("run", options) == options and all(
        validated(Recipe, chosen.over_recipe(dict(recipe)), "--set") == recipe for recipe in recipes
    )


def _trained_on(request: Request, run: RunResult, dataset: DatasetDefinition | None) -> bool:
    if dataset is None:
        return True
    identity, now = _record(run).identity, dataset_identity(dataset)
    try:
        split = request.planner.dataset(dataset).split("train", identity["model"]["modality"])
    except MissingDataError:
        return now.items() <= identity["data"].items() and f" on {dataset.name}/" in _record(run).label
    return identity["data"]["fingerprint"] == split.fingerprint


def _leaks(request: Request, runs: list[RunResult], dataset: DatasetDefinition | None) -> str:
    """Names the runs that could not be scored on the dataset anyway."""
    scored: set[str] = set()
    with suppress(InputError):
        if dataset and not (files := request.planner.dataset(dataset)).published:
            scored = set(files.split(files.report_split).image_digests)
    shared = {run.name: scored & images_trained_on(run.weights[0]) for run in runs if run.weights[0].exists()}
    return "".join(
        f"\n{name} was trained on {len(images):,} of the images that would be scored, so it would be refused."
        for name, images in shared.items()
        if images
    )


def _listed(runs: list[RunResult]) -> str:
    lines = []
    for run in runs:
        record = _record(run)
        requested = record.requested or {}
        given = [f"{key}={value}" for key, value in requested.get("settings", {}).items()]
        facts = [record.label, requested.get("profile"), *given, f"finished {record.finished[:16]}"]
        lines.append(f"  {run.name} ({run.key}): {', '.join(filter(None, facts))}")
    return "\n".join(lines)
