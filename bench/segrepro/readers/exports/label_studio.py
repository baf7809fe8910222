"""Label Studio's JSON export: brush strokes as run lengths, and polygons in percent of the image."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from segrepro.errors import InputError, unknown_name
from segrepro.files import read_json
from segrepro.readers.exports.drawn import DrawingOptions, Drawn, Shape, Size, corners, fill_polygons
from segrepro.readers.exports.indexed import distinct, expecting, image_ids, samples
from segrepro.readers.folder import Found
from segrepro.readers.io.brush import decode_brush
from segrepro.readers.io.decode import image_size
from segrepro.readers.io.pairing import IMAGE_SUFFIXES, some
from segrepro.readers.lists import ClassList, read_class_list

_FORMAT = "Label Studio's JSON format"
_AREAS = ("brush", "magicwand", "polygon", "rectangle", "ellipse")
_UNREAD = ("bitmask", "vector")
_ELLIPSE_CORNERS = 360


class LabelStudioOptions(DrawingOptions):
    """docs/formats.md explains each field."""

    annotation: Literal["first", "latest"] | None = None


@dataclass(frozen=True)
class _Region:
    where: str
    tool: str
    label: str
    size: Size
    value: dict[str, Any]


class LabelStudio(Drawn):
    kind = "label-studio"
    options_type = LabelStudioOptions
    options: LabelStudioOptions

    def read_index(self) -> dict[str, Found]:
        self._regions: dict[str, dict[str, list[_Region]]] = {}
        index = {}
        for split, [path] in self.index_files().items():
            tasks, photos, regions, skipped = read_json(path, object_hook=_compact), [], [], []
            with expecting(_FORMAT, path):
                for task in tasks:
                    where = f"{path}, task {task.get('id')},"
                    if annotation := self._chosen(task.get("annotations", []), where):
                        photos.append(self.find_photo(_photo_name(task["data"], where), path, split))
                        regions.append(self._regions_of(annotation["result"], where))
                    else:
                        skipped.append(task.get("id"))
            if skipped:
                self.remarks.append(
                    f"{len(skipped):,} tasks are not annotated, so left out: {some(skipped)}."
                )
            ids = image_ids(photos, path)
            self._regions[split] = dict(zip(ids, regions, strict=True))
            index[split] = samples(dict(zip(ids, photos, strict=True)), dict.fromkeys(ids, path))
        return index

    def shapes(self, split: str, image_id: str) -> tuple[Size, list[Shape]]:
        regions = self._regions[self._key(split)][image_id]
        if not regions:
            return image_size(self.image_path(split, image_id), upright=self.options.upright is not False), []
        if len({region.size for region in regions}) > 1:
            raise InputError(
                f"{regions[0].where} has regions drawn on images of different sizes. Redraw them."
            )
        shapes = [
            Shape(self._ids[each.label], partial(_draw, each), each.tool == "rectangle") for each in regions
        ]
        return regions[0].size, shapes

    def _chosen_classes(self) -> ClassList:
        """The export lists no classes. A list of the user's gives their order, and any that nobody drew."""
        used = {each.label for split in self._regions.values() for image in split.values() for each in image}
        named = self.options.class_list
        own = read_class_list(self.root / named) if named else self.find_class_list()
        names = distinct(self.definition.classes or (own.names if own else sorted(used)), self._where)
        if unknown := sorted(used - set(names)):
            raise unknown_name("label", unknown[0], names, f"{self.root}, against its class list")
        listed, _ = self.with_background(dict(enumerate(names)), self._where)
        self._ids = {listed.names[index]: file_id for file_id, index in listed.file_ids.items()}
        return listed

    def _chosen(self, annotations: list[dict[str, Any]], where: str) -> dict[str, Any] | None:
        submitted = [each for each in annotations if not each.get("was_cancelled")]
        submitted = [each for each in submitted if each.get("ground_truth")] or submitted
        if len(submitted) > 1 and not self.options.annotation:
            raise InputError(
                f"{where} has {len(submitted)} annotations. Mark one as the ground truth in Label Studio or, "
                f'{self.among_options}, set `annotation = "first"` or `annotation = "latest"`.'
            )
        if self.options.annotation == "latest":
            return max(reversed(submitted), key=lambda each: each.get("updated_at") or "", default=None)
        return min(submitted, key=lambda each: each.get("created_at") or "", default=None)

    def _regions_of(self, results: list[dict[str, Any]], where: str) -> list[_Region]:
        """A tool without labels of its own shares its region's id with a result of the type `labels`."""
        regions = []
        named = {each.get("id"): each["value"].get("labels") for each in results if each["type"] == "labels"}
        for result in results:
            tool = result["type"].removesuffix("labels")
            if tool in _UNREAD:
                raise InputError(f"{where} has a {tool} region, which segrepro does not read. Use a brush.")
            if tool not in _AREAS:
                continue
            if tool == "rectangle":
                self.require_rule_for_boxes(f"{where} region {result.get('id')},")
                if self.options.boxes == "skip":
                    continue
            labels = result["value"].get(result["type"]) or named.get(result.get("id")) or ()
            if len(labels) != 1:
                raise InputError(f"{where} has a region with {len(labels)} labels. Give each region one.")
            size = int(result["original_height"]), int(result["original_width"])
            regions.append(_Region(where, tool, distinct(labels, where)[0], size, result["value"]))
        return regions


def _compact(entry: dict[str, Any]) -> dict[str, Any]:
    """Run lengths as bytes, as they are parsed: an eighth of the memory of a list."""
    if isinstance(entry.get("rle"), list):
        with expecting(_FORMAT, "A brush stroke"):
            entry["rle"] = bytes(entry["rle"])
    return entry


def _photo_name(data: dict[str, Any], where: str) -> str:
    """Nothing is downloaded: an address only gives the name to look for."""
    names = {}
    for key, address in data.items():
        if isinstance(address, str):
            parts = urlsplit(address)
            name = parse_qs(parts.query).get("d", [unquote(parts.path)])[0]
            if Path(name).suffix.lower() in IMAGE_SUFFIXES:
                names[key] = name
    if "image" not in names and len(names) != 1:
        raise InputError(f'{where} names {len(names)} images in its data. Name the photo\'s field "image".')
    return names.get("image") or names.popitem()[1]


def _draw(region: _Region) -> np.ndarray:
    value, scale = region.value, np.array(region.size[::-1]) / 100
    with expecting(_FORMAT, region.where):
        if "rle" in value:
            alpha = decode_brush(value["rle"], region.size)
            return alpha > alpha.max() // 2  # the browser smooths a stroke's edge
        if region.tool == "polygon":
            points = np.array(value["points"], float).reshape(-1, 2) * scale
        else:
            if region.tool == "rectangle":
                offsets = corners(0, 0, value["width"], value["height"])
            else:
                angles = np.linspace(0, 2 * np.pi, _ELLIPSE_CORNERS, endpoint=False)
                offsets = np.stack([np.cos(angles) * value["radiusX"], np.sin(angles) * value["radiusY"]], 1)
            # Both turn clockwise about x and y: a rectangle's first corner, an ellipse's centre.
            turn = np.radians(value.get("rotation", 0))
            turned = offsets * scale @ np.array([[np.cos(turn), np.sin(turn)], [-np.sin(turn), np.cos(turn)]])
            points = turned + np.array([value["x"], value["y"]]) * scale
        return fill_polygons([points.ravel()], region.size, f"A polygon in {region.where}")
