"""A folder of predicted masks, so that another program's results can fill a row of a table."""

from pathlib import Path

import numpy as np

from segrepro.adapters.support.parameters import checked
from segrepro.errors import InputError
from segrepro.readers.io.decode import read_mask
from segrepro.readers.io.pairing import find_masks
from segrepro.readers.lists import read_class_list


class Masks:
    """Named as the images are, and holding the dataset's ids or colours, or those of `label_map_path`.

    The harness pairs and scores the folder `predictions` as `segrepro score` does.
    """

    @checked
    def __init__(self, classes: int, pretrained: bool, *, path: str, label_map_path: str = "") -> None:
        self.predictions, self.label_map_path = Path(path), label_map_path
        self.ids = find_masks(self.predictions)
        if not self.ids:
            raise InputError(f"{path} holds no masks. Give the folder of PNG, TIFF, BMP or .npy files.")
        self.numbering = read_class_list(Path(label_map_path)) if label_map_path else None
        self.class_names = self.numbering and self.numbering.names

    def mask(self, image_id: str) -> np.ndarray:
        return read_mask(self.ids[image_id], self.numbering.colours if self.numbering else None)
