"""A split decoded once into one file, from which training reads only the rows it needs."""

from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np
from filelock import FileLock

from segrepro.files import PARTIAL_SUFFIX, digest, replacing
from segrepro.progress import track
from segrepro.protocols import VOID
from segrepro.readers.dataset import Split
from segrepro.readers.io.prefetch import in_threads

_LAYOUT_VERSION = 1


class _Sample(NamedTuple):
    pixels: np.ndarray
    class_pixels: np.ndarray
    boxes: np.ndarray


class Decoded:
    """A decoded split on disk. Each pixel is `depth` bytes: channels, label less VOID, any instance.

    Rows are read with plain reads and not mapped, so memory use does not grow with the dataset.
    """

    def __init__(self, split: Split, cache: Path, *, objects: bool) -> None:
        self.classes = len(split.dataset.classes)
        self.channels = split.channels
        self.label_bytes = 1 if self.classes < 256 else 2
        self.depth = self.channels + self.label_bytes + 2 * objects
        self._objects = objects
        name = digest(
            [_LAYOUT_VERSION, split.fingerprint, split.modality, objects, *(split.pixel_range or ())]
        )
        self.path = cache / f"{name}.pixels"
        self._index = cache / f"{name}.npz"
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / f"{name}.lock"):
            if not self._load():
                for abandoned in cache.glob(f".{name}.*{PARTIAL_SUFFIX}"):
                    abandoned.unlink()
                self._write(split)
                self._load()

    def rows(self, image: int, top: int, bottom: int) -> np.ndarray:
        """(bottom - top, W, depth) uint8."""
        row_bytes = int(self.sizes[image, 1]) * self.depth
        start = int(self.offsets[image]) + top * row_bytes
        flat = np.fromfile(self.path, np.uint8, (bottom - top) * row_bytes, offset=start)
        if len(flat) < (bottom - top) * row_bytes:
            raise OSError("the file has been cut short")
        return flat.reshape(bottom - top, -1, self.depth)

    def boxes(self, image: int) -> np.ndarray:
        return self._boxes[self._box_starts[image] : self._box_starts[image + 1]]

    def _load(self) -> bool:
        """Open the cache. False if it is absent, or was cut short."""
        try:
            with np.load(self._index) as index:
                self.sizes: np.ndarray = index["sizes"]
                self.class_pixels: np.ndarray = index["class_pixels"]
                """A row (image, class, pixels) for each class that an image holds."""
                self._boxes, self._box_starts = index["boxes"], index["box_starts"]
            self.offsets = np.concatenate([[0], np.cumsum(self.sizes.prod(axis=1) * self.depth)])
            return self.path.stat().st_size == self.offsets[-1]
        except (OSError, EOFError, ValueError, BadZipFile):
            return False

    def _write(self, split: Split) -> None:
        sizes, class_pixels, boxes = [], [], []
        samples = in_threads(lambda image: self._decode(split, image), range(len(split)))
        with replacing(self.path) as draft, draft.open("wb") as file:
            for sample in track(samples, f"Decoding {split.dataset.name}/{split.name}", len(split)):
                file.write(sample.pixels.data)
                sizes.append(sample.pixels.shape[:2])
                class_pixels.append(sample.class_pixels)
                boxes.append(sample.boxes)
        with replacing(self._index) as draft, draft.open("wb") as file:
            np.savez(
                file,
                sizes=np.array(sizes, np.int64),
                class_pixels=np.concatenate(class_pixels),
                boxes=np.concatenate(boxes),
                box_starts=np.cumsum([0, *map(len, boxes)]),
            )

    def _decode(self, split: Split, image: int) -> _Sample:
        photo, labels = split.image(image), split.labels(image)
        shifted = labels - VOID
        planes = [photo, _bytes(shifted, self.label_bytes)]
        boxes = np.empty((0, 4), np.float32)
        if self._objects:
            instances, boxes = split.objects(image)
            planes.append(_bytes(instances, 2))
        counts = np.bincount(shifted.ravel())[1:]
        held = np.flatnonzero(counts)
        class_pixels = np.stack([np.full_like(held, image), held, counts[held]], axis=1)
        pixels = np.ascontiguousarray(np.concatenate(planes, axis=2))
        return _Sample(pixels, class_pixels, boxes)


def _bytes(values: np.ndarray, width: int) -> np.ndarray:
    return values.astype(f"<u{width}", order="C").view(np.uint8).reshape(*values.shape, width)
