"""The files that an evaluation leaves: a gallery, and archives for the PASCAL VOC evaluation server."""

import gzip
import io
import tarfile
from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np
from PIL import Image

from segrepro.readers.io.bands import as_rgb
from segrepro.readers.io.palette import palette, write_mask
from segrepro.readers.split import Split
from segrepro.scoring.protocol import evenly_spaced

GALLERY_IMAGES = 6

_ARCHIVE = ".tar.gz"


def pictured(split: Split, scorers: Collection[str]) -> list[int]:
    return evenly_spaced(len(split), GALLERY_IMAGES) if "gallery" in scorers else []


def attachment_names(split: Split, scorers: Collection[str]) -> list[str]:
    """The files that evaluating a sampled split may leave."""
    kinds, archives = ("image", "truth", "prediction"), () if split.labelled else ("plain", "crf")
    gallery = [f"gallery/{position}-{kind}.png" for position in pictured(split, scorers) for kind in kinds]
    return gallery + [f"submission-{scorer}{_ARCHIVE}" for scorer in archives]


def gallery_files(split: Split, position: int, labels: np.ndarray) -> dict[str, bytes]:
    shown = as_rgb(split.within(split.pixel_range or split.measured_range).image(position))
    Image.fromarray(shown).save(photo := io.BytesIO(), "PNG", compress_level=1)
    pictures = {"image": photo.getvalue(), "prediction": _mask_png(labels, split.dataset.colours)}
    if split.labelled:
        pictures["truth"] = _mask_png(split.labels(position), split.dataset.colours)
    return {f"gallery/{position}-{kind}.png": png for kind, png in pictures.items()}


def submission_file(scorer: str, split: Split, position: int, labels: np.ndarray) -> dict[str, bytes]:
    """One member of a scorer's archive, in class indices. comp6 allows any training data."""
    member = f"results/VOC2012/Segmentation/comp6_{split.name}_cls/{split.ids[position]}.png"
    png = _mask_png(labels, palette(split.dataset.classes))
    return {f"submission-{scorer}{_ARCHIVE}/{member}": png}


def packed(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """The files, with those whose names go through an archive packed into it."""
    loose, archives = {}, defaultdict[str, dict[str, bytes]](dict)
    for name, content in files.items():
        first, _, member = name.partition("/")
        if first.endswith(_ARCHIVE):
            archives[first][member] = content
        else:
            loose[name] = content
    return loose | {name: gzip.compress(_tar(members), mtime=0) for name, members in archives.items()}


def _tar(members: Mapping[str, bytes]) -> bytes:
    tar = io.BytesIO()
    with tarfile.open(fileobj=tar, mode="w") as archive:
        for name, content in sorted(members.items()):
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return tar.getvalue()


def _mask_png(labels: np.ndarray, colours: np.ndarray) -> bytes:
    write_mask(png := io.BytesIO(), labels, colours)
    return png.getvalue()
