"""Reads every file of a dataset once, and reports all that is wrong with it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations
from pathlib import Path

import numpy as np

from segrepro.errors import InputError, MissingDataError
from segrepro.progress import track
from segrepro.readers.dataset import Dataset, Split
from segrepro.readers.io.decode import is_rotated
from segrepro.readers.io.pairing import is_picture, some
from segrepro.readers.io.prefetch import in_threads
from segrepro.readers.lists import names_void

_CHUNK_PIXELS = 1 << 20


@dataclass
class SplitContents:
    listed: int
    present: int
    labelled: bool
    partial: bool
    class_pixels: list[int]
    class_images: list[int]
    void_pixels: int


@dataclass
class Findings:
    dataset: str
    root: str | None
    format: str
    classes: list[str]
    splits: dict[str, SplitContents] = field(default_factory=dict)
    overlap: dict[str, list[str]] = field(default_factory=dict)
    """The ids that two splits share, under a key such as `train/val`."""
    copies: list[list[str]] = field(default_factory=list)
    """Pairs of identical photos with different ids, which lie in two splits."""
    rotated: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


@dataclass
class _Sample:
    faults: list[str] = field(default_factory=list)
    pixels: np.ndarray | None = None
    """The count of void, then of each class."""
    rotated: Path | None = None


def check_dataset(dataset: Dataset) -> Findings:
    reader = dataset.reader
    root = None if reader.generated else str(reader.root)
    findings = Findings(dataset.name, root, type(reader).__name__, list(dataset.classes))
    findings.faults += reader.faults()
    for name in dataset.split_names:
        try:
            _check_split(dataset, name, findings)
        except InputError as error:
            # Test sets are often separate downloads, which most users never need.
            optional = dataset.allow_partial or (name == "test" and name != dataset.report_split)
            excused = optional and isinstance(error, MissingDataError)
            (findings.notes if excused else findings.faults).append(str(error))
    if not findings.splits and not findings.faults:
        findings.faults.append(f"No split of {dataset.name} is in {root}.")
    _check_overlap(dataset, findings)
    if not findings.faults:
        findings.notes += reader.notes()
    findings.notes += _class_notes(findings)
    findings.faults = list(dict.fromkeys(findings.faults))
    return findings


def _check_split(dataset: Dataset, name: str, findings: Findings) -> None:
    whole, absent = dataset.survey(name)
    listed, shortfall = dataset.listed(name), dataset.shortfall(whole, absent)
    if not len(whole) and not len(dataset.survey(name, images=False)[0]):
        raise MissingDataError(shortfall)
    if shortfall:
        findings.faults += [shortfall, *(f"{path} is missing." for path in absent)]
    elif whole.partial:
        findings.notes.append(f"The {name} split is a subset, so results on it are stand-ins.")
    findings.faults += dataset.reader.photo_faults(name, whole.ids)
    # A file whose partner is missing is checked too, so that one pass finds everything.
    split = replace(whole, ids=listed) if shortfall else whole
    pixels, images = np.zeros((2, len(dataset.classes) + 1), np.int64)
    all_void, void_for_object = [], []
    samples = in_threads(partial(_check_sample, split, set(absent)), range(len(split)))
    for sample, image_id in zip(track(samples, f"Checking {name}", len(split)), split.ids, strict=True):
        findings.faults += sample.faults
        findings.rotated += [str(sample.rotated)] if sample.rotated else []
        if sample.pixels is not None:
            pixels += sample.pixels
            images += sample.pixels > 0
            all_void += [] if sample.pixels[1:].any() else [image_id]
            if len(dataset.classes) == 2 and sample.pixels[0] and not sample.pixels[2]:
                void_for_object.append(image_id)
    if name == "train" and not findings.faults and (pixel_range := whole.measured_range):
        spans = some([f"{low:g} to {high:g}" for low, high in pixel_range], 8)
        findings.notes.append(f"Training takes {len(pixel_range)} bands, with the ranges {spans}.")
    if all_void:
        findings.notes.append(f"{len(all_void):,} {name} masks are all void: {some(all_void)}.")
    if void_for_object:
        findings.notes.append(
            f'{len(void_for_object):,} {name} masks hold void but no "{dataset.classes[1]}": '
            f"{some(void_for_object)}. If 255 marks that class there, set `map = {{ 255 = 1 }}`."
        )
    counts = pixels[1:].tolist(), images[1:].tolist(), int(pixels[0])
    findings.splits[name] = SplitContents(len(listed), len(whole), whole.labelled, whole.partial, *counts)


def _check_sample(split: Split, absent: set[Path], index: int) -> _Sample:
    reader, key, sample = split.dataset.reader, (split.name, split.ids[index]), _Sample()

    def attempt(read: Callable[[int], object]) -> object:
        try:
            return read(index)
        except InputError as error:
            sample.faults.append(str(error))
            return None

    photo, instances = reader.image_path(*key), reader.instance_path(*key)
    if photo not in absent and attempt(split.stored_image) is not None and is_picture(photo):
        sample.rotated = photo if is_rotated(photo) else None
    if split.labelled and reader.mask_path(*key) not in absent:
        labels = attempt(split.labels)
        if isinstance(labels, np.ndarray):
            sample.pixels = _count(labels.ravel(), len(split.dataset.classes))
    if instances and instances != reader.mask_path(*key) and instances.exists():
        attempt(split.objects)
    return sample


def _count(labels: np.ndarray, classes: int) -> np.ndarray:
    pieces = np.array_split(labels, len(labels) // _CHUNK_PIXELS + 1)
    return np.sum([np.bincount(piece + 1, minlength=classes + 1) for piece in pieces], axis=0)


def _check_overlap(dataset: Dataset, findings: Findings) -> None:
    for first, second in combinations(findings.splits, 2):
        copies = dataset.copies(first, second)
        findings.overlap[f"{first}/{second}"] = sorted(one for one, other in copies if one == other)
        findings.copies += [
            [str(dataset.reader.photo_path(*each) or each[1]) for each in ((first, one), (second, other))]
            for one, other in copies
            if one != other
        ]
        if leak := dataset.leak(first, second):
            (findings.faults if first == "train" else findings.notes).append(leak)


def _class_notes(findings: Findings) -> list[str]:
    notes = []
    for name, contents in findings.splits.items():
        absent = [label for label, n in zip(findings.classes, contents.class_pixels, strict=True) if not n]
        if contents.labelled and absent:
            notes.append(f"{len(absent):,} classes have no pixel in {name}: {some(absent)}.")
    for label in filter(names_void, findings.classes):
        notes.append(f'"{label}" is scored as a class. To leave it out, set `void` to its id.')
    return notes
