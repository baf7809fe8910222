"""ADE20K's scene parsing set. Its masks hold 0 for void and 1–150; Detectron2's hold 0–149 and 255."""

from collections.abc import Sequence
from pathlib import Path

from segrepro.catalog.definitions import DatasetDefinition
from segrepro.readers.benchmarks.published import (
    Files,
    PublishedOptions,
    PublishedReader,
    counted_from,
    options_of,
)
from segrepro.readers.io.pairing import IMAGE_SUFFIXES, MASK_SUFFIXES

_FOLDERS = {"train": "training", "val": "validation"}


class ADE20K(PublishedReader):
    folders = ("ADEChallengeData2016", "ade/ADEChallengeData2016")
    markers = tuple(
        f"{kind}/{split}" for kind in ("annotations", "annotations_detectron2") for split in _FOLDERS.values()
    )

    def __init__(self, definition: DatasetDefinition, root: Path) -> None:
        super().__init__(definition, root, options_of(definition, PublishedOptions))
        masks, converted = root / "annotations", root / "annotations_detectron2"
        self.file_ids = counted_from(1, len(self.classes), void=0)
        if converted.is_dir() and not masks.is_dir():
            masks, self.file_ids = converted, counted_from(0, len(self.classes), void=255)
        folders = _FOLDERS.items()
        self._images = {
            split: Files(root / "images" / name, IMAGE_SUFFIXES, ".jpg") for split, name in folders
        }
        self._masks = {split: Files(masks / name, MASK_SUFFIXES, ".png") for split, name in folders}

    def splits(self) -> Sequence[str]:
        return tuple(_FOLDERS)

    def ids(self, split: str) -> Sequence[str]:
        self.require(self._masks[split].folder, "ADEChallengeData2016.zip")
        return sorted({*self._images[split].found, *self._masks[split].found})

    def image_path(self, split: str, image_id: str) -> Path:
        return self._images[split].path(image_id)

    def mask_path(self, split: str, image_id: str) -> Path:
        return self._masks[split].path(image_id)
