"""Detectron2's region proposal network."""

import warnings

import torch
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes, ImageList, Instances
from detectron2.utils.events import EventStorage
from torch import Tensor, nn

from segrepro.networks import rpn


class Detectron2Rpn(nn.Module):
    def __init__(self, head: rpn.Head, settings: rpn.RpnSettings) -> None:
        super().__init__()
        self.rpn = RPN(
            in_features=["trunk"],
            head=head,
            anchor_generator=DefaultAnchorGenerator(
                sizes=settings.anchor_sizes,
                aspect_ratios=rpn.ASPECT_RATIOS,
                strides=[rpn.STRIDE],
                offset=rpn.ANCHOR_OFFSET,
            ),
            anchor_matcher=Matcher(
                [rpn.NEGATIVE_IOU, rpn.POSITIVE_IOU], [0, -1, 1], allow_low_quality_matches=True
            ),
            box2box_transform=Box2BoxTransform(weights=(1.0, 1.0, 1.0, 1.0)),
            batch_size_per_image=rpn.SAMPLES_PER_IMAGE,
            positive_fraction=rpn.POSITIVE_SHARE,
            # (training, testing). No second stage reads proposals during training, so none are made.
            pre_nms_topk=(0, rpn.NMS_CANDIDATES),
            post_nms_topk=(0, settings.max_proposals),
            nms_thresh=rpn.NMS_IOU,
            min_box_size=settings.min_side,
            smooth_l1_beta=rpn.SMOOTH_L1_BETA,
        )

    def propose(self, features: Tensor, size: tuple[int, int]) -> list[Tensor]:
        proposals, _ = self._run(features, size, None)
        return [instances.proposal_boxes.tensor for instances in proposals]

    def losses(self, features: Tensor, size: tuple[int, int], boxes: list[Tensor]) -> dict[str, Tensor]:
        # The RPN logs its anchor counts, and fails without somewhere to put them.
        with EventStorage():
            _, losses = self._run(features, size, [Instances(size, gt_boxes=Boxes(b)) for b in boxes])
        return {"objectness": losses["loss_rpn_cls"], "boxes": losses["loss_rpn_loc"]}

    def _run(
        self, features: Tensor, size: tuple[int, int], truth: list[Instances] | None
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        self.rpn.train(truth is not None)
        images = ImageList(torch.empty(0), [size] * len(features))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.meshgrid: in an upcoming release")
            return self.rpn(images, {"trunk": features}, truth)
