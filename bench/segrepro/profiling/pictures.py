"""Image files to time a model on when no dataset is given: the demo's scenes, saved as photographs are."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from segrepro.catalog.definitions import DatasetDefinition
from segrepro.protocols import VOID, Modality
from segrepro.readers.dataset import Dataset, Split
from segrepro.readers.io.decode import read_image, read_mask
from segrepro.readers.reader import Reader
from segrepro.readers.synthetic.demo import Demo

DESCRIPTION = "generated JPEGs"

_PICTURES = 8
_GRAIN = 6
_QUALITY = 90
_VOID_ID = 255
_SPLIT = "train"


def generated_split(folder: Path, size: tuple[int, int], classes: int, modality: Modality) -> Split:
    """Write the files into `folder`, at (height, width). The masks hold the first few of `classes`."""
    definition = DatasetDefinition(name="generated JPEGs", reader="demo", splits={"train": _PICTURES})
    scenes, files = Demo(definition, folder), _Files(definition, folder)
    files.classes = tuple(map(str, range(classes)))
    files.file_ids = {index: index % classes for index in range(len(scenes.classes))} | {_VOID_ID: VOID}
    random = np.random.default_rng(0)

    def resized(array: np.ndarray, resample: Image.Resampling = Image.Resampling.BILINEAR) -> Image.Image:
        return Image.fromarray(array).resize(size[::-1], resample)

    for name, scene in zip(files.ids(_SPLIT), scenes.ids(_SPLIT), strict=True):
        # Without grain, an enlarged picture would decode faster than any photograph.
        grain = random.integers(-_GRAIN, _GRAIN + 1, (*size, 3), np.int16)
        photo = (np.asarray(resized(scenes.image(_SPLIT, scene))) + grain).clip(0, 255).astype(np.uint8)
        Image.fromarray(photo).save(files.image_path(_SPLIT, name), quality=_QUALITY)
        resized(scenes.mask(_SPLIT, scene), Image.Resampling.NEAREST).save(files.mask_path(_SPLIT, name))
        if modality == "rgbd":
            millimetres = (1000 * scenes.depth(_SPLIT, scene)).astype(np.uint16)
            resized(millimetres, Image.Resampling.NEAREST).save(files.depth_path(name))
        elif modality != "rgb":
            resized(scenes.hha(_SPLIT, scene)).save(files.depth_path(name))
    return Dataset(files).survey(_SPLIT, modality)[0]


class _Files(Reader):
    def ids(self, split: str) -> Sequence[str]:
        return [str(number) for number in range(_PICTURES)]

    def image_path(self, split: str, image_id: str) -> Path:
        return self.root / f"{image_id}.jpg"

    def mask_path(self, split: str, image_id: str) -> Path:
        return self.root / f"{image_id}-mask.png"

    def depth_path(self, image_id: str) -> Path:
        return self.root / f"{image_id}-depth.png"

    def depth_paths(self, split: str, image_id: str, modality: Modality) -> Sequence[Path]:
        return [self.depth_path(image_id)]

    def depth(self, split: str, image_id: str) -> np.ndarray:
        return read_mask(self.depth_path(image_id)) / 1000

    def hha(self, split: str, image_id: str) -> np.ndarray:
        return read_image(self.depth_path(image_id))
