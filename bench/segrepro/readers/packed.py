"""Samples that came from memory, packed into one file so that any job can read them in any order."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from segrepro.catalog.definitions import DatasetDefinition
from segrepro.protocols import OWN_DEFINITION, VOID
from segrepro.readers.io.fingerprint import pixel_digest
from segrepro.readers.reader import Reader

PIXELS, INDEX = "pixels.bin", "index.json"

_BYTES_PER_PIXEL = 5  # RGB, and an int16 label


def pack(
    samples: Iterable[tuple[np.ndarray, np.ndarray]], folder: Path, split: str, classes: Sequence[str]
) -> None:
    """Make `folder` a dataset with one split, from (H, W, 3) uint8 images and (H, W) labels."""
    rows = []
    with (folder / PIXELS).open("wb") as file:
        for image, labels in samples:
            file.write(image.tobytes() + labels.astype("<i2").tobytes())
            rows.append([*labels.shape, pixel_digest(image)])
    index = {"split": split, "classes": list(classes), "samples": rows}
    (folder / INDEX).write_text(json.dumps(index), encoding="utf-8")
    definition = f'reader = "{__name__}:Packed"\nreport_split = "{split}"\n'
    (folder / OWN_DEFINITION).write_text(definition, encoding="utf-8")


class Packed(Reader):
    """An image's id is its position."""

    def __init__(self, definition: DatasetDefinition, root: Path) -> None:
        super().__init__(definition, root)
        index = json.loads((root / INDEX).read_text(encoding="utf-8"))
        self._split, self._samples, self.classes = index["split"], index["samples"], tuple(index["classes"])
        self._starts = (
            np.cumsum([0, *(height * width for height, width, _ in self._samples)]) * _BYTES_PER_PIXEL
        )
        self.file_ids = {label: label for label in (*range(len(self.classes)), VOID)}

    def splits(self) -> Sequence[str]:
        return (self._split,)

    def ids(self, split: str) -> Sequence[str]:
        digits = len(str(len(self._samples) - 1))
        return [f"{position:0{digits}}" for position in range(len(self._samples))]

    def image_path(self, split: str, image_id: str) -> Path:
        return self.root / PIXELS

    def mask_path(self, split: str, image_id: str) -> Path:
        return self.root / INDEX  # It holds the sizes, so it belongs in the fingerprint too.

    def image(self, split: str, image_id: str) -> np.ndarray:
        height, width, _ = self._samples[int(image_id)]
        start = self._starts[int(image_id)]
        return np.fromfile(self.root / PIXELS, np.uint8, 3 * height * width, offset=start).reshape(
            height, width, 3
        )

    def mask(self, split: str, image_id: str) -> np.ndarray:
        height, width, _ = self._samples[int(image_id)]
        start = self._starts[int(image_id)] + 3 * height * width
        return np.fromfile(self.root / PIXELS, "<i2", height * width, offset=start).reshape(height, width)

    def image_digests(self, split: str, ids: Sequence[str]) -> list[str]:
        return [self._samples[int(image_id)][2] for image_id in ids]
