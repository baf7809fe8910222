"""What a dataset format provides. Built-in formats and users' own readers subclass `Reader`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

import numpy as np

from segrepro.catalog.definitions import DatasetDefinition
from segrepro.errors import InputError, MissingDataError
from segrepro.files import digest
from segrepro.protocols import OWN_DEFINITION, Modality
from segrepro.readers.io.colours import Colour
from segrepro.readers.io.decode import read_image, read_mask
from segrepro.readers.io.fingerprint import Hashes, pixel_digest
from segrepro.readers.io.pairing import is_picture, normalised


class Reader:
    """Lists the samples of each split and decodes them, from several threads at once.

    A format with a file for each image and mask gives `ids`, `image_path` and `mask_path`. One with a single
    container returns that file from both paths, and overrides `image` and `mask`. Generated data overrides
    those two and has no paths. The harness checks that the files exist, fingerprints them, maps mask ids to
    class indices and compares sizes.
    """

    generated: ClassVar[bool] = False
    """Needs no files, and stands in for real data. Its fingerprint comes from its definition."""
    published: ClassVar[bool] = False
    """Reads a benchmark's official splits, whose sizes its definition gives."""
    folders: ClassVar[tuple[str, ...]] = ()
    """Where the dataset usually lies under the data folder. The definition's name is tried too."""
    markers: ClassVar[tuple[str, ...]] = ()
    """Files or folders, any of which shows that a folder is this dataset's own."""

    classes: tuple[str, ...]
    file_ids: Mapping[int, int] | None = None
    """Each id that a mask may hold, and its class index or VOID. Where several ids share a class, the first
    is the one written. None: ids are class indices, and 255 is void unless it is a class."""
    colours: Mapping[Colour, int] | None = None
    """For masks painted in colours: the file id of each."""
    threshold: float | None = None
    """For soft binary masks: the value from which a pixel has the id 1."""

    def __init__(self, definition: DatasetDefinition, root: Path) -> None:
        self.definition = definition
        self.root = root
        self.classes = definition.classes
        self.hashes = Hashes(root, None)

    @property
    def among_options(self) -> str:
        """Where a message tells the user to put an option. A plain folder can hold its own definition."""
        return f"under [options] in {self.definition.source or self.root / OWN_DEFINITION}"

    @classmethod
    def locate(cls, definition: DatasetDefinition, data: Path) -> Path:
        """The dataset's own folder, which is under `data` or is `data` itself."""
        usual = [data / folder for folder in (*cls.folders, definition.name)]
        # `data` may be partway down a usual path, as VOCdevkit is of VOCdevkit/VOC2012.
        partway = [data / Path(folder).name for folder in cls.folders]
        for folder in (*usual, *partway, data):
            if any((folder / marker).exists() for marker in cls.markers):
                return folder
        return next((folder for folder in usual if folder.is_dir()), usual[0] if cls.markers else data)

    def splits(self) -> Sequence[str]:
        """Which of train, val and test the dataset defines, on disk or not."""
        return tuple(self.definition.splits) or ("train", "val")

    def ids(self, split: str) -> Sequence[str]:
        """Every sample that the split should hold, in a fixed order. Raises MissingDataError if unknown."""
        raise NotImplementedError

    def labelled(self, split: str) -> bool:
        return True

    def image_path(self, split: str, image_id: str) -> Path | None:
        return None

    def mask_path(self, split: str, image_id: str) -> Path | None:
        return None

    def instance_path(self, split: str, image_id: str) -> Path | None:
        """Where the instance map would be. It need not exist."""
        return None

    def depth_paths(self, split: str, image_id: str, modality: Modality) -> Sequence[Path]:
        """The further files that a modality other than `rgb` needs."""
        raise MissingDataError(
            f'{self.definition.name} has no depth, which the "{modality}" input needs. Choose an RGB model.'
        )

    def image(self, split: str, image_id: str) -> np.ndarray:
        """(H, W, 3) uint8, or any number of bands of any real type."""
        return read_image(self._given(self.image_path(split, image_id), "image"))

    def mask(self, split: str, image_id: str) -> np.ndarray:
        """(H, W) integers: the ids of `file_ids`."""
        return read_mask(self._given(self.mask_path(split, image_id), "mask"), self.colours, self.threshold)

    def scored_part(self, pixels: np.ndarray, where: object) -> np.ndarray:
        """The part of a whole-image mask that is scored, where the protocol crops."""
        return pixels

    def instances(self, split: str, image_id: str) -> np.ndarray | None:
        """(H, W) integers, one for each object and 0 for none. None: use connected components."""
        return None

    def depth(self, split: str, image_id: str) -> np.ndarray:
        """(H, W) metres, with 0 where unknown."""
        raise NotImplementedError

    def hha(self, split: str, image_id: str) -> np.ndarray:
        """(H, W, 3) uint8: disparity, height above the ground and angle with gravity."""
        raise NotImplementedError

    def faults(self) -> Sequence[str]:
        """Whatever else makes the dataset unusable. `data check` lists these, and other commands stop."""
        return ()

    def photo_faults(self, split: str, ids: Sequence[str]) -> Sequence[str]:
        """The same for these samples' photos, which are on disk. Scoring masks does not need them."""
        return ()

    def notes(self) -> Sequence[str]:
        """What `data check` should tell the user about how the files were understood."""
        return ()

    def photo_path(self, split: str, image_id: str) -> Path | None:
        """The file that holds this image and no other, if there is one."""
        path = self.image_path(split, image_id)
        return path if is_picture(path) and normalised(path.stem) == image_id.rpartition("/")[2] else None

    def image_digests(self, split: str, ids: Sequence[str]) -> list[str]:
        """A hash of each image's pixels. An image that is absent or damaged is the same as no other."""
        paths = [self.image_path(split, image_id) for image_id in ids]
        reading = digest([self.definition.reader, self.definition.version, str(self.definition.options)])
        names = [f"{reading} {path} {split} {image_id}" for path, image_id in zip(paths, ids, strict=True)]
        samples = dict(zip(names, ids, strict=True))

        def compute(name: str) -> str:
            photo = self.photo_path(split, samples[name])
            with suppress(InputError):
                return pixel_digest(
                    read_image(photo, upright=False) if photo else self.image(split, samples[name])
                )
            return digest([str(self.image_path(split, samples[name])), samples[name]])

        files = {name: path for name, path in zip(names, paths, strict=True) if path and path.exists()}
        remembered = self.hashes.named(files, compute)
        return [remembered.get(name) or compute(name) for name in names]

    def _given(self, path: Path | None, kind: str) -> Path:
        if path is None:
            raise InputError(f"{self.definition.reader} must define {kind}_path() or {kind}().")
        return path
