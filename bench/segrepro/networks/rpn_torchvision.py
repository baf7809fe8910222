"""torchvision's region proposal network, set up to give the numbers of Detectron2's."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import RegionProposalNetwork

from segrepro.networks import rpn


class TorchvisionRpn(RegionProposalNetwork):
    def __init__(self, head: rpn.Head, settings: rpn.RpnSettings) -> None:
        super().__init__(
            anchor_generator=_Anchors(settings.anchor_sizes),
            head=head,
            fg_iou_thresh=rpn.POSITIVE_IOU,
            bg_iou_thresh=rpn.NEGATIVE_IOU,
            batch_size_per_image=rpn.SAMPLES_PER_IMAGE,
            positive_fraction=rpn.POSITIVE_SHARE,
            pre_nms_top_n={"testing": rpn.NMS_CANDIDATES},
            post_nms_top_n={"testing": settings.max_proposals},
            nms_thresh=rpn.NMS_IOU,
        )
        # torchvision keeps a side that equals the minimum, and Detectron2 drops it.
        self.min_size = float(np.nextafter(np.float32(settings.min_side), np.float32(math.inf)))

    def propose(self, features: Tensor, size: tuple[int, int]) -> list[Tensor]:
        return self._run(features, size, None)[0]

    def losses(self, features: Tensor, size: tuple[int, int], boxes: list[Tensor]) -> dict[str, Tensor]:
        _, losses = self._run(features, size, [{"boxes": b} for b in boxes])
        return {"objectness": losses["loss_objectness"], "boxes": losses["loss_rpn_box_reg"]}

    def filter_proposals(
        self, proposals: Tensor, objectness: Tensor, sizes: list[tuple[int, int]], anchors: list[int]
    ) -> tuple[list[Tensor], list[Tensor]]:
        if self.training:  # No second stage reads proposals during training.
            return [], []
        # torchvision ranks by the sigmoid, in which confident logits tie. Their ranks never do.
        order = objectness.view(len(proposals), -1).argsort(dim=1, descending=True, stable=True)
        return super().filter_proposals(proposals, -order.argsort(dim=1) / order.shape[1], sizes, anchors)

    def compute_loss(
        self, objectness: Tensor, deltas: Tensor, labels: list[Tensor], targets: list[Tensor]
    ) -> tuple[Tensor, ...]:
        # torchvision divides by the anchors it sampled, and Detectron2 by those it was asked for.
        stacked = torch.stack(labels)
        positives = (stacked == 1).sum(dim=1).clamp(max=int(rpn.SAMPLES_PER_IMAGE * rpn.POSITIVE_SHARE))
        sampled = (positives + (stacked == 0).sum(dim=1)).clamp(max=rpn.SAMPLES_PER_IMAGE)
        share = sampled.float().mean() / rpn.SAMPLES_PER_IMAGE
        return tuple(loss * share for loss in super().compute_loss(objectness, deltas, labels, targets))

    def _run(
        self, features: Tensor, size: tuple[int, int], truth: list[dict[str, Tensor]] | None
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        self.train(truth is not None)
        return self(ImageList(torch.empty(0), [size] * len(features)), {"trunk": features}, truth)


class _Anchors(nn.Module):
    """Detectron2's layout. torchvision's own rounds anchors, orders them by ratio and guesses the stride."""

    corners: Tensor

    def __init__(self, sizes: tuple[float, ...]) -> None:
        super().__init__()
        shapes = [(math.sqrt(size**2 / ratio), ratio) for size in sizes for ratio in rpn.ASPECT_RATIOS]
        halves = torch.tensor([(width / 2, ratio * width / 2) for width, ratio in shapes])
        self.register_buffer("corners", torch.cat([-halves, halves], dim=1), persistent=False)

    def forward(self, images: ImageList, features: list[Tensor]) -> list[Tensor]:
        rows, columns = (
            (torch.arange(cells, device=self.corners.device) + rpn.ANCHOR_OFFSET) * rpn.STRIDE
            for cells in features[0].shape[-2:]
        )
        centres = torch.cartesian_prod(rows, columns).flip(1).repeat(1, 2)
        return [(centres[:, None] + self.corners).flatten(0, 1)] * len(images.image_sizes)
