"""Tells which tool exported a folder, and finds that tool's files in it."""

import mmap
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from segrepro.errors import InputError
from segrepro.readers.io.pairing import is_litter
from segrepro.readers.layout import POOL, SPLIT_NAMES

_DEPTH = 3
_MOST_SNIFFED = 20
"""JSON files in one folder. Where there are more, each describes one image."""
_HEAD_BYTES = 2**16
_SPLIT_WORDS = {word: split for split, words in SPLIT_NAMES.items() for word in words}
_SPLIT_WORDS |= {"dev": "val", "eval": "test", "evaluation": "test"}

_LOSSLESS = r"\.(png|bmp|tiff?|gif|npy|pgm)$"
_MASK = re.compile(rf"(mask|label|annot|ann_|(?<![a-z])gt|seg|truth)[^/]*(/.*)?{_LOSSLESS}", re.IGNORECASE)
_BRUSH_MASK = re.compile(r"(^|/)task-\d+-annotation-\d+[^/]*\.(png|npy)$")
_NOT_SEGMENTATION = re.compile(r"(^|/)(captions|person_keypoints|image_info)_[^/]*$")
_TWO_PICTURES = re.compile(
    rb"(?im)^(?=.*\.(png|tiff?|bmp|gif|npy)\b)(.*?\.(jpe?g|png|tiff?|bmp|gif|webp|npy)\b){2}"
)

_AS_COCO = "Export or convert it to COCO JSON, or to PNG masks."
_UNREAD_NAMES = {
    r"\.tfrecords?(-\d+-of-\d+)?$": ("TFRecord files", _AS_COCO),
    r"\.arrow$": (
        "Hugging Face's Arrow files",
        "Load them with `datasets`, and call to_parquet() on each split.",
    ),
    r"\.(nii(\.gz)?|nrrd|mha|mhd|dcm)$": (
        "medical volumes",
        "Save their slices as TIFF or PNG images and masks.",
    ),
    r"\.(geojson|shp|gpkg)$": (
        "geographic vector labels",
        "Rasterise them, for example with gdal_rasterize.",
    ),
    r"(^|/)annotations\.xml$": ("CVAT's XML", 'Export it as "Segmentation mask 1.1" or "COCO 1.0".'),
    r"(^|/)ann/[^/]+\.json$": ("a Supervisely project", _AS_COCO),
    r"(^|/)obj\.names$": ("Darknet's boxes", "Export it as YOLO segmentation."),
}
_UNREAD_KEYS = {
    (b'"segments_info"',): ("COCO panoptic JSON", "Convert it with panopticapi's panoptic2semantic script."),
    (b'"shapes"', b'"imagePath"'): ("labelme's JSON", "Convert it with labelme2voc.py or labelme2coco.py."),
    (b'"shape_attributes"',): ("VGG Image Annotator's JSON", _AS_COCO),
    (b'"items"', b'"categories"'): ("Datumaro's JSON", _AS_COCO),
    (b'"annotation_id"', b'"annotator"'): ("Label Studio's JSON-MIN", 'Export the project as "JSON".'),
}


