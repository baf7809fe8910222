"""Roboflow's "Semantic Segmentation Masks" export: X.jpg, X_mask.png and _classes.csv in each split."""

import numpy as np

from segrepro.errors import InputError
from segrepro.readers.folder import Folder
from segrepro.readers.io.decode import image_size
from segrepro.readers.layout import Place, split_folders
from segrepro.readers.lists import ClassList, read_class_list

CLASS_LIST = "_classes.csv"


class Roboflow(Folder):
    markers = tuple(f"{split}/{CLASS_LIST}" for split in ("train", "valid", "test"))

    def find_places(self) -> dict[str, Place]:
        return {split: Place(folder, folder) for split, folder in split_folders(self.root).items()}

    def mask(self, split: str, image_id: str) -> np.ndarray:
        """An export that resizes its photos leaves their empty masks at the size that they had."""
        ids, photo = super().mask(split, image_id), self.image_path(split, image_id)
        return ids if ids.any() or not photo.exists() else np.zeros(image_size(photo), np.uint8)

    def find_class_list(self) -> ClassList | None:
        paths = [place.masks / CLASS_LIST for place in self.places.values()]
        lists = {path: read_class_list(path) for path in paths if path.exists()}
        first = next(iter(lists), None)
        for path, listed in lists.items():
            if first and listed != lists[first]:
                raise InputError(
                    f"{first} and {path} list different classes. Export all the splits together."
                )
        return lists[first] if first else None
