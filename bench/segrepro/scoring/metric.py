"""`segrepro.Metric`: the scores of `segrepro.score`, gathered a batch at a time."""

from collections.abc import Mapping, Sequence
from copy import copy
from os import PathLike
from typing import Any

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
        self._images: list[Compared] = []

    def update(self, predictions: Any, truths: Any) -> None:
        """Count an (H, W) mask of ids or a batch of them. Predictions may also be (N, C, H, W) logits.

        A batch that is refused is not counted at all.
        """
        classes = len(self._rules.classes.names)
        if getattr(predictions, "ndim", 0) == 4 and predictions.shape[1] == classes > 1:
            predictions = predictions.argmax(1)
        images = list(paired_arrays(predictions, truths, self._rules, self._extras))
        for image in images:
            true, predicted, _ = image.pairs
            if not (
                self._true_ids.issuperset(true.tolist())
                and self._predicted_ids.issuperset(predicted.tolist())
            ):
                evaluate_masks([image], self._rules, self._protocol)  # It raises, naming the id and the fix.
        self._images += images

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
