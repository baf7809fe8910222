"""What the formats share whose own files list the images: COCO, YOLO, Label Studio and Hugging Face's."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module
from itertools import takewhile
from pathlib import Path
from typing import Any, ClassVar, Literal

from segrepro.errors import InputError, MissingDataError
from segrepro.readers.exports.survey import Survey, split_named_by
from segrepro.readers.folder import Folder, FolderOptions, Found
from segrepro.readers.io.names import SHARED
from segrepro.readers.io.pairing import IMAGE_SUFFIXES, normalised, some, walk
from segrepro.readers.layout import POOL, Place

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")
"""What Label Studio puts before the name of a file that was uploaded to it."""
_MASK_FOLDER = re.compile("mask|label|annot|seg|gt|visual")


class IndexOptions(FolderOptions):
    """docs/formats.md explains each field."""

    files: str | dict[Literal["train", "val", "test"], str] | None = None


class Indexed(Folder):
    """A subclass reads its files into the photo and the label file of each sample."""

    options_type = IndexOptions
    options: IndexOptions
    kind: ClassVar[str]
    """The format's name in definitions."""

    def read_index(self) -> dict[str, Found]:
        """The samples of each split, or of POOL."""
        raise NotImplementedError

    def find_places(self) -> dict[str, Place]:
        self.remarks: list[str] = []
        self._index = self.read_index()
        return dict.fromkeys(self._index, Place(self.root / "images", self.root / "masks"))

    def found(self, split: str) -> Found:
        return self._index[self._key(split)]

    def notes(self) -> list[str]:
        return [*self.remarks, *super().notes()]

    def index_files(self, *, shards: bool = False) -> dict[str, list[Path]]:
        """Each split's files, by the split in their names. Only `shards`, in one folder, may be several."""
        chosen = self.options.files
        by_split: dict[str, list[Path]] = defaultdict(list)
        if isinstance(chosen, dict):
            by_split.update({split: self._matching(pattern) for split, pattern in chosen.items()})
        else:
            for path in self._matching(chosen) if chosen else Survey(self.root).files_of(self.kind):
                by_split[split_named_by(os.path.relpath(path, self.root))].append(path)
        if not by_split:
            raise MissingDataError(f"{self.root} holds no {self.kind} export. Name its files in `files`.")
        rivals = [
            paths
            for paths in by_split.values()
            if len({each.parent if shards else each for each in paths}) > 1
        ]
        if POOL in by_split and len(by_split) > 1:
            rivals.append([paths[0] for paths in by_split.values()])
        if rivals:
            names = [os.path.relpath(path, self.root) for path in rivals[0]]
            raise InputError(
                f"{self.root} has several files that could be meant: {some(names)}. Choose "
                f'{self.among_options}, as in `files = "{names[0]}"` or '
                '`files = { train = "…", val = "…" }`. Patterns with * work too.'
            )
        return dict(by_split)

    def find_photo(self, name: str, beside: Path, split: str) -> Path:
        """The photo whose path ends most like `name`, which may be a path on another machine."""
        parts = normalised(name).replace("\\", "/").split("/")
        key = _name_key(parts[-1])
        candidates = self._photos.get(key) or self._photos.get(_UPLOAD_PREFIX.sub("", key))
        if not candidates:
            return self.root / (self.options.images or "images") / parts[-1]
        if len(candidates) == 1:
            return candidates[0]

        def likeness(path: Path) -> tuple[int, ...]:
            inside = path.parent.parts[len(self.root.parts) :]
            shared = sum(takewhile(bool, map(str.__eq__, path.parent.parts[::-1], parts[-2::-1])))
            in_split = split_named_by("/".join(inside)) == split
            is_mask = bool(_MASK_FOLDER.search("/".join(inside).lower()))
            return (
                in_split,
                shared,
                path.name == parts[-1],
                not is_mask,
                path.is_relative_to(beside.parent),
                -len(inside),
            )

        first, second, *_ = sorted(candidates, key=likeness, reverse=True)
        if likeness(first) == likeness(second):
            raise InputError(
                f"{beside} names {name}, which could be {first} or {second}. "
                f"Set `images` to the folder of photos, {self.among_options}."
            )
        return first

    def _given_ids(self, split: str) -> list[str]:
        """A list such as train.txt divides a pool, and has no say where the export has its own splits."""
        return super()._given_ids(split) if POOL in self.places else sorted(self.found(split).images)

    def _matching(self, pattern: str) -> list[Path]:
        paths = [Path(pattern)] if Path(pattern).is_absolute() else sorted(self.root.glob(pattern))
        if not paths:
            raise MissingDataError(
                f'{self._where}, [options], files: nothing in {self.root} matches "{pattern}".'
            )
        return paths

    @cached_property
    def _photos(self) -> dict[str, list[Path]]:
        folder, photos = self.root / (self.options.images or ""), defaultdict(list)
        for _, path in walk(folder, IMAGE_SUFFIXES):
            photos[_name_key(path.name)].append(path)
        return dict(photos)


def image_ids(photos: Sequence[Path], where: Path) -> list[str]:
    """Each photo's path under the folder that holds them all, less its extension."""
    folders = {folder for folder in {photo.parent for photo in photos} if folder.is_dir()}
    top = os.path.commonpath(folders) if folders else ""
    prefixes = {folder: f"{folder.relative_to(top).as_posix()}/".removeprefix("./") for folder in folders}
    seen: dict[str, Path] = {}
    for photo in photos:
        image_id = normalised(prefixes.get(photo.parent, "") + photo.stem)
        if image_id in seen:
            both = f"{photo} twice" if seen[image_id] == photo else f"{seen[image_id]} and {photo}"
            raise InputError(f"{where} lists {both}, under one name. Keep one.")
        seen[image_id] = photo
    return list(seen)


def samples(photos: Mapping[str, Path], labels: Mapping[str, Path]) -> Found:
    return Found(dict(photos), dict(labels), (SHARED, SHARED), [])


@contextmanager
def expecting(kind: str, where: object) -> Iterator[None]:
    """Explain a field that is absent or of the wrong type."""
    try:
        yield
    except InputError:
        raise
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError) as error:
        fault = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{where} does not follow {kind} ({fault}). Export it again.") from error


def library(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"This dataset needs {module}. Install it with: pip install 'segrepro[{extra}]'"
        ) from error


def distinct(names: Iterable[str], where: object) -> tuple[str, ...]:
    """Class names without their padding, none of them twice."""
    stripped = tuple(" ".join(normalised("" if name is None else str(name)).split()) for name in names)
    if not all(stripped):
        raise InputError(f"{where} has a class with no name. Give it one.")
    if len(set(stripped)) < len(stripped):
        repeated = next(name for name in stripped if stripped.count(name) > 1)
        raise InputError(f'{where} has two classes named "{repeated}". Rename one.')
    return stripped


def _name_key(name: str) -> str:
    """Tools change a name's case, and its spaces to underscores."""
    return normalised(name).casefold().replace(" ", "_")
