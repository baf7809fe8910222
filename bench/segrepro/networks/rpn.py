"""What both back ends of the region proposal network agree on. The constants are Faster R-CNN's."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

SHORTER_SIDE, LONGER_SIDE = 600, 1000
ANCHOR_SIZES = (128, 256, 512)
STRIDE = 16
ASPECT_RATIOS = (0.5, 1.0, 2.0)
"""Height over width."""
ANCHOR_OFFSET = 0.5
"""Anchors are centred on their cells."""
NEGATIVE_IOU, POSITIVE_IOU = 0.3, 0.7
SAMPLES_PER_IMAGE = 256
POSITIVE_SHARE = 0.5
SMOOTH_L1_BETA = 1 / 9
NMS_CANDIDATES = 6000
NMS_IOU = 0.7

Head = Callable[[list[Tensor]], tuple[list[Tensor], list[Tensor]]]
"""From feature maps to each anchor's objectness logit and box deltas."""


@dataclass(frozen=True)
class RpnSettings:
    """Lengths are in pixels of the network's input."""

    anchor_sizes: tuple[float, ...]
    min_side: float
    """A proposal's sides must both be longer than this."""
    max_proposals: int
