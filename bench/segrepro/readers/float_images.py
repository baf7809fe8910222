"""Finds which 8-bit photos some float images were made from, by testing every value and never by guessing."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_LEVEL_TOLERANCE = 0.1
"""Of a grey level. float16 rounds by less, and few other values all lie this near a level."""


@dataclass(frozen=True)
class Scaling:
    """floats = (RGB / 255 − mean) / std."""

    name: str
    mean: Sequence[float]
    std: Sequence[float]

    def levels(self, floats: np.ndarray) -> np.ndarray:
        return floats * np.float32(255 * np.array(self.std)) + np.float32(255 * np.array(self.mean))

    def to_bytes(self, floats: np.ndarray) -> np.ndarray:
        return np.rint(self.levels(floats)).clip(0, 255).astype(np.uint8)


UNIT = Scaling("RGB from 0 to 1", [0.0], [1.0])
USUAL = (
    UNIT,
    Scaling("RGB from 0 to 255", [0.0], [1 / 255]),
    Scaling("RGB under ImageNet's normalisation", [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    Scaling("RGB from −1 to 1", [0.5], [0.5]),
)


class FloatSurvey:
    """Sees every image, and keeps the scalings under which all their values are 8-bit levels."""

    def __init__(self, candidates: Sequence[Scaling]) -> None:
        self.exact = list(candidates)
        self.low, self.high = np.inf, -np.inf

    def see(self, image: np.ndarray) -> None:
        self.low, self.high = min(self.low, float(image.min())), max(self.high, float(image.max()))
        self.exact = [scaling for scaling in self.exact if _are_levels(scaling.levels(image))]

    @property
    def within_unit(self) -> bool:
        return self.low >= 0 and self.high <= 1

    def spanning(self) -> Scaling:
        """The one that spreads the 256 levels over all that was seen, and over 0 to 1 at least."""
        low, high = min(self.low, 0), max(self.high, 1)
        return Scaling(f"values from {low:.3g} to {high:.3g}", [-low / (high - low)], [1 / (high - low)])


def _are_levels(levels: np.ndarray) -> bool:
    return bool(np.abs(levels - np.rint(levels).clip(0, 255)).max() <= _LEVEL_TOLERANCE)
