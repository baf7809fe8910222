"""The object proposal network as a Proposer."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from segrepro.adapters.base import TorchAdapter
from segrepro.adapters.support.parameters import checked
from segrepro.adapters.support.resize import warp
from segrepro.hardware import upload
from segrepro.metrics.recall import best_anchor_iou
from segrepro.networks.opn import Backend, ObjectProposalNetwork
from segrepro.networks.rpn import ASPECT_RATIOS, STRIDE, RpnSettings
from segrepro.networks.vgg import STAGE_DEPTHS, VGG16, load_imagenet
from segrepro.protocols import Batch


class OPN(TorchAdapter):
    """`propose` scales an image to `shorter_side`, within `longer_side`; `losses` takes a batch as it is.

    `anchor_sizes` and `min_proposal_side` are in pixels of the scaled image. Training leaves out the boxes
    that no anchor overlaps by `min_anchor_iou`, whose best anchor would otherwise count as a positive.
    """

    @checked
    def __init__(
        self,
        classes: int,
        pretrained: bool,
        *,
        backend: Backend = "auto",
        shorter_side: PositiveInt = 600,
        longer_side: PositiveInt = 1000,
        anchor_sizes: Annotated[tuple[PositiveFloat, ...], Field(min_length=1)] = (128, 256, 512),
        min_proposal_side: NonNegativeFloat = 16,
        min_anchor_iou: Annotated[float, Field(ge=0, le=1)] = 0.0,
        max_proposals: Annotated[int, Field(ge=1, le=2000)] = 300,
        frozen_stages: Annotated[int, Field(ge=0, le=len(STAGE_DEPTHS))] = 2,
        width: PositiveFloat = 1.0,
        trunk_norm: bool = False,
        trunk_path: str = "",
    ) -> None:
        super().__init__()
        self.shorter_side, self.longer_side = shorter_side, longer_side
        self.anchor_sizes, self.min_anchor_iou = anchor_sizes, min_anchor_iou
        trunk = VGG16(width, norm=trunk_norm)
        trunk.freeze(frozen_stages)
        settings = RpnSettings(anchor_sizes, min_proposal_side, max_proposals)
        self.network = ObjectProposalNetwork(trunk, settings, backend)
        self.settings = {"backend": self.network.backend}
        if pretrained:
            load_imagenet(trunk, path=trunk_path)

    def trunks(self) -> list[nn.Module]:
        return [self.network.trunk]

    def frozen_features(self, images: Tensor) -> list[Tensor]:
        """Of images that are already scaled."""
        return self.network.frozen_maps(self.normalise(images))

    def propose(self, images: Tensor, features: list[Tensor] | None = None) -> list[Tensor]:
        height, width = images.shape[-2:]
        scale = min(self.shorter_side / min(height, width), self.longer_side / max(height, width))
        size = max(1, round(height * scale)), max(1, round(width * scale))
        proposals = self.network.propose(self.normalise(warp(images, size)), features)
        # Dividing first maps the far edge to exactly the image's own.
        return [boxes / _corners(boxes, *size) * _corners(boxes, height, width) for boxes in proposals]

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        if batch.boxes is None:
            raise ValueError("The OPN trains on Batch.boxes, and this batch has none.")
        boxes = [_visible(own.cpu(), *batch.images.shape[-2:]) for own in batch.host_boxes or batch.boxes]
        if self.min_anchor_iou:
            boxes = [self._matchable(own) for own in boxes]
        boxes = [upload(own, batch.images.device) for own in boxes]
        return self.network.losses(self.normalise(batch.images), boxes, batch.features)

    def _matchable(self, boxes: Tensor) -> Tensor:
        overlaps = best_anchor_iou(boxes.numpy(), self.anchor_sizes, ASPECT_RATIOS, STRIDE)
        return boxes[(overlaps >= self.min_anchor_iou).nonzero()[0].tolist()]


def _corners(like: Tensor, height: int, width: int) -> Tensor:
    return like.new_tensor([width, height, width, height])


def _visible(boxes: Tensor, height: int, width: int) -> Tensor:
    """A box with no area would match every anchor, and make its regression target infinite."""
    boxes = boxes.clamp(min=0).minimum(_corners(boxes, height, width))
    return boxes[(boxes[:, 2:] > boxes[:, :2]).all(dim=1)]
