"""The one decoder of photos and of masks, for training and scoring alike."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from segrepro.errors import InputError
from segrepro.protocols import MAX_PIXELS
from segrepro.readers.io.pillow_limit import raised_limit
from segrepro.readers.io.png import HEADER_BYTES, plain_png

Colour = tuple[int, int, int]

_LOSSLESS = ("PNG", "TIFF", "BMP", "GIF", "PPM")
_UNLISTED = -1
_WHITE = (255, 255, 255)


def read_image(path: Path, *, upright: bool = True) -> np.ndarray:
    """(H, W, 3) uint8 RGB, turned as its EXIF orientation asks unless `upright` is false."""
    with _opened(path) as image:
        if upright:
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            return np.repeat(_eight_bit(np.asarray(image), path)[..., None], 3, axis=2)
        if image.mode == "RGB":
            return np.array(image)
        return np.array((image.convert("RGBA") if image.mode == "P" else image).convert("RGB"))


def is_rotated(path: Path) -> bool:
    """Whether a photo's EXIF orientation turns or mirrors it."""
    with _opened(path) as image:
        return image.getexif().get(ExifTags.Base.Orientation) in range(2, 9)


def read_mask(path: Path, colours: Mapping[Colour, int] | None = None) -> np.ndarray:
    """The (H, W) integer ids of a mask, in the file's own width of integer. The array may be read-only.

    `colours` gives the id of each colour. Without it, a palette mask is read by index.
    """
    if path.suffix.lower() == ".npy":
        return as_ids(_read_npy(path), path, colours)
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
    except (OSError, SyntaxError, ValueError, EOFError, TypeError) as error:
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
        raise InputError(f"{path} is a {kind} file, whose compression changes ids. Export masks as PNG.")
    if getattr(image, "is_animated", False):
        raise InputError(f"{path} holds several frames. Save one mask a file.")
    if image.mode not in ("1", "L", "LA", "P", "RGB", "RGBA", "F") and not image.mode.startswith("I"):
        raise InputError(f"{path} is a {image.mode} image. Export masks as grey, palette or RGB PNG.")
    # Pillow keeps only the high byte of 16-bit colour, which would turn small ids into 0.
    if len(image.getbands()) > 1 and any(";16" in str(tile.args) for tile in image.tile):
        raise InputError(f"{path} has several 16-bit channels. Export it with one channel, or with 8 bits.")


def _eight_bit(grey: np.ndarray, path: Path) -> np.ndarray:
    if grey.dtype.kind == "f" or grey.min() < 0 or grey.max() > 0xFFFF:
        raise InputError(f"{path} holds 32-bit values, whose range is unknown. Save it with 8 or 16 bits.")
    return (grey >> 8).astype(np.uint8)


def _whole_numbers(pixels: np.ndarray, where: object) -> np.ndarray:
    if pixels.dtype.kind in "iu":
        return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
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
            "Save whole numbers, and resize masks by nearest neighbour."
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
