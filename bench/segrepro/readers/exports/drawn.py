"""Masks painted from a list of shapes, under one rule for overlaps, boxes and what no shape covers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from segrepro.errors import InputError
from segrepro.protocols import VOID
from segrepro.readers.exports.indexed import Indexed, IndexOptions, distinct, library
from segrepro.readers.io.opening import check_size
from segrepro.readers.lists import MAX_FILE_ID, ClassList
from segrepro.readers.objects import background_of

Size = tuple[int, int]
"""Height and width."""


class DrawingOptions(IndexOptions):
    """docs/formats.md explains each field."""

    overlaps: Literal["smallest", "last", "void"] = "smallest"
    boxes: Literal["fill", "void", "skip"] | None = None


@dataclass(frozen=True)
class Shape:
    file_id: int
    draw: Callable[[], np.ndarray]
    """Gives an (H, W) array that is not zero inside the shape."""
    is_box: bool = False


class Drawn(Indexed):
    options_type = DrawingOptions
    options: DrawingOptions
    background_id = 0

    def shapes(self, split: str, image_id: str) -> tuple[Size, Sequence[Shape]]:
        """The image's size, and its shapes in the file's order."""
        raise NotImplementedError

    def mask(self, split: str, image_id: str) -> np.ndarray:
        owners, file_ids = self._painted(split, image_id)
        return np.array(file_ids, np.min_scalar_type(max(file_ids)))[owners]

    def instances(self, split: str, image_id: str) -> np.ndarray:
        owners, file_ids = self._painted(split, image_id)
        not_objects = self.background_id, self._void_id
        return np.array([number * (each not in not_objects) for number, each in enumerate(file_ids)])[owners]

    def faults(self) -> list[str]:
        """The checks of mask files do not apply."""
        return []

    def with_background(self, names: Mapping[int, str], where: object) -> tuple[ClassList, int]:
        """The classes with a background among them, and what to add to the format's ids to free 0 for it."""
        ids = sorted(names)
        classes, shift = distinct((names[each] for each in ids), where), 0
        if ids and not 0 <= ids[0] <= ids[-1] < MAX_FILE_ID:
            raise InputError(f"{where} has class ids outside 0 to {MAX_FILE_ID - 1:,}. Renumber them.")
        if (index := background_of(classes)) is None:
            shift = int(0 in names)
            ids, classes = [0, *(each + shift for each in ids)], ("background", *classes)
        self.background_id = ids[index or 0]
        return ClassList(classes, {file_id: index for index, file_id in enumerate(ids)}), shift

    def require_rule_for_boxes(self, where: object) -> None:
        if self.options.boxes is None:
            raise InputError(
                f"{where} is a box, with no outline. If this is a detection export, export it again for "
                f'segmentation. Otherwise, {self.among_options}, set `boxes = "fill"` to '
                'paint boxes in their class, `boxes = "void"` to leave them unscored, or `boxes = "skip"`.'
            )

    def _chosen_classes(self) -> ClassList:
        if self.options.class_list:
            raise InputError(
                f"{self._where}, [options]: the export names its own classes. "
                "In place of `class_list`, give `classes` and a `map` to them."
            )
        return super()._chosen_classes()

    @cached_property
    def _void_id(self) -> int | None:
        void_ids = [file_id for file_id, index in (self.file_ids or {}).items() if index == VOID]
        if not void_ids and "void" in (self.options.overlaps, self.options.boxes):
            raise InputError(
                f'{self._where}, [options]: "void" needs an id for it. Set `void` to a free one.'
            )
        return max(void_ids, default=None)

    def _painted(self, split: str, image_id: str) -> tuple[np.ndarray, list[int]]:
        """(H, W) places in a list of file ids: the background's, each shape's, and void."""
        size, shapes = self.shapes(split, image_id)
        check_size(*size, f"{self.root}, {image_id}")
        rule, void_id = self.options.boxes, self._void_id or 0
        shapes = [shape for shape in shapes if not (shape.is_box and rule == "skip")]
        ids = [void_id if shape.is_box and rule == "void" else shape.file_id for shape in shapes]
        file_ids = [self.background_id, *ids, void_id]
        patches = [(number, *_cropped(shape.draw())) for number, shape in enumerate(shapes, start=1)]
        if self.options.overlaps == "smallest":
            patches.sort(key=lambda patch: -np.count_nonzero(patch[2]))
        owners = np.zeros(size, np.min_scalar_type(len(file_ids)))
        for number, window, inside in patches:
            if self.options.overlaps == "void":
                under = owners[window][inside]
                agrees = (under == 0) | (np.take(file_ids, under) == file_ids[number])
                owners[window][inside] = np.where(agrees, number, len(file_ids) - 1)
            else:
                np.copyto(owners[window], number, where=inside)
        return owners, file_ids


def pycocotools() -> Any:
    return library("pycocotools.mask", "coco")


def fill_polygons(polygons: Sequence[np.ndarray], size: Size, where: object) -> np.ndarray:
    """The union of polygons, each x, y, x, y… in pixels, as pycocotools fills it."""
    # pycocotools would take two points for a box, and its memory grows with a polygon's perimeter.
    polygons = [polygon for polygon in polygons if polygon.size >= 6]
    if not polygons:
        return np.zeros(size, np.uint8)
    if any(each.ndim > 1 or each.size % 2 or not np.abs(each).max() <= 10 * max(size) for each in polygons):
        raise InputError(f"{where} is not a list of x, y pairs near the image. Correct or remove it.")
    coder = pycocotools()
    return decode_runs(coder.merge(coder.frPyObjects([polygon.tolist() for polygon in polygons], *size)))


def decode_runs(runs: dict[str, Any]) -> np.ndarray:
    return pycocotools().decode(runs)


def corners(left: float, top: float, width: float, height: float) -> np.ndarray:
    return np.array([[left, top], [left + width, top], [left + width, top + height], [left, top + height]])


def _cropped(inside: np.ndarray) -> tuple[tuple[slice, slice], np.ndarray]:
    """Keep only a shape's own window, so that memory does not grow with shapes times pixels."""
    rows, columns = np.flatnonzero(inside.max(axis=1)), np.flatnonzero(inside.max(axis=0))
    window = np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1] if len(rows) else np.s_[:0, :0]
    return window, inside[window].astype(bool)
