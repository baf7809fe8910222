"""The one decoder of photos and of masks, for training and scoring alike."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from segrepro.errors import InputError
from segrepro.protocols import MAX_PIXELS
from segrepro.readers.io.pillow_limit import raised_limit
from segrepro.readers.io.png import HEADER_BYTES, PALETTE_BYTES, plain_png, png_palette

Colour = tuple[int, int, int]

MAX_BANDS = 512
THRESHOLD_ADVICE = (
    "If it is a binary mask that was smoothed or compressed, give --threshold 128, or `threshold = 128` "
    "under a dataset's [options]."
)

_LOSSLESS = ("PNG", "TIFF", "BMP", "GIF", "PPM")
_TIFF = (".tif", ".tiff")
_SAMPLED_MASKS, _SAMPLED_PIXELS = 64, 2**14
_UNLISTED = -1
_WHITE = (255, 255, 255)


def read_image(path: Path, *, upright: bool = True) -> np.ndarray:
    """(H, W, K) as the file holds it: uint8 RGB for an ordinary photo, or else every band in its own type.

    It is turned as its EXIF orientation asks, unless `upright` is false.
    """
    if _is_tiff(path) and (bands := _read_bands(path)) is not None:
        return bands
    with _opened(path) as image:
        if image.format == "PNG" and _has_wide_channels(image):
            import imagecodecs

            wide = imagecodecs.png_decode(path.read_bytes())
            return wide[..., : 3 if wide.shape[2] > 2 else 1]
        if upright:
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            return _native(np.array(image))[..., None]
        if image.mode == "RGB":
            return np.array(image)
        return np.array((image.convert("RGBA") if image.mode == "P" else image).convert("RGB"))


def image_size(path: Path, *, upright: bool = True) -> tuple[int, int]:
    """The height and width of an ordinary photo, from its header."""
    with _opened(path) as image:
        turned = upright and image.getexif().get(ExifTags.Base.Orientation) in range(5, 9)
        return (image.width, image.height) if turned else (image.height, image.width)


def is_rotated(path: Path) -> bool:
    """Whether a photo's EXIF orientation turns or mirrors it."""
    if path.suffix.lower() in _TIFF:  # Pillow always turns these, and tifffile never does.
        return False
    with _opened(path) as image:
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
        with _opened(path) as image:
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
    with _opened(path) as image:
        _refuse_inexact(image, path)
        pixels = np.asarray(image)
        if image.mode == "1":
            pixels = (pixels.view(np.uint8) > 0).view(np.uint8) * np.uint8(
                255 if _WHITE in (colours or ()) else 1
            )
        elif image.mode == "P" and colours:
            return _palette_ids(pixels, image.getpalette() or [], colours, path)
    return as_ids(pixels, path, colours)


def as_ids(pixels: np.ndarray, where: object, colours: Mapping[Colour, int] | None = None) -> np.ndarray:
    """The (H, W) integer ids in an array of whole numbers, of greys or of listed colours."""
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if not pixels.size or not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] <= 4)):
        raise InputError(f"{where} has shape {pixels.shape}. A mask is (height, width), with one id a pixel.")
    pixels = _whole_numbers(pixels, where)
    if pixels.ndim == 2:
        return _grey_ids(pixels, colours, where) if colours else pixels
    if pixels.dtype != np.uint8:
        raise InputError(f"{where} has shape {pixels.shape}. Save one id a pixel, as (height, width).")
    pixels = _without_alpha(pixels, where)
    if pixels.shape[2] == 1:
        return as_ids(pixels, where, colours)
    if colours:
        return _colour_ids(pixels, colours, where)
    tinted = (pixels[..., 0] != pixels[..., 1]) | (pixels[..., 0] != pixels[..., 2])
    if tinted.any():
        raise InputError(
            f"{where} is a colour mask: it holds {_spelled(pixels.reshape(-1, 3)[tinted.argmax()])}. "
            "Give a label map as the class list, with lines such as road:128,64,128."
        )
    return np.ascontiguousarray(pixels[..., 0])


def check_size(height: int, width: int, where: object) -> None:
    if height * width > MAX_PIXELS:
        raise _too_large(where)


def _too_large(where: object) -> InputError:
    return InputError(f"{where} has more pixels than the limit of {MAX_PIXELS:,}. Cut it into tiles.")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise _too_large(path) from error
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{path} is damaged, or is not an image. Copy or export it again.") from error
    except (
        OSError,
        SyntaxError,
        ValueError,
        EOFError,
        TypeError,
        RuntimeError,
        IndexError,
        struct.error,
    ) as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        raise InputError(f"{path} is damaged or truncated ({error}). Copy or export it again.") from error


@contextmanager
def _opened(path: Path) -> Iterator[ImageFile.ImageFile]:
    with _reading(path), raised_limit(), Image.open(path) as image:
        check_size(image.height, image.width, path)
        yield image


def _read_plain_png(path: Path) -> np.ndarray | None:
    with _reading(path), path.open("rb", buffering=0) as file:
        header = file.read(HEADER_BYTES)
        if not (png := plain_png(header)):
            return None
        check_size(png.height, png.width, path)
        return png.decode(header + file.read())


