"""`predict` and `models verify`: uses of a model that write nothing to the store."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from segrepro.adapters.support.verify import Check, verify
from segrepro.adapters.support.weights import read_metadata
from segrepro.catalog.models import parameter_names
from segrepro.catalog.settings import EVALUATION, PRECISION, names
from segrepro.errors import InputError
from segrepro.evaluation.predict import predict_images
from segrepro.evaluation.predictor import check_class_names
from segrepro.hardware import Hardware
from segrepro.outputs import Outputs
from segrepro.readers.dataset import open_dataset
from segrepro.readers.io.palette import class_colours
from segrepro.readers.lists import ClassList
from segrepro.reporting.render.sheet import draw_legend
from segrepro.scoring.folders import class_list
from segrepro.workflows.models import Model, ModelOrRun, is_model, is_ready, resolve_model, untrained
from segrepro.workflows.request import Location, Request, as_name

_LEGEND = "legend.png"
_CLASSES_TO_VERIFY = 21
_IN_MEMORY = "`predict` reads files. For images in memory, call the network from `segrepro.load`."
_FOR_SCORING = names("evaluation", ["boundary", "hd95", "average", "oracle", "max_images"])


def predict(
    model: ModelOrRun,
    images: Location | Iterable[Location],
    *,
    out: Location = "predicted",
    classes: int | Sequence[str] | Location | None = None,
    dataset: Location | None = None,
    **options: Any,
) -> list[tuple[Path, Path]]:
    """Write a mask and an overlay for each image or folder of images, and return the paths of both.

    legend.png names their colours. `classes` is a count, names or a class list, for a model without.
    With `dataset`, the masks hold its own ids and colours. `options` are the command's and `--set`'s.
    """
    if dataset and classes:
        raise InputError("--dataset gives the classes. Leave out --classes.")
    request = Request.parse(**options)
    like = open_dataset(request.catalog.dataset(str(dataset)), request.data) if dataset else None
    request = request.on(dataset) if dataset else request
    for entry in request.settings.only(_FOR_SCORING).entries:
        raise InputError(f"--set {entry.key} concerns scoring, which `predict` does not do. Leave it out.")
    found = resolve_model(
        request, model, like.definition if like else None, EVALUATION | PRECISION
    ).first_seed()
    if found.spec.modality != "rgb":
        raise InputError(
            f"{found.name} needs depth, which photos lack. Use `segrepro evaluate` on a dataset."
        )
    if not (like or classes or found.known_classes()):
        raise InputError(f"{found.name} has no class list here. Give one, or their number, with --classes.")
    each = images if isinstance(images, Iterable) and not isinstance(images, str) else [images]
    paths = [Path(as_name(path, _IN_MEMORY)) for path in each]
    chosen, hardware = request.settings.evaluation_options(), request.hardware()
    outputs = Outputs(Path(out), [_LEGEND])
    if like:
        adapter, listed, colours = found.load(len(like.classes)), like.classes, like.colours
        check_class_names(adapter, listed)
    else:
        adapter, own = _load(found, classes)
        listed, colours = own.names, class_colours(len(own.names), own.file_ids, own.colours)
        trained_in = ((found.weights and read_metadata(found.weights)) or {}).get("colours", ())
        colours = (
            np.array(trained_in, np.uint8) if len(trained_in) == len(listed) and not own.colours else colours
        )
    written = predict_images(adapter, paths, colours, chosen, hardware, Path(out), like)
    outputs.write({_LEGEND: draw_legend(listed, colours)})
    return written


def verify_model(model: str, *, classes: int | Location | None = None, **options: Any) -> Iterator[Check]:
    """A model with weights of its own is tested with them, and any other without a download."""
    request = Request.parse(**options)
    blank = is_model(request.catalog, model) and not is_ready(request.catalog, model)
    found = (
        untrained(request, model) if blank else resolve_model(request, model, None, frozenset()).first_seed()
    )
    request.settings.require_among(parameter_names(found.spec))
    hardware = Hardware.choose(request.resources.device, "float32")
    torch.manual_seed(0)
    adapter, listed = _load(
        found, classes or (None if found.known_classes() else _CLASSES_TO_VERIFY), not blank
    )
    return verify(adapter, found.spec, len(listed.names), hardware)


def _load(
    model: Model, classes: int | Sequence[str] | Location | None, pretrained: bool = True
) -> tuple[Any, ClassList]:
    listed = class_list(classes or model.known_classes())
    adapter = model.load(len(listed.names), pretrained=pretrained)
    if classes and not str(classes).strip().isdigit():
        check_class_names(adapter, listed.names)
    return adapter, listed
