"""TIFF files that Pillow cannot read whole: with many bands, several pages, or wide or signed values."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from segrepro.errors import InputError
from segrepro.protocols import MAX_PIXELS
from segrepro.readers.io.opening import check_size, in_native_order, reading

if TYPE_CHECKING:
    from tifffile import TiffFile

MAX_BANDS = 512


def is_tiff(path: Path) -> bool:
    """By its name and its first bytes: some tools save a PNG under the name of the TIFF that it came from."""
    if path.suffix.lower() not in (".tif", ".tiff"):
        return False
    with reading(path), path.open("rb", buffering=0) as file:
        return file.read(2) in (b"II", b"MM")


def read_bands(path: Path) -> np.ndarray | None:
    """(H, W, K): every band, whether samples or pages hold them. None for an ordinary photo."""
    import tifffile

    with reading(path), tifffile.TiffFile(path) as tiff:
        return _bands(tiff, path)


def read_unusual_mask(path: Path) -> np.ndarray | None:
    """The bands of a single page of 64-bit values or signed bytes. None for any other file."""
    import tifffile

    with reading(path), tifffile.TiffFile(path) as tiff:
        dtype = tiff.pages.first.dtype
        if len(tiff.pages) > 1 or dtype is None or (dtype.itemsize < 8 and dtype != np.int8):
            return None
        return _bands(tiff, path)


def _bands(tiff: "TiffFile", path: Path) -> np.ndarray | None:
    from tifffile import PHOTOMETRIC

    first = tiff.pages.first
    size = first.imagelength, first.imagewidth
    pages = [page.aspage() for page in tiff.pages if page.shape == first.shape]  # Overviews are smaller.
    coded = first.photometric not in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)
    ordinary = coded or (
        first.samplesperpixel in (1, 3) and first.photometric == first.samplesperpixel // 3 + 1
    )
    if len(pages) == 1 and ordinary and first.bitspersample <= 8 and first.sampleformat == 1:
        return None
    count = len(pages) * first.samplesperpixel * first.imagedepth
    # Given an (H, W, K) array and no options, tifffile writes each row as a page of W by K.
    by_rows = tiff.is_shaped and first.ndim == 2 and size[1] < min(size[0], count)
    if by_rows:
        size, count = (count, size[0]), size[1]
    check_size(*size, path)
    if count > MAX_BANDS or count * size[0] * size[1] > 4 * MAX_PIXELS:
        raise InputError(
            f"{path} has {count:,} bands of {size[1]}×{size[0]}. The limits are {MAX_BANDS} bands and "
            f"{4 * MAX_PIXELS:,} values. Cut it into tiles, or a volume into slices."
        )
    if by_rows:
        layers = [np.stack([page.asarray() for page in pages])]
    else:
        layers = [
            np.moveaxis(page.asarray(squeeze=False), (2, 3), (0, 1)).reshape(*size, -1) for page in pages
        ]
    if layers[0].dtype.kind not in "biuf":
        raise InputError(f"{path} holds {layers[0].dtype} values. Save real numbers, such as the amplitude.")
    return in_native_order(layers[0] if len(layers) == 1 else np.concatenate(layers, axis=2))
