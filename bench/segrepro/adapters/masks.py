"""A folder of predicted masks, so that another program's results can fill a row of a table."""

from collections.abc import Mapping
from pathlib import Path, PurePosixPath

import numpy as np

from segrepro.adapters.support.parameters import checked
from segrepro.errors import InputError
from segrepro.readers.dataset import Dataset
from segrepro.readers.io.decode import Colour, read_mask
from segrepro.readers.io.pairing import find_masks, normalised, some
from segrepro.readers.lists import read_class_list


class Masks:
    """Named as the images are, and holding the dataset's ids or colours, or those of `label_map_path`."""

    @checked
    def __init__(self, classes: int, pretrained: bool, *, path: str, label_map_path: str = "") -> None:
        self._folder = Path(path)
        self._files = find_masks(self._folder)
        if not self._files:
            raise InputError(f"{path} holds no masks. Give the folder of PNG, TIFF, BMP or .npy files.")
        self._listed = read_class_list(Path(label_map_path)) if label_map_path else None
        self._colours: Mapping[Colour, int] | None = None
        if self._listed:
            self._colours, self.class_names = self._listed.colours, self._listed.names
        self._owners: dict[str, str] = {}

    def read_as(self, dataset: Dataset) -> None:
        """Give each colour the id that `dataset` has for its class, as `score` does."""
        self._colours = dataset.reader.colours
        if self._listed and self._listed.colours:
            indices = np.array([self._listed.file_ids[own] for own in self._listed.colours.values()])
            self._colours = dict(
                zip(self._listed.colours, dataset.to_file_ids(indices).tolist(), strict=True)
            )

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
