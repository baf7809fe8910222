"""What an adapter provides, and what the harness hands it.

Shapes: N images of K channels (3, or more with depth) and H×W pixels; C classes; h×w score cells.

The harness builds an adapter as `Class(classes=C, pretrained=bool, **parameters)`. With `pretrained`
false the adapter downloads nothing, because stored weights will follow or none are needed. An adapter
that is an `nn.Module` is moved to the device, switched between modes and saved by the harness. It may
set `class_names`, if its weights come with some, and `settings`, a dict recorded with each job.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol, runtime_checkable

if TYPE_CHECKING:
    from collections.abc import Callable

    import numpy as np
    from torch import Tensor

VOID = -1
"""Inside the harness, labels are int16 class indices, and this marks a pixel without one."""

OWN_DEFINITION = "dataset.toml"
"""A definition inside a dataset's folder, which is read when the folder is named."""

MAX_CLASSES = 16_384
MAX_PIXELS = 2**28

Average = Literal["union", "truth", "all"]
"""The classes in a mean: those true or predicted somewhere, those true somewhere, or every one."""

MeanRule = Average | tuple[Average, tuple[int, ...]]
"""An `Average`, alone or with the indices of classes that it leaves out whatever they score."""

Modality = Literal["rgb", "rgbd", "hha", "rgb+hha"]
"""An image's uint8 channels. `rgbd` adds log depth, from DEPTH_RANGE_MM onto 0..255."""

PixelRange = tuple[tuple[float, float], ...]
"""For each band of an image that is not 8-bit RGB, the values that become 0 and 255."""

CHANNELS: dict[str, int] = {"rgb": 3, "rgbd": 4, "hha": 3, "rgb+hha": 6}
DEPTH_RANGE_MM = (500.0, 10_000.0)


def channels_of(modality: Modality, pixel_range: PixelRange | None = None) -> int:
    """How many channels a model is given. A single band arrives as grey RGB."""
    return len(pixel_range) if pixel_range and len(pixel_range) > 1 else CHANNELS[modality]


@dataclass(frozen=True)
class Prediction:
    scores: dict[str, Tensor]
    """(N, C, h, w) logits or log-probabilities for each head; the first is the model's answer.

    The cells span the whole image at the network's own resolution. The evaluator upsamples them.
    """
    label_logits: Tensor | None = None
    """(N, C) confidence that each class is in the image."""


@dataclass(frozen=True)
class Batch:
    images: Tensor
    """(N, K, H, W) uint8, augmented."""
    labels: Tensor
    """(N, H, W) int16."""
    class_weights: Tensor | None = None
    """(C,) float32 weight of each class's pixels in a pixel loss."""
    pixel_divisor: Tensor | None = None
    """What divides a summed pixel loss when ranks share a batch. None: this batch's own total weight."""
    boxes: list[Tensor] | None = None
    """For a Proposer: each image's (objects, 4) float32 x0, y0, x1, y1 in pixels."""
    features: list[Tensor] | None = None
    """For a Cacheable, under `cache_features`: its `frozen_features(images)`, rounded to float16."""
    host_boxes: list[Tensor] | None = None
    """`boxes` on the CPU, where choosing among them does not wait for a GPU."""
    criterion: Callable[[Tensor, Batch], Tensor] | None = None
    """The recipe's `loss`, which `pixel_loss` applies. None: cross-entropy."""


@runtime_checkable
class Segmenter(Protocol):
    def predict(self, images: Tensor) -> Prediction:
        """Score (N, K, H, W) uint8 images. The adapter resizes and normalises them."""


@runtime_checkable
class Proposer(Protocol):
    def propose(self, images: Tensor) -> list[Tensor]:
        """Each image's (proposals, 4) float32 x0, y0, x1, y1 in its own pixels, best first."""


@runtime_checkable
class Trainable(Protocol):
    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Named, already weighted float32 scalars. The harness minimises their sum.

        With a method `train_aux_heads(weight)`, the adapter also takes a recipe's `aux_weight`.
        """


@runtime_checkable
class Cacheable(Protocol):
    """Its `predict`, `predict_knowing` and `propose` also take `features`, and `losses` reads the batch's.

    If it warps every image to one size, it says so with `input_shape`, a (height, width).
    """

    def frozen_features(self, images: Tensor) -> list[Tensor]:
        """The (N, channels, h, w) maps that the rest of the network needs from its frozen layers."""


@runtime_checkable
class RegionSegmenter(Protocol):
    def predict_regions(self, images: Tensor, boxes: list[Tensor]) -> Prediction:
        """`predict`, given proposals that the harness has stored."""


@runtime_checkable
class OracleSegmenter(Protocol):
    def predict_knowing(self, images: Tensor, present: Tensor) -> Prediction:
        """`predict`, given (N, C) booleans from the truth. Called only in a run declared `oracle`."""


@runtime_checkable
class MaskSource(Protocol):
    def mask(self, image_id: str) -> np.ndarray:
        """A stored (H, W) prediction, in the ids of the dataset's own label files."""
