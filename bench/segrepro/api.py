"""`segrepro.evaluate` and `segrepro.profile`. Each imports torch when it is first called."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from segrepro.errors import InputError, unknown_name

if TYPE_CHECKING:
    from torch import nn

    from segrepro.catalog.definitions import Precision, Profile, SplitName
    from segrepro.planning.bindings import Request
    from segrepro.profiling.rows import Row
    from segrepro.protocols import MaskSource, Modality, Segmenter
    from segrepro.readers.dataset import Dataset
    from segrepro.scoring.result import Result

Location = str | PathLike[str]

_FOR_MODULES = ("mean", "std", "input_size", "size_multiple", "min_side", "output", "probabilities")


def evaluate(
    model: Segmenter | MaskSource | nn.Module | Location,
    dataset: Dataset | Location,
    *,
    split: SplitName | None = None,
    data: Location | None = None,
    device: str = "auto",
    precision: Precision = "auto",
    allow_partial: bool = False,
    scorers: Iterable[str] = (),
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    modality: Modality = "rgb",
    out: Location | None = None,
    store: Location = "runs",
    catalogs: Iterable[Location] = (),
    profile: Profile | None = None,
    **options: Any,
) -> Result:
    """Score a model on a dataset's split, by default the one that it reports.

    `model` is an adapter, a name or path as `segrepro evaluate` takes it, or any `nn.Module` from images to
    logits. Such a module gets (N, 3, H, W) float32 RGB at each image's own size, scaled to 0..1 and then
    normalised by `mean` and `std`, which default to ImageNet's. It is left on its device, in its memory
    format and in its mode.

    `dataset` is a catalog name, a TOML file, a folder or an open Dataset. `options` are those of `--set`,
    such as `test_flip=True`; for a module also input_size, size_multiple, min_side, output and
    probabilities. `out` receives the details, and `segrepro compare` takes that folder.
    """
    from segrepro.adapters.support.user_module import borrowed
    from segrepro.evaluation.evaluator import evaluate_split
    from segrepro.hardware import Hardware
    from segrepro.planning.bindings import Request
    from segrepro.readers.dataset import Dataset, open_dataset
    from segrepro.reporting.scores.details import guard_details, write_details
    from segrepro.scoring.result import result
    from segrepro.workflows.predict import evaluation_options

    if not isinstance(dataset, Dataset | str | PathLike):
        raise InputError(
            f"The dataset is a {type(dataset).__name__}. Give the model first, and then a catalog name, "
            "a TOML file or a folder. `segrepro.score` takes masks in memory."
        )
    settings = options | {
        name: [given] if isinstance(given, int | float) else list(given)
        for name, given in (("mean", mean), ("std", std))
        if given is not None
    }
    folders = [Path(folder) for folder in ([catalogs] if isinstance(catalogs, str | PathLike) else catalogs)]
    request = Request(Path(store), folders, profile, Path(data) if data else None, settings)
    hardware, chosen = Hardware.choose(device, precision), evaluation_options(settings)
    if not isinstance(dataset, Dataset):
        definition = request.catalog.dataset(fspath(dataset))
        dataset = open_dataset(definition, request.data, allow_partial=allow_partial)
    guard_details(out, dataset=dataset)
    adapter, own_modality = _adapter(model, dataset, request)
    images = dataset.split(split or dataset.report_split, own_modality or modality)
    wanted = ["plain", *([scorers] if isinstance(scorers, str) else scorers)]
    folder = Path(out) if out else None
    with borrowed(adapter):
        evaluation = evaluate_split(
            adapter, images, chosen, hardware, scorers=dict.fromkeys(wanted), folder=folder
        )
    if folder:
        write_details(evaluation, folder)
    return result(evaluation)


def profile(
    model: Segmenter | nn.Module | Location,
    *,
    classes: int | None = None,
    dataset: Dataset | Location | None = None,
    data: Location | None = None,
    modality: Modality = "rgb",
    size_only: bool = False,
    out: Location | None = None,
    store: Location = "runs",
    catalogs: Iterable[Location] = (),
    profile: Profile | None = None,
    **options: Any,
) -> list[Row]:
    """Measure size, FLOPs, latency, throughput and peak memory: a row for each combination of conditions.

    `model` is an adapter, a name or path as `segrepro profile` takes it, or any `nn.Module` from images to
    logits, which is left as it was. `classes` defaults to the model's own, or else 21.

    `options` are batch_size, size, precision and mode, each one value or a list; measure, seconds, patience,
    device, workers and trace (a folder); and those of `--set`, or for a module those that
    `evaluate` takes. `out` receives the command's files. Nothing is written to the store.
    """
    from segrepro.catalog.definitions import validated
    from segrepro.planning.bindings import Request
    from segrepro.profiling.conditions import Conditions
    from segrepro.reporting.profile.tables import spare_baseline, write_profile
    from segrepro.workflows import profile as profiles

    chosen = {name: options.pop(name) for name in Conditions.model_fields if name in options}
    conditions = validated(Conditions, chosen, "segrepro.profile")
    if out:
        spare_baseline(conditions.baseline, Path(out))
    folders = [Path(folder) for folder in ([catalogs] if isinstance(catalogs, str | PathLike) else catalogs)]
    request = Request(Path(store), folders, profile, Path(data) if data else None, options)
    files = profiles.open_named(request, fspath(dataset)) if isinstance(dataset, str | PathLike) else dataset
    if not isinstance(model, str | PathLike):
        from segrepro.profiling.given import profile_given

        for name in options.keys() - set(_FOR_MODULES):
            raise unknown_name("option", name, [*Conditions.model_fields, *_FOR_MODULES], "segrepro.profile")
        recipe = request.catalog.recipe("default", profiles.FULL_WIDTH)
        classes = profiles.classes_asked(classes, files)
        timed = None if size_only else conditions
        rows = profile_given(model, classes, modality, options, recipe, files, timed)
    elif size_only:
        rows = profiles.sizes(request, [fspath(model)], classes, files)
    else:
        rows = profiles.profile(request, [fspath(model)], classes, files, conditions, keep=False)
    if out:
        write_profile(rows, request.store, Path(out))
    return rows


def _adapter(model: Any, dataset: Dataset, request: Request) -> tuple[Any, Modality | None]:
    from segrepro.adapters.module import Module
    from segrepro.adapters.support.user_module import is_plain_module
    from segrepro.catalog.settings import check_known
    from segrepro.workflows.models import refer
    from segrepro.workflows.predict import check_settings

    classes = len(dataset.classes)
    if isinstance(model, str | PathLike):
        reference = refer(request, fspath(model), dataset.name)
        check_settings(request, reference, ["evaluation"])
        return reference.load(classes), reference.spec.modality
    fitting = {name: value for name, value in request.settings.items() if name in _FOR_MODULES}
    check_known(request.settings.keys() - fitting.keys(), [], "segrepro.evaluate", ["evaluation"])
    if is_plain_module(model):
        adapter = Module(classes, False, factory=lambda: model, **fitting)
        vars(adapter)["class_names"] = getattr(model, "class_names", None)
        return adapter, None
    if fitting:
        raise InputError(
            f"{type(model).__name__} is an adapter, which prepares its own input. "
            f"Leave out {', '.join(fitting)}."
        )
    return model, None
