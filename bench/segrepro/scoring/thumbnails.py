"""A small copy of each image's truth, prediction and photo, from which the sheets of errors are drawn."""

import io
import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from segrepro.metrics.counts import THUMBNAIL, Tally
from segrepro.readers.io.bands import as_rgb, measure_range, to_bytes

THUMBNAILS = "thumbnails.npz"
"""The evaluation's attachment that holds them."""

_LONGEST_SIDE = 200


class Thumbnail(NamedTuple):
    truth: np.ndarray
    prediction: np.ndarray
    photo: np.ndarray | None


def shown(photo: np.ndarray) -> np.ndarray:
    """An image as it was read, in uint8. Deeper values are spread over its own range."""
    return photo if photo.dtype == np.uint8 else to_bytes(photo, measure_range([photo], "A photo"), "A photo")


def encoded(truth: np.ndarray, prediction: np.ndarray, photo: np.ndarray | None) -> np.ndarray:
    """Bytes, from (H, W) class indices and an (H, W, K) uint8 photo: the deflated labels, then a JPEG."""
    step = math.ceil(max(truth.shape) / _LONGEST_SIDE)
    np.save(labels := io.BytesIO(), np.array([truth[::step, ::step], prediction[::step, ::step]], np.int16))
    jpeg = io.BytesIO()
    if photo is not None:
        Image.fromarray(as_rgb(photo[::step, ::step])).save(jpeg, "JPEG", quality=70)
    return np.frombuffer(zlib.compress(labels.getvalue(), 1) + jpeg.getvalue(), np.uint8)


def thumbnails_file(tally: Tally, colours: np.ndarray) -> dict[str, bytes]:
    """The attachment, if `tally` kept `encoded` images, with the (C, 3) colours of their classes."""
    if not (images := tally.kept(THUMBNAIL)):
        return {}
    edges = np.cumsum([0, *map(len, images)])
    np.savez(file := io.BytesIO(), images=np.concatenate(images), edges=edges, colours=colours)
    return {THUMBNAILS: file.getvalue()}


def read_thumbnails(file: bytes, positions: Sequence[int]) -> tuple[list[Thumbnail], np.ndarray]:
    """Those of some images, and the classes' colours."""
    with np.load(io.BytesIO(file)) as stored:
        images, edges, colours = stored["images"], stored["edges"], stored["colours"]
    thumbnails = []
    for position in positions:
        inflater = zlib.decompressobj()
        labels = inflater.decompress(images[edges[position] : edges[position + 1]].tobytes())
        photo = np.asarray(Image.open(io.BytesIO(inflater.unused_data))) if inflater.unused_data else None
        truth, prediction = np.load(io.BytesIO(labels))
        thumbnails.append(Thumbnail(truth, prediction, photo))
    return thumbnails, colours
