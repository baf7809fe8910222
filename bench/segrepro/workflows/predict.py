"""Work on a model that is no job, and so leaves nothing in the store."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from segrepro.adapters.support.verify import Check, verify
from segrepro.catalog import settings as sorting
from segrepro.catalog.definitions import EvaluationOptions, validated
from segrepro.errors import InputError
from segrepro.evaluation.predict import predict_images
from segrepro.evaluation.predictor import check_class_names
from segrepro.hardware import Hardware
from segrepro.planning.bindings import Request
from segrepro.readers.dataset import open_dataset
from segrepro.scoring.folders import class_list
from segrepro.workflows.models import Reference, is_model, is_ready, refer, specified

_CLASSES_TO_VERIFY = "21"
_FOR_TRUTH_ONLY = ("boundary", "average", "oracle", "max_images")


def predict(
    request: Request,
    name: str,
    images: Sequence[Path],
    classes: str | None,
    device: str,
    out: Path,
    dataset: str | None = None,
) -> list[tuple[Path, Path]]:
    """Each image's mask and overlay. `classes` is a count or the path of a class list."""
    if dataset and classes:
        raise InputError("--dataset gives the classes. Leave out --classes.")
    like = open_dataset(request.catalog.dataset(dataset), request.data) if dataset else None
    reference = refer(request, name, like.name if like else "")
    check_settings(request, reference, ["evaluation", "run"])
    if reference.spec.modality != "rgb":
        raise InputError(f"{name} needs depth, which photos lack. Use `segrepro evaluate` on a dataset.")
    options = evaluation_options(request.settings)
    for option in options.model_dump(exclude_defaults=True).keys() & _FOR_TRUTH_ONLY:
        raise InputError(f"--set {option} concerns scoring, which `predict` does not do. Leave it out.")
    precision = validated(sorting.RunOptions, sorting.for_scope(request.settings, "run"), "--set").precision
    hardware = Hardware.choose(device, precision)
    if like:
        model = reference.load(len(like.classes))
        check_class_names(model, like.classes)
        return predict_images(model, images, like.classes, options, hardware, out, like)
    if not (classes or reference.known_classes()):
        raise InputError(f"{name} has no class list here. Give one, or their number, with --classes.")
    model, count = _load(reference, classes)
    return predict_images(model, images, count, options, hardware, out)


def verify_model(request: Request, name: str, classes: str | None, device: str) -> Iterator[Check]:
    """A model with weights of its own is tested with them, and any other without a download."""
    untrained = is_model(request.catalog, name) and not is_ready(request.catalog, name)
    reference = specified(request, name) if untrained else refer(request, name)
    check_settings(request, reference, [])
    hardware = Hardware.choose(device, "float32")
    torch.manual_seed(0)
    classes = classes or (None if reference.known_classes() else _CLASSES_TO_VERIFY)
    model, count = _load(reference, classes, pretrained=not untrained)
    return verify(model, reference.spec, count, hardware)


def evaluation_options(settings: Mapping[str, Any]) -> EvaluationOptions:
    return validated(EvaluationOptions, sorting.for_scope(settings, "evaluation"), "--set")


def check_settings(request: Request, reference: Reference, scopes: Sequence[str]) -> None:
    """A trained model's parameters are settled, so a setting of one is refused."""
    sorting.check_known(request.settings, [] if reference.weights else [reference.spec], "--set", scopes)


def _load(reference: Reference, classes: str | None, pretrained: bool = True) -> tuple[Any, int]:
    names = class_list(classes).names if classes else reference.known_classes()
    model = reference.load(len(names), pretrained=pretrained)
    if classes and not classes.strip().isdigit():
        check_class_names(model, names)
    return model, len(names)
