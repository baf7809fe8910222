"""`train`: one run outside any paper, through the same jobs and store."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any

from segrepro.catalog.definitions import ModelDefinition, Recipe
from segrepro.catalog.runs import Run, require_effect
from segrepro.catalog.settings import NO_SETTINGS, PRECISION, TRAINING, Settings
from segrepro.errors import InputError
from segrepro.execution.execute import finish
from segrepro.planning.planner import with_upstream
from segrepro.progress import duration, say
from segrepro.store.run_result import RunResult
from segrepro.store.runs import alias, forget, give_name, loose_run, stored_runs
from segrepro.workflows.matching import run_to_train
from segrepro.workflows.own_data import Classes, Consumer, as_dataset, require_samples
from segrepro.workflows.own_network import as_definition, with_named_hooks
from segrepro.workflows.request import Location, Request, seed_count
from segrepro.workflows.torch_data import refuse_random

if TYPE_CHECKING:
    from torch import nn
    from torch.utils.data import Dataset


def train(
    model: nn.Module | Location,
    dataset: Dataset | Iterable[Any] | Location,
    *,
    classes: Classes = None,
    void: int | None = None,
    recipe: str | None = None,
    name: str | None = None,
    seeds: int = 1,
    fresh: bool = False,
    **options: Any,
) -> RunResult:
    """Train a model under each of `seeds` seeds, or go on from its checkpoint, and return the run.

    `model` is a catalog name, a TOML file or an `nn.Module`, of which a copy is trained: `segrepro.load`
    returns that. `dataset` is a catalog name, a TOML file, a folder, or a torch Dataset or DataLoader of
    (image, mask) with its `classes` and `void` label. The run is called MODEL-DATASET unless `name` is given.

    `options` are the command's, such as `profile="quick"` or `store=`, and those of `--set`, such as
    `lr=1e-3`. Here `loss` and `augment` also take functions.
    """
    request = Request.parse(fresh=fresh, **with_named_hooks(options))
    if not isinstance(dataset, str | PathLike):
        request, dataset = _with_own_data(request, model, dataset, classes, void)
    elif (classes, void) != (None, None):
        raise InputError(f"{dataset} has its own class list. `classes` and `void` are for a torch Dataset.")
    request = request.on(dataset)
    definition = _definition(request, model, dataset)
    run = run_to_train(request, definition, fspath(dataset), recipe)
    require_effect(request.settings, [run], TRAINING | PRECISION)
    first = run.options.seed
    planned = (request.planner.train(run, seed) for seed in range(first, first + seed_count(seeds)))
    keys = [job.key for job in planned if job]
    if not keys:
        raise InputError(f'Model "{run.model.name}" has no recipe. Give one, as in --recipe default.')
    if request.profile == "demo":
        say("The demo profile trains narrow networks, briefly. For real results, use --profile quick.")
    unchanged = run_to_train(replace(request, settings=NO_SETTINGS), definition, fspath(dataset), recipe)
    with finish(with_upstream(request.planner.jobs, keys), request.store, request.resources, fresh) as reused:
        trained = loose_run(request.store, name or f"{run.model.name}-{run.dataset.name}", keys)
        return replace(_named(trained, unchanged, request, fresh), reused=reused)


def _with_own_data(
    request: Request, model: object, dataset: Any, classes: Classes, void: int | None
) -> tuple[Request, Location]:
    require_samples(dataset)
    refuse_random(dataset)
    consumer = Consumer.of(model, request.settings)
    request.store.create()
    folder, settings = as_dataset(dataset, request.store.cache("objects"), "train", classes, void, consumer)
    return replace(request, settings=request.settings | settings), folder


def _definition(request: Request, model: object, dataset: Location) -> ModelDefinition:
    if isinstance(model, str | PathLike):
        return request.catalog.model(fspath(model))
    classes = request.planner.dataset(request.dataset(dataset)).classes
    request.store.create()
    return as_definition(model, len(classes), request.store.cache("objects"))


def describe_training(run: RunResult) -> str:
    lines = []
    for seed in run.by_seed():
        lines.append(f"Run {seed.name} ({seed.key})" + (", reused" if run.reused else ""))
        for stage in (stage for stage in seed.stages[0] if stage.record.key == seed.key):
            training = stage.training
            lines.append(
                f"  {training.steps} steps in {duration(training.train_seconds)} on {stage.record.device}"
            )
            score = next(point.score for point in training.curve if point.step == training.selected_step)
            if score is not None:
                lines.append(f"  Score on held-out training images: {score:.2f}")
        lines.append(f"  Weights: {seed.weights[0]}")
    return "\n".join(lines)


def _named(new: RunResult, unchanged: Run, request: Request, fresh: bool) -> RunResult:
    """Give a run its name. A trial never takes a whole run's, and a run that loses its name keeps an alias,
    unless it was itself a trial of the same model and data, which the new one supersedes."""
    store = request.store
    runs = {run.name: run for run in stored_runs(store) if not run.binding.paper}
    seeds = {seed.name: seed for run in runs.values() for seed in run.by_seed()}
    holder = (seeds | runs).get(new.name) if new.name in store.names("train") else None
    if holder and holder.key != new.key and store.state(holder.key) == "done":
        is_trial = _is_shorter(new, unchanged, request)
        # Another profile's recipe, or an earlier one, may be shorter and yet whole.
        cut = _cut_by(holder) if _is_shorter(holder, unchanged, request) else set()
        if is_trial and not cut:
            say(f"{new.name} stays the whole run. This shorter one is {alias(new.name, new.key)}.")
            new = replace(new, name=alias(new.name, new.key))
        else:
            forget(holder)
            if not (("max_steps" in cut if is_trial else cut) and _subject(holder) == _subject(new)):
                _keep_beside(holder)
            if returning := runs.get(alias(new.name, new.key)):
                forget(returning)
                give_name(replace(returning, name=new.name))
    elif holder and fresh:
        forget(holder, ["evaluate"])
    for seed in new.by_seed()[1:]:
        if (other := runs.get(seed.name)) and other.key != seed.key and seed.name in store.names("train"):
            forget(other)
            _keep_beside(other)
    give_name(new)
    return new


def _keep_beside(run: RunResult) -> None:
    say(f"The earlier {run.name} is kept as {alias(run.name, run.key)}.")
    give_name(replace(run, name=alias(run.name, run.key)))


def _cut_by(run: RunResult) -> set[str]:
    """The settings of its length that it was trained with."""
    record = run.stages[0][-1].record
    given = {entry.path[0] for entry in Settings.parse((record.requested or {}).get("settings", {})).entries}
    capped = {"max_steps"} & record.identity["recipe"].keys()
    return capped | (given & {"steps", "epochs", "schedule_factor"})


def _subject(run: RunResult) -> object:
    identity = run.store.record(run.key).identity
    return identity["model"], identity.get("code"), identity["data"]


def _is_shorter(run: RunResult, unchanged: Run, request: Request) -> bool:
    """Whether its last stage was cut short of what the definition's recipe asks."""
    whole = [stage.recipe for stage in unchanged.stages() if stage.recipe]
    if not whole or not run.stages[0]:
        return False
    recipe = Recipe(**run.stages[0][-1].record.identity["recipe"])
    return recipe.is_shorter_than(whole[-1], len(request.planner.split(unchanged, "train")))
