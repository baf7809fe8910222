"""A light head on a frozen trunk, with or without the holistic filter."""

import math
from dataclasses import replace
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt
from torch import Tensor, nn

from segrepro.adapters.base import TorchAdapter, pixel_loss
from segrepro.adapters.support.parameters import checked
from segrepro.adapters.support.resize import warp, warp_labels
from segrepro.kernels.edges import follow_edges
from segrepro.networks.backbone import FrozenBackbone
from segrepro.networks.grids import cell_count
from segrepro.networks.holistic import holistic_filter, patch_loss, patch_targets
from segrepro.networks.probe import PatchNetwork, ProbeHead
from segrepro.protocols import VOID, Batch, Prediction

Side = Annotated[int, Field(ge=32, le=4096)]

_FINE_STRIDE = 3.5
"""In input pixels, of the labels that the loss sees and of the answer: a quarter of DINOv2's patch."""
_PATCH_STRIDE = 8
"""In cells of that fine grid. A patch is `_PATCH_CELLS` of these steps wide."""
_PATCH_CELLS = 5
_PATCH_CHANNELS = 128


class Probe(TorchAdapter):
    """Every image is warped to `input_size`, a side or a [height, width], rounded to suit the trunk.

    `edge_steps` of `follow_edges` refine the answer. `iou_weight` adds a soft IoU loss to the cross-entropy.
    """

    @checked
    def __init__(
        self,
        classes: int,
        pretrained: bool,
        *,
        trunk: str = "vit_small_patch14_dinov2.lvd142m",
        trunk_path: str = "",
        input_size: Side | tuple[Side, Side] = 336,
        layers: tuple[int, ...] = (),
        head_channels: NonNegativeInt = 128,
        iou_weight: NonNegativeFloat = 1.0,
        edge_steps: Annotated[int, Field(ge=0, le=100)] = 5,
    ) -> None:
        size = (input_size, input_size) if isinstance(input_size, int) else input_size
        backbone = FrozenBackbone(trunk, size, layers, pretrained=pretrained, path=trunk_path)
        super().__init__(*backbone.statistics)
        self.trunk = backbone
        self.head = ProbeHead(backbone.channels, head_channels, classes)
        self.classes, self.iou_weight, self.edge_steps = classes, iou_weight, edge_steps
        self.input_shape = height, width = backbone.input_shape
        self.fine_shape = round(height / _FINE_STRIDE), round(width / _FINE_STRIDE)
        self.settings = {"trunk": backbone.name, "input_size": f"{height}×{width}"}

    def trunks(self) -> list[nn.Module]:
        return [self.trunk]

    def frozen_features(self, images: Tensor) -> list[Tensor]:
        return self.trunk(self.normalise(warp(images, self.input_shape)))

    def predict(self, images: Tensor, features: list[Tensor] | None = None) -> Prediction:
        return self._refined(self.head(features or self.frozen_features(images)), images)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        scores = self.head(batch.features or self.frozen_features(batch.images))
        return self._pixel_losses(scores, batch)

    def _pixel_losses(self, scores: Tensor, batch: Batch) -> dict[str, Tensor]:
        labels = warp_labels(batch.labels, self.fine_shape)
        share = labels.numel() / batch.labels.numel()
        divisor = None if batch.pixel_divisor is None else batch.pixel_divisor * share
        pixel = pixel_loss(scores, replace(batch, labels=labels, pixel_divisor=divisor))
        return {"pixel": pixel, "iou": self.iou_weight * soft_iou_loss(scores, batch.labels)}

    def _refined(self, scores: Tensor, images: Tensor, label_logits: Tensor | None = None) -> Prediction:
        if self.edge_steps:
            scores = follow_edges(
                scores, warp(warp(images, self.input_shape), self.fine_shape), self.edge_steps
            )
        return Prediction({"main": scores}, label_logits)


class HolisticProbe(Probe):
    """The same network, filtered by a patch network's image labels (Hu et al., section 4)."""

    def __init__(self, classes: int, pretrained: bool, **parameters: Any) -> None:
        super().__init__(classes, pretrained, **parameters)
        # Built last, so that under one seed the other weights equal the plain probe's.
        self.patch_network = PatchNetwork(self.trunk.channels[-1], _PATCH_CHANNELS, classes)

    def predict(self, images: Tensor, features: list[Tensor] | None = None) -> Prediction:
        scores, _, label_logits = self._both_branches(features or self.frozen_features(images))
        return self._refined(scores, images, label_logits)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        scores, patches, _ = self._both_branches(batch.features or self.frozen_features(batch.images))
        rows, columns = patches.shape[-2:]
        labels = warp_labels(batch.labels, (rows * _PATCH_STRIDE, columns * _PATCH_STRIDE))
        targets = patch_targets(labels, self.classes, _PATCH_STRIDE, _PATCH_CELLS * _PATCH_STRIDE)
        # The pixel loss starts at ln C and the patch loss at ln 2, so log2 C makes them equal.
        return self._pixel_losses(scores, batch) | {
            "patch": math.log2(self.classes) * patch_loss(patches, targets)
        }

    def _both_branches(self, maps: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """The filtered scores, the classification map and the label logits."""
        rows, columns = (cell_count(side, _PATCH_STRIDE) for side in self.fine_shape)
        patches = self.patch_network(maps[-1], (rows, columns))
        label_logits = patches.amax((2, 3))
        return holistic_filter(self.head(maps), label_logits), patches, label_logits


def soft_iou_loss(scores: Tensor, labels: Tensor) -> Tensor:
    """One less the batch's mean IoU, over the classes that it holds, with probabilities for predictions.

    Each cell of the (N, C, h, w) scores takes the label under its centre.
    """
    labels = warp_labels(labels, (scores.shape[2], scores.shape[3]))[:, None]
    probabilities = scores.float().softmax(1) * (labels != VOID)
    truth = labels == torch.arange(scores.shape[1], device=scores.device).view(-1, 1, 1)
    both, predicted, true = (each.sum((0, 2, 3)) for each in (probabilities * truth, probabilities, truth))
    return ((1 - both / (predicted + true - both + 1)) * (true > 0)).sum() / (true > 0).sum().clamp(min=1)
