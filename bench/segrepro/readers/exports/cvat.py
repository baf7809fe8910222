"""CVAT's "Segmentation mask 1.1" export: masks painted in the colours of labelmap.txt."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from segrepro.errors import InputError
from segrepro.readers.folder import Folder
from segrepro.readers.io.colours import Colour
from segrepro.readers.io.decode import image_size, read_mask
from segrepro.readers.io.pairing import some
from segrepro.readers.io.palette import palette
from segrepro.readers.layout import POOL, Place
from segrepro.readers.lists import ClassList, read_class_list, read_split_list
from segrepro.readers.objects import background_of


class CVAT(Folder):
    markers = ("labelmap.txt",)

    def find_places(self) -> dict[str, Place]:
        # An export may come without its images, which users then add in a folder of their own naming.
        return super().find_places() or {
            POOL: Place(self.root / "JPEGImages", self.root / "SegmentationClass")
        }

    def find_class_list(self) -> ClassList:
        listed = read_class_list(self.root / "labelmap.txt")
        return listed if listed.colours else replace(listed, colours=_voc_colours(len(listed.file_ids)))

    def mask_path(self, split: str, image_id: str) -> Path:
        """CVAT lists a frame without annotations and writes no mask for it, so its photo stands in."""
        found = self.found(split)
        if image_id not in found.masks and image_id in found.images and image_id in self._exported:
            return found.images[image_id]
        return super().mask_path(split, image_id)

    def mask(self, split: str, image_id: str) -> np.ndarray:
        if (path := self.mask_path(split, image_id)) != self.image_path(split, image_id):
            return super().mask(split, image_id)
        if (background := background_of(self.classes)) is None:
            raise InputError(
                f"{path} has no mask, and labelmap.txt has no background to give it. Add either."
            )
        file_id = next(own for own, index in (self.file_ids or {}).items() if index == background)
        return np.full(image_size(path, upright=self.options.upright is not False), file_id)

    def notes(self) -> list[str]:
        masked = {image_id for key in self.places for image_id in self.found(key).masks}
        empty = sorted(self._exported - masked)
        note = f"{len(empty):,} frames have no annotations, and are all background: {some(empty)}."
        return [*super().notes(), *([note] if empty else [])]

    @cached_property
    def _exported(self) -> set[str]:
        lists = (self.root / "ImageSets/Segmentation").glob("[!.]*.txt")
        return {image_id for path in lists for image_id in read_split_list(path)}

    def instance_path(self, split: str, image_id: str) -> Path:
        return self.root / "SegmentationObject" / f"{image_id}.png"

    def instances(self, split: str, image_id: str) -> np.ndarray | None:
        path = self.instance_path(split, image_id)
        return read_mask(path, self._instance_colours) if path.exists() else None

    @cached_property
    def _instance_colours(self) -> dict[Colour, int]:
        return _voc_colours(256)


def _voc_colours(count: int) -> dict[Colour, int]:
    return {(red, green, blue): index for index, (red, green, blue) in enumerate(palette(count).tolist())}
