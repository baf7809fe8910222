"""A folder of predicted masks, so that another program's results can fill a row of a table."""

from pathlib import Path, PurePosixPath

import numpy as np

from segrepro.adapters.parameters import checked
from segrepro.errors import InputError
from segrepro.readers.decode import read_mask
from segrepro.readers.lists import read_class_list
from segrepro.readers.pairing import find_masks, normalised, some


class Masks:
    """Named as the images are, and holding the dataset's ids, or the colours of `label_map_path`."""

    @checked
    def __init__(self, classes: int, pretrained: bool, *, path: str, label_map_path: str = "") -> None:
        self._folder = Path(path)
        self._files = find_masks(self._folder)
        if not self._files:
            raise InputError(f"{path} holds no masks. Give the folder of PNG, TIFF, BMP or .npy files.")
        self._colours = None
        if label_map_path:
            listed = read_class_list(Path(label_map_path))
            self._colours, self.class_names = listed.colours, listed.names
        self._owners: dict[str, str] = {}

    @property
    def ids(self) -> list[str]:
        return list(self._files)

    def mask(self, image_id: str) -> np.ndarray:
        image_id = normalised(image_id)
        stem = image_id if image_id in self._files else PurePosixPath(image_id).name
        if stem not in self._files:
            raise InputError(
                f"{self._folder} has no prediction for {image_id}; it has {some(self._files)}. "
                "Name each prediction as its image is named, extension aside."
            )
        if (owner := self._owners.setdefault(stem, image_id)) != image_id:
            raise InputError(
                f"{self._files[stem]} could be the prediction for {owner} or for {image_id}. "
                "Put the predictions in the same subfolders as their images."
            )
        return read_mask(self._files[stem], self._colours)
