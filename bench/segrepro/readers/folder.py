"""A folder of images and a folder of masks. The formats that annotation tools export build on it."""

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from segrepro.catalog.definitions import DatasetDefinition, Definition, Share, validated
from segrepro.errors import InputError, MissingDataError
from segrepro.protocols import VOID
from segrepro.readers.copies import identical_images
from segrepro.readers.io.decode import image_size, is_rotated, read_image, read_mask
from segrepro.readers.io.lookup import default_void
from segrepro.readers.io.names import SHARED, fitting, masks_among_photos, pair, renamed
from segrepro.readers.io.pairing import IMAGE_SUFFIXES, MASK_SUFFIXES, by_stem, some, walk
from segrepro.readers.io.palette import palette_conflict
from segrepro.readers.layout import POOL, SPLIT_NAMES, Place, children, find_places, only, split_lists
from segrepro.readers.lists import MAX_FILE_ID, ClassList, read_class_list, read_split_list
from segrepro.readers.reader import Reader

FileId = Annotated[int, Field(ge=-1, le=MAX_FILE_ID)]

CLASS_LISTS = (
    *("classes.txt", "classes.csv", "class_names.txt", "class_dict.csv", "_classes.csv"),
    *("labelmap.txt", "label_map.txt"),
)
ID2LABEL = "id2label.json"
_ENOUGH_BINARY_MASKS = 200


class FolderOptions(Definition):
    """docs/add-a-dataset.md explains each field."""

    images: str | None = None
    masks: str | None = None
    image_names: str | None = None
    mask_names: str | None = None
    mask_suffix: str | None = None
    class_list: str | None = None
    void: FileId | tuple[FileId, ...] | Literal["none"] | None = None
    map: dict[FileId, FileId] = {}
    val_share: Share = 0.2
    split_seed: int = 0
    upright: bool | None = None
    threshold: float | None = None
    palette: Literal["indices"] | None = None


@dataclass(frozen=True)
class Found:
    """The files of one place, by image id."""

    images: dict[str, Path]
    masks: dict[str, Path]
    patterns: tuple[str, str]
    """How the images and the masks are named."""
    duplicates: list[str]


