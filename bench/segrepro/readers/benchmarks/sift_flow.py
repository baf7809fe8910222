"""SIFT-Flow, as Tighe and Lazebnik package it. A label file's `S` holds 0 for void and 1–33."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from segrepro.catalog.definitions import DatasetDefinition
from segrepro.readers.benchmarks.published import (
    Files,
    PublishedOptions,
    PublishedReader,
    counted_from,
    options_of,
)
from segrepro.readers.io.matlab import read_matrix
from segrepro.readers.io.pairing import IMAGE_SUFFIXES

_SCENES = "spatial_envelope_256x256_static_8outdoorcategories"


class SiftFlow(PublishedReader):
    folders = ("SiftFlowDataset", "SiftFlowDataset/SiftFlowDataset", "SiftFlow")
    markers = ("TestSet1.txt", "SemanticLabels")

    def __init__(self, definition: DatasetDefinition, root: Path) -> None:
        super().__init__(definition, root, options_of(definition, PublishedOptions))
        self.file_ids = counted_from(1, len(self.classes), void=0)
        self._images = Files(root / "Images" / _SCENES, IMAGE_SUFFIXES, ".jpg")
        self._masks = Files(root / "SemanticLabels" / _SCENES, {".mat"}, ".mat")

    def splits(self) -> Sequence[str]:
        return "train", "test"

    def ids(self, split: str) -> Sequence[str]:
        test = set(self.read_ids(self.root / "TestSet1.txt", "SiftFlowDataset.zip"))
        return sorted(test if split == "test" else {*self._images.found, *self._masks.found} - test)

    def image_path(self, split: str, image_id: str) -> Path:
        return self._images.path(image_id)

    def mask_path(self, split: str, image_id: str) -> Path:
        return self._masks.path(image_id)

    def mask(self, split: str, image_id: str) -> np.ndarray:
        return read_matrix(self.mask_path(split, image_id), "S")
