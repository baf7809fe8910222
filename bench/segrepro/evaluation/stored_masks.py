"""Evaluates a model that is only stored masks, through the scorer that `segrepro score` uses."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from segrepro.catalog.definitions import EvaluationOptions
from segrepro.errors import InputError
from segrepro.evaluation.exhibits import attachment_names, gallery_files, packed, pictured, submission_file
from segrepro.evaluation.predictor import check_class_names
from segrepro.protocols import MaskSource, Segmenter
from segrepro.readers.io.lookup import Lookup
from segrepro.readers.split import Split
from segrepro.scoring.extras import Extras
from segrepro.scoring.fingerprint import fingerprinted
from segrepro.scoring.folders import find_predictions, own_numbering, rules_of, score_split
from segrepro.scoring.protocol import protocol_of, sampled
from segrepro.store.results import Evaluation

_POSSIBLE = {"plain", "gallery", "boundary", "hd95", "average", "max_images"}


def is_stored_masks(model: object) -> bool:
    return isinstance(model, MaskSource) and not isinstance(model, Segmenter)


def evaluate_stored_masks(
    model: Any, split: Split, options: EvaluationOptions, scorers: Collection[str], thumbnails: bool = True
) -> Evaluation:
    if refused := sorted({*scorers, *options.model_dump(exclude_defaults=True)} - _POSSIBLE):
        raise InputError(
            f"Stored masks have no scores, which {', '.join(refused)} would need. Evaluate the model instead."
        )
    split, classes = sampled(split, options), split.dataset.classes
    source, numbering = getattr(model, "predictions", model), getattr(model, "numbering", None)
    if numbering and set(numbering.names) <= set(classes):
        numbering = own_numbering(model.label_map_path, classes)
    else:
        check_class_names(model, classes)
    if split.labelled:
        extras = Extras(options.boundary, options.hd95, thumbnails)
        evaluation = score_split(source, split, options, numbering=numbering, allow_extra=True, extras=extras)
    else:
        evaluation = Evaluation(
            split.ids, classes, fingerprinted(protocol_of(split, options), split.ids, None), {}
        )
    files: dict[str, bytes] = {}
    if attachment_names(split, scorers):
        _, prediction_of = find_predictions(source, split, numbering, allow_extra=True)
        lookup = Lookup(rules_of(split, numbering).predicted_meanings(), len(classes))
        for position in range(0 if split.labelled else len(split)):
            files |= submission_file("plain", split, position, lookup.to_indices(*prediction_of(position)))
        for position in pictured(split, scorers):
            files |= gallery_files(split, position, lookup.to_indices(*prediction_of(position)))
    return replace(evaluation, attachments=evaluation.attachments | packed(files))
