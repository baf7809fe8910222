"""Sheets that show where predictions are wrong: the worst images, and those that changed most."""

from collections.abc import Mapping, Sequence

import numpy as np

from segrepro.protocols import VOID
from segrepro.scoring.thumbnails import THUMBNAILS, read_thumbnails
from segrepro.store.results import Evaluation

MOST_ROWS = 8

_RIGHT, _WRONG = (255, 255, 255), (230, 0, 90)
# Indexed by a bit for each prediction that is wrong.
_ERRORS = {"right": _RIGHT, "wrong": _WRONG}
_CHANGES = {"both right": _RIGHT, "only B right": (255, 160, 0), "only A right": (0, 150, 255)}
_CHANGES["both wrong"] = (170, 170, 170)


def error_sheet(title: str, sides: Mapping[str, Evaluation], captions: Mapping[int, str]) -> bytes | None:
    """The photo, the truth, each side's prediction and the errors, for the images at `captions`' positions.

    None if an evaluation kept no thumbnails.
    """
    positions, first = list(captions)[:MOST_ROWS], next(iter(sides.values()))
    files = [file for side in sides.values() if (file := side.attachments.get(THUMBNAILS))]
    if not positions or len(files) < len(sides):
        return None
    from segrepro.reporting.render.sheet import class_key, draw_sheet, painted

    thumbnails, (colours, *_) = zip(*(read_thumbnails(file, positions) for file in files), strict=True)
    verdicts = _ERRORS if len(sides) == 1 else _CHANGES
    images = list(zip(*thumbnails, strict=True))
    photos = [next((side.photo for side in image if side.photo is not None), None) for image in images]
    with_photos = all(photo is not None for photo in photos)
    rows, masks = [], []
    for position, image, photo in zip(positions, images, photos, strict=True):
        truth, predictions = image[0].truth, [side.prediction for side in image]
        errors = sum((prediction != truth) << bit for bit, prediction in enumerate(predictions))
        pictures = [painted(mask, colours) for mask in (truth, *predictions)]
        pictures.append(painted(np.where(truth == VOID, VOID, errors), np.array(list(verdicts.values()))))
        rows.append(
            (
                f"{_shortened(first.ids[position])}\n{captions[position]}",
                [photo, *pictures] if with_photos and photo is not None else pictures,
            )
        )
        masks += [truth, *predictions]
    headings: Sequence[str] = [*["Photo"] * with_photos, "Truth", *sides, "Errors"]
    key = [(f"Errors: {name}", colour) for name, colour in verdicts.items()]
    return draw_sheet(title, headings, rows, [*class_key(masks, first.classes, colours), *key])


def _shortened(image_id: str) -> str:
    return image_id if len(image_id) <= 22 else f"…{image_id[-21:]}"
