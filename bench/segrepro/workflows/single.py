"""`train` and `evaluate`: one run outside any paper, through the same jobs and store."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from segrepro.catalog import settings as sorting
from segrepro.catalog.definitions import EvaluationOptions, RunDefinition, SplitName, validated
from segrepro.catalog.runs import Resolver, Run
from segrepro.errors import InputError, MissingDataError
from segrepro.execution.damage import set_aside_damaged_results
from segrepro.execution.execute import execute, prepared
from segrepro.execution.run_job import Resources
from segrepro.planning.bindings import Request
from segrepro.planning.jobs import Job
from segrepro.planning.planner import Planner, with_upstream
from segrepro.progress import duration, say
from segrepro.store.store import WEIGHTS, Store
from segrepro.workflows.models import Reference, is_model, refer, refer_to_run

_AT_EVALUATION = ("evaluation", "run")


@dataclass(frozen=True)
class Finished:
    name: str
    key: str


def train(
    request: Request, model: str, dataset: str, resources: Resources, recipe: str | None, name: str | None
) -> list[Finished]:
    """Train under each seed. The runs are named MODEL-DATASET unless `name` is given."""
    run = _run(request, model, dataset, recipe)
    sorting.check_known(request.settings, [stage.model for stage in run.stages()], "--set")
    planner = request.planner()
    name = name or _default_name(run.model.name, run)
    jobs = {}
    for extra in range(request.seeds):
        seed = run.options.seed + extra
        if (job := planner.train(run, seed)) is None:
            raise InputError(f'Model "{run.model.name}" has no recipe. Give one, as in --recipe default.')
        jobs[f"{name}-seed{seed}" if extra else name] = job
    return _finish(request, planner, jobs, resources)


def evaluate(
    request: Request,
    model: str,
    dataset: str,
    resources: Resources,
    split: SplitName | None,
    scorers: tuple[str, ...],
    name: str | None,
) -> Finished:
    set_aside_damaged_results(request.store)
    planner = request.planner()
    reference = _trained_on(request, planner, model, dataset) or refer(request, model)
    if reference.weights and not is_model(request.catalog, model):
        sorting.check_known(request.settings, [], "--set", _AT_EVALUATION)
    elif not reference.weights:
        sorting.check_known(request.settings, [reference.spec], "--set", _AT_EVALUATION)
    outside = reference.weights and not reference.key
    run = Run(
        name=reference.name,
        model=reference.spec.model_copy(update={"weights": reference.weights}) if outside else reference.spec,
        proposes=False,
        dataset=Resolver(request.catalog, None, request.profile).dataset(dataset),
        split=split,
        recipe=None,
        evaluation=validated(EvaluationOptions, sorting.for_scope(request.settings, "evaluation"), "--set"),
        options=validated(sorting.RunOptions, sorting.for_scope(request.settings, "run"), "--set"),
    )
    classes = planner.dataset(run.dataset).classes
    if reference.classes and len(reference.classes) != len(classes):
        raise InputError(
            f"{reference.name} predicts {len(reference.classes)} classes, and {run.dataset.name} has "
            f"{len(classes)}. Evaluate it on data with its own classes, under the same --profile and --data."
        )
    if reference.key and is_model(request.catalog, model):
        say(f"Evaluating the run {reference.name} ({reference.key}).")
    job = planner.evaluate(run, reference.key, scorers)
    name = name or (reference.name if reference.key else _default_name(reference.name, run))
    return _finish(request, planner, {name: job}, resources)[0]


def _run(request: Request, model: str, dataset: str, recipe: str | None = None) -> Run:
    definition = request.catalog.model(model)
    if recipe is None and definition.recipe is None:
        recipe = "default"  # asking to train a model with weights means fine-tuning it
    resolver = Resolver(request.catalog, None, request.profile, request.settings)
    return resolver.resolve(definition.name, RunDefinition(model=model, dataset=dataset, recipe=recipe))


def _default_name(model: str, run: Run) -> str:
    return f"{model}-{run.dataset.name}"


def _trained_on(request: Request, planner: Planner, model: str, dataset: str) -> Reference | None:
    """What `train MODEL --dataset D` left: the run with this profile and settings, or else the latest."""
    if not is_model(request.catalog, model):
        return None
    definition = request.catalog.model(model)
    if definition.weights or definition.parameters.get("path"):
        return None
    at_evaluation = {key for scope in _AT_EVALUATION for key in sorting.for_scope(request.settings, scope)}
    training: dict[str, Any] = {
        key: value
        for key, value in request.settings.items()
        if key.rpartition(".")[2] not in at_evaluation - {"seed"}
    }
    run = _run(request, model, dataset)
    sorting.check_known(request.settings, [stage.model for stage in run.stages()], "--set")
    name = _default_name(definition.name, run)
    latest = request.store.names("train").get(name)
    has_latest = latest is not None and request.store.state(latest) == "done"
    job = None
    if training or request.chosen_profile or not has_latest:
        with suppress(MissingDataError):  # evaluating needs no training images
            job = planner.train(run, run.options.seed)
    if job and request.store.state(job.key) == "done":
        return replace(refer_to_run(request, job.key), name=name)
    if has_latest and not training:
        return refer_to_run(request, name)
    if job and training:
        raise InputError(
            f"No run of {definition.name} on {run.dataset.name} has these settings. "
            f"Train it with them first, or leave out --set {next(iter(training))}."
        )
    return None


def _finish(
    request: Request, planner: Planner, named: dict[str, Job], resources: Resources
) -> list[Finished]:
    store = request.store
    jobs = with_upstream(planner.jobs, [job.key for job in named.values()])
    if request.profile == "demo" and any(job.recipe for job in jobs.values()):
        say("The demo profile trains narrow networks, briefly. For real results, use --profile quick.")
    with prepared(jobs, store, resources):
        for failure in execute(jobs, store, resources).values():
            raise failure
        for name, job in named.items():
            store.name(name, job.kind, job.key)
    return [Finished(name, job.key) for name, job in named.items()]


def training_summary(store: Store, run: Finished) -> dict[str, Any]:
    record = store.record(run.key)
    weights = str(store.folder(run.key) / WEIGHTS)
    return {"run": run.name, "key": run.key, "weights": weights, "device": record.device, **record.result}


def describe_training(summary: dict[str, Any]) -> str:
    lines = [f"Run {summary['run']} ({summary['key']})"]
    if curve := summary.get("curve"):
        lines.append(
            f"  {summary['steps']} steps in {duration(summary['train_seconds'])} on {summary['device']}"
        )
        score = next(point["score"] for point in curve if point["step"] == summary["selected_step"])
        if score is not None:
            lines.append(f"  Score on held-out training images: {score:.2f}")
    return "\n".join([*lines, f"  Weights: {summary['weights']}"])
