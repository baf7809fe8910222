"""torchvision's region proposal network, set up to give the numbers of Detectron2's."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import RegionProposalNetwork, concat_box_prediction_layers
from torchvision.ops import box_iou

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
        if not features.is_cpu:
            return self._losses_without_waiting(features, size, boxes)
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

    def _losses_without_waiting(
        self, features: Tensor, size: tuple[int, int], boxes: list[Tensor]
    ) -> dict[str, Tensor]:
        """The same losses, with masks where torchvision lists anchors, and so waits for a GPU each time."""
        anchors = self.anchor_generator(ImageList(torch.empty(0), [size]), [features])[0]
        logits, deltas = concat_box_prediction_layers(*self.head([features]))
        matches = zip(*(_matched(own, anchors) for own in boxes), strict=True)
        positive, negative, targets = map(torch.stack, matches)
        positive = _sampled(positive, int(rpn.SAMPLES_PER_IMAGE * rpn.POSITIVE_SHARE))
        negative = _sampled(negative, rpn.SAMPLES_PER_IMAGE - positive.sum(1, keepdim=True))
        sides, target_sides = (each[..., 2:] - each[..., :2] for each in (anchors, targets))
        shifts = targets[..., :2] + target_sides / 2 - (anchors[:, :2] + sides / 2)
        wanted = torch.cat([shifts / sides, (target_sides / sides).log()], -1)
        errors = F.smooth_l1_loss(deltas.view_as(wanted), wanted, reduction="none", beta=rpn.SMOOTH_L1_BETA)
        entropies = F.binary_cross_entropy_with_logits(
            logits.view_as(positive), positive.float(), reduction="none"
        )
        terms = {"objectness": entropies * (positive | negative), "boxes": errors * positive[..., None]}
        return {name: each.sum() / (rpn.SAMPLES_PER_IMAGE * len(boxes)) for name, each in terms.items()}

    def _run(
        self, features: Tensor, size: tuple[int, int], truth: list[dict[str, Tensor]] | None
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        self.train(truth is not None)
        return self(ImageList(torch.empty(0), [size] * len(features)), {"trunk": features}, truth)


def _matched(boxes: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Which anchors are positive, which are negative, and the box that each overlaps most."""
    if not len(boxes):
        none = torch.zeros(len(anchors), dtype=torch.bool, device=anchors.device)
        return none, ~none, anchors
    overlaps = box_iou(boxes, anchors)
    best, nearest = overlaps.max(0)
    positive = (best >= rpn.POSITIVE_IOU) | (overlaps == overlaps.amax(1, keepdim=True)).any(0)
    return positive, (best < rpn.NEGATIVE_IOU) & ~positive, boxes[nearest]


def _sampled(candidates: Tensor, most: Tensor | int) -> Tensor:
    """In each row, at most so many of the candidates, chosen at random."""
    draws = torch.rand(candidates.shape, device=candidates.device).masked_fill_(~candidates, 2)
    return candidates & (draws.argsort(1).argsort(1) < most)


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
