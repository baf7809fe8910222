"""Scores a folder of predicted masks against another folder, or against a dataset's split."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from segrepro.errors import InputError
from segrepro.progress import say, track
from segrepro.protocols import VOID, Average, MaskSource
from segrepro.readers.io.decode import as_ids, has_more_colours, plain_levels, read_image, read_mask
from segrepro.readers.io.lookup import Lookup
from segrepro.readers.io.names import Pairing, fitting, masks_among_photos, pair
from segrepro.readers.io.pairing import (
    MASK_SUFFIXES,
    by_stem,
    find_images,
    first_few,
    is_picture,
    normalised,
    some,
    walk,
)
from segrepro.readers.io.palette import palette_conflict
from segrepro.readers.io.prefetch import across_cores
from segrepro.readers.lists import ClassList, names_void, read_class_list
from segrepro.scoring.extras import NO_EXTRAS, Extras
from segrepro.scoring.ids import (
    Compared,
    IdRules,
    compared,
    evaluate_masks,
    loose_protocol,
    measurer,
    numbered,
)
from segrepro.scoring.thumbnails import shown
from segrepro.store.results import Evaluation, Protocol

if TYPE_CHECKING:
    from segrepro.catalog.definitions import EvaluationOptions
    from segrepro.readers.split import Split

_MOST_IDS, _MOST_LEVELS = 64, 256
"""In one mask, and in one soft mask. A picture with more is a photo."""
_PATTERN_OPTIONS = ('--truth-names "{}"', '--prediction-names "{}"')


@dataclass(frozen=True)
class FileRules:
    """How the files of the two sides are paired and decoded, where that is not plain from them."""

    truth_names: str | None = None
    prediction_names: str | None = None
    palette: Literal["indices"] | None = None


def class_list(classes: int | Sequence[str] | PathLike[str]) -> ClassList:
    """From a number, a range of ids such as 1-3, the classes' names, or the path of a class list."""
    if not isinstance(classes, str | PathLike):
        return numbered(classes)
    if span := re.fullmatch(r"\s*([0-9]{1,6})\s*-\s*([0-9]{1,6})\s*", str(classes)):
        ids = range(int(span[1]), int(span[2]) + 1)
        return ClassList(numbered([*map(str, ids)]).names, {own: index for index, own in enumerate(ids)})
    try:
        count = int(str(classes))
    except ValueError:
        return read_class_list(Path(classes))
    return numbered(count)


def own_numbering(prediction_ids: str | PathLike[str] | None, names: Sequence[str]) -> ClassList | None:
    """The predictions' ids for the classes `names`: `truth`, `indices`, or a class list in any order."""
    if prediction_ids in (None, "truth"):
        return None
    if prediction_ids == "indices":
        return numbered(names)
    listed, indices = read_class_list(Path(str(prediction_ids))), {name: n for n, name in enumerate(names)}
    if unknown := [name for name in listed.names if name not in indices and not names_void(name)]:
        raise InputError(
            f"{prediction_ids} lists {some(unknown)}, but the classes are {some(names)}. Name them alike."
        )
    known = [*(indices.get(name, VOID) for name in listed.names), VOID]
    return ClassList(
        tuple(names), {own: known[index] for own, index in listed.file_ids.items()}, listed.colours
    )


def score_folders(
    predictions: Path,
    truths: Path,
    rules: IdRules,
    average: Average = "union",
    allow_partial: bool = False,
    files: FileRules = FileRules(),
    extras: Extras = NO_EXTRAS,
    images: Path | None = None,
) -> Evaluation:
    """`images` is the folder of their photos, for the thumbnails."""
    true, predicted = (
        masks_in(truths, files.truth_names),
        masks_in(predictions, files.prediction_names, rules.threshold),
    )
    pairing = pair(true, predicted, (files.truth_names, files.prediction_names), _PATTERN_OPTIONS)
    unpredicted, untrue = _orphans(true, pairing.pairs), _orphans(predicted, {*pairing.pairs.values()})
    _refuse_unpaired(pairing, unpredicted, untrue, allow_partial)
    paths = [(stem, true[stem], predicted[other]) for stem, other in pairing.pairs.items()]
    true_colours, colours = rules.classes.colours, (rules.numbering or rules.classes).colours
    if not (true_colours or colours or files.palette or rules.threshold):
        _refuse_palette_conflict([path[1] for path in paths], [path[2] for path in paths], rules.numbering)
    soft = _are_soft([path[2] for path in paths], rules.threshold)
    if rules.true_threshold and plain_levels([path[1] for path in paths]) == {0, 1, 255}:
        raise InputError(
            f"The truths in {truths} hold only 0, 1 and 255, so they may be ids. Beside --threshold, give:\n"
            "  1 is the object, and 255 is void:  --void 255\n"
            "  255 is the object:                 --map 255=1 --map 1=0"
        )
    from_roboflow = (truths / "_classes.csv").exists()
    measure, photos = measurer(extras, rules), find_images(images) if images else {}
    photo_names = pair(true, photos, (files.truth_names, None), _PATTERN_OPTIONS).pairs if images else {}
    if images and (lacking := [stem for stem in pairing.pairs if stem not in photo_names]):
        raise InputError(f"{images} has no photo for {some(lacking)}. Name each after its truth.")

    def read(index: int) -> Compared:
        stem, true_at, predicted_at = paths[index]
        prediction = read_mask(predicted_at, colours, rules.threshold, soft)
        truth = read_mask(true_at, true_colours, rules.true_threshold)
        if from_roboflow and not truth.any():  # A resized export leaves empty masks at their first size.
            truth = np.zeros(prediction.shape, np.uint8)
        photo = shown(read_image(photos[photo_names[stem]])) if images else None
        return compared(stem, prediction, predicted_at, truth, true_at, measure, photo)

    protocol = loose_protocol(rules, average, partial=bool(unpredicted or untrue))
    return _evaluate(read, len(paths), rules, protocol, allow_partial)


