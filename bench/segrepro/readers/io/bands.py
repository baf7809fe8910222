"""Brings images of any type and number of bands onto the 0..255 that models take."""

from collections.abc import Iterable

import numpy as np

from segrepro.errors import InputError
from segrepro.protocols import PixelRange

_PIXELS_PER_IMAGE = 8192
_TAILS = (0.1, 99.9)
_NARROW_16_BIT = 2**14


def measure_range(images: Iterable[np.ndarray], where: object) -> PixelRange | None:
    """Each band's lowest and highest value, less far outliers such as hot pixels and no-data marks.

    None for 8-bit RGB with at most an opaque alpha band, which needs no range.
    """
    samples = []
    for image in images:
        pixels = image.reshape(-1, image.shape[2])
        picked = pixels[:: len(pixels) // _PIXELS_PER_IMAGE | 1]
        samples.append(np.vstack([picked, np.fmin.reduce(pixels), np.fmax.reduce(pixels)]))
    if all(map(_is_ordinary, samples)):
        return None
    if len(counts := sorted({sample.shape[1] for sample in samples})) > 1:
        raise InputError(f"{where} has images of {counts[0]} and of {counts[-1]} bands. Save them all alike.")
    values = np.vstack(samples)
    if values.dtype != np.uint8:
        return tuple(_band_range(band[np.isfinite(band)].astype(np.float64)) for band in values.T)
    return ((0.0, 255.0),) * counts[0]


def to_bytes(image: np.ndarray, pixel_range: PixelRange | None, where: object) -> np.ndarray:
    """(H, W, K) uint8, with each band's range spread over 0..255 and a single band repeated as RGB."""
    bands = image.shape[2]
    if pixel_range is None:
        image = _without_range(image, where)
    elif len(pixel_range) != bands:
        raise InputError(
            f"{where} has {bands} bands of {image.dtype}, and the model takes {len(pixel_range)}. "
            "Give it images like those that it was trained on."
        )
    elif image.dtype == np.uint8 and max(high for _, high in pixel_range) > 2**10:
        raise InputError(
            f"{where} has 8 bits, and the model was trained on deeper values. Give it the original."
        )
    elif image.dtype != np.uint8 or set(pixel_range) != {(0, 255)}:
        scaled = np.empty(image.shape, np.uint8)
        for band, (low, high) in enumerate(pixel_range):
            with np.errstate(over="ignore", invalid="ignore"):
                levels = (image[..., band] - np.float64(low)) * (255 / (high - low))
            scaled[..., band] = np.rint(np.fmin(np.fmax(levels, 0), 255))  # NaN becomes 0.
        image = scaled
    return image.repeat(3, axis=2) if image.shape[2] == 1 else image


def as_rgb(image: np.ndarray) -> np.ndarray:
    """The first three bands, for showing."""
    return image if image.shape[2] == 3 else image[..., np.arange(3) % image.shape[2]]


def _without_range(image: np.ndarray, where: object) -> np.ndarray:
    """For a model that knows only ordinary photos."""
    bands = image.shape[2]
    if image.dtype == np.uint8 and bands in (2, 4) and np.isin(image[..., -1], (0, 255)).all():
        return image[..., :-1].copy()
    if image.dtype == np.uint8 and bands in (1, 3):
        return image
    if image.dtype == np.uint16 and bands in (1, 3) and image.max() >= _NARROW_16_BIT:
        return (image >> 8).astype(np.uint8)
    low, high = np.nanmin(image), np.nanmax(image)
    whole = np.iinfo(image.dtype).max if image.dtype.kind in "iu" else 1
    pairs = [f"[{', '.join([own] * bands)}]" for own in (f"[0, {whole}]", f"[{low:g}, {high:g}]")]
    raise InputError(
        f"{where} has {bands} bands of {image.dtype} from {low:g} to {high:g}, and the model does not say "
        "which values it takes. Train it on such images, or give the low and high of each band under its "
        f"[parameters]: `pixel_range = {pairs[0]}` for the type's range, or `pixel_range = {pairs[1]}`."
    )


def _is_ordinary(pixels: np.ndarray) -> bool:
    bands = pixels.shape[1]
    return pixels.dtype == np.uint8 and (bands in (1, 3) or (bands in (2, 4) and pixels[:, -1].min() == 255))


def _band_range(values: np.ndarray) -> tuple[float, float]:
    low, high = (values.min(), values.max()) if len(values) else (0, 0)
    # A no-data mark may be common, but it is always an extreme.
    inner = values[(low < values) & (values < high)]
    usual_low, usual_high = np.percentile(inner, _TAILS) if len(inner) else (0, 0)
    if spread := usual_high - usual_low:
        low, high = max(low, usual_low - spread), min(high, usual_high + spread)
    return float(low), float(high if high > low else low + max(1, abs(low)))
