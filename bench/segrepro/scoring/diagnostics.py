"""Signs that a score, though true, is not the one that the user meant to measure."""

from collections.abc import Mapping, Sequence

import numpy as np

from segrepro.metrics.scores import PREDICTED, TRUE
from segrepro.store.results import Evaluation

VOID_CLASS = "void_class"
"""The array that names the class whose id was given as void, which no mean includes."""

_NOTABLE_VOID_SHARE = 0.05
_NEARLY_WHOLE = 0.7


def hints(evaluation: Evaluation) -> list[str]:
    if "plain" not in evaluation.counts:
        return []
    totals, options = evaluation.counts["plain"].sum(axis=0), evaluation.protocol.options
    labelled, answered = int(totals[TRUE].sum()), int(totals[PREDICTED].sum())
    found = []
    if (confusion := evaluation.arrays.get("confusion")) is not None:
        right = {step: int(np.trace(confusion, offset=-step)) for step in (-1, 0, 1)}
        shifted = shift_hint(right, answered, options.get("shift", 0)) if len(confusion) > 2 else ""
        found.append(shifted or _order_hint(confusion, evaluation.classes))
    if labelled > answered and len(evaluation.classes) == 2 and not totals[PREDICTED, 1]:
        found.append(
            f'The predictions hold void but never "{evaluation.classes[1]}". If 255 marks that class, '
            "give --map 255=1, or --threshold 128 --void 255 if the truths have void too. "
            "With --dataset, give --threshold 128."
        )
    elif labelled - answered > _NOTABLE_VOID_SHARE * labelled:
        share = 1 - answered / labelled
        found.append(f"Void is predicted on {share:.0%} of the labelled pixels, and those count as misses.")
    if np.count_nonzero(totals[TRUE]) == 1 < len(evaluation.classes):
        only = evaluation.classes[totals[TRUE].argmax()]
        found.append(f'The truth holds only the class "{only}", so predicting it everywhere would score 100.')
    if (
        options.get("void") == len(evaluation.classes)
        and not totals[TRUE, 0]
        and evaluation.classes[0] == "0"
    ):
        count = len(evaluation.classes)
        found = [
            f"No truth holds the id 0. If the classes count from 1, give --classes 1-{count} and no --void."
        ]
    if VOID_CLASS in evaluation.arrays and options.get("void") == 255:
        found.append(
            "255 is both a class and void, so that class is not scored. To score it, use --void none."
        )
    return [hint for hint in found if hint]


def _order_hint(confusion: np.ndarray, classes: Sequence[str]) -> str:
    """Whether true classes go, nearly whole, each to a class of its own that is not itself."""
    true = confusion.sum(axis=1)
    present = np.flatnonzero(true)
    usual = confusion.argmax(axis=1)[present]
    shares, moved = confusion[present, usual] / true[present], usual != present
    if len(set(usual.tolist())) < len(usual) or moved.sum() < 2 or shares[moved].mean() < _NEARLY_WHOLE:
        return ""
    first = moved.argmax()
    return (
        f'The classes look out of order: {shares[first]:.0%} of "{classes[present[first]]}" is predicted as '
        f'"{classes[usual[first]]}". Check that both sides use the same ids and colours; '
        "`segrepro predict --dataset` writes a dataset's own, and --prediction-ids FILE lists others."
    )


def shift_hint(right: Mapping[int, int], pixels: int, applied: int) -> str:
    """`right[step]` of `pixels` would be right if `step` were added to each predicted id."""
    step = max((-1, 1), key=right.__getitem__)
    if right[step] <= max(pixels / 2, 2 * right[0]):
        return ""
    return (
        f"The predicted ids look off by one: a shift of {step:+d} would make {right[step] / pixels:.0%} of "
        f"them right. Correct how they are numbered, or score the masks with --shift {applied + step}."
    )
