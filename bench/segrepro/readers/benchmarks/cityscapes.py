"""Cityscapes' fine annotations, scored over the benchmark's 19 classes."""

from pathlib import Path

import numpy as np

from segrepro.errors import InputError
from segrepro.protocols import VOID
from segrepro.readers.folder import Folder, Found
from segrepro.readers.io.decode import read_mask
from segrepro.readers.io.names import SHARED
from segrepro.readers.io.pairing import IMAGE_SUFFIXES, by_stem, walk
from segrepro.readers.layout import Place, divided
from segrepro.readers.lists import ClassList

CLASSES = {
    7: "road",
    8: "sidewalk",
    11: "building",
    12: "wall",
    13: "fence",
    17: "pole",
    19: "traffic light",
    20: "traffic sign",
    21: "vegetation",
    22: "terrain",
    23: "sky",
    24: "person",
    25: "rider",
    26: "car",
    27: "truck",
    28: "bus",
    31: "train",
    32: "motorcycle",
    33: "bicycle",
}
_PHOTO, _MASK = "_leftImg8bit", "_gtFine_labelIds"
_FIRST_INSTANCE = 1000
"""Below this, an id in an instance map marks stuff or a crowd."""


class Cityscapes(Folder):
    """An image's id is its stem, without the city's folder: the stem already names the city."""

    folders = ("cityscapes", "Cityscapes")
    markers = ("gtFine", "leftImg8bit")

    def find_places(self) -> dict[str, Place]:
        return divided(Place(self.root / "leftImg8bit", self.root / "gtFine"))

    def find_class_list(self) -> ClassList:
        if (self.root / "label_colors.txt").exists():
            raise InputError(
                f"{self.root / 'label_colors.txt'} gives classes other than Cityscapes' own. "
                'Export the dataset from CVAT as "Segmentation mask 1.1".'
            )
        indices = {file_id: index for index, file_id in enumerate(CLASSES)}
        return ClassList(tuple(CLASSES.values()), dict.fromkeys((*range(34), 255), VOID) | indices)

    def find_files(self, place: Place) -> Found:
        images, repeated_images = _ending_in(_PHOTO, place.images)
        masks, repeated_masks = _ending_in(_MASK, place.masks)
        return Found(images, masks, (SHARED + _PHOTO, SHARED + _MASK), repeated_images + repeated_masks)

    def labelled(self, split: str) -> bool:
        # The test split's masks mark only what is ignored.
        return split != "test"

    def image_path(self, split: str, image_id: str) -> Path:
        return self.found(split).images.get(image_id) or _usual(self.place(split).images, image_id, _PHOTO)

    def mask_path(self, split: str, image_id: str) -> Path:
        return self.found(split).masks.get(image_id) or _usual(self.place(split).masks, image_id, _MASK)

    def instance_path(self, split: str, image_id: str) -> Path:
        mask = self.mask_path(split, image_id)
        return mask.with_name(mask.name.replace("_labelIds", "_instanceIds"))

    def instances(self, split: str, image_id: str) -> np.ndarray | None:
        path = self.instance_path(split, image_id)
        if not path.exists():
            return None
        ids = read_mask(path).astype(np.int32)
        return np.where((ids >= _FIRST_INSTANCE) & np.isin(ids // _FIRST_INSTANCE, list(CLASSES)), ids, 0)


def _ending_in(ending: str, folder: Path) -> tuple[dict[str, Path], list[str]]:
    files = walk(folder, IMAGE_SUFFIXES) if folder.is_dir() else ()
    return by_stem(
        (path.stem.removesuffix(ending) + _PHOTO, path) for stem, path in files if stem.endswith(ending)
    )


def _usual(folder: Path, image_id: str, ending: str) -> Path:
    return folder / image_id.partition("_")[0] / f"{image_id.removesuffix(_PHOTO)}{ending}.png"
