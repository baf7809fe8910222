"""Finds the id of each pixel of a mask that is painted in a label map's colours."""

from collections.abc import Mapping

import numpy as np

from segrepro.errors import InputError

Colour = tuple[int, int, int]

_UNLISTED = -1


def colour_ids(rgb: np.ndarray, colours: Mapping[Colour, int], where: object) -> np.ndarray:
    ids = _looked_up(rgb, colours)
    if ids.min() == _UNLISTED:
        raise _unlisted(rgb[np.unravel_index(ids.argmin(), ids.shape)], where)
    return ids


def palette_ids(
    indices: np.ndarray, palette: list[int], colours: Mapping[Colour, int], where: object
) -> np.ndarray:
    entries = np.array((palette + [0] * 768)[:768], np.uint8).reshape(256, 3)
    ids = _looked_up(entries, colours)[indices]
    if ids.min() == _UNLISTED:
        raise _unlisted(entries[indices.flat[ids.argmin()]], where)
    return ids


def grey_ids(grey: np.ndarray, colours: Mapping[Colour, int], where: object) -> np.ndarray:
    """Beside a label map, one channel holds listed greys or plain ids, and never a mix that disagrees."""
    renumbered = [red for (red, green, blue), own in colours.items() if red == green == blue != own]
    if grey.dtype != np.uint8 or not renumbered or not np.isin(grey, renumbered).any():
        return grey
    return palette_ids(grey, np.arange(256).repeat(3).tolist(), colours, where)


def spelled(colour: np.ndarray) -> str:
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
        f"{where} holds the colour {spelled(colour)}, which the label map does not list. "
        "Add it there, or export the mask without smoothing."
    )
