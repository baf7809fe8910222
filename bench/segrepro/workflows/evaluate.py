"""`evaluate`: score a model, or every seed of a run. torch is imported on the first call."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from segrepro.catalog.identity import paths_of
from segrepro.catalog.runs import Run
from segrepro.catalog.settings import EVALUATION, PRECISION
from segrepro.errors import InputError
from segrepro.execution.damage import set_aside_damaged_results
from segrepro.execution.execute import finish
from segrepro.planning.planner import with_upstream
from segrepro.progress import say
from segrepro.readers.dataset import Dataset, open_dataset
from segrepro.reporting.scores.details import guard_details, stored_scores, write_details
from segrepro.scoring.result import Result, result
from segrepro.store.results import Evaluation
from segrepro.store.run_result import RunResult
from segrepro.store.runs import alias, forget, give_name, loose_run, stored_runs
from segrepro.workflows.request import Location, Request

if TYPE_CHECKING:
    from torch import nn
    from torch.utils.data import Dataset as TorchDataset

    from segrepro.catalog.definitions import SplitName
    from segrepro.protocols import MaskSource, Modality, Segmenter
    from segrepro.workflows.models import Model
    from segrepro.workflows.own_data import Consumer


def evaluate(
    model: Segmenter | MaskSource | nn.Module | RunResult | Location,
    dataset: Dataset | Location | TorchDataset | Iterable[Any],
    *,
    classes: int | Sequence[str] | None = None,
    void: int | None = None,
    split: SplitName | None = None,
    scorers: str | Iterable[str] = (),
    modality: Modality = "rgb",
    out: Location | None = None,
    name: str | None = None,
    keep: bool | None = None,
    fresh: bool = False,
    **options: Any,
) -> Result:
    """Score a model on a dataset's split, by default the one that it reports.

    `model` is a run, a name or path as `segrepro evaluate` takes it, an adapter, or any `nn.Module` from
    images to logits. Such a module gets (N, 3, H, W) float32 RGB at each image's own size, scaled to 0..1
    and then normalised by `mean` and `std`, which default to ImageNet's. It is left as it was.

    `dataset` is a catalog name, a TOML file, a folder, an open Dataset, or a torch Dataset or DataLoader of
    (image, mask) with its `classes` and `void` label. Unless `mean` or `std` is given, a module gets such a
    dataset's float images as they are.

    `options` are the command's, and those of `--set`, such as `test_flip=True`. `out` receives the details.
    With `keep`, the evaluation is a job in the store, as the command's is. That is the default for a run
    from `train`, or given a `name`.
    """
    wanted = list(dict.fromkeys(["plain", *([scorers] if isinstance(scorers, str) else scorers)]))
    folder, named = Path(out) if out else None, isinstance(model, str | PathLike | RunResult)
    if isinstance(model, RunResult):
        options["store"] = model.store.root
    request = Request.parse(fresh=fresh, **options)
    keep = bool(name or isinstance(model, RunResult)) if keep is None else keep
    if keep and not named:
        raise InputError(
            "The store keeps scores of runs and definitions only. Give `out` in place of `name`."
        )
    if isinstance(dataset, Dataset | str | PathLike):
        if (classes, void) != (None, None):
            raise InputError(
                "This dataset has its own class list. `classes` and `void` are for a torch Dataset."
            )
        return _evaluate(request, model, dataset, split, wanted, modality, folder, name, keep)

    from segrepro.workflows.own_data import as_dataset, require_samples

    require_samples(dataset)
    request = replace(request, own_data=True)
    model, consumer = _consumer(request, model)
    if keep:
        request.store.create()
    with nullcontext(request.store.cache("objects")) if keep else TemporaryDirectory() as home:
        copy, settings = as_dataset(dataset, Path(home), split or "val", classes, void, consumer)
        request = replace(request, settings=request.settings | settings)
        return _evaluate(request, model, copy, split, wanted, modality, folder, name, keep)


def _consumer(request: Request, model: Any) -> tuple[Any, Consumer]:
    """The model, as its run if it has one, and how it takes a torch dataset's samples."""
    from segrepro.workflows.models import resolve_model
    from segrepro.workflows.own_data import Consumer, scaling_in

    if isinstance(model, str | PathLike | RunResult):
        found = resolve_model(request, model)
        return found.run or model, Consumer(found.known_classes(), False, scaling_in(found.spec.parameters))
    return model, Consumer.of(model, request.settings)


