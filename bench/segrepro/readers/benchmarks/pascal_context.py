"""PASCAL-Context: labels for every pixel of VOC 2010's Main train and val images."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from segrepro.catalog.definitions import DatasetDefinition
from segrepro.errors import InputError
from segrepro.protocols import VOID
from segrepro.readers.benchmarks.published import (
    PublishedOptions,
    PublishedReader,
    first_existing,
    options_of,
)
from segrepro.readers.io.matlab import read_matrix
from segrepro.readers.lists import read_class_list

RAW_CLASSES = 459
FREQUENT_IDS = (
    *(2, 9, 18, 19, 22, 23, 25, 31, 33, 34, 44, 45, 46, 59, 65, 68, 72, 80, 85, 98, 104, 105, 113, 115),
    *(144, 158, 159, 162, 187, 189, 207, 220, 232, 258, 259, 260, 284, 295, 296, 308, 324, 326, 347),
    *(349, 354, 355, 360, 366, 368, 397, 415, 416, 420, 424, 427, 440, 445, 454, 458),
)
"""The raw ids of the 59 classes, in order."""

_RAW_FOLDERS = ("trainval", "pascal-context/trainval", "pascal_context/trainval", "context/trainval")
_RAW_NAMES = {"diningtable": "table", "clothes": "cloth", "bedcloth": "bedclothes"}


class ContextOptions(PublishedOptions):
    background: bool = True
    """Whether the other raw labels form class 0, or are void."""


class PascalContext(PublishedReader):
    folders = ("VOCdevkit/VOC2010",)
    markers = ("ImageSets/Main", "ImageSets/SegmentationContext", "trainval", "pascalcontext_val.txt")

    def __init__(self, definition: DatasetDefinition, root: Path) -> None:
        options = options_of(definition, ContextOptions)
        super().__init__(definition, root, options)
        first = int(options.background)
        if len(self.classes) != first + len(FREQUENT_IDS):
            raise InputError(
                f"{definition.source or definition.name} lists {len(self.classes)} classes. "
                "List 60 with background = true under [options], or 59 with background = false."
            )
        self._masks, self._suffix, frequent, others = self._layout()
        self.file_ids = {file_id: first + place for place, file_id in enumerate(frequent)}
        self.file_ids |= dict.fromkeys((one for one in others if one not in frequent), 0 if first else VOID)

    def _layout(self) -> tuple[Path, str, Sequence[int], Sequence[int]]:
        """The masks' folder and suffix, the ids there of the 59 classes, and the ids of everything else."""
        root = self.root.absolute()
        places = (root, root.parent, root.parent.parent)
        raw = first_existing(*(place / folder for place in places for folder in _RAW_FOLDERS))
        if not raw:
            if (folder := root / "SegmentationClassContext").is_dir():
                return folder, ".png", range(1, len(FREQUENT_IDS) + 1), [0]
            if (folder := root / "annotations_detectron2/pc459_val").is_dir():
                return folder, ".tif", [one - 1 for one in FREQUENT_IDS], range(RAW_CLASSES)
            if (folder := root / "annotations_detectron2/pc59_val").is_dir():
                return folder, ".png", self._converted_ids(root / "59_labels.txt"), [255]
        # No label file holds 0, which is free to mean "none of the 59" in a prediction.
        return raw or root / "trainval", ".mat", FREQUENT_IDS, range(RAW_CLASSES + 1)

    def _converted_ids(self, path: Path) -> Sequence[int]:
        """CAT-Seg numbers the classes by their lines in this list, which circulates in two orders."""
        if not path.exists():
            return range(len(FREQUENT_IDS))
        listed = [_RAW_NAMES.get(name, name) for name in read_class_list(path).names]
        frequent = self.classes[-len(FREQUENT_IDS) :]
        if lacking := [name for name in frequent if name not in listed]:
            raise InputError(f'{path} lacks the class "{lacking[0]}". Restore the list that made the masks.')
        return [listed.index(name) for name in frequent]

    def splits(self) -> Sequence[str]:
        return "train", "val"

    def ids(self, split: str) -> Sequence[str]:
        official = self.root / f"ImageSets/Main/{split}.txt"
        others = (
            self.root / f"ImageSets/SegmentationContext/{split}.txt",
            self.root / f"pascalcontext_{split}.txt",
        )
        ids = self.read_ids(first_existing(official, *others) or official, "VOCtrainval_03-May-2010.tar")
        val_only = self._masks.name.endswith("_val")
        self.require(
            self.root / "trainval" if val_only and split == "train" else self._masks, "trainval.tar.gz"
        )
        return ids

    def image_path(self, split: str, image_id: str) -> Path:
        return self.root / "JPEGImages" / f"{image_id}.jpg"

    def mask_path(self, split: str, image_id: str) -> Path:
        return self._masks / f"{image_id}{self._suffix}"

    def mask(self, split: str, image_id: str) -> np.ndarray:
        if self._suffix == ".mat":
            return read_matrix(self.mask_path(split, image_id), "LabelMap")
        return super().mask(split, image_id)
