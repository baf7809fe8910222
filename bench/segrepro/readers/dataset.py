"""Opens a dataset of any format, and refuses a split that is incomplete or leaks into training."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from segrepro.catalog.definitions import DatasetDefinition
from segrepro.errors import InputError, MissingDataError, unknown_name
from segrepro.protocols import Modality
from segrepro.readers.copies import identical_images
from segrepro.readers.formats import reader_class
from segrepro.readers.io.pairing import first_few, some
from segrepro.readers.reader import Reader
from segrepro.readers.source import Source
from segrepro.readers.split import Split

__all__ = ["Dataset", "Split", "open_dataset"]


def open_dataset(
    definition: DatasetDefinition,
    data: Path | None,
    *,
    allow_partial: bool = False,
    cache: Path | None = None,
) -> "Dataset":
    """`data` holds the datasets, or is this one's own folder. `cache` is a folder for files' hashes."""
    kind = reader_class(definition, data)
    if kind.generated:
        root = Path()
    elif definition.root:
        root = kind.locate(definition, definition.root) if kind.markers else definition.root
    elif data:
        root = kind.locate(definition, data)
    else:
        raise MissingDataError(f"{definition.name} needs its files. {_how_to_get(definition)}")
    if not root.is_dir():
        raise MissingDataError(f"{definition.name} is not at {root}. {_how_to_get(definition)}")
    return Dataset(kind(definition, root), allow_partial, cache)


def _how_to_get(definition: DatasetDefinition) -> str:
    if definition.root:
        correct = f", or correct `root` in {definition.source}" if definition.source else ""
        return f"Put the files there{correct}."
    fetch = f", or run `segrepro data fetch {definition.name} --data DIR`" if definition.archives else ""
    return f"Pass the folder that holds it as --data{fetch}."


class Dataset(Source):
    """A source of samples, divided into splits."""

    def __init__(self, reader: Reader, allow_partial: bool = False, cache: Path | None = None) -> None:
        super().__init__(reader, cache)
        self.allow_partial = allow_partial or self.definition.partial
        self._listed: dict[str, tuple[str, ...]] = {}
        self._copies: dict[tuple[str, str, bool], list[tuple[str, str]]] = {}
        self._splits: dict[tuple[str, Modality, bool], Split] = {}

    def __repr__(self) -> str:
        return f"Dataset({self.name!r}, {len(self.classes)} classes)"

    @cached_property
    def split_names(self) -> tuple[str, ...]:
        return tuple(self.reader.splits())

    @cached_property
    def report_split(self) -> str:
        held_out = [name for name in ("val", "test") if name in self.split_names]
        return self.definition.report_split or next(iter(held_out), "val")

    def split(self, name: str, modality: Modality = "rgb", *, images: bool = True) -> Split:
        """Open a whole split. Without `images`, only its masks must be on disk, as for `score`."""
        key = name, modality, images
        if key not in self._splits:
            if faults := self.reader.faults():
                raise InputError(first_few(faults))
            split, absent = self.survey(name, modality, images=images)
            if shortfall := self.shortfall(split, absent):
                raise MissingDataError(shortfall)
            if images and (faults := self.reader.photo_faults(name, split.ids)):
                raise InputError(first_few(faults))
            for held_out in ("val", "test") if name == "train" else (name,):
                if leak := self.leak("train", held_out, images=images):
                    raise InputError(leak)
            copies = [] if name == "train" else self.copies("train", name, images=images)
            self._splits[key] = replace(split, also_in_train=frozenset(copy for _, copy in copies))
        return self._splits[key]

    def listed(self, name: str) -> tuple[str, ...]:
        """The ids that a split should hold, on disk or not."""
        if name not in ("train", "val", "test"):
            raise unknown_name("split", name, self.split_names, self.name)
        if name not in self.split_names:
            raise MissingDataError(f"{self.name} has no {name} split. It has: {', '.join(self.split_names)}.")
        if name not in self._listed:
            self._listed[name] = tuple(self.reader.ids(name))
        return self._listed[name]

    def survey(
        self, name: str, modality: Modality = "rgb", *, images: bool = True
    ) -> tuple[Split, list[Path]]:
        """The samples that are whole on disk, and the files that the others lack. Nothing is refused."""
        listed, labelled = self.listed(name), self.reader.labelled(name)
        whole: dict[str, tuple[Path, ...]] = {}
        absent: dict[Path, None] = {}
        for image_id in listed:
            files = self._files(name, image_id, modality, images or not labelled, labelled)
            if lacking := [path for path in files if not os.access(path, os.F_OK)]:
                absent.update(dict.fromkeys(lacking))
            else:
                whole[image_id] = files
        partial = self.definition.partial or len(whole) != self.expected(name) or bool(absent)
        return Split(self, name, modality, tuple(whole), labelled, partial, tuple(whole.values())), [*absent]

    def shortfall(self, split: Split, absent: Sequence[Path]) -> str | None:
        """Why a surveyed split cannot be used, if it cannot."""
        if len(split) and (self.allow_partial or not split.partial):
            return None
        listed, expected = len(self.listed(split.name)), self.expected(split.name)
        subject = f"The {split.name} split of {self.name}"
        if not len(split):
            lacking = f"lacks files for all {listed:,} of its images: {some(absent)}"
            fault = lacking if absent else f"has no images in {self.reader.root}"
            return f"{subject} {fault}. {_how_to_get(self.definition)}"
        if absent:
            fault = f"lacks files for {listed - len(split):,} of its {listed:,} images: {some(absent)}"
        else:
            fault = f"has {len(split):,} images in {self.reader.root}, and should have {expected:,}"
        archives = ", ".join(archive.filename for archive in self.definition.archives)
        fetch = f" from {archives} (`segrepro data fetch {self.name}`)" if archives else ""
        return (
            f"{subject} {fault}. Complete it{fetch}, or pass --allow-partial to use the {len(split):,} "
            "that are there as a labelled subset."
        )

    def copies(self, first: str, second: str, *, images: bool = True) -> list[tuple[str, str]]:
        """Each id of `second` whose photo `first` holds too, after that photo's id in `first`."""
        key = first, second, images
        if key not in self._copies:
            self._copies[key] = []
            with suppress(MissingDataError):
                ids = {name: self.listed(name) for name in (first, second)}
                for group in identical_images(self.reader, ids, decode=images):
                    originals = [image_id for name, image_id in group if name == first]
                    self._copies[key] += [
                        (image_id if (first, image_id) in group else originals[0], image_id)
                        for name, image_id in group
                        if originals and name == second
                    ]
        return self._copies[key]

    def leak(self, first: str, second: str, *, images: bool = True) -> str | None:
        """Why two splits cannot be used together. A benchmark may repeat a photo, but never an id."""
        shared = [
            one if one == other else f"{one} = {other}"
            for one, other in self.copies(first, second, images=images)
            if one == other or not self.published
        ]
        if not shared:
            return None
        return (
            f"The {first} and {second} splits of {self.name} share {len(shared):,} images ({some(shared)}), "
            f"so scores would be inflated. Remove them from one split, in {self.reader.root}. "
            "`segrepro data check` lists them all."
        )

    def expected(self, name: str) -> int:
        """The size of the whole split."""
        sizes = {str(split): size for split, size in self.definition.splits.items()}
        return sizes.get(name, len(self.listed(name)))

    def _files(
        self, name: str, image_id: str, modality: Modality, images: bool, masks: bool
    ) -> tuple[Path, ...]:
        reader = self.reader
        paths = (
            reader.image_path(name, image_id) if images else None,
            reader.mask_path(name, image_id) if masks else None,
            *(reader.depth_paths(name, image_id, modality) if images and modality != "rgb" else ()),
        )
        return tuple(path for path in paths if path is not None)
