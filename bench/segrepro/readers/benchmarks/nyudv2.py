"""NYUDv2 with 40 classes, from the official HDF5 file or from folders of pictures.

Either way, a mask holds 0 for void and 1–40.
"""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from pydantic import NonNegativeInt

from segrepro.catalog.definitions import DatasetDefinition
from segrepro.errors import InputError
from segrepro.protocols import Modality
from segrepro.readers.benchmarks.hha import Camera, encode_hha
from segrepro.readers.benchmarks.published import (
    Files,
    PublishedOptions,
    PublishedReader,
    counted_from,
    first_existing,
    options_of,
)
from segrepro.readers.io.decode import as_ids, read_image
from segrepro.readers.io.matlab import read_frame, read_matrix
from segrepro.readers.io.pairing import IMAGE_SUFFIXES, MASK_SUFFIXES

FRAME = (480, 640)
CAMERA = Camera(518.857901, 519.469611, 325.582449 - 1, 253.736166 - 1)
"""The colour camera of the dataset's toolbox, which counts pixels from 1."""

_LABELLED = "nyu_depth_v2_labeled.mat"
_OFFICIAL = "the official download"
_ID_PREFIX, _ID_OFFSET = "img_", 5000
"""Gupta et al. call frame 1 img_5001, and most copies follow them."""


class NYUOptions(PublishedOptions):
    crop: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt, NonNegativeInt] = (0, FRAME[0], 0, FRAME[1])
    """The first and one past the last row, then the same for columns."""


class NYUDv2(PublishedReader):
    folders = ("nyudv2", "NYUDv2", "NYUDepthv2", "nyu_depth_v2", "nyuv2")
    markers = (_LABELLED, "splits.mat", "labels40", "Label")

    def __init__(self, definition: DatasetDefinition, root: Path) -> None:
        options = options_of(definition, NYUOptions)
        super().__init__(definition, root, options)
        self._crop = top, bottom, left, right = options.crop
        if not (top < bottom <= FRAME[0] and left < right <= FRAME[1]):
            raise InputError(
                f"{definition.source or definition.name}, options, crop: {list(self._crop)} is not within a "
                f"frame. Give [top, bottom, left, right], at most [0, {FRAME[0]}, 0, {FRAME[1]}]."
            )
        self.file_ids = counted_from(1, len(self.classes), void=0)
        self._container = root / _LABELLED
        self._mapping = root / "classMapping40.mat"
        masks = first_existing(root / "labels40", root / "Label")
        self._official = self._container.exists() or masks is None
        self._images = Files(first_existing(root / "RGB") or root / "images", IMAGE_SUFFIXES, ".jpg")
        self._masks = Files(masks or root / "labels40", MASK_SUFFIXES, ".png")
        self._encoded = Files(root / "HHA", IMAGE_SUFFIXES, ".jpg")

    def splits(self) -> Sequence[str]:
        return "train", "test"

    def ids(self, split: str) -> Sequence[str]:
        listed, indexed = self.root / f"{split}.txt", self.root / "splits.mat"
        if self._official:
            self.require(self._container, _OFFICIAL)
            self.require(self._mapping, "the nyuv2-meta-data repository")
        elif listed.exists():
            return self.read_ids(listed, _OFFICIAL)
        numbers = read_matrix(self.require(indexed, _OFFICIAL), f"{split}Ndxs").ravel().tolist()
        return [f"{_ID_PREFIX}{_ID_OFFSET + number}" for number in numbers]

    def image_path(self, split: str, image_id: str) -> Path:
        return self._container if self._official else self._images.path(image_id)

    def mask_path(self, split: str, image_id: str) -> Path:
        return self._container if self._official else self._masks.path(image_id)

    def instance_path(self, split: str, image_id: str) -> Path | None:
        # The instances are in the container. Naming the mapping here puts it into the split's fingerprint.
        return self._mapping if self._official else None

    def depth_paths(self, split: str, image_id: str, modality: Modality) -> Sequence[Path]:
        if modality != "rgbd" and not self._official and self._encoded.found:
            return [self._encoded.path(image_id)]
        # Converted copies scale their depth in ways that they do not record, some image by image.
        self.require(self._container, f'{_OFFICIAL} and holds the metric depth of the "{modality}" input')
        return []

    def image(self, split: str, image_id: str) -> np.ndarray:
        if self._official:
            return self._frame("images", image_id)
        return self.scored_part(super().image(split, image_id), self.image_path(split, image_id))

    def mask(self, split: str, image_id: str) -> np.ndarray:
        if not self._official:
            return self.scored_part(super().mask(split, image_id), self.mask_path(split, image_id))
        raw = as_ids(self._frame("labels", image_id), self._container)
        if raw.max() >= len(self._forty):
            raise InputError(
                f"{self._container} ({image_id}) holds the label {raw.max()}, but {self._mapping} maps only "
                f"1 to {len(self._forty) - 1}. Replace both with the official copies."
            )
        return self._forty[raw]

    def instances(self, split: str, image_id: str) -> np.ndarray | None:
        if not self._official:
            return None
        raw, numbers = (self._frame(name, image_id).astype(np.int32) for name in ("labels", "instances"))
        # Each raw class numbers its own instances from 1.
        return np.where(raw > 0, raw * (numbers.max() + 1) + numbers, 0)

    def depth(self, split: str, image_id: str) -> np.ndarray:
        return self._frame("depths", image_id)

    def hha(self, split: str, image_id: str) -> np.ndarray:
        if not self._official:
            path = self._encoded.path(image_id)
            return self.scored_part(read_image(path), path)
        top, _, left, _ = self._crop
        camera = CAMERA._replace(centre_x=CAMERA.centre_x - left, centre_y=CAMERA.centre_y - top)
        return encode_hha(self.depth(split, image_id), camera, self._frame("rawDepths", image_id) > 0)

    @cached_property
    def _forty(self) -> np.ndarray:
        """The class, 1–40, of each raw label. 0 stays void."""
        return np.insert(read_matrix(self._mapping, "mapClass").ravel(), 0, 0)

    def _frame(self, name: str, image_id: str) -> np.ndarray:
        index = int(image_id.removeprefix(_ID_PREFIX)) - _ID_OFFSET - 1
        return self.scored_part(read_frame(self._container, name, index), self._container)

    def scored_part(self, pixels: np.ndarray, where: object) -> np.ndarray:
        top, bottom, left, right = self._crop
        height, width = pixels.shape[:2]
        if (height, width) == FRAME:
            return np.ascontiguousarray(pixels[top:bottom, left:right])
        if (height, width) == (bottom - top, right - left):
            return pixels
        raise InputError(
            f"{where} is {width}×{height}. Use whole frames, {FRAME[1]}×{FRAME[0]}, or ones already cropped "
            f"to {right - left}×{bottom - top}."
        )
