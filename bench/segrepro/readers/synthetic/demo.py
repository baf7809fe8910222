"""Generated datasets, which stand in for real ones. A picture is made when it is first read, and kept."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Literal

import numpy as np

from segrepro.catalog.definitions import DatasetDefinition, Definition
from segrepro.errors import InputError
from segrepro.protocols import VOID, Modality
from segrepro.readers.benchmarks.hha import encode_hha
from segrepro.readers.benchmarks.published import options_of
from segrepro.readers.reader import Reader
from segrepro.readers.synthetic import objects, scenes

_KEPT_PICTURES = 1024
_EMPTY_EVERY = 16
_VOID_ID = 255


class DemoOptions(Definition):
    pictures: Literal["scenes", "panoramas", "objects"] = "scenes"


class Demo(Reader):
    generated = True

    def __init__(self, definition: DatasetDefinition, root: Path) -> None:
        super().__init__(definition, root)
        self._pictures = options_of(definition, DemoOptions).pictures
        self.scenes = self._pictures != "objects"
        self.classes = scenes.CLASSES if self.scenes else objects.CLASSES
        self._sizes = {str(split): size for split, size in definition.splits.items()}
        if not self._sizes:
            raise InputError(
                f"{definition.source or definition.name}: say how many pictures to generate, "
                "as in splits = { train = 256, val = 64 }."
            )

    def ids(self, split: str) -> Sequence[str]:
        return [f"{split}_{number:04}" for number in range(self._sizes[split])]

    def labelled(self, split: str) -> bool:
        return self.scenes or split != "test"

    def depth_paths(self, split: str, image_id: str, modality: Modality) -> Sequence[Path]:
        return () if self.scenes else super().depth_paths(split, image_id, modality)

    def image(self, split: str, image_id: str) -> np.ndarray:
        return (_scene(self._pictures, image_id) if self.scenes else _still_life(image_id)).image.copy()

    def mask(self, split: str, image_id: str) -> np.ndarray:
        labels = (_scene(self._pictures, image_id) if self.scenes else _still_life(image_id)).labels
        return np.where(labels == VOID, _VOID_ID, labels).astype(np.uint8)

    def instances(self, split: str, image_id: str) -> np.ndarray | None:
        return None if self.scenes else _still_life(image_id).instances.copy()

    def depth(self, split: str, image_id: str) -> np.ndarray:
        return _scene(self._pictures, image_id).depth_mm / 1000

    def hha(self, split: str, image_id: str) -> np.ndarray:
        return _scene_hha(self._pictures, image_id).copy()


@lru_cache(_KEPT_PICTURES)
def _scene(pictures: str, image_id: str) -> scenes.Scene:
    if pictures == "panoramas":
        return scenes.generate_panorama(f"panorama/{image_id}", _number(image_id))
    return scenes.generate_scene(f"scene/{image_id}")


@lru_cache(_KEPT_PICTURES)
def _scene_hha(pictures: str, image_id: str) -> np.ndarray:
    scene = _scene(pictures, image_id)
    return encode_hha(scene.depth_mm / 1000, scene.camera)


@lru_cache(_KEPT_PICTURES)
def _still_life(image_id: str) -> objects.StillLife:
    empty = _number(image_id) % _EMPTY_EVERY == _EMPTY_EVERY - 1
    return objects.generate_still_life(f"objects/{image_id}", empty)


def _number(image_id: str) -> int:
    return int(image_id.rpartition("_")[2])
