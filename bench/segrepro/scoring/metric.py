"""`segrepro.Metric`: the scores of `segrepro.score`, gathered a batch at a time."""

from collections.abc import Mapping, Sequence
from copy import copy
from os import PathLike
from typing import Any

import numpy as np

from segrepro.errors import InputError
from segrepro.protocols import Average
from segrepro.scoring.arrays import paired_arrays
from segrepro.scoring.extras import Extras
from segrepro.scoring.folders import class_list
from segrepro.scoring.ids import DEFAULT_VOID, Compared, evaluate_masks, id_rules, loose_protocol
from segrepro.scoring.result import Result, result


class Metric:
    """For your own validation loop. Its arguments are those of `score`.

    `a + b` holds the images of both, and a Metric can be pickled, so each process may keep its own.
    """

    def __init__(
        self,
        classes: int | Sequence[str] | PathLike[str] = 21,
        void: int | None = DEFAULT_VOID,
        *,
        average: Average = "union",
        mapping: Mapping[int, int] | None = None,
        shift: int = 0,
        boundary: bool = False,
        hd95: bool = False,
    ) -> None:
        self._rules = id_rules(class_list(classes), void, mapping or {}, shift, in_memory=True)
        self._protocol, self._extras = loose_protocol(self._rules, average), Extras(boundary, hd95)
        self._true_ids, self._predicted_ids = (
            set(self._rules.meanings()),
            set(self._rules.predicted_meanings()),
        )
        meanings = {} if shift else self._rules.predicted_meanings()
        ids = {index: own for own, index in meanings.items()}
        self._channel_ids = [
            index if meanings.get(index) == index else ids.get(index, index)
            for index in range(len(self._rules.classes.names))
        ]
        """Logits have a channel for each class, in order, however the truths number them."""
        self._images: list[Compared] = []

    def update(self, predictions: Any, truths: Any) -> None:
        """Count an (H, W) mask of ids or a batch of them. Predictions may also be (N, C, H, W) logits.

        A batch that is refused is not counted at all.
        """
        images = list(paired_arrays(self._as_ids(predictions), truths, self._rules, self._extras))
        for image in images:
            true, predicted, _ = image.pairs
            if not (
                self._true_ids.issuperset(true.tolist())
                and self._predicted_ids.issuperset(predicted.tolist())
            ):
                evaluate_masks([image], self._rules, self._protocol)  # It raises, naming the id and the fix.
        self._images += images

    def _as_ids(self, predictions: Any) -> Any:
        """The best class of logits, as its id. Masks stay as they are."""
        classes, shape = len(self._channel_ids), tuple(getattr(predictions, "shape", ()))
        if len(shape) != 4 or not all(shape) or shape[1] == 1 or (shape[3] == 1 and shape[1] != classes):
            return predictions
        if shape[1] != classes:
            raise InputError(
                f"The predictions have shape {shape}. Give (N, {classes}, H, W) logits, or (N, H, W) ids."
            )
        if np.isnan(predictions.max().item()):
            raise InputError(
                "The logits hold NaN, so they have no best class. The network may have diverged."
            )
        best = predictions.argmax(1)
        if self._channel_ids == list(range(classes)):
            return best
        return np.take(self._channel_ids, np.asarray(best.cpu() if hasattr(best, "cpu") else best))

    def compute(self) -> Result:
        """The scores of every image since the last `reset`."""
        images = (image._replace(id=str(number)) for number, image in enumerate(self._images))
        return result(evaluate_masks(images, self._rules, self._protocol))

    def reset(self) -> None:
        self._images = []

    def __add__(self, other: "Metric") -> "Metric":
        if not isinstance(other, Metric):
            return NotImplemented
        if (self._rules, self._protocol, self._extras) != (other._rules, other._protocol, other._extras):
            raise InputError("These metrics were made with different arguments. Give both the same.")
        both = copy(self)
        both._images = self._images + other._images
        return both

    def __radd__(self, zero: int) -> "Metric":
        """So that `sum` works."""
        if zero != 0:
            return NotImplemented
        both = copy(self)
        both._images = list(self._images)
        return both
