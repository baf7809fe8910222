"""Class colours, and masks written with them."""

from collections.abc import Sized
from pathlib import Path

import numpy as np
from PIL import Image

from segrepro.files import replacing
from segrepro.readers.io.lookup import default_void

VOID_COLOUR = (224, 224, 192)


def palette(classes: int | Sized) -> np.ndarray:
    """(C, 3) uint8 distinct colours: PASCAL VOC's, which deal an index's bits to the channels in turn."""
    indices = np.arange(len(classes) if isinstance(classes, Sized) else classes)
    colours = np.zeros((len(indices), 3), np.uint8)
    for bit in range(24):
        colours[:, bit % 3] |= ((indices >> bit & 1) << (7 - bit // 3)).astype(np.uint8)
    return colours


def write_mask(path: Path, labels: np.ndarray, colours: np.ndarray) -> None:
    """Write ids as a PNG with `colours` as its palette and void as 255.

    Where the ids or the colours need more room than that, the PNG is 16-bit grey and void is 65535.
    """
    void = default_void(max(len(colours), int(labels.max()) if labels.max() > 255 else 0))
    ids = labels.astype(np.uint8 if void == 255 else np.uint16)
    ids[labels < 0] = void
    write_ids(path, ids, colours)


def write_ids(path: Path, ids: np.ndarray, colours: np.ndarray) -> None:
    """uint8 ids get `colours` as their palette, and wider ones become 16-bit grey."""
    image = Image.fromarray(ids if ids.dtype == np.uint8 else ids.astype(np.uint16))
    if ids.dtype == np.uint8:
        entries = palette(256)
        entries[: len(colours)] = colours
        image.putpalette(entries.tobytes())
    with replacing(path) as draft:
        image.save(draft, "PNG")
