"""Writes small files in the formats of the published datasets, and opens them."""

import numpy as np
from PIL import Image
from scipy.io import savemat

from segrepro.catalog.catalog import Catalog
from segrepro.readers.dataset import open_dataset


def opened(name, data, *, allow_partial=False, options=None, **sizes):
    """A built-in dataset. `sizes` replaces the size of each whole split."""
    definition = Catalog().dataset(name)
    update = {"splits": sizes or definition.splits, "options": options or definition.options}
    return open_dataset(definition.model_copy(update=update), data, allow_partial=allow_partial)


def _placed(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_lines(path, lines, ending="\n"):
    _placed(path).write_bytes("".join(line + ending for line in lines).encode())


def write_photo(path, size=(2, 3), colour=(200, 100, 50)):
    Image.new("RGB", size[::-1], colour).save(_placed(path))


def write_ids(path, ids, dtype=np.uint8, palette=False):
    image = Image.fromarray(np.array(ids, dtype))
    if palette:
        image.putpalette(bytes((index * 89 + 31) % 256 for index in range(768)))
    image.save(_placed(path))


def write_mat(path, **variables):
    savemat(_placed(path), variables, do_compression=True)
