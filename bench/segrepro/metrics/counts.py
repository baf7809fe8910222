"""Exact pixel counts. Masks are mostly long runs of one label, so the work is done on runs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from segrepro.protocols import VOID

MAX_CONFUSION_CLASSES = 4096
"""Past this, no confusion matrix is kept: it would outweigh every other result."""

HD95, THUMBNAIL = "hd95", "thumbnail"
"""What a Tally may keep besides counts."""

_MOST_DENSE_COUNTS = 2**24
_CHUNK_PIXELS = 2**20
_SHORTEST_USEFUL_RUN = 4


class Pairs(NamedTuple):
    """`pixels[k]` pixels are `truth[k]` and were predicted as `prediction[k]`. A pair may repeat."""

    truth: np.ndarray
    prediction: np.ndarray
    pixels: np.ndarray

    def counts(self, classes: int) -> np.ndarray:
        """(3, C) correct, predicted and true pixels. Only the truth decides which pixels are void."""
        right, labelled = self.truth == self.prediction, self.truth != VOID
        return np.stack(
            [
                histogram(self.truth, self.pixels * right, classes),
                histogram(self.prediction, self.pixels * labelled, classes),
                histogram(self.truth, self.pixels, classes),
            ]
        )


def histogram(labels: np.ndarray, pixels: np.ndarray, classes: int) -> np.ndarray:
    # The weights add up in float64, which is exact below 2**53.
    return np.bincount(labels - VOID, pixels, classes - VOID)[-VOID:].astype(np.int64)


def pair_up(truth: np.ndarray, prediction: np.ndarray) -> Pairs:
    """The distinct pairs of ids in two integer arrays of one shape, in int64. Ids may be any numbers."""
    parts = [_distinct(*runs) for runs in _runs(truth.reshape(-1), prediction.reshape(-1))]
    if not parts:
        return Pairs(*np.zeros((3, 0), np.int64))
    return parts[0] if len(parts) == 1 else _distinct(*map(np.concatenate, zip(*parts, strict=True)))


def _runs(
    truth: np.ndarray, prediction: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray | None]]:
    """Each run's two ids and length. Noise has no runs worth finding, and comes pixel by pixel."""
    for start in range(0, truth.size, _CHUNK_PIXELS):
        true, predicted = truth[start : start + _CHUNK_PIXELS], prediction[start : start + _CHUNK_PIXELS]
        edges = np.ones(true.size + 1, bool)
        np.not_equal(true[1:], true[:-1], out=edges[1:-1])
        edges[1:-1] |= predicted[1:] != predicted[:-1]
        if np.count_nonzero(edges) * _SHORTEST_USEFUL_RUN > true.size:
            yield true, predicted, None
        else:
            at = edges.nonzero()[0]
            yield true[at[:-1]], predicted[at[:-1]], at[1:] - at[:-1]