def score_split(
    predictions: Path | MaskSource,
    split: Split,
    options: EvaluationOptions,
    *,
    numbering: ClassList | None = None,
    shift: int = 0,
    allow_partial: bool = False,
    allow_extra: bool = False,
    files: FileRules = FileRules(),
    numbering_settled: bool = False,
    threshold: float | None = None,
    extras: Extras = NO_EXTRAS,
) -> Evaluation:
    """The result is comparable with a model's evaluation on that split.

    The predictions hold the ids and colours of `numbering`, or else the dataset's own. With `allow_extra`,
    their folder may also hold those of other images. `threshold` is for soft predictions.
    """
    from segrepro.scoring.protocol import protocol_of

    if not split.labelled:
        raise InputError(
            f"The {split.name} split of {split.dataset.name} has no labels. Choose another --split."
        )
    reader = split.dataset.reader
    if threshold is not None:
        numbering = numbered(split.dataset.classes)
    split, prediction_of = find_predictions(
        predictions, split, numbering, allow_partial, allow_extra, files, threshold
    )
    rules = replace(
        rules_of(split, numbering, shift), numbering_settled=numbering_settled, threshold=threshold
    )
    protocol = protocol_of(split, options)
    measure = measurer(extras, rules)

    def read(index: int) -> Compared:
        sample = split.name, split.ids[index]
        where = reader.mask_path(*sample) or f"the truth of {sample[1]}"
        photo = None
        with suppress(InputError, OSError):  # Scoring needs no photos, so they may be absent.
            photo = shown(reader.image(*sample)) if extras.thumbnails else None
        return compared(sample[1], *prediction_of(index), reader.mask(*sample), where, measure, photo)

    protocol = protocol.model_copy(update={"options": protocol.options | rules.options()})
    return _evaluate(read, len(split), rules, protocol, allow_partial, split.dataset.colours)


def rules_of(split: Split, numbering: ClassList | None, shift: int = 0) -> IdRules:
    file_ids = Lookup(split.dataset.reader.file_ids, len(split.dataset.classes)).file_ids
    return IdRules(ClassList(split.dataset.classes, file_ids), shift=shift, numbering=numbering)


def find_predictions(
    source: Path | MaskSource,
    split: Split,
    numbering: ClassList | None,
    allow_partial: bool = False,
    allow_extra: bool = False,
    files: FileRules = FileRules(),
    threshold: float | None = None,
) -> tuple[Split, Callable[[int], tuple[np.ndarray, object]]]:
    """The images that have a prediction, and what reads the nth one's ids and says where they are from."""
    reader = split.dataset.reader
    colours, threshold = (numbering or reader).colours, reader.threshold if threshold is None else threshold
    if isinstance(source, Path):
        pattern = files.prediction_names
        masks = masks_in(source, pattern, threshold)
        split, paths = _matched(split, masks, pattern, allow_partial, allow_extra)
        soft = _are_soft(paths, threshold)
        if not (colours or files.palette or threshold):
            truths = [path for each in split.ids if is_picture(path := reader.mask_path(split.name, each))]
            own_choice = reader.published or "palette" in reader.definition.options
            _refuse_palette_conflict([] if own_choice else truths, paths, numbering)

    def read(index: int) -> tuple[np.ndarray, object]:
        if isinstance(source, Path):
            where: object = paths[index]
            ids = read_mask(paths[index], colours, threshold, soft)
        else:
            where = f"The prediction for {split.ids[index]}"
            ids = as_ids(np.asarray(source.mask(split.ids[index])), where)
        return reader.scored_part(ids, where), where

    return split, read


