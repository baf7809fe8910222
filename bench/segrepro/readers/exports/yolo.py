"""YOLO segmentation: data.yaml, and for each image a text file with a class and a polygon on each line."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from segrepro.errors import InputError, MissingDataError
from segrepro.files import read_text
from segrepro.readers.exports.drawn import Drawn, Shape, Size, corners
from segrepro.readers.exports.indexed import expecting, image_ids, library, samples
from segrepro.readers.exports.survey import Survey
from segrepro.readers.folder import Found
from segrepro.readers.io.decode import image_size
from segrepro.readers.io.pairing import IMAGE_SUFFIXES, some, walk
from segrepro.readers.layout import SPLIT_NAMES, find_places, only
from segrepro.readers.lists import ClassList

_SLACK = 0.01
"""How far outside 0..1 Ultralytics lets a coordinate be."""


class YOLO(Drawn):
    kind = "yolo"

    def read_index(self) -> dict[str, Found]:
        self._opencv = library("cv2", "yolo")
        named = self.options.files
        files = [self.root / str(named)] if named else Survey(self.root).files_of(self.kind)
        self._file = only(
            [each for each in files if not each.is_dir()], f"Name one as `files` {self.among_options}."
        )
        self._settings = _read_yaml(self._file) if self._file else {}
        if "kpt_shape" in self._settings:
            raise InputError(f"{self._file} lists keypoints, and no outlines. Export it for segmentation.")
        with expecting("the format of Ultralytics' datasets", self._file):
            sources = self._sources()
        # A file with one folder for both means that there is no validation split.
        if sources.get("val") == sources.get("train"):
            sources.pop("val", None)
        index = {split: self._samples(split, places) for split, places in sources.items()}
        return {split: found for split, found in index.items() if found.images or split != "test"}

    def find_class_list(self) -> ClassList | None:
        with expecting("the format of Ultralytics' datasets", self._file):
            names = self._settings.get("names") or [
                f"class_{n}" for n in range(int(self._settings.get("nc", 0)))
            ]
            if isinstance(names, str):
                raise ValueError("names is not a list")
            names = {
                int(n): name for n, name in (names.items() if isinstance(names, dict) else enumerate(names))
            }
            if int(self._settings.get("nc", len(names))) != len(names):
                raise ValueError(f"nc is {self._settings['nc']}, and there are {len(names)} names")
        if not names and (own := super().find_class_list()):
            names = {file_id: own.names[index] for file_id, index in own.file_ids.items() if index >= 0}
        if not names:
            raise InputError(f"{self.root} names no classes. Add data.yaml with `names`, or classes.txt.")
        self._known = names.keys()
        listed, self._shift = self.with_background(names, self._file or self.root)
        return listed

    def mask_path(self, split: str, image_id: str) -> Path:
        """An image without a label file is all background, so its mask depends on the image alone."""
        return self.found(split).masks.get(image_id) or self.image_path(split, image_id)

    def shapes(self, split: str, image_id: str) -> tuple[Size, list[Shape]]:
        size = image_size(self.image_path(split, image_id), upright=self.options.upright is not False)
        path = self.found(split).masks.get(image_id)
        lines = enumerate(read_text(path).splitlines() if path else (), start=1)
        return size, [self._shape(line, f"{path}, line {n},", size) for n, line in lines if line.strip()]

    def _shape(self, line: str, where: str, size: Size) -> Shape:
        try:
            label, *numbers = map(float, line.split())
        except ValueError as error:
            raise InputError(f"{where} is not numbers with spaces between them ({error}).") from error
        if label not in self._known:
            raise InputError(
                f"{where} has the class {label:g}, which is not among the {len(self._known)} names."
            )
        if len(numbers) < 4 or len(numbers) % 2:
            raise InputError(f"{where} has {len(numbers)} numbers after its class. A polygon is x, y pairs.")
        points = np.array(numbers, np.float32).reshape(-1, 2)
        if not np.abs(points - 0.5).max() <= 0.5 + _SLACK:
            raise InputError(
                f"{where} has a point outside 0 to 1. Divide x by the width and y by the height."
            )
        if is_box := len(points) == 2:
            self.require_rule_for_boxes(where)
            points = corners(*(points[0] - points[1] / 2), *points[1])
        return Shape(int(label) + self._shift, partial(self._fill, points, size), is_box)

    def _fill(self, points: np.ndarray, size: Size) -> np.ndarray:
        """As Ultralytics does: corners are rounded down in float32, and the outline belongs to the shape."""
        pixels = (points * np.array(size[::-1], np.float32)).astype(np.int32)
        return self._opencv.fillPoly(np.zeros(size, np.uint8), [pixels], 1)

    def _sources(self) -> dict[str, list[Path]]:
        """Each split's folders of images, or lists of them."""
        sources = {}
        for split, words in SPLIT_NAMES.items():
            given = next((self._settings[word] for word in words if self._settings.get(word)), None)
            if given and given not in ("null", "~"):
                sources[split] = [
                    self._resolved(each) for each in ([given] if isinstance(given, str) else given)
                ]
        places = {} if sources else find_places(self.root, self.options.images, "labels", self.among_options)
        return sources or {split: [place.images] for split, place in places.items()}

    def _resolved(self, name: str, beside: Path | None = None) -> Path:
        """Exports keep the paths of the machine that made them, so leading folders go until one exists."""
        parts = name.replace("\\", "/").split("/")
        inner = self.root / str(self._settings.get("path") or "")
        bases = [base for base in (beside, self.root, inner) if base]
        endings = ("/".join(parts[start:]) for start in range(len(parts)) if parts[start] not in ("..", ""))
        guesses = [base / ending for ending in endings for base in bases]
        written = bases[0] / name
        return Path(os.path.normpath(next((each for each in (*guesses, written) if each.exists()), written)))

    def _samples(self, split: str, sources: list[Path]) -> Found:
        photos: list[Path] = []
        for source in sources:
            if source.is_dir():
                photos += sorted(path for _, path in walk(source, IMAGE_SUFFIXES))
            elif source.is_file():
                lines = filter(None, map(str.strip, read_text(source).splitlines()))
                photos += [self._resolved(line, source.parent) for line in lines]
            elif split != "test":  # Exports name a test split whether or not they have one.
                raise MissingDataError(
                    f"{self._file} names {source}, which does not exist. Correct the path."
                )
        by_id = dict(zip(image_ids(photos, sources[0]), photos, strict=True))
        files = {image_id: _label_file(photo) for image_id, photo in by_id.items()}
        labels = {image_id: path for image_id, path in files.items() if os.access(path, os.F_OK)}
        absent = {image_id: path for image_id, path in files.items() if image_id not in labels}
        # Windows and macOS, where most labels are drawn, find a file under a name in any case.
        folders = {path.parent for path in absent.values() if path.parent.is_dir()}
        taken = set(labels.values())
        spare = {
            str(path).casefold(): path for folder in folders for path in folder.iterdir() if path not in taken
        }
        labels |= {own: found for own, path in absent.items() if (found := spare.get(str(path).casefold()))}
        if photos and not labels and split != "test":
            raise MissingDataError(f"No {split} image has a label file, such as {_label_file(photos[0])}.")
        if labels and (bare := sorted(by_id.keys() - labels.keys())):
            self.remarks.append(
                f"{len(bare):,} images have no label file, so are all background: {some(bare)}."
            )
        return samples(by_id, labels)


def _read_yaml(path: Path) -> dict[str, Any]:
    yaml = library("yaml", "yolo")
    try:
        # Every value stays text, so a class named "no" does, and no tag is obeyed.
        return dict(yaml.load(read_text(path), yaml.BaseLoader))
    except InputError:
        raise
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a YAML mapping: {' '.join(str(error).split())}.") from error


def _label_file(photo: Path) -> Path:
    before, images, after = str(photo).rpartition(f"{os.sep}images{os.sep}")
    return Path(before + images.replace("images", "labels") + after).with_suffix(".txt")
