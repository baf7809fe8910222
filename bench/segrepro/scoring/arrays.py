"""Scores masks that are already in memory."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import zip_longest
from os import PathLike
from typing import Any

import numpy as np

from segrepro.errors import InputError
from segrepro.protocols import Average
from segrepro.readers.io.decode import as_ids, binarised
from segrepro.readers.io.opening import check_size
from segrepro.scoring.extras import Extras
from segrepro.scoring.ids import (
    Compared,
    IdRules,
    compared,
    evaluate_masks,
    loose_protocol,
    measurer,
)
from segrepro.store.results import Evaluation

_TINY_SIDE = 4


def score_arrays(
    predictions: Any, truths: Any, rules: IdRules, average: Average, extras: Extras
) -> Evaluation:
    pairs = paired_arrays(predictions, truths, rules, extras)
    return evaluate_masks(pairs, rules, loose_protocol(rules, average))


def paired_arrays(predictions: Any, truths: Any, rules: IdRules, extras: Extras) -> Iterator[Compared]:
    measure = measurer(extras, rules)
    both = zip_longest(_masks(predictions, "prediction", rules), _masks(truths, "truth", rules))
    for index, (prediction, truth) in enumerate(both):
        if prediction is None or truth is None:
            fewer, more = ("predictions", "truths") if prediction is None else ("truths", "predictions")
            raise InputError(
                f"There are {index:,} {fewer}, and more {more}. Give one of each for every image."
            )
        yield compared(str(index), prediction, f"prediction {index}", truth, f"truth {index}", measure)


def _masks(items: Iterable[Any], kind: str, rules: IdRules) -> Iterator[np.ndarray]:
    if isinstance(items, str | PathLike | Mapping) or not (
        isinstance(items, Iterable) or hasattr(items, "__getitem__")
    ):
        raise InputError(
            f"The {kind}s are a {type(items).__name__}. Give two lists of arrays, or two folders."
        )
    index, threshold = 0, rules.true_threshold if kind == "truth" else rules.threshold
    for item in [items] if getattr(items, "ndim", None) in (1, 2) and not _is_ragged(items) else items:
        array = _as_array(item)
        if array.ndim == 4 and array.shape[1] == 1:
            array = array[:, 0]
        is_batch = array.ndim == 3 and array.shape[2] > 1 and not _is_grey_picture(array)
        if is_batch and _is_one_hot(array, len(rules.classes.names)):
            raise InputError(f"{kind} {index} is one-hot, with shape {array.shape}. Take the argmax first.")
        for mask in array if is_batch else [np.atleast_2d(array)]:
            check_size(mask.shape[0], mask.shape[1], f"{kind} {index}")
            where = f"{kind} {index}"
            yield as_ids(mask if threshold is None else binarised(mask, threshold, where), where)
            index += 1


def _is_grey_picture(array: np.ndarray) -> bool:
    """Whether an (H, W, 3 or 4) array is one grey mask, and no batch of very narrow masks."""
    shaped = array.dtype == np.uint8 and array.shape[2] in (3, 4) and min(array.shape[:2]) > _TINY_SIDE
    return shaped and bool((array[..., 1:3] == array[..., :1]).all())


def _is_one_hot(array: np.ndarray, classes: int) -> bool:
    # Two masks in a batch may well be each other's inverse.
    for planes in [np.moveaxis(array, 2, 0), *([array] if classes > 2 else [])]:
        shaped = len(planes) == classes and min(planes.shape[1:]) > _TINY_SIDE and array.dtype.kind in "biuf"
        if shaped and planes.min() == 0 and planes.max() == 1 and (planes.sum(axis=0) == 1).all():
            return True
    return False


def _is_ragged(items: Any) -> bool:
    return isinstance(items, np.ndarray) and items.dtype == object


def _as_array(item: Any) -> np.ndarray:
    if hasattr(item, "detach"):
        # A tensor may be on a GPU, or of a floating-point type that NumPy lacks.
        item = item.detach().cpu()
        item = item.float() if item.is_floating_point() else item
        return item.numpy()
    return np.asarray(item)
