"""Class colours, and masks written with them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sized
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image

from segrepro.errors import InputError
from segrepro.protocols import VOID
from segrepro.readers.io.colours import Colour
from segrepro.readers.io.decode import read_mask, read_palette
from segrepro.readers.io.lookup import default_void

VOID_COLOUR = (224, 224, 192)
BOX_COLOURS = {"an object": (255, 255, 255), "finds an object": (0, 200, 83), "finds none": (255, 109, 0)}
"""In pictures of proposals."""

_MASKS_PER_PALETTE = 32
_DARK = 64


def palette(classes: int | Sized) -> np.ndarray:
    """(C, 3) uint8 distinct colours: PASCAL VOC's, which deal an index's bits to the channels in turn."""
    indices = np.arange(len(classes) if isinstance(classes, Sized) else classes)
    colours = np.zeros((len(indices), 3), np.uint8)
    for bit in range(24):
        colours[:, bit % 3] |= ((indices >> bit & 1) << (7 - bit // 3)).astype(np.uint8)
    return colours


def class_colours(
    classes: int, file_ids: Mapping[int, int], listed: Mapping[Colour, int] | None
) -> np.ndarray:
    """The `palette` of every picture and mask, with a class list's own colours where it has some."""
    colours = palette(classes)
    for colour, file_id in reversed(list((listed or {}).items())):
        if (index := file_ids.get(file_id, VOID)) != VOID:
            colours[index] = colour
    return colours


def write_mask(file: Path | BinaryIO, labels: np.ndarray, colours: np.ndarray) -> None:
    """Write ids as a PNG with `colours` as its palette and void as 255.

    Where the ids or the colours need more room than that, the PNG is 16-bit grey and void is 65535.
    """
    void = default_void(max(len(colours), int(labels.max()) if labels.max() > 255 else 0))
    ids = labels.astype(np.uint8 if void == 255 else np.uint16)
    ids[labels < 0] = void
    write_ids(file, ids, colours)


def write_ids(file: Path | BinaryIO, ids: np.ndarray, colours: np.ndarray) -> None:
    """uint8 ids get `colours` as their palette, and wider ones become 16-bit grey."""
    image = Image.fromarray(ids if ids.dtype == np.uint8 else ids.astype(np.uint16))
    if ids.dtype == np.uint8:
        entries = palette(256)
        entries[: len(colours)] = colours
        image.putpalette(entries.tobytes())
    image.save(file, "PNG")


def palette_conflict(*folders: Iterable[Path]) -> str | None:
    """How palette masks disagree on which colour goes with which index, so that either could be the class.

    Two folders may each have colours of their own. They disagree only if one paints wholly in the other's.
    """
    palettes = [{path: entries for path in folder if (entries := read_palette(path))} for folder in folders]
    distinct = {entries for folder in palettes for entries in folder.values()}
    if packed := set(filter(_packs_grey_ids, distinct)):
        path, entries = next(each for folder in palettes for each in folder.items() if each[1] in packed)
        index, grey = next(each for each in enumerate(entries[::3]) if 0 < each[1] != each[0])
        return f"{path} paints index {index} in {grey},{grey},{grey}, a grey that may itself be the id"
    if all(max(distinct, key=len).startswith(entries) for entries in distinct):
        return None
    used = [_entries_used(folder) for folder in palettes]
    for own in used:
        if conflict := _conflict(own, by_index=True):
            return conflict
    colours = [{colour for _, colour in own} for own in used]
    alike = (
        len(used) == 2
        and min(map(len, colours)) > 1
        and (colours[0] <= colours[1] or colours[1] <= colours[0])
    )
    return _conflict(used[0] | used[1], by_index=False) if alike else None


def _packs_grey_ids(entries: bytes) -> bool:
    """Whether it lists only the greys that a grey mask used, as GIF writers and PNG optimisers do."""
    greys = entries[::3]
    dark = [(index, grey) for index, grey in enumerate(greys) if grey not in (0, 255)]
    is_grey = greys == entries[1::3] == entries[2::3] and all(grey < _DARK for _, grey in dark)
    return is_grey and bool(dark) and any(0 < grey != index for index, grey in enumerate(greys))


def _entries_used(palettes: Mapping[Path, bytes]) -> dict[tuple[int, bytes], Path]:
    """A file that uses each pair of an index and a colour. Of masks with one palette, only some are read."""
    used: dict[tuple[int, bytes], Path] = {}
    seen: Counter[bytes] = Counter()
    for path, entries in palettes.items():
        seen[entries] += 1
        if seen[entries] <= _MASKS_PER_PALETTE:
            with suppress(InputError):
                for index in np.flatnonzero(np.bincount(read_mask(path).ravel())).tolist():
                    used.setdefault((index, entries[3 * index : 3 * index + 3]), path)
    return used


def _conflict(used: Mapping[tuple[int, bytes], Path], by_index: bool) -> str | None:
    first: dict[int | bytes, tuple[int, bytes]] = {}
    for entry in used:
        for key in entry if by_index else entry[1:]:
            if (other := first.setdefault(key, entry)) != entry:
                return ", and ".join(
                    f"{used[index, colour]} paints index {index} in {','.join(map(str, colour))}"
                    for index, colour in (other, entry)
                )
    return None
