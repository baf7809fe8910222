"""Finds the image folders, mask folders and lists of a user's dataset by their usual names."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from segrepro.errors import InputError
from segrepro.outputs import is_output
from segrepro.readers.io.decode import has_more_colours, read_image, read_mask
from segrepro.readers.io.names import pair
from segrepro.readers.io.pairing import IMAGE_SUFFIXES, LOSSY_SUFFIXES, MASK_SUFFIXES, is_litter, walk

SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
POOL = "all"
"""Stands for a split's name where the folders are not divided into splits."""

_IMAGES = ("images", "image", "imgs", "img", "img_dir", "jpegimages", "rgb", "photos")
_MASKS = ("masks", "mask", "segmentationclass", "ann_dir", "labels", "label", "annotations", "annot", "gt")
_NOT_TRUTH = re.compile(
    "pred|^out(put)?s?$|result|^runs$|overlay|^vis|visual|object|inst|depth", re.IGNORECASE
)
_PAINTED_COPY = re.compile("colou?r|rgb|vis|viz|preview", re.IGNORECASE)
_NEARLY_BINARY = 0.95
_SAMPLED_FILES = 500
_MOST_IDS = 64
_LIST_FOLDERS = (".", "splits", "ImageSets/Segmentation")


@dataclass(frozen=True)
class Place:
    """Where the images and masks of one split are, or should be."""

    images: Path
    masks: Path


def children(folder: Path, names: Iterable[str]) -> list[Path]:
    """What the folder holds under any of these lower-case names, in either case, in their order."""
    entries = sorted(folder.iterdir()) if folder.is_dir() else []
    named = [entry for name in names for entry in entries if entry.name.lower() == name]
    return [entry for entry in named if not (entry.is_dir() and is_output(entry))]


def only(candidates: list[Path], fix: str) -> Path | None:
    if len(candidates) > 1:
        raise InputError(f"Both {candidates[0]} and {candidates[1]} could be meant. {fix}")
    return candidates[0] if candidates else None


def split_folders(folder: Path) -> dict[str, Path]:
    found = {split: _folder(folder, names) for split, names in SPLIT_NAMES.items()}
    return {split: path for split, path in found.items() if path}


def split_lists(root: Path) -> dict[str, Path]:
    found = {}
    for split, names in SPLIT_NAMES.items():
        files = [name + extension for name in names for extension in (".txt", ".csv")]
        lists = [path for folder in _LIST_FOLDERS for path in children(root / folder, files)]
        if path := only(lists, "Keep one list for each split."):
            found[split] = path
    return found


def find_places(root: Path, images: str | None, masks: str | None, options_at: str) -> dict[str, Place]:
    """The places of each split, or of POOL. `images` and `masks` replace the usual folder names."""
    if place := _place(root, images, masks, options_at):
        return divided(place)
    places = {}
    for split, folder in split_folders(root).items():
        places[split] = _place(folder, images, masks, options_at) or Place(
            folder, _masks_beside(folder, split, masks, options_at) or folder
        )
    for split, names in SPLIT_NAMES.items():
        if split not in places and (folder_of_images := _folder(root, _joined(names, _IMAGES))):
            folder_of_masks = _masks_beside(folder_of_images, split, masks, options_at)
            places[split] = Place(folder_of_images, folder_of_masks or root / f"{split}_masks")
    return places


def divided(place: Place) -> dict[str, Place]:
    """The place of each split where its folders have subfolders such as train/, or else of POOL."""
    images, masks = split_folders(place.images), split_folders(place.masks)
    return {
        split: Place(images.get(split, place.images / split), masks.get(split, place.masks / split))
        for split in SPLIT_NAMES
        if split in images or split in masks
    } or {POOL: place}


def _place(folder: Path, images: str | None, masks: str | None, options_at: str) -> Place | None:
    def chosen(option: str, candidates: list[Path]) -> Path:
        return _chosen(option, {path.name: path for path in candidates}, options_at) or folder / option

    photos = folder / images if images else chosen("images", _holding_pictures(folder, _IMAGES))
    if masks:
        place = Place(photos, folder / masks)
    else:
        named = _holding_pictures(folder, _MASKS)
        place = Place(photos, chosen("masks", named + _other_masks(photos, named)))
    return place if place.images.is_dir() or place.masks.is_dir() else None


def _masks_beside(photos: Path, split: str, masks: str | None, options_at: str) -> Path | None:
    """A folder such as train_masks. The option `masks` is what follows the split in its name."""
    if masks:
        return _folder(photos.parent, _joined(SPLIT_NAMES[split], [masks.lower()]))
    if not (
        named := [
            path for path in children(photos.parent, _joined(SPLIT_NAMES[split], _MASKS)) if path.is_dir()
        ]
    ):
        return None
    ending = re.compile(f"(?:{'|'.join(SPLIT_NAMES[split][::-1])})[-_]?(.+)", re.IGNORECASE).fullmatch
    candidates = {
        fit[1]: path for path in named + _other_masks(photos, named, ending) if (fit := ending(path.name))
    }
    return _chosen("masks", candidates, options_at)


def _chosen(option: str, candidates: dict[str, Path], options_at: str) -> Path | None:
    choices = " or ".join(f'`{option} = "{value}"`' for value in candidates)
    return only([*candidates.values()], f"Say which holds the {option}: {choices} {options_at}.")


def _holding_pictures(parent: Path, names: Iterable[str]) -> list[Path]:
    """The folders of these names. Of several, one of XML or text files is not meant."""
    folders = [path for path in children(parent, names) if path.is_dir()]
    return [path for path in folders if any(walk(path, MASK_SUFFIXES))] or folders[:1]


def _other_masks(photos: Path, named: list[Path], may_be: Callable[[str], object] = bool) -> list[Path]:
    """The folders beside `photos`, of any other name, whose files pair with them and look like masks."""
    found, stems = [], None
    for folder in sorted(photos.parent.iterdir()) if photos.is_dir() else ():
        if folder in (photos, *named) or is_litter(folder.name) or not folder.is_dir() or is_output(folder):
            continue
        files = (
            {}
            if _NOT_TRUTH.search(folder.name) or not may_be(folder.name)
            else dict(islice(walk(folder, MASK_SUFFIXES), _SAMPLED_FILES))
        )
        if files:
            stems = stems or dict(walk(photos, IMAGE_SUFFIXES))
            with suppress(InputError):
                paired = list(pair(stems, files).pairs.values())
                if 2 * len(paired) > len(files) and _is_mask(files[paired[0]], folder):
                    found.append(folder)
    return found


def _is_mask(path: Path, folder: Path) -> bool:
    with suppress(InputError):
        return len(np.unique(read_mask(path))) <= _MOST_IDS
    if path.suffix.lower() in LOSSY_SUFFIXES:
        levels = read_image(path)
        return bool(((levels < 32) | (levels > 223)).mean() > _NEARLY_BINARY and np.ptp(levels) > 223)
    return not _PAINTED_COPY.search(folder.name) and not has_more_colours(path, _MOST_IDS)


def _folder(parent: Path, names: Iterable[str]) -> Path | None:
    return only([path for path in children(parent, names) if path.is_dir()], "Rename or move one.")


def _joined(splits: Iterable[str], kinds: Iterable[str]) -> list[str]:
    return [split + joint + kind for split in splits for kind in kinds for joint in ("_", "-", "")]
