"""The feature cache on disk: a frozen trunk's maps for each image of a split, in float16.

Images are read one at a time with plain reads, so memory use does not grow with the dataset.
"""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from segrepro.files import replacing

FEATURES = "features.bin"
FEATURE_INDEX = "features.npz"
VALUE_BYTES = 2


class FeatureCache:
    """A job folder's features. One that is absent or was cut short opens empty."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / FEATURES
        self._index = folder / FEATURE_INDEX
        self.positions: dict[str, int] = {}
        """Of each image id."""
        self.shapes: list[list[list[int]]] = []
        """The (height, width, channels) of each map of each image."""
        self.offsets = [0]
        """Where each image starts in the file, in bytes, and then where the last ends."""
        self.seconds = self.cpu_seconds = 0.0
        """What computing them took, over every attempt."""
        self.weights = self.precision = ""
        """A digest of the weights that computed them, and their precision. Old caches have neither."""
        try:
            with np.load(self._index) as index:
                ids, shapes, times = index["ids"].tolist(), index["shapes"], index["times"].tolist()
                origin = index["origin"].tolist() if "origin" in index else ["", ""]
            ends = np.cumsum(shapes.prod(axis=2).sum(axis=1) * VALUE_BYTES).tolist()
            if self.path.stat().st_size < ends[-1]:
                return
        except (FileNotFoundError, EOFError, ValueError, KeyError, BadZipFile):
            return
        self.positions = {image_id: position for position, image_id in enumerate(ids)}
        self.shapes, self.offsets = shapes.tolist(), [0, *ends]
        self.seconds, self.cpu_seconds = times
        self.weights, self.precision = origin

    def __len__(self) -> int:
        return len(self.shapes)

    def read(self, position: int) -> list[np.ndarray]:
        """One image's (height, width, channels) float16 maps."""
        start, end = self.offsets[position : position + 2]
        count = (end - start) // VALUE_BYTES
        values = np.fromfile(self.path, np.float16, count, offset=start)
        if len(values) < count:
            raise OSError(f"{self.path} has been cut short")
        shapes = self.shapes[position]
        parts = np.split(values, np.cumsum(np.prod(shapes, axis=1))[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]

    def append(self, images: Iterable[tuple[str, Sequence[np.ndarray]]]) -> None:
        """Add each image's contiguous float16 maps. They survive a crash once `commit` has run."""
        with self.path.open("ab") as file:
            file.truncate(self.offsets[-1])  # drop what an earlier attempt never committed
            for image_id, maps in images:
                file.writelines(each.data for each in maps)
                self.positions[image_id] = len(self.shapes)
                self.shapes.append([list(each.shape) for each in maps])
                self.offsets.append(self.offsets[-1] + sum(each.nbytes for each in maps))

    def commit(self) -> None:
        if not self.shapes:
            return
        with self.path.open("rb+") as file:
            os.fsync(file.fileno())
        with replacing(self._index) as draft, draft.open("wb") as index:
            times, origin = [self.seconds, self.cpu_seconds], [self.weights, self.precision]
            np.savez(index, ids=list(self.positions), shapes=self.shapes, times=times, origin=origin)