def _evaluate(
    request: Request,
    model: Any,
    dataset: Dataset | Location,
    split: SplitName | None,
    wanted: Sequence[str],
    modality: Modality,
    folder: Path | None,
    name: str | None,
    keep: bool,
) -> Result:
    from segrepro.workflows.models import resolve_model

    if isinstance(dataset, Dataset):
        files = dataset
    elif keep or (request.chosen_profile == "demo" and not request.data):
        request = request.on(dataset)
        files = request.planner.dataset(request.dataset(dataset))
    else:
        request = request.on(dataset)
        files = open_dataset(
            request.catalog.dataset(str(dataset)), request.data, allow_partial=request.allow_partial
        )
    guard_details(folder, dataset=files)
    if keep:
        set_aside_damaged_results(request.store)
    if not isinstance(model, str | PathLike | RunResult):
        scores = result(_of_an_object(request, model, files, split, modality, wanted, folder))
    elif keep:
        found = _guarded(resolve_model(request, model, files.definition), folder)
        run = _as_jobs(request, found, files, split, wanted, name)
        scores = stored_scores(run)
        for seed, own in zip(scores.seeds, () if folder else run.folders, strict=False):
            write_details(seed, own)
        say(f"Evaluation {run.name} ({run.records[0].key}); details are in {folder or run.folders[0]}.")
    else:
        seeds = _guarded(resolve_model(request, model, files.definition), folder).by_seed()
        loaded = ((seed.load(len(files.classes)), seed.spec.modality) for seed in seeds)
        scores = result(*(_score(request, each, files, split, own, wanted, folder) for each, own in loaded))
    if folder:
        write_details(scores, folder)
    return scores


def _guarded(model: Model, out: Path | None) -> Model:
    """An earlier output, such as classes.csv, may now be one of the model's files."""
    guard_details(out, [path for path in map(Path, paths_of(model.spec).values()) if path.is_file()])
    return model


def _of_an_object(
    request: Request,
    model: Any,
    files: Dataset,
    split: str | None,
    modality: Modality,
    scorers: Sequence[str],
    folder: Path | None,
) -> Evaluation:
    from segrepro.adapters.support.user_module import as_adapter

    adapter = as_adapter(model, len(files.classes), request.settings, EVALUATION | PRECISION)
    return _score(request, adapter, files, split, modality, scorers, folder)


def _score(
    request: Request,
    adapter: Any,
    files: Dataset,
    split: str | None,
    modality: Modality,
    scorers: Sequence[str],
    folder: Path | None,
) -> Evaluation:
    from segrepro.adapters.support.user_module import borrowed
    from segrepro.evaluation.evaluator import evaluate_split
    from segrepro.evaluation.leakage import refuse_training_images

    images, options = (
        files.split(split or files.report_split, modality),
        request.settings.evaluation_options(),
    )
    refuse_training_images(adapter, images)
    with borrowed(adapter):
        return evaluate_split(adapter, images, options, request.hardware(), scorers=scorers, folder=folder)


def _as_jobs(
    request: Request,
    model: Model,
    files: Dataset,
    split: SplitName | None,
    scorers: Sequence[str],
    name: str | None,
) -> RunResult:
    model.require_classes(len(files.classes), files.name)
    run = Run(
        name=model.name,
        model=model.spec
        if model.run
        else model.spec.model_copy(update={"weights": model.weights or model.spec.weights}),
        proposes=False,
        dataset=files.definition,
        split=split,
        recipe=None,
        evaluation=request.settings.evaluation_options(),
        options=request.settings.run_options(),
    )
    keys = [request.planner.evaluate(run, seed.key, scorers).key for seed in model.by_seed()]
    planned = with_upstream(request.planner.jobs, keys)
    with finish(planned, request.store, request.resources, request.fresh) as reused:
        default = model.name if model.run else f"{model.name}-{files.name}"
        return replace(
            _named(loose_run(request.store, name or default, scores=keys), bool(name)), reused=reused
        )


def _named(new: RunResult, chosen: bool) -> RunResult:
    """Give a score its name, or an alias if the name belongs to a paper's run, to other weights, or to a
    score that outranks it. A whole score that loses its name keeps an alias."""
    runs = stored_runs(new.store)
    seeds = [seed for run in runs for seed in run.by_seed()]
    holder = next((run for run in [*runs, *seeds] if run.name == new.name), None)
    if holder and set(new.binding.evaluations) <= set(holder.keys):
        return new
    if holder:
        owned = bool(holder.binding.paper) or (
            holder.key != new.key and holder.name in new.store.names("train")
        )
        # One seed's score is part of its run's mean, so no other kind of score may stand in for it.
        owned = owned or (holder not in runs and (bool(holder.evaluations) or not all(_rank(new))))
        if owned or (holder.evaluations and _rank(new, chosen) < _rank(holder, chosen)):
            new = replace(new, name=alias(new.name, new.binding.evaluations[0]))
        elif holder in runs:
            forget(holder, ["evaluate"])
            if holder.evaluations and _rank(holder)[0] and _conditions(holder) != _conditions(new):
                give_name(replace(holder, name=alias(holder.name, holder.records[0].key)), ["evaluate"])
    give_name(new, ["evaluate"])
    return new


def _rank(run: RunResult, any_options: bool = False) -> tuple[bool, bool]:
    """Whether it scored the whole of a held-out split, and whether without test-time options."""
    protocol = run.evaluations[0].protocol
    return not protocol.partial and protocol.split != "train", any_options or not protocol.options


def _conditions(run: RunResult) -> object:
    """What was scored, and how."""
    protocol = run.evaluations[0].protocol.model_dump(include={"dataset", "split", "options"})
    return run.records[0].result.get("weights"), protocol
