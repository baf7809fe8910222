"""Generated pictures of a few objects on a cluttered background, labelled as VOC is."""

from dataclasses import dataclass

import numpy as np

from segrepro.protocols import VOID
from segrepro.readers.synthetic.painting import Box, Canvas, Colour, Dice, Outline

_KINDS: dict[str, tuple[Outline, Colour]] = {
    "ball": ("ellipse", (215, 55, 50)),
    "crate": ("rectangle", (225, 195, 55)),
    "kite": ("diamond", (55, 95, 220)),
    "tent": ("triangle", (55, 185, 85)),
}
CLASSES = ("background", *_KINDS)

SIZES = ((72, 96), (96, 72), (80, 96))
_SIDES = ((36, 64), (20, 40), (9, 20))
"""Large, medium and tiny objects, in pixels."""


@dataclass(frozen=True)
class StillLife:
    image: np.ndarray
    labels: np.ndarray
    instances: np.ndarray


def generate_still_life(seed: str, empty: bool) -> StillLife:
    dice = Dice(seed)
    height, width = SIZES[dice.between(0, len(SIZES) - 1)]
    canvas = Canvas(height, width, dice)
    instances = np.zeros((height, width), np.int32)
    canvas.paint(instances == 0, 0, (125, 125, 120), canvas.patches(12, 16, 14))
    for _ in range(dice.between(2, 4)):
        grey = dice.between(70, 180)
        canvas.paint(canvas.shape("hull", _place(canvas, dice.between(12, 48))), 0, (grey, grey, grey))

    # Larger objects are painted first, so that none is hidden.
    ranks = sorted(dice.between(0, len(_SIDES) - 1) for _ in range(0 if empty else dice.between(1, 3)))
    for rank in ranks:
        label = dice.between(1, len(_KINDS))
        outline, colour = _KINDS[CLASSES[label]]
        body = canvas.shape(outline, _place(canvas, dice.between(*_SIDES[rank])))
        rim = _grown(body) & ~body
        if _hides_an_object(body | rim, instances):
            continue
        canvas.paint(body, label, colour, canvas.patches(label, 5 - label, 18))
        canvas.labels[rim] = VOID
        instances[body] = instances.max() + 1
        instances[rim] = 0
    return StillLife(canvas.photograph(), canvas.labels, instances)


def _place(canvas: Canvas, longer_side: int) -> Box:
    dice = canvas.dice
    shorter_side = longer_side * dice.between(70, 100) // 100
    height, width = (longer_side, shorter_side) if dice.chance(50) else (shorter_side, longer_side)
    rows, columns = canvas.labels.shape
    return Box(dice.between(0, rows - height), dice.between(0, columns - width), height, width)


def _grown(mask: np.ndarray) -> np.ndarray:
    padded = np.pad(mask, 1)
    return mask | padded[:-2, 1:-1] | padded[2:, 1:-1] | padded[1:-1, :-2] | padded[1:-1, 2:]


def _hides_an_object(cover: np.ndarray, instances: np.ndarray) -> bool:
    areas = np.bincount(instances.ravel())
    hidden = np.bincount(instances[cover], minlength=len(areas))
    return bool((2 * hidden > areas)[1:].any())
