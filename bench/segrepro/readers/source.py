"""What all the splits of a dataset share: its reader, its classes and their ids in the label files."""

from functools import cached_property
from pathlib import Path

import numpy as np

from segrepro.catalog.code import Code
from segrepro.errors import InputError
from segrepro.files import digest
from segrepro.protocols import MAX_CLASSES, VOID
from segrepro.readers.io.fingerprint import Hashes
from segrepro.readers.io.lookup import Lookup, excluded_classes
from segrepro.readers.io.palette import class_colours, palette, write_ids
from segrepro.readers.reader import Reader


class Source:
    def __init__(self, reader: Reader, cache: Path | None = None) -> None:
        self.reader = reader
        self.definition = reader.definition
        self.name = reader.definition.name
        self.classes = tuple(reader.classes)
        if not 0 < len(self.classes) <= MAX_CLASSES:
            raise InputError(
                f"{self.definition.source or self.name} has {len(self.classes):,} classes. "
                f"List between 1 and {MAX_CLASSES:,} in `classes`."
            )
        self.excluded = excluded_classes(
            self.definition.exclude, self.classes, f"{self.definition.source or self.name}, exclude"
        )
        self.published = reader.published and bool(self.definition.splits)
        """Its splits are a benchmark's own, so a photo that two of them hold is counted and not refused."""
        self.hashes = reader.hashes = Hashes(reader.root, cache)
        self._lookup = Lookup(reader.file_ids, len(self.classes))

    @cached_property
    def colours(self) -> np.ndarray:
        """(C, 3) uint8: the dataset's own where it has some."""
        return class_colours(len(self.classes), self._lookup.file_ids, self.reader.colours)

    @cached_property
    def signature(self) -> str:
        """A hash of whatever, besides the files, decides the images and labels."""
        reader = self.reader
        options = self.definition.model_dump(mode="json")["options"]
        meaning = [
            self.classes,
            sorted(self._lookup.file_ids.items()),
            sorted((reader.colours or {}).items()),
        ]
        code = Code().add(self.definition.reader).identity(training=True)  # of a user's own reader
        return digest([type(reader).__name__, self.definition.version, options, meaning, *code])

    def from_file_ids(self, array: np.ndarray, where: object) -> np.ndarray:
        """Int16 class indices for the ids of the dataset's label files. `where` names the array in errors."""
        return self._lookup.to_indices(self.reader.scored_part(array, where), where)

    def to_file_ids(self, labels: np.ndarray) -> np.ndarray:
        return self._lookup.to_ids(labels)

    def write_labels(self, path: Path, labels: np.ndarray) -> None:
        """Write class indices as a mask that reads like the dataset's own."""
        ids = self.to_file_ids(labels)
        colours = palette(256)
        for file_id, index in self._lookup.file_ids.items():
            if index != VOID and 0 <= file_id < len(colours):
                colours[file_id] = self.colours[index]
        if ids.max() > 0xFFFF:
            raise InputError(f"{self.name} has the id {ids.max()}, which a PNG cannot hold. Renumber it.")
        write_ids(path, ids, colours)
