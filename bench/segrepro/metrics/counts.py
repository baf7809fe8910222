"""Exact pixel counts. Masks are mostly long runs of one label, so the work is done on runs."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from segrepro.protocols import VOID

MAX_CONFUSION_CLASSES = 4096
"""Past this, no confusion matrix is kept: it would outweigh every other result."""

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


class Tally:
    """Each image's counts, and one confusion matrix for them all."""

    def __init__(self, classes: int, *, confusion: bool = True) -> None:
        self.classes = classes
        wanted = confusion and classes <= MAX_CONFUSION_CLASSES
        self.confusion = np.zeros((classes, classes), np.int64) if wanted else None
        self._counts: dict[int, np.ndarray] = {}

    def add(self, position: int, pairs: Pairs) -> None:
        """Count one image's pairs of class indices. Images may come in any order."""
        self._counts[position] = pairs.counts(self.classes)
        if self.confusion is not None:
            kept = (pairs.truth != VOID) & (pairs.prediction != VOID)
            np.add.at(self.confusion, (pairs.truth[kept], pairs.prediction[kept]), pairs.pixels[kept])

    def counts(self) -> np.ndarray:
        """(images, 3, C), in the order of their positions."""
        rows = [self._counts[position] for position in sorted(self._counts)]
        return np.array(rows, np.int64).reshape(-1, 3, self.classes)

    def arrays(self) -> dict[str, np.ndarray]:
        return {} if self.confusion is None else {"confusion": self.confusion}
