"""CVAT's "Segmentation mask 1.1" export: masks painted in the colours of labelmap.txt."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from segrepro.readers.folder import Folder
from segrepro.readers.io.decode import Colour, read_mask
from segrepro.readers.io.palette import palette
from segrepro.readers.layout import POOL, Place
from segrepro.readers.lists import ClassList, read_class_list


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