def _read_levels(path: Path) -> np.ndarray:
    """How strongly a soft binary mask marks each pixel: its brightest channel."""
    if (levels := _read_array(path)) is None:
        with _opened(path) as image:
            painted = image.mode in ("P", "LA", "RGBA", "CMYK")
            # A palette of colours, and not of greys, says nothing about strength.
            entries = np.array(image.getpalette() or [0] * 3).reshape(-1, 3)
            by_index = (
                image.mode == "P"
                and np.ptp(entries[np.unique(np.asarray(image)) % len(entries)], axis=1).any()
            )
            levels = np.asarray(image.convert("RGBA") if painted and not by_index else image)
    return _without_alpha(levels, path).max(axis=2) if levels.ndim == 3 and levels.shape[2] > 1 else levels


def _is_tiff(path: Path) -> bool:
    """Some tools save a PNG under the name of the TIFF that it came from."""
    if path.suffix.lower() not in _TIFF:
        return False
    with _reading(path), path.open("rb", buffering=0) as file:
        return file.read(2) in (b"II", b"MM")


def _read_array(path: Path) -> np.ndarray | None:
    """A mask that is no ordinary picture: a NumPy file, or a TIFF of 64 bits or signed bytes. Else None."""
    if not _is_tiff(path):
        return _read_npy(path) if path.suffix.lower() == ".npy" else None
    import tifffile

    with _reading(path), tifffile.TiffFile(path) as tiff:
        page = tiff.pages.first
        if len(tiff.pages) > 1 or page.dtype is None or (page.dtype.itemsize < 8 and page.dtype != np.int8):
            return None
    return _read_bands(path)


def _read_bands(path: Path) -> np.ndarray | None:
    """Every band of a TIFF, whether its samples or its pages hold them. None for an ordinary photo."""
    import tifffile

    with _reading(path), tifffile.TiffFile(path) as tiff:
        first = tiff.pages.first
        size = first.imagelength, first.imagewidth
        pages = [page.aspage() for page in tiff.pages if page.shape == first.shape]  # Overviews are smaller.
        coded = first.photometric not in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB)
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
    return _native(layers[0] if len(layers) == 1 else np.concatenate(layers, axis=2))


def _native(values: np.ndarray) -> np.ndarray:
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def _has_wide_channels(image: ImageFile.ImageFile) -> bool:
    """Whether it is 16-bit colour, of which Pillow keeps only the high byte."""
    return len(image.getbands()) > 1 and any(";16" in str(tile.args) for tile in image.tile)


def _read_npy(path: Path) -> np.ndarray:
    with _reading(path):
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
        return _native(pixels)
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


def _spelled(colour: np.ndarray) -> str:
    return ",".join(map(str, colour.tolist()))


def _packed(rgb: np.ndarray) -> np.ndarray:
    return rgb[..., 0].astype(np.int32) << 16 | rgb[..., 1].astype(np.int32) << 8 | rgb[..., 2]


def _looked_up(rgb: np.ndarray, colours: Mapping[Colour, int]) -> np.ndarray:
    listed = sorted(colours)
    keys, ids = _packed(np.array(listed)), np.array([colours[colour] for colour in listed], np.int32)
    packed = _packed(rgb).ravel()
    # Masks are long runs of one colour, so search once a run.
    starts = np.flatnonzero(np.concatenate(([True], packed[1:] != packed[:-1])))
    places = np.searchsorted(keys, packed[starts]).clip(max=len(keys) - 1)
    found = np.where(keys[places] == packed[starts], ids[places], _UNLISTED)
    return np.repeat(found, np.diff(starts, append=packed.size)).reshape(rgb.shape[:-1])


def _unlisted(colour: np.ndarray, where: object) -> InputError:
    return InputError(
        f"{where} holds the colour {_spelled(colour)}, which the label map does not list. "
        "Add it there, or export the mask without smoothing."
    )


def _colour_ids(rgb: np.ndarray, colours: Mapping[Colour, int], where: object) -> np.ndarray:
    ids = _looked_up(rgb, colours)
    if ids.min() == _UNLISTED:
        raise _unlisted(rgb[np.unravel_index(ids.argmin(), ids.shape)], where)
    return ids


def _palette_ids(
    indices: np.ndarray, palette: list[int], colours: Mapping[Colour, int], where: object
) -> np.ndarray:
    entries = np.array((palette + [0] * 768)[:768], np.uint8).reshape(256, 3)
    ids = _looked_up(entries, colours)[indices]
    if ids.min() == _UNLISTED:
        raise _unlisted(entries[indices.flat[ids.argmin()]], where)
    return ids


def _grey_ids(grey: np.ndarray, colours: Mapping[Colour, int], where: object) -> np.ndarray:
    """Beside a label map, one channel holds listed greys or plain ids, and never a mix that disagrees."""
    renumbered = [red for (red, green, blue), own in colours.items() if red == green == blue != own]
    if grey.dtype != np.uint8 or not renumbered or not np.isin(grey, renumbered).any():
        return grey
    return _palette_ids(grey, np.arange(256).repeat(3).tolist(), colours, where)
