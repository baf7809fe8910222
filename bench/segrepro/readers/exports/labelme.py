"""The output of labelme's labelme2voc.py: palette masks, class_names.txt and no splits."""

from pathlib import Path

import numpy as np

from segrepro.readers.folder import Folder
from segrepro.readers.io.decode import read_mask
from segrepro.readers.layout import POOL, Place


class Labelme(Folder):
    markers = ("class_names.txt",)
    usual_void = (-1,)

    def find_places(self) -> dict[str, Place]:
        return {POOL: Place(self.root / "JPEGImages", self._pictures("SegmentationClass"))}

    def instance_path(self, split: str, image_id: str) -> Path:
        return self._pictures("SegmentationObject") / f"{image_id}.png"

    def instances(self, split: str, image_id: str) -> np.ndarray | None:
        path = self.instance_path(split, image_id)
        if not path.exists():
            return None
        instances = read_mask(path)
        return np.where(instances == 255, 0, instances)

    def _pictures(self, name: str) -> Path:
        """The folder of PNG masks, which before labelme 5.4 was not the one with the plain name."""
        older = self.root / f"{name}PNG"
        return older if older.is_dir() else self.root / name
