"""COCO JSON: polygons and run lengths, which pycocotools decodes."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from segrepro.errors import InputError
from segrepro.files import read_json
from segrepro.readers.exports.drawn import (
    Drawn,
    Shape,
    Size,
    corners,
    decode_runs,
    fill_polygons,
    pycocotools,
)
from segrepro.readers.exports.indexed import expecting, image_ids, samples
from segrepro.readers.folder import Found
from segrepro.readers.lists import ClassList

_FORMAT = "COCO's format"


@dataclass(frozen=True)
class _Image:
    source: Path
    size: Size
    annotations: list[dict[str, Any]]


class COCO(Drawn):
    kind = "coco"

    def read_index(self) -> dict[str, Found]:
        pycocotools()
        self._images: dict[str, dict[str, _Image]] = {}
        self._names: dict[int, str] = {}
        self._groups: set[int] = set()
        self._used: set[int] = set()
        index = {}
        for split, [path] in self.index_files().items():
            document = read_json(path, object_hook=_compact)
            with expecting(_FORMAT, path):
                self._add_categories(document["categories"], path)
                index[split] = self._add_images(document, path, split)
        return index

    def find_class_list(self) -> ClassList:
        # Roboflow lists the project itself as the parent of its categories.
        unused = self._groups - self._used
        names = {category: name for category, name in self._names.items() if category not in unused}
        listed, self._shift = self.with_background(names, self.root)
        return listed

    def shapes(self, split: str, image_id: str) -> tuple[Size, list[Shape]]:
        image = self._images[self._key(split)][image_id]
        return image.size, [
            Shape(int(each["category_id"]) + self._shift, partial(_draw, each, image), _is_box(each))
            for each in image.annotations
        ]

    def _add_categories(self, categories: list[dict[str, Any]], path: Path) -> None:
        parents = {each.get("supercategory") for each in categories}
        for each in categories:
            category, name = int(each["id"]), each["name"]
            if self._names.setdefault(category, name) != name:
                raise InputError(
                    f'{path} calls category {category} "{name}", which is "{self._names[category]}" '
                    "elsewhere. Export all the splits together."
                )
            if name in parents and each.get("supercategory") != name:
                self._groups.add(category)

    def _add_images(self, document: dict[str, Any], path: Path, split: str) -> Found:
        listed, drawn = document["images"], defaultdict(list)
        categories = {int(each["id"]) for each in document["categories"]}
        for each in document.get("annotations", ()):
            if (category := int(each["category_id"])) not in categories:
                raise InputError(f"{_named(each, path)} has the category {category}, which is not listed.")
            if _is_box(each):
                self.require_rule_for_boxes(_named(each, path))
            self._used.add(category)
            drawn[str(each["image_id"])].append(each)
        own = {str(image["id"]) for image in listed}
        if len(own) < len(listed):
            raise InputError(f"{path} gives two images one id, as a careless merge does. Renumber them.")
        if strays := drawn.keys() - own:
            raise InputError(f"{path} annotates the image {min(strays)}, which it does not list.")
        polygons = (each.get("segmentation") for annotations in drawn.values() for each in annotations)
        extents = (part.max() for parts in polygons if isinstance(parts, list) for part in parts if part.size)
        if (first := next(extents, 2)) <= 1 and first > 0 and all(extent <= 1 for extent in extents):
            raise InputError(f"{path} gives its points as fractions of the image. COCO's are in pixels.")
        photos = [self.find_photo(image["file_name"], path, split) for image in listed]
        ids = image_ids(photos, path)
        self._images[split] = {
            image_id: _Image(
                path, (int(image["height"]), int(image["width"])), drawn.get(str(image["id"]), [])
            )
            for image_id, image in zip(ids, listed, strict=True)
        }
        labels = dict.fromkeys(ids, path) if drawn or split != "test" else {}
        if bare := len(labels) - len(drawn):
            self.remarks.append(f"{bare:,} images have no annotation in {path}, so are all background.")
        return samples(dict(zip(ids, photos, strict=True)), labels)


def _compact(entry: dict[str, Any]) -> dict[str, Any]:
    """Polygons as arrays, as they are parsed: a quarter of the memory of lists of floats."""
    if isinstance(parts := entry.get("segmentation"), list) and parts:
        with expecting(_FORMAT, f"Annotation {entry.get('id')}"):
            nested = isinstance(parts[0], list) and {*map(len, parts)} != {2}  # Else x, y… or [x, y]…
            outlines = (
                [np.array(part, float) for part in parts if part]
                if nested
                else [np.array(parts, float).ravel()]
            )
            # Fewer than three points outline nothing, which leaves the annotation its box.
            entry["segmentation"] = outlines if any(part.size >= 6 for part in outlines) else []
    return entry


def _is_box(annotation: dict[str, Any]) -> bool:
    return not annotation.get("segmentation")


def _named(annotation: dict[str, Any], path: Path) -> str:
    return f"{path}, annotation {annotation.get('id')},"


def _draw(annotation: dict[str, Any], image: _Image) -> np.ndarray:
    where, (height, width) = _named(annotation, image.source), image.size
    with expecting(_FORMAT, where):
        outline = annotation.get("segmentation") or [corners(*annotation["bbox"]).ravel()]
        if isinstance(outline, list):
            return fill_polygons(outline, image.size, where)
        counts, coder = outline["counts"], pycocotools()
        fits = list(outline["size"]) == [height, width]
        if fits and isinstance(counts, list):
            fits = sum(counts) == height * width
            outline = coder.frPyObjects(outline, height, width)
        # pycocotools leaves whatever its runs do not reach uninitialised.
        if fits and np.count_nonzero(inside := decode_runs(outline)) == coder.area(outline):
            return inside
    raise InputError(
        f"{where} has run lengths that do not cover its {width}×{height} image. Export it again."
    )
