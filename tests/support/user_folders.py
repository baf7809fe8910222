"""Small datasets on disk, laid out as users have them."""

import zlib

import numpy as np
from PIL import Image

from segrepro.catalog.catalog import Catalog
from segrepro.readers.dataset import open_dataset

IDS = np.array([[0, 0, 1, 1], [0, 2, 2, 1], [0, 0, 255, 0]], np.uint8)
LABELS = [[0, 0, 1, 1], [0, 2, 2, 1], [0, 0, -1, 0]]


def save(path, pixels, palette=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(np.asarray(pixels))
    if palette is not None:
        image.putpalette(np.asarray(palette, np.uint8).tobytes())
    image.save(path, **options)
    return path


def save_photo(path, size=IDS.shape, orientation=None):
    """A photo unlike that at any other path."""
    seed = zlib.crc32("/".join(path.parts[-3:]).encode())
    exif = Image.Exif()
    if orientation:
        exif[0x0112] = orientation
    return save(path, np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8), exif=exif)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8", newline="")
    return path


def make_folder(root, names=("train/a", "train/b", "val/c"), ids=IDS, classes="background\ncat\ndog\n"):
    for name in names:
        save_photo(root / "images" / f"{name}.jpg", ids.shape[:2])
        save(root / "masks" / f"{name}.png", ids)
    if classes:
        write(root / "classes.txt", classes)
    return root


def define(root, toml=""):
    return write(root / "mine.toml", f'reader = "auto"\nroot = "."\n{toml}')


def opened(folder_or_toml, data=None, **options):
    return open_dataset(Catalog().dataset(str(folder_or_toml)), data, **options)
