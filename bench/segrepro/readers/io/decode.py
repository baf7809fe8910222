"""The one decoder of photos and of masks, for training and scoring alike."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, ImageFile, ImageOps

from segrepro.errors import InputError
from segrepro.readers.io.colours import Colour, colour_ids, grey_ids, palette_ids, spelled
from segrepro.readers.io.opening import check_size, in_native_order, opened, reading
from segrepro.readers.io.png import HEADER_BYTES, PALETTE_BYTES, plain_png, png_palette
from segrepro.readers.io.tiff import is_tiff, read_bands, read_unusual_mask

THRESHOLD_ADVICE = (
    "If it is a binary mask that was smoothed or compressed, give --threshold 128, or `threshold = 128` "
    "under a dataset's [options]."
)

_LOSSLESS = ("PNG", "TIFF", "BMP", "GIF", "PPM")
_SAMPLED_MASKS, _SAMPLED_PIXELS = 64, 2**14
_WHITE = (255, 255, 255)


def read_image(path: Path, *, upright: bool = True) -> np.ndarray:
    """(H, W, K) as the file holds it: uint8 RGB for an ordinary photo, or else every band in its own type.

    It is turned as its EXIF orientation asks, unless `upright` is false.
    """
    if is_tiff(path) and (bands := read_bands(path)) is not None:
        return bands
    with opened(path) as image:
        if image.format == "PNG" and _has_wide_channels(image):
            import imagecodecs

            wide = imagecodecs.png_decode(path.read_bytes())
            return wide[..., : 3 if wide.shape[2] > 2 else 1]
        if upright:
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            return in_native_order(np.array(image))[..., None]
        if image.mode == "RGB":
            return np.array(image)
        return np.array((image.convert("RGBA") if image.mode == "P" else image).convert("RGB"))


def image_size(path: Path, *, upright: bool = True) -> tuple[int, int]:
    """The height and width of an ordinary photo, from its header."""
    with opened(path) as image:
        turned = upright and image.getexif().get(ExifTags.Base.Orientation) in range(5, 9)
        return (image.width, image.height) if turned else (image.height, image.width)


def is_rotated(path: Path) -> bool:
    """Whether a photo's EXIF orientation turns or mirrors it."""
    if is_tiff(path):  # Pillow always turns these, and tifffile never does.
        return False
    with opened(path) as image:
        # A PNG's `getexif` would decode it, to look for EXIF after the pixels.
        tagged = image.format != "PNG" or "exif" in image.info
        return tagged and image.getexif().get(ExifTags.Base.Orientation) in range(2, 9)


def read_palette(path: Path) -> bytes:
    """The R, G, B of each index of a palette mask. Empty for any other, or for a damaged file."""
    with suppress(InputError, OSError):
        with path.open("rb", buffering=0) as file:
            start = file.read(PALETTE_BYTES)
        if (palette := png_palette(start)) is not None:
            return palette
        with opened(path) as image:
            return bytes(image.getpalette() or ()) if image.mode == "P" else b""
    return b""


def binarised(values: np.ndarray, threshold: float, where: object, soft: bool = False) -> np.ndarray:
    """1 from `threshold` up, and 0 below it. Among 8-bit or 16-bit levels, one below 1 is a share of white.

    A mask of only 0 and 1 is binary already, unless it is known to be `soft`, and so is nearly black.
    """
    top, whole = values.max(), values.dtype.kind != "f"
    binary = not soft and (top <= 1 or threshold < 1) and ((values == 0) | (values == top)).all()
    if binary and (whole or top == 1):
        return (values > 0).view(np.uint8)
    if not whole and 0 < top <= 1 < threshold:
        raise InputError(
            f"{where} holds values from 0 to {top:g}, and none can reach the threshold {threshold:g}. "
            "For probabilities give --threshold 0.5, which is 128 in 8-bit masks."
        )
    if whole and threshold < 1:
        threshold *= 0xFFFF if values.dtype.itemsize == 2 or top > 255 else 255
    return (values >= threshold).view(np.uint8)