def _evaluate(
    read: Callable[[int], Compared],
    count: int,
    rules: IdRules,
    protocol: Protocol,
    allow_partial: bool,
    colours: np.ndarray | None = None,
) -> Evaluation:
    if allow_partial:
        protocol = protocol.model_copy(update={"options": protocol.options | {"allow_partial": True}})
    with across_cores(read, count) as images:
        return evaluate_masks(track(images, "Scoring masks", count), rules, protocol, colours)


def _are_soft(predictions: Sequence[Path], threshold: float | None) -> bool:
    """Whether some predictions pass 1, so that one of only 0 and 1 is nearly black, and not binary."""
    return threshold is not None and not (plain_levels(predictions) or {255}) <= {0, 1}


def masks_in(folder: Path, pattern: str | None = None, threshold: float | None = None) -> dict[str, Path]:
    """The masks that fit `pattern`, or without one, all but the photos that lie beside them."""
    found = list(walk(folder, MASK_SUFFIXES))
    is_photo = partial(has_more_colours, most=_MOST_IDS if threshold is None else _MOST_LEVELS)
    masks, duplicates = by_stem(fitting(found, pattern) if pattern else masks_among_photos(found, is_photo))
    if duplicates:
        raise InputError(first_few(duplicates))
    if not masks:
        named = f' named "{pattern}"' if pattern else ""
        raise InputError(f"{folder} holds no masks{named}. Give the folder of PNG, TIFF, BMP or .npy files.")
    return masks


def _matched(
    split: Split, masks: dict[str, Path], pattern: str | None, allow_partial: bool, allow_extra: bool
) -> tuple[Split, list[Path]]:
    """The images that have a prediction, which is named after the image's id or else after its file."""

    def paired(names: list[str]) -> tuple[list[str], Pairing]:
        return names, pair(dict.fromkeys(names), masks, (None, pattern), _PATTERN_OPTIONS)

    ids = [*map(normalised, split.ids)]
    stems = Counter(image_id.rpartition("/")[2] for image_id in ids)
    # Some predictions may lie in their image's subfolder, and others at the top.
    tops = {own: stem for own in ids if own not in masks and stems[stem := own.rpartition("/")[2]] == 1}
    names, pairing = paired([tops[own] if tops.get(own) in masks else own for own in ids])
    if not pairing.pairs:
        photos = [split.dataset.reader.image_path(split.name, image_id) for image_id in split.ids]
        if len({photo and photo.stem for photo in photos} - {None}) == len(split):
            names, pairing = paired([normalised(photo.stem) for photo in photos if photo])
    found = {place: masks[pairing.pairs[name]] for place, name in enumerate(names) if name in pairing.pairs}
    unpredicted = [image_id for position, image_id in enumerate(split.ids) if position not in found]
    untrue = [] if allow_extra else _orphans(masks, {*pairing.pairs.values()})
    _refuse_unpaired(pairing, unpredicted, untrue, allow_partial)
    return (split.take(found) if unpredicted else split), list(found.values())


def _orphans(masks: dict[str, Path], paired: Collection[str]) -> list[Path]:
    return [path for stem, path in masks.items() if stem not in paired]


def _refuse_palette_conflict(
    truths: list[Path], predictions: list[Path], numbering: ClassList | None
) -> None:
    # Predictions with ids of their own may well use the truth's colours at other indices.
    sides = [[truths], [predictions]] if numbering else [[truths, predictions]]
    for conflict in filter(None, (palette_conflict(*folders) for folders in sides)):
        raise InputError(
            f"The masks' palettes disagree: {conflict}. Say which marks the class:\n"
            "  the colour:  a class list with lines such as road:128,64,128\n"
            "  the index:   --palette indices"
        )


def _refuse_unpaired(
    pairing: Pairing, unpredicted: Sequence[object], untrue: Sequence[Path], allow_partial: bool
) -> None:
    paired = pairing.pairs
    if not (unpredicted or untrue) or (allow_partial and paired):
        if pairing.patterns[0] != pairing.patterns[1]:
            say('Pairing truths named "{}" with predictions named "{}".'.format(*pairing.patterns))
        return
    sides = (unpredicted, "truths", "prediction"), (untrue, "predictions", "truth")
    faults = [
        f"{len(orphans):,} of the {len(orphans) + len(paired):,} {kind} have no {other}: {some(orphans)}."
        for orphans, kind, other in sides
        if orphans
    ]
    subset = f", or pass --allow-partial to score the {len(paired):,} that are paired" if paired else ""
    fix = 'Name each prediction after its truth, or give patterns such as --prediction-names "{}_pred"'
    if unpredicted and not untrue:
        fix += ' or --truth-names "{}_mask"'
    raise InputError("\n".join([*faults, f"{fix}{subset}."]))
