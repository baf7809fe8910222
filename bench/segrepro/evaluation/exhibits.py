"""The files that an evaluation leaves: a gallery, and archives for the PASCAL VOC evaluation server."""

import gzip
import io
import tarfile
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image

from segrepro.files import replacing
from segrepro.readers.io.palette import palette, write_mask
from segrepro.readers.split import Split

GALLERY_IMAGES = 6

_ARCHIVE = ".tar.gz"


def gallery_files(
    position: int, image: np.ndarray, truth: np.ndarray | None, labels: np.ndarray, colours: np.ndarray
) -> dict[str, bytes]:
    photo = io.BytesIO()
    Image.fromarray(image[..., :3]).save(photo, "PNG", compress_level=1)
    pictures = {"image": photo.getvalue(), "prediction": _mask_png(labels, colours)}
    if truth is not None:
        pictures["truth"] = _mask_png(truth, colours)
    return {f"gallery/{position}-{kind}.png": png for kind, png in pictures.items()}


def submission_file(scorer: str, split: Split, position: int, labels: np.ndarray) -> dict[str, bytes]:
    """One member of a scorer's archive, in class indices. comp6 allows any training data."""
    member = f"results/VOC2012/Segmentation/comp6_{split.name}_cls/{split.ids[position]}.png"
    png = _mask_png(labels, palette(split.dataset.classes))
    return {f"submission-{scorer}{_ARCHIVE}/{member}": png}


def write_files(files: Mapping[str, bytes], folder: Path) -> None:
    """Write each file under its name. Those whose names go through an archive are packed into it."""
    archives: dict[str, dict[str, bytes]] = defaultdict(dict)
    for name, content in files.items():
        first, _, member = name.partition("/")
        if first.endswith(_ARCHIVE):
            archives[first][member] = content
        else:
            with replacing(folder / name) as draft:
                draft.write_bytes(content)
    for name, members in archives.items():
        with replacing(folder / name) as draft:
            draft.write_bytes(gzip.compress(_tar(members), mtime=0))


def _tar(members: Mapping[str, bytes]) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, content in sorted(members.items()):
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return packed.getvalue()


def _mask_png(labels: np.ndarray, colours: np.ndarray) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "mask.png")
        write_mask(path, labels, colours)
        return path.read_bytes()