def plain_levels(paths: Sequence[Path]) -> set[float] | None:
    """Which of 0, 1 and 255 some evenly spaced masks hold. None if they hold any other value."""
    found: set[float] = set()
    for path in paths[:: len(paths) // _SAMPLED_MASKS + 1]:
        found.update(np.unique(_read_levels(path))[:4].tolist())
        if not found <= {0, 1, 255}:
            return None
    return found


def has_more_colours(path: Path, most: int) -> bool:
    """Whether a picture holds more than `most` colours or levels, as a photo does and a mask does not."""
    image = _read_npy(path) if path.suffix.lower() == ".npy" else read_image(path)
    pixels = np.atleast_3d(image).reshape(image.shape[0] * image.shape[1], -1)
    return len(np.unique(pixels[:: len(pixels) // _SAMPLED_PIXELS | 1], axis=0)) > most


def read_mask(
    path: Path,
    colours: Mapping[Colour, int] | None = None,
    threshold: float | None = None,
    soft: bool = False,
) -> np.ndarray:
    """The (H, W) integer ids of a mask, in the file's own width of integer. The array may be read-only.

    `colours` gives the id of each colour. Without it, a palette mask is read by index. With a `threshold`,
    the ids are 0 and 1, and the mask may be smoothed, compressed or made of probabilities.
    """
    if threshold is not None:
        return as_ids(binarised(_read_levels(path), threshold, path, soft), path)
    if (values := _read_array(path)) is not None:
        return as_ids(values, path, colours)
    if not colours and (values := _read_plain_png(path)) is not None:
        return values
    with opened(path) as image:
        _refuse_inexact(image, path)
        pixels = np.asarray(image)
        if image.mode == "1":
            pixels = (pixels.view(np.uint8) > 0).view(np.uint8) * np.uint8(
                255 if _WHITE in (colours or ()) else 1
            )
        elif image.mode == "P" and colours:
            return palette_ids(pixels, image.getpalette() or [], colours, path)
    return as_ids(pixels, path, colours)


def as_ids(pixels: np.ndarray, where: object, colours: Mapping[Colour, int] | None = None) -> np.ndarray:
    """The (H, W) integer ids in an array of whole numbers, of greys or of listed colours."""
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if not pixels.size or not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] <= 4)):
        raise InputError(f"{where} has shape {pixels.shape}. A mask is (height, width), with one id a pixel.")
    pixels = _whole_numbers(pixels, where)
    if pixels.ndim == 2:
        return grey_ids(pixels, colours, where) if colours else pixels
    if pixels.dtype != np.uint8:
        raise InputError(f"{where} has shape {pixels.shape}. Save one id a pixel, as (height, width).")
    pixels = _without_alpha(pixels, where)
    if pixels.shape[2] == 1:
        return as_ids(pixels, where, colours)
    if colours:
        return colour_ids(pixels, colours, where)
    tinted = (pixels[..., 0] != pixels[..., 1]) | (pixels[..., 0] != pixels[..., 2])
    if tinted.any():
        raise InputError(
            f"{where} is a colour mask: it holds {spelled(pixels.reshape(-1, 3)[tinted.argmax()])}. "
            "Give a label map as the class list, with lines such as road:128,64,128."
        )
    return np.ascontiguousarray(pixels[..., 0])


def _read_plain_png(path: Path) -> np.ndarray | None:
    with reading(path), path.open("rb", buffering=0) as file:
        header = file.read(HEADER_BYTES)
        if not (png := plain_png(header)):
            return None
        check_size(png.height, png.width, path)
        return png.decode(header + file.read())


def _read_levels(path: Path) -> np.ndarray:
    """How strongly a soft binary mask marks each pixel: its brightest channel."""
    if (levels := _read_array(path)) is None:
        with opened(path) as image:
            painted = image.mode in ("P", "LA", "RGBA", "CMYK")
            # A palette of colours, and not of greys, says nothing about strength.
            entries = np.array(image.getpalette() or [0] * 3).reshape(-1, 3)
            by_index = (
                image.mode == "P"
                and np.ptp(entries[np.unique(np.asarray(image)) % len(entries)], axis=1).any()
            )
            levels = np.asarray(image.convert("RGBA") if painted and not by_index else image)
    return _without_alpha(levels, path).max(axis=2) if levels.ndim == 3 and levels.shape[2] > 1 else levels


def _read_array(path: Path) -> np.ndarray | None:
    """A mask that is no ordinary picture: a NumPy file, or a TIFF of 64 bits or signed bytes. Else None."""
    if is_tiff(path):
        return read_unusual_mask(path)
    return _read_npy(path) if path.suffix.lower() == ".npy" else None


def _has_wide_channels(image: ImageFile.ImageFile) -> bool:
    """Whether it is 16-bit colour, of which Pillow keeps only the high byte."""
    return len(image.getbands()) > 1 and any(";16" in str(tile.args) for tile in image.tile)


def _read_npy(path: Path) -> np.ndarray:
    with reading(path):
        # Mapping the file reads only its header, and never unpickles.
        stored = np.lib.format.open_memmap(path, mode="r")
    if stored.ndim == 3 and stored.shape[0] == 1 and stored.shape[2] > 4:
        stored = stored[0]
    if stored.ndim not in (2, 3) or (stored.ndim == 3 and stored.shape[2] > 4):
        raise InputError(
            f"{path} has shape {stored.shape}. A mask is (height, width): take the argmax first."
        )
    check_size(stored.shape[0], stored.shape[1], path)
    return np.array(stored)


def _refuse_inexact(image: ImageFile.ImageFile, path: Path) -> None:
    if image.format not in _LOSSLESS or "jpeg" in str(image.info.get("compression")):
        kind = "JPEG" if image.format in ("TIFF", "MPO") else image.format
        raise InputError(
            f"{path} is a {kind} file, whose compression changes ids. Export masks as PNG. {THRESHOLD_ADVICE}"
        )
    if getattr(image, "is_animated", False):
        raise InputError(f"{path} holds several frames. Save one mask a file.")
    if image.mode not in ("1", "L", "LA", "P", "RGB", "RGBA", "F") and not image.mode.startswith("I"):
        raise InputError(f"{path} is a {image.mode} image. Export masks as grey, palette or RGB PNG.")
    if _has_wide_channels(image):
        raise InputError(f"{path} has several 16-bit channels. Export it with one channel, or with 8 bits.")


def _whole_numbers(pixels: np.ndarray, where: object) -> np.ndarray:
    if pixels.dtype.kind in "iu":
        return in_native_order(pixels)
    if pixels.dtype.kind == "b":
        return pixels.astype(np.uint8)
    if pixels.dtype.kind != "f":
        raise InputError(f"{where} holds {pixels.dtype} values. Save the ids as integers.")
    with np.errstate(invalid="ignore"):
        whole = pixels.astype(np.int32)
    inexact = whole != pixels
    if inexact.any():
        raise InputError(
            f"{where} holds {pixels[inexact][0]:g}, which is not a class id. "
            f"Save whole numbers, and resize masks by nearest neighbour. "
            "If it holds an object's probability, give --threshold 0.5."
        )
    return whole


def _without_alpha(pixels: np.ndarray, where: object) -> np.ndarray:
    if pixels.shape[2] == 3:
        return pixels
    paint, alpha = pixels[..., :-1], pixels[..., -1]
    if alpha.min() != alpha.max() and (paint == paint[0, 0]).all():
        raise InputError(f"{where} draws its mask in transparency alone. Save that channel as a grey PNG.")
    return paint