class Survey:
    """The names of the files near the top of a folder, relative to it."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.names = sorted(_names(str(root), "", _DEPTH))

    def files_of(self, kind: str) -> list[Path]:
        """The files that describe a dataset in the format `kind`."""
        return [self.root / name for name in self._by_format[kind]]

    def export_format(self, has_classes: bool) -> str | None:
        """None where the folder is to be read as images and masks, which come first if it has both."""
        brush_masks = any(map(_BRUSH_MASK.search, self._ending(".png", ".npy")))
        found = [kind for kind, names in self._by_format.items() if names]
        has_table = any(map(self._leads_to_pictures, self._by_format["image-folder"]))
        if has_classes and not brush_masks and not has_table and self._has_masks():
            return None
        if len(found) > 1:
            readings = [f'{self._by_format[kind][0]} is read by `reader = "{kind}"`' for kind in found]
            raise InputError(
                f"{self.root} holds several exports: {'; '.join(readings)}. Put one of these lines in a "
                "dataset definition, with `root`."
            )
        if not found and brush_masks:
            raise InputError(
                f"{self.root} holds Label Studio's masks (task-N-annotation-…), whose names do not say which "
                'photo each belongs to. Export the project as "JSON", and put that file beside the photos.'
            )
        if not found and not (
            has_classes and any(map(re.compile(_LOSSLESS, re.IGNORECASE).search, self.names))
        ):
            self._refuse_unread()
        return found[0] if found else None

    @cached_property
    def _by_format(self) -> dict[str, list[str]]:
        documents = [name for name in self._json if not _NOT_SEGMENTATION.search(name)]
        metadata = self._ending("metadata.csv", "metadata.jsonl", "metadata.parquet")
        settings = [name for name in self._ending(".yaml", ".yml") if "/" not in name]
        has_labels = any(name.startswith("labels/") or "/labels/" in name for name in self._ending(".txt"))
        return {
            "coco": [name for name in documents if self._is_coco(name)],
            "label-studio": [name for name in documents if self._is_label_studio(name)],
            "yolo": ([name for name in settings if self._has(name, b"train")] or ["labels"]) * has_labels,
            "image-folder": [name for name in metadata if self._lists_masks(name)],
            "parquet": [name for name in self._ending(".parquet") if name not in metadata],
        }

    @cached_property
    def _json(self) -> list[str]:
        by_folder: dict[str, list[str]] = {}
        for name in self._ending(".json"):
            by_folder.setdefault(name.rpartition("/")[0], []).append(name)
        return [name for names in by_folder.values() for name in names[:_MOST_SNIFFED]]

    def _is_coco(self, name: str) -> bool:
        keys = b'"images"', b'"categories"', b'"annotations"', b'"file_name"'
        return self._has(name, *keys) and not self._has(name, b'"segments_info"')

    def _is_label_studio(self, name: str) -> bool:
        return self._head(name).lstrip(b"\xff\xfe").startswith(b"[") and self._has(
            name, b'"annotations"', b'"data"', b'"result"'
        )

    def _lists_masks(self, name: str) -> bool:
        """An image folder's metadata may as well hold captions or boxes."""
        if name.endswith(".parquet"):
            return self._has(name, b"_file_name")
        head = self._head(name).replace(b"\0", b"")
        return b"file_name" in head.lower().replace(b" ", b"_") and bool(_TWO_PICTURES.search(head))

    def _leads_to_pictures(self, name: str) -> bool:
        """Whether a table gives paths from its own folder, as an image folder's does, and not bare names."""
        if name.endswith(".parquet"):
            return True
        cells = re.split(rb'[",;\t\r\n]', self._head(name).replace(b"\0", b""))
        paths = (os.fsdecode(cell).strip() for cell in cells if re.search(rb"\.[a-zA-Z]{3,4} *$", cell))
        folder = (self.root / name).parent
        return any("/" in path or "\\" in path or os.access(folder / path, os.F_OK) for path in paths)

    def _has_masks(self) -> bool:
        photos = {name.rpartition(".")[0] for name in self._ending(".jpg", ".jpeg")}
        twins = (name.removesuffix(".png") in photos for name in self._ending(".png"))
        outside_photos = (name for name in self.names if "/images/" not in f"/{name}")
        return any(map(_MASK.search, outside_photos)) or any(twins)

    def _refuse_unread(self) -> None:
        named = (
            (name, each)
            for end, each in _UNREAD_NAMES.items()
            for name in filter(re.compile(end).search, self.names)
        )
        keyed = (
            (name, each)
            for keys, each in _UNREAD_KEYS.items()
            for name in self._json
            if self._has(name, *keys)
        )
        if found := next(keyed, None) or next(named, None):
            name, (kind, fix) = found
            raise InputError(f"{self.root} holds {kind} ({name}), which segrepro does not read. {fix}")

    def _ending(self, *endings: str) -> list[str]:
        return [name for name in self.names if name.lower().endswith(endings)]

    def _head(self, name: str) -> bytes:
        with suppress(OSError), (self.root / name).open("rb") as file:
            return file.read(_HEAD_BYTES).removeprefix(b"\xef\xbb\xbf").lstrip()
        return b""

    def _has(self, name: str, *words: bytes) -> bool:
        """Searched without parsing, since a file may be hundreds of megabytes."""
        with (
            suppress(OSError, ValueError),
            (self.root / name).open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents,
        ):
            # A UTF-16 file is recognised too, so that its reader can say how to save it.
            encoding = "utf-16-le" if contents[:2] == b"\xff\xfe" else "ascii"
            return all(contents.find(word.decode().encode(encoding)) >= 0 for word in words)
        return False


def split_named_by(path: str) -> str:
    """The split in a relative path such as annotations/instances_val2017.json, or else POOL."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", path).lower())
    return next((_SPLIT_WORDS[word] for word in reversed(words) if word in _SPLIT_WORDS), POOL)


def _names(folder: str, prefix: str, depth: int) -> Iterator[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if is_litter(entry.name):
                continue
            if not entry.is_dir():
                yield prefix + entry.name
            elif depth:
                yield from _names(entry.path, f"{prefix}{entry.name}/", depth - 1)
