"""`score`: predicted masks, in a folder or in memory, against true ones or a dataset's split."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Literal

from segrepro.errors import InputError
from segrepro.protocols import Average
from segrepro.readers.io.lookup import excluded_classes
from segrepro.reporting.scores.details import guard_details, write_details
from segrepro.scoring.arrays import score_arrays
from segrepro.scoring.diagnostics import VOID_CLASS
from segrepro.scoring.extras import Extras
from segrepro.scoring.folders import FileRules, class_list, own_numbering, score_folders, score_split
from segrepro.scoring.ids import IdRules, checked_average, id_rules, numbered
from segrepro.scoring.result import Result, result
from segrepro.store.results import Evaluation

Location = str | PathLike[str]

_CLASSES_OF_ARRAYS = 21


class ScoreHint(UserWarning):
    """A likely mistake, such as ids that are off by one."""


def score(
    predictions: Iterable[Any] | Location,
    truths: Iterable[Any] | Location | None = None,
    classes: int | Sequence[str] | Location | None = None,
    void: int | Literal["default"] | None = "default",
    *,
    average: Average | None = None,
    mapping: Mapping[int, int] | None = None,
    shift: int = 0,
    exclude: Iterable[str | int] | str | int = (),
    prediction_ids: Location | None = None,
    threshold: float | None = None,
    palette: Literal["indices"] | None = None,
    truth_names: str | None = None,
    prediction_names: str | None = None,
    boundary: bool = False,
    hd95: bool = False,
    images: Location | None = None,
    dataset: Location | None = None,
    split: str | None = None,
    allow_partial: bool = False,
    data: Location | None = None,
    catalogs: Iterable[Location] | Location = (),
    out: Location | None = None,
) -> Result:
    """Score predicted masks against true ones, from counts over the whole set.

    `predictions` and `truths` are two folders, or two sequences of (H, W) arrays or tensors of ids, or of
    batches of them, which are read one at a time and never changed. With `dataset`, its `split` is the truth.

    `classes` is their number (21 for arrays), their names, or a class list's path. `void` is the id of
    unlabelled pixels: 255 by default, or None. `mapping` renumbers both sides at once, before void is picked
    out; `shift` is first added to the predicted ids alone. `out` receives the details, in a form that
    `compare` takes. A likely mistake, such as ids that are off by one, also gives a warning.

    `prediction_ids` says how the predictions are numbered: "truth", "indices" or a class list's path.
    `threshold` makes soft masks binary. `palette="indices"` ignores the colours of palette masks.
    `truth_names` and `prediction_names` are patterns such as "{}_pred", where {} is the shared part.
    `exclude` gives the names or indices of classes that are counted, but left out of the means.
    `boundary` and `hd95` add those scores. `images` is the folder of the photos, for the sheets in `out`.
    """
    paths = [
        Path(each) if isinstance(each, str | PathLike) else None for each in (predictions, truths, classes)
    ]
    predicted, true, _ = paths
    paths += [] if prediction_ids in (None, "truth", "indices") else [Path(str(prediction_ids))]
    files = FileRules(truth_names, prediction_names, palette)
    if palette not in (None, "indices") or (files != FileRules() and not predicted):
        raise InputError('palette="indices", truth_names and prediction_names are for folders of files.')
    if images and not (out and true):
        raise InputError("--images gives the photos for the pictures of --out, with a folder of truths.")
    paths, extras = [*paths, photos := Path(images) if images else None], Extras(boundary, hd95, bool(out))
    if dataset:
        if (
            not predicted
            or truths is not None
            or classes is not None
            or void != "default"
            or mapping
            or truth_names
        ):
            raise InputError(
                "--dataset gives the truth and its ids: give a folder of predictions, and drop TRUTH, "
                "--classes, --void, --map and --truth-names."
            )
        from segrepro.catalog.catalog import Catalog
        from segrepro.catalog.definitions import EvaluationOptions
        from segrepro.readers.dataset import open_dataset

        folders = [catalogs] if isinstance(catalogs, str | PathLike) else catalogs
        definition = Catalog(list(map(Path, folders))).dataset(fspath(dataset))
        definition = definition.model_copy(update={"average": checked_average(average or definition.average)})
        opened = open_dataset(definition, Path(data) if data else None, allow_partial=allow_partial)
        guard_details(out, paths, opened)
        _check_threshold(threshold, opened.classes, shift or prediction_ids)
        evaluation = score_split(
            predicted,
            opened.split(split or opened.report_split, images=False),
            EvaluationOptions(),
            numbering=own_numbering(prediction_ids, opened.classes),
            numbering_settled=bool(prediction_ids),
            shift=shift,
            threshold=threshold,
            files=files,
            allow_partial=allow_partial,
            extras=extras,
        )
    elif truths is None or split or (predicted and classes is None):
        raise InputError("Give either TRUTH and --classes, or --dataset and --split.")
    else:
        guard_details(out, paths)
        listed = class_list(_CLASSES_OF_ARRAYS if classes is None else classes)
        rules = id_rules(listed, void, mapping or {}, shift, in_memory=not predicted)
        rules = replace(
            rules,
            numbering=own_numbering(prediction_ids, listed.names),
            numbering_settled=bool(prediction_ids),
        )
        if threshold is not None:
            _check_threshold(threshold, listed.names, shift or prediction_ids)
            binary, truths_hold_ids = numbered(listed.names), mapping or void not in ("default", None)
            rules = replace(rules, numbering=binary) if truths_hold_ids else IdRules(binary)
            rules = replace(rules, threshold=threshold)
        if predicted and true:
            evaluation = score_folders(
                predicted, true, rules, average or "union", allow_partial, files, extras, photos
            )
        else:
            evaluation = score_arrays(predictions, truths, rules, average or "union", extras)
    scores = result(_without(evaluation, [exclude] if isinstance(exclude, str | int) else list(exclude)))
    if out:
        write_details(scores, Path(out))
    for hint in scores.hints:
        warnings.warn(hint, ScoreHint, stacklevel=2)
    return scores


def _without(evaluation: Evaluation, exclude: list[str | int]) -> Evaluation:
    if not exclude:
        return evaluation
    arrays, protocol = dict(evaluation.arrays), evaluation.protocol
    # A class whose id is void is one more that no mean includes.
    indices = {
        *excluded_classes(exclude, evaluation.classes, "--exclude"),
        *protocol.excluded,
        *arrays.pop(VOID_CLASS, ()),
    }
    return replace(
        evaluation,
        arrays=arrays,
        protocol=protocol.model_copy(update={"excluded": tuple(sorted(map(int, indices)))}),
    )


def _check_threshold(threshold: float | None, classes: Sequence[str], renumbered: object) -> None:
    if threshold is not None and (len(classes) != 2 or renumbered or not 0 < threshold < math.inf):
        raise InputError(
            "--threshold is the value, above 0, from which a pixel has the second of two classes. "
            "Give two classes, and no --shift or --prediction-ids."
        )