class Folder(Reader):
    usual_void: ClassVar[tuple[int, ...]] = ()
    """Ids that the format leaves unlabelled, besides 255."""
    options_type: ClassVar[type[FolderOptions]] = FolderOptions

    def __init__(self, definition: DatasetDefinition, root: Path) -> None:
        super().__init__(definition, root)
        self._where = definition.source or root
        self.options = validated(self.options_type, definition.options, f"{self._where}, [options]")
        self.places = self.find_places()
        if not self.places:
            raise MissingDataError(
                f"{root} holds no dataset in a known layout. Put photos in images/, masks of the same names "
                "in masks/, and one class name a line in classes.txt. For a published dataset, give its "
                "name from `segrepro data list`, with this folder as --data."
            )
        self._lists = split_lists(root)
        self._found: dict[str, Found] = {}
        self._class_list = self._chosen_classes()
        self._number(self._class_list)

    def find_places(self) -> dict[str, Place]:
        return find_places(self.root, self.options.images, self.options.masks, self.among_options)

    def find_class_list(self) -> ClassList | None:
        path = only(children(self.root, CLASS_LISTS), f"Keep one, or set `class_list` {self.among_options}.")
        path = path or next(iter(children(self.root, [ID2LABEL])), None)
        return read_class_list(path) if path else None

    def splits(self) -> tuple[str, ...]:
        if not self._undivided:
            return self._given_splits
        return {0.0: ("train",), 1.0: ("val",)}.get(self.options.val_share, ("train", "val"))

    def ids(self, split: str) -> list[str]:
        if not self._undivided:
            return self._given_ids(split)
        draws, share = self._draws, self.options.val_share
        if 0 < share < 1 and len(ranked := sorted(set(draws.values()))) > 1:
            # Each side gets at least one photo.
            share = min(max(share, ranked[1]), ranked[-1])
        return [image_id for image_id, draw in draws.items() if (draw < share) == (split == "val")]

    def labelled(self, split: str) -> bool:
        return split != "test" or not self.found(split).masks.keys().isdisjoint(self.ids(split))

    def image_path(self, split: str, image_id: str) -> Path:
        return self.found(split).images.get(image_id) or self.place(split).images / f"{image_id}.jpg"

    def mask_path(self, split: str, image_id: str) -> Path:
        found = self.found(split)
        if path := found.masks.get(image_id):
            return path
        return self.place(split).masks / f"{renamed(image_id, *found.patterns) or image_id}.png"

    def image(self, split: str, image_id: str) -> np.ndarray:
        return read_image(self.image_path(split, image_id), upright=self.options.upright is not False)

    def photo_faults(self, split: str, ids: Sequence[str]) -> list[str]:
        """After a quarter turn of an oblong photo, the mask's size shows which way it was drawn."""
        if self.options.upright is not None or not self.labelled(split):
            return []
        photos = {f"turn {path}": path for path in (self.image_path(split, image_id) for image_id in ids)}
        turns = self.hashes.named(photos, lambda name: "unsettled" if _turns_unseen(photos[name]) else "")
        if not (unsettled := [path for name, path in photos.items() if turns[name]]):
            return []
        return [
            f"EXIF rotations leave the size of {some(unsettled)} the same, so the masks could have been "
            "drawn either way. Look at a pair. If masks match the photos as a viewer shows them, set "
            f"`upright = true`, and if as they are stored, `upright = false`, {self.among_options}."
        ]

    def faults(self) -> list[str]:
        duplicates = [fault for key in self.places for fault in self.found(key).duplicates]
        return [*duplicates, *self._binary_mask_faults, *self._palette_faults, *self._title_faults]

    def notes(self) -> list[str]:
        notes = []
        if len(self.splits()) > 1 and self._undivided:
            notes.append(
                f"No validation split is given, so about {self.options.val_share:.0%} of the images, "
                "chosen by a hash of their names, are held out as val. Identical photos stay on one side."
            )
        for photo, mask in {self.found(key).patterns for key in self.places} - {(SHARED, SHARED)}:
            notes.append(f'Images named "{photo}" pair with masks named "{mask}".')
        used = {self.mask_path(split, image_id) for split in self.splits() for image_id in self.ids(split)}
        if unused := [
            path for key in self.places for path in self.found(key).masks.values() if path not in used
        ]:
            notes.append(f"{len(unused):,} masks are in no split's list: {some(unused)}.")
        return notes

    def place(self, split: str) -> Place:
        return self.places[self._key(split)]

    def found(self, split: str) -> Found:
        key = self._key(split)
        if key not in self._found:
            self._found[key] = self.find_files(self.places[key])
        return self._found[key]

    def find_files(self, place: Place) -> Found:
        images = list(walk(place.images, IMAGE_SUFFIXES)) if place.images.is_dir() else []
        masks = list(walk(place.masks, MASK_SUFFIXES)) if place.masks.is_dir() else []
        image_names, suffix = self.options.image_names, self.options.mask_suffix
        mask_names = self.options.mask_names or (None if suffix is None else SHARED + suffix)
        if place.images == place.masks:
            if mask_names and mask_names != SHARED:
                masks = fitting(masks, mask_names)
            elif len(masks := masks_among_photos(masks)) >= len(images):
                masks = [(stem, path) for stem, path in masks if path.suffix.lower() in (".png", ".npy")]
            taken = {path for _, path in masks}
            images = [(stem, path) for stem, path in images if path not in taken]
        images = fitting(images, image_names) if image_names else images
        (photos, repeated_images), (truths, repeated_masks) = by_stem(images), by_stem(masks)
        options = [f'`{kind}_names = "{SHARED}"` {self.among_options}' for kind in ("image", "mask")]
        pairing = pair(photos, truths, (image_names, mask_names), options)
        # A mask without a photo takes the id that its photo would have.
        ids = {
            stem: renamed(stem, *pairing.patterns[::-1]) for stem in truths.keys() - pairing.pairs.values()
        }
        ids |= {stem: image_id for image_id, stem in pairing.pairs.items()}
        masks_by_id = {image_id: path for stem, path in truths.items() if (image_id := ids[stem])}
        return Found(photos, masks_by_id, pairing.patterns, repeated_images + repeated_masks)

    def _key(self, split: str) -> str:
        return split if split in self.places else POOL if POOL in self.places else "train"

    @cached_property
    def _given_splits(self) -> tuple[str, ...]:
        shared = POOL in self.places or "train" in self.places
        return tuple(name for name in SPLIT_NAMES if name in self.places or (shared and name in self._lists))

    @property
    def _undivided(self) -> bool:
        return self._given_splits in ((), ("train",))

    def _given_ids(self, split: str) -> list[str]:
        found = self.found(split)
        if split not in self._lists:
            return sorted(found.images.keys() | found.masks.keys())
        # A list may spell out the path to each file.
        place = self.place(split)
        folders = re.compile(f".*/(?:{re.escape(place.images.name)}|{re.escape(place.masks.name)})/|/")
        known = found.images.keys() | found.masks.keys()
        names = [
            name if name in known else folders.sub("", f"/{name}", 1)
            for name in read_split_list(self._lists[split])
        ]
        # It may also name the masks, or only the part that they share with the images.
        photo, mask = found.patterns
        return [
            next(
                (
                    own
                    for own in (name, renamed(name, mask, photo), renamed(name, SHARED, photo))
                    if own in known
                ),
                name,
            )
            or name
            for name in names
        ]

    @cached_property
    def _draws(self) -> dict[str, float]:
        """Each image's place in the automatic split. Copies of a photo take that of its shortest name."""
        draws = {image_id: self._draw(image_id) for image_id in self._given_ids("train")}
        if 0 < self.options.val_share < 1:
            for group in identical_images(self, {"train": list(draws)}):
                ids = sorted((image_id for _, image_id in group), key=len)
                draws |= dict.fromkeys(ids, draws[ids[0]])
        return draws

    def _draw(self, image_id: str) -> float:
        """A number in [0, 1) from the name alone, so that adding images moves no other between splits."""
        hashed = hashlib.sha256(f"{self.options.split_seed} {image_id}".encode(errors="surrogateescape"))
        return int.from_bytes(hashed.digest()[:6]) / 2**48

    def _chosen_classes(self) -> ClassList:
        named, names = self.options.class_list, self.definition.classes
        listed = read_class_list(self.root / named) if named else self.find_class_list()
        if listed and names in ((), listed.names):
            return listed
        if not names:
            raise InputError(
                f"{self.root} has no class list. Write {self.root / 'classes.txt'} with one name a line, "
                "starting with the class whose id is 0. For a published dataset, give its name from "
                "`segrepro data list`, with this folder as --data."
            )
        if len(set(names)) < len(names):
            raise InputError(f"{self._where}, classes: a name appears twice. Give each class its own.")
        if listed and not self.options.map:
            raise InputError(
                f"{self._where}, classes: {some(names)} differ from the class list in {self.root} "
                f"({some(listed.names)}). Remove `classes`, or add a `map` from the masks' ids to them."
            )
        return ClassList(
            names, {index: index for index in range(len(names))}, listed.colours if listed else None
        )

    def _number(self, listed: ClassList) -> None:
        """Set the classes and the id of each: `map` applies once, and then void is picked out."""
        void = self.options.void
        if self.options.threshold is not None:
            if len(listed.names) != 2 or void is not None or self.options.map:
                raise InputError(
                    f"{self._where}, [options]: `threshold` needs two classes, and no `map` or `void`."
                )
            self.threshold, listed, void = (
                self.options.threshold,
                ClassList(listed.names, {0: 0, 1: 1}),
                "none",
            )
        self._void_assumed = void is None and 255 not in (*listed.file_ids, *self.options.map)
        if void is None:
            usual = (default_void(len(listed.names)), *self.usual_void)
            void = tuple(file_id for file_id in usual if file_id not in listed.file_ids)
        void_ids = (void,) if isinstance(void, int) else () if void == "none" else void
        targets = listed.file_ids | dict.fromkeys(void_ids, VOID)
        kept = sorted(set(targets.values()) - {VOID})
        renumbered = {old: new for new, old in enumerate(kept)} | {VOID: VOID}
        if unknown := [target for target in self.options.map.values() if target not in targets]:
            raise InputError(f"{self._where}, [options], map: {some(unknown)} is neither a class nor void.")
        # Mapped ids come first, since they are the ones in the files.
        sources = self.options.map | {own: own for own in targets if own not in self.options.map}
        self.file_ids = {source: renumbered[targets[target]] for source, target in sources.items()}
        self.classes = tuple(listed.names[index] for index in kept)
        self.colours = listed.colours
        if len(self.classes) < 2:
            raise InputError(
                f"{self._where} has fewer than two classes, so any prediction would be perfect. "
                "List the background as a class too."
            )

    @cached_property
    def _binary_mask_faults(self) -> list[str]:
        """Masks of 0 and 255 alone would read as background and void, so an empty prediction scores 100."""
        if not self._void_assumed or len(self.classes) > 255:
            return []
        binary = []
        for path in (path for key in self.places for path in self.found(key).masks.values()):
            with suppress(InputError):
                ids = read_mask(path, self.colours)
                if ((ids != 0) & (ids != 255)).any():
                    return []
                binary += [path] if ids.any() else []
            if len(binary) == _ENOUGH_BINARY_MASKS:
                break
        if not binary:
            return []
        first, second = self.classes[:2]
        return [
            f'Masks such as {binary[0]} hold only 0 and 255, and 255 could mean "{second}" or void. Number '
            f"the lines of the class list: `0,{first}` and `255,{second}`, or `0,{first}`, `1,{second}` and "
            f"`255,void`. Or, {self.among_options}, set `map = {{ 255 = 1 }}` or `void = 255`."
        ]

    @cached_property
    def _title_faults(self) -> list[str]:
        """Masks are read only until one holds the last class, and each one's answer is remembered."""
        listed, last = self._class_list, len(self._class_list.names) - 1
        if not listed.untested_title or self.definition.classes or self.options.map:
            return []
        paths = (path for key in self.places for path in self.found(key).masks.values())
        masks = {f"highest id to {last} {path}": path for path in paths}

        def highest_in(name: str) -> str:
            with suppress(InputError):  # A damaged mask is reported when it is read.
                ids = read_mask(masks[name])
                return str(ids.max(where=ids <= last, initial=0))
            return str(last)

        unread, highest, count = iter(masks.items()), 0, 1
        while highest < last and (batch := dict(islice(unread, count))):
            highest, count = max(highest, *map(int, self.hashes.named(batch, highest_in).values())), 4 * count
        fault = listed.title_fault(highest)
        return [fault] if fault else []

    @cached_property
    def _palette_faults(self) -> list[str]:
        if self.colours or self.options.palette or self.threshold is not None:
            return []
        conflict = palette_conflict(path for key in self.places for path in self.found(key).masks.values())
        advice = (
            f"The masks' palettes disagree: {conflict}. If the colours mark the classes, give them in the "
            'class list, as in road:128,64,128. If the indices do, set `palette = "indices"` '
            f"{self.among_options}."
        )
        return [advice] if conflict else []


def _turns_unseen(photo: Path) -> bool:
    with suppress(InputError):  # A damaged photo is reported when it is read.
        return is_rotated(photo) and image_size(photo) == image_size(photo, upright=False)
    return False
