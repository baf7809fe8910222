"""PASCAL VOC 2012, alone or with SBD's training images. Masks hold 0 for background, 1–20 and 255."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from segrepro.catalog.definitions import DatasetDefinition
from segrepro.protocols import VOID
from segrepro.readers.benchmarks.published import (
    Files,
    PublishedOptions,
    PublishedReader,
    first_existing,
    options_of,
)
from segrepro.readers.io.decode import read_mask
from segrepro.readers.io.matlab import read_matrix

_TRAINVAL = "VOCtrainval_11-May-2012.tar"
_TEST = "VOC2012test.tar (a login is needed to download it)"
_SBD = "SBD's benchmark.tgz"
_SBD_FOLDERS = ("benchmark_RELEASE/dataset", "VOCaug/dataset", "SBD/benchmark_RELEASE/dataset", "SBD", "sbd")
_AUGMENTED_LISTS = (
    "Segmentation/trainaug.txt",
    "Segmentation/train_aug.txt",
    "SegmentationAug/train_aug.txt",
    "Segmentation/aug.txt",
)
_VOID_ID = 255


class VOCOptions(PublishedOptions):
    sbd: bool = False
    """Train on SBD's images as well."""


class VOC(PublishedReader):
    folders = ("VOCdevkit/VOC2012",)
    markers = ("ImageSets/Segmentation", "ImageSets/SegmentationAug", "SegmentationClass")

    def __init__(self, definition: DatasetDefinition, root: Path) -> None:
        options = options_of(definition, VOCOptions)
        super().__init__(definition, root, options)
        self._augmented = options.sbd
        self._lists = root / "ImageSets/Segmentation"
        self._converted = Files(root / "SegmentationClassAug", {".png"}, ".png")
        self._masks = root / "SegmentationClass"
        deeplab_lists, detectron2 = root / "ImageSets/SegmentationAug", root / "annotations_detectron2_bg"
        if not self._lists.is_dir() and deeplab_lists.is_dir():
            self._lists = deeplab_lists
        if self._masks.is_dir():
            return
        # DeepLab's converted folder includes VOC's own masks. mmsegmentation's holds SBD's for the same ids.
        if deeplab_lists.is_dir() and self._converted.folder.is_dir():
            self._masks = self._converted.folder
        elif detectron2.is_dir() and not self._augmented:
            self._masks = detectron2 / "val"
            objects = len(self.classes) - 1
            self.file_ids = {index: index + 1 for index in range(objects)} | {objects: 0, _VOID_ID: VOID}

    def ids(self, split: str) -> Sequence[str]:
        if split == "train" and self._augmented:
            return sorted(self._own_train | self._sbd_train())
        return self._listed(split)

    def labelled(self, split: str) -> bool:
        return split != "test"

    def image_path(self, split: str, image_id: str) -> Path:
        path = self.root / "JPEGImages" / f"{image_id}.jpg"
        if self._from_sbd(split, image_id):
            return first_existing(path, self._sbd / "img" / path.name) or path
        return path

    def mask_path(self, split: str, image_id: str) -> Path:
        if not self._from_sbd(split, image_id):
            return self._masks / f"{image_id}.png"
        if self._has_sbd or not self._converted.found:
            return self._sbd / "cls" / f"{image_id}.mat"
        return self._converted.path(image_id)

    def instance_path(self, split: str, image_id: str) -> Path:
        if self._from_sbd(split, image_id):
            return self._sbd / "inst" / f"{image_id}.mat"
        return self.root / "SegmentationObject" / f"{image_id}.png"

    def mask(self, split: str, image_id: str) -> np.ndarray:
        return _read(self.mask_path(split, image_id), "GTcls")

    def instances(self, split: str, image_id: str) -> np.ndarray | None:
        path = self.instance_path(split, image_id)
        if not path.exists():
            return None
        instances = _read(path, "GTinst")
        return np.where(instances == _VOID_ID, 0, instances)

    def _listed(self, split: str) -> list[str]:
        return self.read_ids(self._lists / f"{split}.txt", _TEST if split == "test" else _TRAINVAL)

    def _from_sbd(self, split: str, image_id: str) -> bool:
        return self._augmented and split == "train" and image_id not in self._own_train

    @cached_property
    def _own_train(self) -> frozenset[str]:
        return frozenset(self._listed("train"))

    @cached_property
    def _sbd(self) -> Path:
        """SBD's folder, or where it would unpack: beside VOCdevkit."""
        root = self.root.absolute()
        places = (root.parent.parent, root.parent, root)
        found = first_existing(*(place / folder / "cls" for place in places for folder in _SBD_FOLDERS))
        if found:
            return found.parent
        return places[0 if root.parent.name == "VOCdevkit" else 1] / _SBD_FOLDERS[0]

    @cached_property
    def _has_sbd(self) -> bool:
        return (self._sbd / "cls").is_dir()

    def _sbd_train(self) -> set[str]:
        if self._has_sbd:
            sbd = [self.read_ids(self._sbd / name, _SBD) for name in ("train.txt", "val.txt")]
            return {*sbd[0], *sbd[1]} - set(self._listed("val"))
        if listed := first_existing(*(self.root / "ImageSets" / name for name in _AUGMENTED_LISTS)):
            return set(self.read_ids(listed, _SBD))
        return set(self._converted.found) - set(self._listed("val"))


def _read(path: Path, struct: str) -> np.ndarray:
    return read_matrix(path, f"{struct}.Segmentation") if path.suffix == ".mat" else read_mask(path)
