"""Scores a folder of predicted masks against another folder, or against a dataset's split."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

import numpy as np

from segrepro.errors import InputError
from segrepro.progress import track
from segrepro.protocols import Average, MaskSource
from segrepro.readers.io.decode import as_ids, read_mask
from segrepro.readers.io.lookup import Lookup
from segrepro.readers.io.pairing import find_masks, normalised, pair, some
from segrepro.readers.io.prefetch import across_cores
from segrepro.readers.lists import ClassList, read_class_list
from segrepro.scoring.extras import Extras
from segrepro.scoring.ids import (
    Compared,
    IdRules,
    compared,
    evaluate_masks,
    loose_protocol,
    measurer,
    numbered,
)
from segrepro.store.results import Evaluation, Protocol

if TYPE_CHECKING:
    from segrepro.catalog.definitions import EvaluationOptions
    from segrepro.readers.split import Split


def class_list(classes: int | Sequence[str] | PathLike[str]) -> ClassList:
    """From a number, the classes' names, or the path of a class list or label map."""
    if not isinstance(classes, str | PathLike):
        return numbered(classes)
    try:
        count = int(str(classes))
    except ValueError:
        return read_class_list(Path(classes))
    return numbered(count)


def score_folders(
    predictions: Path, truths: Path, rules: IdRules, average: Average = "union", allow_partial: bool = False
) -> Evaluation:
    pairing = pair(masks_in(predictions), masks_in(truths))
    _refuse_unpaired(pairing.pairs, pairing.only_second, pairing.only_first, allow_partial)
    files, colours = list(pairing.pairs.items()), rules.classes.colours

    def read(index: int) -> Compared:
        stem, (predicted, true) = files[index]
        return compared(stem, read_mask(predicted, colours), predicted, read_mask(true, colours), true)

    protocol = loose_protocol(rules, average, partial=bool(pairing.only_first or pairing.only_second))
    return _evaluate(read, len(files), rules, protocol, allow_partial)


def score_split(
    predictions: Path | MaskSource,
    split: Split,
    options: EvaluationOptions,
    *,
    numbering: ClassList | None = None,
    shift: int = 0,
    allow_partial: bool = False,
    allow_extra: bool = False,
) -> Evaluation:
    """The result is comparable with a model's evaluation on that split.

    The predictions hold the ids and colours of `numbering`, or else the dataset's own. With `allow_extra`,
    their folder may also hold those of other images.
    """
    from segrepro.scoring.protocol import protocol_of

    if not split.labelled:
        raise InputError(
            f"The {split.name} split of {split.dataset.name} has no labels. Choose another --split."
        )
    split, prediction_of = find_predictions(predictions, split, numbering, allow_partial, allow_extra)
    reader, rules, protocol = (
        split.dataset.reader,
        rules_of(split, numbering, shift),
        protocol_of(split, options),
    )
    measure = measurer(Extras(options.boundary), rules)

    def read(index: int) -> Compared:
        sample = split.name, split.ids[index]
        where = reader.mask_path(*sample) or f"the truth of {sample[1]}"
        return compared(sample[1], *prediction_of(index), reader.mask(*sample), where, measure)

    protocol = protocol.model_copy(update={"options": protocol.options | rules.options()})
    return _evaluate(read, len(split), rules, protocol, allow_partial)


def rules_of(split: Split, numbering: ClassList | None, shift: int = 0) -> IdRules:
    file_ids = Lookup(split.dataset.reader.file_ids, len(split.dataset.classes)).file_ids
    return IdRules(ClassList(split.dataset.classes, file_ids), shift=shift, numbering=numbering)


def find_predictions(
    source: Path | MaskSource,
    split: Split,
    numbering: ClassList | None,
    allow_partial: bool = False,
    allow_extra: bool = False,
) -> tuple[Split, Callable[[int], tuple[np.ndarray, object]]]:
    """The images that have a prediction, and what reads the nth one's ids and says where they are from."""
    reader = split.dataset.reader
    if isinstance(source, Path):
        split, files = _matched(split, masks_in(source), allow_partial, allow_extra)

    def read(index: int) -> tuple[np.ndarray, object]:
        if isinstance(source, Path):
            where: object = files[index]
            ids = read_mask(files[index], (numbering or reader).colours)
        else:
            where = f"The prediction for {split.ids[index]}"
            ids = as_ids(np.asarray(source.mask(split.ids[index])), where)
        return reader.scored_part(ids, where), where

    return split, read


def _evaluate(
    read: Callable[[int], Compared], count: int, rules: IdRules, protocol: Protocol, allow_partial: bool
) -> Evaluation:
    if allow_partial:
        protocol = protocol.model_copy(update={"options": protocol.options | {"allow_partial": True}})
    with across_cores(read, count) as images:
        return evaluate_masks(track(images, "Scoring masks", count), rules, protocol)


def masks_in(folder: Path) -> dict[str, Path]:
    if masks := find_masks(folder):
        return masks
    raise InputError(f"{folder} holds no masks. Give the folder of PNG, TIFF, BMP or .npy files.")


def _matched(
    split: Split, masks: dict[str, Path], allow_partial: bool, allow_extra: bool
) -> tuple[Split, list[Path]]:
    """The images that have a prediction, which is named by the image's id or by its file's stem."""
    names = []
    for image_id in split.ids:
        photo = split.dataset.reader.image_path(split.name, image_id)
        stems = [image_id, PurePosixPath(image_id).name, *([photo.stem] if photo else [])]
        names.append([*dict.fromkeys(map(normalised, stems))])
    uses = Counter(name for own in names for name in own)
    found = {}
    for position, own in enumerate(names):
        if name := next(
            (name for name in own if name in masks and (name == own[0] or uses[name] == 1)), None
        ):
            found[position] = masks.pop(name)
    unpredicted = [image_id for position, image_id in enumerate(split.ids) if position not in found]
    _refuse_unpaired(found, unpredicted, [] if allow_extra else list(masks.values()), allow_partial)
    return (split.take(found) if unpredicted else split), list(found.values())


def _refuse_unpaired(
    paired: Collection[object], unpredicted: Sequence[object], untrue: Sequence[Path], allow_partial: bool
) -> None:
    if not (unpredicted or untrue) or (allow_partial and paired):
        return
    sides = (unpredicted, "truths", "prediction"), (untrue, "predictions", "truth")
    faults = [
        f"{len(orphans):,} of the {len(orphans) + len(paired):,} {kind} have no {other}: {some(orphans)}."
        for orphans, kind, other in sides
        if orphans
    ]
    partial = f", or pass --allow-partial to score the {len(paired):,} that are paired" if paired else ""
    raise InputError(
        "\n".join([*faults, f"Name each prediction as its truth is named, extension aside{partial}."])
    )
