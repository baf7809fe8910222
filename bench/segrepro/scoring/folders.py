"""Scores a folder of predicted masks against another folder, or against a dataset's split."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from segrepro.errors import InputError
from segrepro.progress import track
from segrepro.protocols import Average
from segrepro.readers.io.decode import read_mask
from segrepro.readers.io.lookup import Lookup
from segrepro.readers.io.pairing import find_masks, normalised, pair, some
from segrepro.readers.io.prefetch import across_cores
from segrepro.readers.lists import ClassList, read_class_list
from segrepro.scoring.ids import (
    DEFAULT_VOID,
    Compared,
    IdRules,
    compared,
    evaluate_masks,
    loose_protocol,
    numbered,
)
from segrepro.store.results import Evaluation, Protocol

if TYPE_CHECKING:
    from segrepro.readers.dataset import Dataset
    from segrepro.readers.split import Split


def class_list(classes: str) -> ClassList:
    """`classes` is a number, or the path of a class list or label map."""
    try:
        count = int(classes)
    except ValueError:
        return read_class_list(Path(classes))
    return numbered(count)


def folder_rules(
    classes: str, void: int | None, void_given: bool, mapping: Mapping[int, int], shift: int
) -> IdRules:
    listed = class_list(classes)
    # A list that goes out of its way to number a class 255 has said what 255 means.
    if not void_given and 0 <= listed.file_ids.get(DEFAULT_VOID, DEFAULT_VOID) < DEFAULT_VOID - 1:
        void = None
    return IdRules(listed, void, mapping, shift, settled=void_given)


def score_folders(
    predictions: Path, truths: Path, rules: IdRules, average: Average = "union", allow_partial: bool = False
) -> Evaluation:
    pairing = pair(_masks_in(predictions), _masks_in(truths))
    _refuse_unpaired(pairing.pairs, pairing.only_second, pairing.only_first, allow_partial)
    files, colours = list(pairing.pairs.items()), rules.classes.colours

    def read(index: int) -> Compared:
        stem, (predicted, true) = files[index]
        return compared(stem, read_mask(predicted, colours), predicted, read_mask(true, colours), true)

    protocol = loose_protocol(rules, average, partial=bool(pairing.only_first or pairing.only_second))
    return _evaluate(read, len(files), rules, protocol, allow_partial)


def score_split(
    predictions: Path,
    dataset: Dataset,
    name: str | None = None,
    average: Average | None = None,
    shift: int = 0,
    allow_partial: bool = False,
) -> Evaluation:
    """The result is comparable with a model's evaluation on that split."""
    from segrepro.catalog.definitions import EvaluationOptions
    from segrepro.scoring.protocol import protocol_of

    split = dataset.split(name or dataset.report_split, images=False)
    if not split.labelled:
        raise InputError(f"The {split.name} split of {dataset.name} has no labels. Choose another --split.")
    split, files = _matched(split, _masks_in(predictions), allow_partial)
    reader = dataset.reader

    def read(index: int) -> Compared:
        sample = split.name, split.ids[index]
        where = reader.mask_path(*sample) or f"the truth of {sample[1]}"
        prediction = reader.scored_part(read_mask(files[index], reader.colours), files[index])
        return compared(sample[1], prediction, files[index], reader.mask(*sample), where)

    file_ids = Lookup(reader.file_ids, len(dataset.classes)).file_ids
    rules = IdRules(ClassList(dataset.classes, file_ids), shift=shift)
    protocol = protocol_of(split, EvaluationOptions(average=average))
    protocol = protocol.model_copy(update={"options": rules.options()})
    return _evaluate(read, len(split), rules, protocol, allow_partial)


def refuse_output_among_masks(out: Path, folders: Sequence[Path]) -> None:
    for folder in folders:
        if out.resolve().is_relative_to(folder.resolve()):
            raise InputError(
                f"--out {out} is in {folder}, where its picture would pass for a mask. Choose another."
            )


def _evaluate(
    read: Callable[[int], Compared], count: int, rules: IdRules, protocol: Protocol, allow_partial: bool
) -> Evaluation:
    if allow_partial:
        protocol = protocol.model_copy(update={"options": protocol.options | {"allow_partial": True}})
    with across_cores(read, count) as images:
        return evaluate_masks(track(images, "Scoring masks", count), rules, protocol)


def _masks_in(folder: Path) -> dict[str, Path]:
    if masks := find_masks(folder):
        return masks
    raise InputError(f"{folder} holds no masks. Give the folder of PNG, TIFF, BMP or .npy files.")


def _matched(split: Split, masks: dict[str, Path], allow_partial: bool) -> tuple[Split, list[Path]]:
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
    _refuse_unpaired(found, unpredicted, list(masks.values()), allow_partial)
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