def _distinct(truth: np.ndarray, prediction: np.ndarray, pixels: np.ndarray | None) -> Pairs:
    """Add up repeated pairs: in a table if the ids span few values, and otherwise by sorting."""
    first_true, first_predicted = int(truth.min()), int(prediction.min())
    rows, columns = int(truth.max()) - first_true + 1, int(prediction.max()) - first_predicted + 1
    if rows * columns >= 2**62:
        found, which = np.unique(np.stack([truth, prediction], dtype=np.int64), axis=1, return_inverse=True)
        return Pairs(found[0], found[1], np.bincount(which.ravel(), pixels).astype(np.int64))
    keys = (truth.astype(np.int64) - first_true) * columns + (prediction.astype(np.int64) - first_predicted)
    if rows * columns <= 16 * keys.size:
        table = np.bincount(keys, pixels)
        found = (table > 0).nonzero()[0]
        sums = table[found]
    else:
        found, which = np.unique(keys, return_inverse=True)
        sums = np.bincount(which, pixels)
    return Pairs(found // columns + first_true, found % columns + first_predicted, sums.astype(np.int64))


@dataclass(frozen=True, eq=False)
class SparseCounts:
    """(images, 3, C) counts that would take over 128 MiB as an array. NumPy makes that on request."""

    entries: np.ndarray
    """(n, 5), by image: image, class, and its correct, predicted and true pixels. Zeros are left out."""
    shape: tuple[int, int, int]
    ndim, dtype = 3, np.dtype(np.int64)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        counts = np.zeros(self.shape, dtype or self.dtype)
        counts[self.entries[:, 0], :, self.entries[:, 1]] = self.entries[:, 2:]
        return counts

    def __getitem__(self, key: Any) -> np.ndarray:
        return np.asarray(self)[key]

    def sum(self, axis: Any, keepdims: bool = False) -> np.ndarray:
        if axis != 0 or keepdims:
            return np.asarray(self).sum(axis, keepdims=keepdims)
        return np.stack(
            [histogram(self.entries[:, 1], pixels, self.shape[2]) for pixels in self.entries.T[2:]]
        )


Counts = np.ndarray | SparseCounts
"""(images, 3, C) correct, predicted and true pixels."""


def entries_of(counts: Counts) -> np.ndarray:
    """As `SparseCounts.entries`."""
    if isinstance(counts, SparseCounts):
        return counts.entries
    images, classes = np.nonzero(counts.any(axis=1))
    return np.column_stack([images, classes, counts[images, :, classes]])


def entries_of_image(counts: np.ndarray) -> np.ndarray:
    """(n, 4), of one image's (3, C) counts: each class that it holds, and its three counts."""
    (classes,) = (counts[1] + counts[2]).nonzero()
    return np.concatenate([classes[None], counts[:, classes]]).T


def from_entries(entries: np.ndarray, images: int, classes: int) -> Counts:
    sparse = SparseCounts(entries, (images, 3, classes))
    return sparse if images * 3 * classes > _MOST_DENSE_COUNTS else np.asarray(sparse)


class Tally:
    """Each image's counts under each scorer, and the plain scorer's confusion matrix. `a + b` merges two."""

    def __init__(self, classes: int) -> None:
        self.classes = classes
        self.confusion = np.zeros((classes, classes), np.int64) if classes <= MAX_CONFUSION_CLASSES else None
        self._entries: dict[str, dict[int, np.ndarray]] = {}

    def add(self, position: int, pairs: Pairs, scorer: str = "plain") -> None:
        """Count one image's pairs of class indices. Images may come in any order."""
        self.keep(position, {scorer: entries_of_image(pairs.counts(self.classes))})
        if scorer == "plain" and self.confusion is not None:
            kept = (pairs.truth != VOID) & (pairs.prediction != VOID)
            np.add.at(self.confusion, (pairs.truth[kept], pairs.prediction[kept]), pairs.pixels[kept])

    def keep(self, position: int, entries: Mapping[str, np.ndarray]) -> None:
        """Keep what was measured on one image: a row for each class that it holds, or its thumbnail."""
        for name, rows in entries.items():
            self._entries.setdefault(name, {})[position] = rows

    def __add__(self, other: "Tally") -> "Tally":
        both = Tally(self.classes)
        if self.confusion is not None and other.confusion is not None:
            both.confusion = self.confusion + other.confusion
        for name in self._entries | other._entries:
            both._entries[name] = self._entries.get(name, {}) | other._entries.get(name, {})
        return both

    def counts(self) -> dict[str, Counts]:
        """By scorer, with the images in the order of their positions."""
        return {
            name: from_entries(self._joined(name), len(rows), self.classes)
            for name, rows in self._entries.items()
            if name not in (HD95, THUMBNAIL)
        }

    def arrays(self) -> dict[str, np.ndarray]:
        arrays = {"confusion": self.confusion} if self._entries and self.confusion is not None else {}
        return arrays | ({HD95: self._joined(HD95)} if HD95 in self._entries else {})

    def kept(self, name: str) -> list[np.ndarray]:
        return [rows for _, rows in sorted(self._entries.get(name, {}).items())]

    def _joined(self, name: str) -> np.ndarray:
        rows = self.kept(name)
        return np.column_stack([np.arange(len(rows)).repeat(list(map(len, rows))), np.concatenate(rows)])
