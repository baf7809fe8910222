"""One split of a dataset: its images, labels and objects, by position."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from segrepro.errors import InputError
from segrepro.files import digest
from segrepro.protocols import DEPTH_RANGE_MM, Modality, PixelRange, channels_of
from segrepro.readers.io.bands import measure_range, to_bytes
from segrepro.readers.io.decode import is_rotated
from segrepro.readers.io.pairing import is_picture
from segrepro.readers.io.prefetch import in_threads
from segrepro.readers.objects import background_of, components, with_boxes
from segrepro.readers.source import Source

_MEASURED_IMAGES = 200


@dataclass(frozen=True, eq=False)
class Split:
    """Safe to read from several threads."""

    dataset: Source
    name: str
    modality: Modality
    ids: tuple[str, ...] = field(repr=False)
    labelled: bool
    partial: bool
    files: tuple[tuple[Path, ...], ...] = field(repr=False)
    """The files that each sample needs."""
    also_in_train: frozenset[str] = field(default=frozenset(), repr=False)
    """The ids whose photo the training split holds too. Only a published benchmark may have any."""
    pixel_range: PixelRange | None = None
    """Of the model that will see the images."""
    _sizes: dict[str, tuple[str, tuple[int, ...]]] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def generated(self) -> bool:
        return self.dataset.reader.generated

    @cached_property
    def fingerprint(self) -> str:
        """Changes with any image, label or class, and not with where the data is kept."""
        reader = self.dataset.reader
        instances = (reader.instance_path(self.name, image_id) for image_id in self.ids)
        samples = [
            (*files, path) if path and path.exists() else files
            for files, path in zip(self.files, instances, strict=True)
        ]
        hashes = self.dataset.hashes.of(path for files in samples for path in files)
        contents = [hashes[str(path)] for files in samples for path in files]
        return digest([self.dataset.signature, self.name, self.modality, self.ids, contents])

    @cached_property
    def image_digests(self) -> tuple[str, ...]:
        """A hash of each image's pixels as stored, whatever its name, folder, file format or metadata."""
        return tuple(self.dataset.reader.image_digests(self.name, self.ids))

    @cached_property
    def measured_range(self) -> PixelRange | None:
        """The range of each band over evenly spaced images. None if they are ordinary photos."""
        if self.generated or self.modality != "rgb" or not self.files[0]:
            return None

        def measure(_: str) -> str:
            first = self.stored_image(0)
            if first.dtype == np.uint8 and first.shape[2] == 3:
                return "null"
            images = in_threads(self.stored_image, range(0, len(self), -(-len(self) // _MEASURED_IMAGES)))
            return json.dumps(measure_range(images, f"The {self.name} split of {self.dataset.name}"))

        (found,) = self.dataset.hashes.named(
            {f"range {self.fingerprint}": self.files[0][0]}, measure
        ).values()
        return (pairs := json.loads(found)) and tuple(map(tuple, pairs))

    @property
    def channels(self) -> int:
        return channels_of(self.modality, self.pixel_range)

    def within(self, pixel_range: PixelRange | None) -> Split:
        """The same samples, for a model that takes this range."""
        return self if pixel_range in (None, self.pixel_range) else replace(self, pixel_range=pixel_range)

    def take(self, indices: Iterable[int]) -> Split:
        chosen = list(indices)
        ids, files = (tuple(self.ids[i] for i in chosen), tuple(self.files[i] for i in chosen))
        return replace(self, ids=ids, files=files, partial=True)

    def stored_image(self, index: int) -> np.ndarray:
        """(H, W, K), with the bands and the type of its file."""
        image = self.dataset.reader.image(self.name, self.ids[index])
        return self._sized(np.atleast_3d(image), "image", index)

    def image(self, index: int) -> np.ndarray:
        """(H, W, K) uint8, with the channels of the modality."""
        reader, sample = self.dataset.reader, (self.name, self.ids[index])
        layers = []
        if self.modality != "hha":
            image = self.stored_image(index)
            plain = image.dtype == np.uint8 and image.shape[2] == 3 and not self.pixel_range
            layers.append(image if plain else to_bytes(image, self.pixel_range, self._where("image", index)))
        if self.modality == "rgbd":
            layers.append(self._sized(_log_depth(reader.depth(*sample)), "depth", index))
        if "hha" in self.modality:
            layers.append(self._sized(reader.hha(*sample), "depth", index))
        return layers[0] if len(layers) == 1 else np.dstack(layers)

    def labels(self, index: int) -> np.ndarray:
        """(H, W) int16 class indices, or VOID."""
        if not self.labelled:
            raise InputError(f"The {self.name} split of {self.dataset.name} has no labels. Choose another.")
        ids = self.dataset.reader.mask(self.name, self.ids[index])
        return self._sized(self.dataset.from_file_ids(ids, self._where("mask", index)), "mask", index)

    def objects(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """(H, W) instances, with 0 for none, and the (M, 4) float32 x0, y0, x1, y1 of instances 1..M."""
        instances = self.dataset.reader.instances(self.name, self.ids[index])
        if instances is None:
            return with_boxes(components(self.labels(index), background_of(self.dataset.classes)))
        return with_boxes(self._sized(instances, "instance map", index))

    def _where(self, kind: str, index: int) -> str:
        reader, image_id = self.dataset.reader, self.ids[index]
        locate = {"image": reader.image_path, "mask": reader.mask_path, "instance map": reader.instance_path}
        path = locate[kind](self.name, image_id) if kind in locate else None
        if path is None:
            return f"the {kind} of {self.dataset.name} {image_id}"
        return str(path) if path.stem == Path(image_id).name or is_picture(path) else f"{path} ({image_id})"

    def _sized(self, array: np.ndarray, kind: str, index: int) -> np.ndarray:
        """Hold each part of a sample to the size of the first one read, which costs no further reading."""
        height, width = array.shape[:2]
        first, size = self._sizes.setdefault(self.ids[index], (kind, (height, width)))
        if size == (height, width):
            return array
        fix = "Export both at the same size."
        photo = self.dataset.reader.image_path(self.name, self.ids[index])
        if size == (width, height) and is_picture(photo) and is_rotated(photo):
            fix = (
                "The photo has an EXIF rotation that its mask does not share. Turn the mask, or change "
                f"`upright` {self.dataset.reader.among_options}: false reads photos as stored."
            )
        raise InputError(
            f"Sizes differ: {self._where(kind, index)} is {width}×{height}, but "
            f"{self._where(first, index)} is {size[1]}×{size[0]}. {fix}"
        )


def _log_depth(metres: np.ndarray) -> np.ndarray:
    near, far = DEPTH_RANGE_MM
    millimetres = np.clip(np.nan_to_num(metres) * 1000.0, near, far)
    return np.rint(np.log(millimetres / near) * (255 / np.log(far / near))).astype(np.uint8)
