import numpy as np
import pytest
import torch

from segrepro.adapters.boxes import FixedBoxes
from segrepro.adapters.holistic import Plus
from segrepro.adapters.opn import OPN
from segrepro.metrics.recall import best_anchor_iou, box_iou
from segrepro.networks import rpn
from segrepro.networks.rpn_torchvision import _Anchors
from segrepro.protocols import Batch


def batch_of(*boxes, size=(64, 96)):
    images = torch.randint(256, (1, 3, *size), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return Batch(
        images, torch.zeros(1, *size, dtype=torch.int16), boxes=[torch.tensor(boxes).float().view(-1, 4)]
    )


def test_the_best_anchor_is_the_best_of_the_networks_own_anchors():
    corners = np.sort(np.random.default_rng(0).uniform(0, 160, (200, 2, 2)), axis=1).reshape(-1, 4)
    images = type("Images", (), {"image_sizes": [None]})
    (anchors,) = _Anchors((20, 55))(images, [torch.empty(10, 10)])
    found = best_anchor_iou(corners, (20, 55), rpn.ASPECT_RATIOS, rpn.STRIDE)
    assert found == pytest.approx(box_iou(corners, anchors.numpy()).max(axis=1), abs=1e-5)
    assert best_anchor_iou(corners[:0], (20,), rpn.ASPECT_RATIOS, rpn.STRIDE).shape == (0,)


@pytest.mark.parametrize(("min_anchor_iou", "ignored"), [(0.5, True), (0.0, False)])
def test_the_opn_can_leave_out_a_box_that_no_anchor_matches(min_anchor_iou, ignored):
    model = OPN(
        2, False, backend="torchvision", width=0.125, anchor_sizes=(32,), min_anchor_iou=min_anchor_iou
    )
    matched, speck = [8, 8, 40, 40], [70, 50, 73, 53]
    losses = []
    for boxes in ([matched], [matched, speck]):
        torch.manual_seed(0)
        losses.append(sum(model.losses(batch_of(*boxes)).values()).item())
    assert (losses[0] == losses[1]) == ignored


def test_fixed_boxes_fit_the_objects_and_put_the_commonest_first():
    torch.manual_seed(0)
    model, common, rare = FixedBoxes(2, False, count=6), [4, 4, 40, 36], [56, 20, 92, 60]
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(80):
        optimizer.zero_grad()
        model.losses(batch_of(common, common, rare))["overlap"].backward()
        optimizer.step()
    (boxes,) = model.propose(torch.zeros(1, 3, 128, 192))
    assert box_iou(boxes[:2].numpy(), 2 * np.array([common, rare])).diagonal().min() > 0.8
    assert model.losses(batch_of())["overlap"] == 0


def test_with_no_head_channels_fcn_plus_is_a_linear_head():
    model = Plus(5, False, trunk="narrow-resnet", head_channels=0, frozen_stages=5)
    learnt = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    assert learnt == sum(5 * (channels + 1) for channels in model.network.trunk.channels)
    assert model.predict(batch_of().images).scores["main"].shape[:2] == (1, 5)
