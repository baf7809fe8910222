"""What the readers of published datasets share."""

from collections.abc import Collection
from functools import cached_property
from pathlib import Path

import numpy as np

from segrepro.catalog.definitions import DatasetDefinition, Definition, Schema, validated
from segrepro.errors import MissingDataError
from segrepro.protocols import VOID
from segrepro.readers.io.decode import read_image
from segrepro.readers.io.pairing import find_files
from segrepro.readers.lists import read_split_list
from segrepro.readers.reader import Reader


class PublishedOptions(Definition):
    upright: bool = False
    """Whether to apply EXIF rotations. The datasets' own kits pair masks with the pixels as stored."""


def options_of(definition: DatasetDefinition, schema: type[Schema]) -> Schema:
    return validated(schema, definition.options, f"{definition.source or definition.name}, options")


def counted_from(first: int, classes: int, void: int) -> dict[int, int]:
    """The file ids of classes that are numbered in order from `first`."""
    return {first + index: index for index in range(classes)} | {void: VOID}


def first_existing(*paths: Path) -> Path | None:
    return next((path for path in paths if path.exists()), None)


class PublishedReader(Reader):
    """A dataset with official downloads, which its errors name."""

    published = True

    def __init__(self, definition: DatasetDefinition, root: Path, options: PublishedOptions) -> None:
        super().__init__(definition, root)
        self._upright = options.upright

    @classmethod
    def locate(cls, definition: DatasetDefinition, data: Path) -> Path:
        root = super().locate(definition, data)
        needed = [archive.filename for archive in definition.archives if not archive.login]
        if needed and not root.is_dir():
            raise _missing(definition, root, " and ".join(needed))
        return root

    def image(self, split: str, image_id: str) -> np.ndarray:
        return read_image(self._given(self.image_path(split, image_id), "image"), upright=self._upright)

    def require(self, path: Path, source: str) -> Path:
        """`path`, or an error that names it and the download that holds it."""
        if not path.exists():
            raise _missing(self.definition, path, source)
        return path

    def read_ids(self, path: Path, source: str) -> list[str]:
        """The image stems in a split list, less the folders that some lists put before them."""
        return [listed.rpartition("/")[2] for listed in read_split_list(self.require(path, source))]


def _missing(definition: DatasetDefinition, path: Path, source: str) -> MissingDataError:
    fetch = (
        f"Run `segrepro data fetch {definition.name} --data DIR`, or put" if definition.archives else "Put"
    )
    return MissingDataError(
        f"{definition.name} needs {path}, which comes from {source}. "
        f"{fetch} it there yourself, or pass the folder that holds the dataset as --data."
    )


class Files:
    """One folder's files by stem, listed when first needed."""

    def __init__(self, folder: Path, suffixes: Collection[str], usual_suffix: str) -> None:
        self.folder = folder
        self._suffixes = suffixes
        self._usual_suffix = usual_suffix

    @cached_property
    def found(self) -> dict[str, Path]:
        return find_files(self.folder, self._suffixes) if self.folder.is_dir() else {}

    def path(self, stem: str) -> Path:
        """Where the file is, or should be."""
        return self.found.get(stem) or self.folder / f"{stem}{self._usual_suffix}"
