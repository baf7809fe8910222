"""Converts between the ids in a dataset's label files and class indices."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from segrepro.errors import InputError, unknown_name
from segrepro.protocols import VOID
from segrepro.readers.io.pairing import normalised

_UNLISTED = -2
_CHUNK_PIXELS = 1 << 16


def default_void(classes: int) -> int:
    """The id of unlabelled pixels: 255, or the largest 16-bit id where 255 is a class."""
    return 255 if classes <= 255 else 0xFFFF


def excluded_classes(given: Iterable[str | int], names: Sequence[str], where: str) -> tuple[int, ...]:
    """The indices of the classes to leave out of a mean, each given by its name or else its index."""
    indices = {str(index): index for index in range(len(names))} | {name: n for n, name in enumerate(names)}
    wanted = [normalised(str(each).strip()) for each in given]
    for name in (name for name in wanted if name not in indices):
        raise unknown_name("class", name, names, where)
    excluded = tuple(sorted({indices[name] for name in wanted}))
    if len(excluded) == len(names):
        raise InputError(f"{where}: that leaves no class in the mean. Keep at least one.")
    return excluded


class Lookup:
    def __init__(self, file_ids: Mapping[int, int] | None, classes: int) -> None:
        if file_ids is None:
            file_ids = {index: index for index in range(classes)} | {default_void(classes): VOID}
        self.file_ids = dict(file_ids)
        # The last entry stays unlisted, to catch every larger id that `take` clips.
        self._first = min(0, min(file_ids))
        self._indices = np.full(max(file_ids) - self._first + 2, _UNLISTED, np.int16)
        self._indices[np.array(list(file_ids)) - self._first] = list(file_ids.values())
        written = {index: file_id for file_id, index in reversed(self.file_ids.items())}
        spare = next(free for free in (255, 0xFFFF, max(file_ids) + 1) if free not in file_ids)
        ids = [written.get(index, spare) for index in (*range(classes), VOID)]
        self._ids = np.array(ids, np.int32 if min(ids) < 0 else np.min_scalar_type(max(ids)))

    def to_indices(self, ids: np.ndarray, where: object) -> np.ndarray:
        if ids.dtype.kind not in "iub":
            raise InputError(f"{where} holds {ids.dtype} values. A mask holds integer ids.")
        flat = ids.reshape(-1)
        if ids.dtype not in (np.uint8, np.uint16) and flat.size:
            for extreme in (int(flat.min()), int(flat.max())):
                if extreme not in self.file_ids:
                    raise self._unknown(extreme, where)
        labels = np.empty(flat.size, np.int16)
        # In pieces, because `take` widens its indices to 64 bits.
        for start in range(0, flat.size, _CHUNK_PIXELS):
            piece = slice(start, start + _CHUNK_PIXELS)
            places = flat[piece].astype(np.intp) - self._first if self._first else flat[piece]
            self._indices.take(places, out=labels[piece], mode="clip")
        if labels.size and labels.min() == _UNLISTED:
            raise self._unknown(flat[labels.argmin()], where)
        return labels.reshape(ids.shape)

    def to_ids(self, labels: np.ndarray) -> np.ndarray:
        return self._ids[labels]

    def _unknown(self, value: int, where: object) -> InputError:
        void = [file_id for file_id, index in self.file_ids.items() if index == VOID]
        named = [file_id for file_id, index in self.file_ids.items() if index != VOID]
        advice = ""
        if value == len(named) == max(named) + 1:
            advice = f" If the classes count from 1, number the lines of the class list from 1 to {value}."
        elif len(named) == 2:
            advice = " If it is a binary mask that was smoothed, set `threshold = 128` under [options]."
        return InputError(
            f"{where} holds the id {value}, but the classes are {_ranges(named)}"
            f"{f' and void is {_ranges(void)}' if void else ''}. "
            "Correct the mask, or add the id to the dataset's class list, `void` or `map`." + advice
        )


def _ranges(ids: list[int], most: int = 6) -> str:
    ordered = np.array(sorted(ids))
    runs = np.split(ordered, np.flatnonzero(np.diff(ordered) > 1) + 1)
    spelled = [str(run[0]) if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs if len(run)]
    return ", ".join(spelled[:most]) + (", …" if len(spelled) > most else "")
