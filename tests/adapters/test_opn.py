import math
import sys
from importlib.util import find_spec

import pytest
import torch

from oaseg_models import batch, model, photos, version
from segrepro.adapters.support.weights import load_weights, save_weights
from segrepro.catalog.models import ModelSpec
from segrepro.errors import InputError
from segrepro.hardware import Hardware
from segrepro.metrics.recall import box_iou
from segrepro.protocols import Batch

BOXES = [[[5, 8, 45, 50], [50, 30, 70, 44], [3, 3, 9, 9]], []]

each_backend = pytest.mark.parametrize(
    "backend", ["torchvision", pytest.param("detectron2", marks=pytest.mark.detectron2)]
)


def opinionated(backend, spread=0.05, **settings):
    """An OPN whose scores and boxes vary as a trained one's do."""
    opn = model("opn", backend=backend, trunk_norm=False, **settings)
    for weight in opn.network.head.parameters():
        torch.nn.init.normal_(weight, std=spread)
    return opn


def fixed(backend, logits, **settings):
    """An OPN that proposes its anchors unmoved, with one logit for each shape."""
    opn = model("opn", backend=backend, **settings)
    with torch.no_grad():
        for weight in opn.network.head.parameters():
            weight.zero_()
        opn.network.head.cls_logits.bias.copy_(torch.tensor(logits))
    return opn


def seeded_losses(opn, data):
    torch.manual_seed(1)
    return opn.losses(data)


def test_auto_takes_detectron2_where_it_is_installed():
    assert model("opn").settings == {"backend": "detectron2" if find_spec("detectron2") else "torchvision"}


def test_a_missing_detectron2_names_both_ways_out(monkeypatch):
    monkeypatch.setitem(sys.modules, "segrepro.networks.rpn_detectron2", None)
    with pytest.raises(InputError, match=r"environment\.yml.*backend=torchvision"):
        model("opn", backend="detectron2")


@pytest.mark.parametrize(
    "setting", [{"backend": "caffe"}, {"anchor_sizes": []}, {"frozen_stages": 6}, {"shorter_side": 0}]
)
def test_a_bad_parameter_is_named(setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        model("opn", **setting)


@each_backend
def test_full_size_without_weights(backend):
    with torch.device("meta"):
        opn = model("opn", "paper", backend=backend)
    assert sum(weight.numel() for weight in opn.parameters()) == 17_097_581
    frozen = [not layer.weight.requires_grad for layer in opn.network.trunk.convolutions()]
    assert frozen == [True] * 4 + [False] * 9


@each_backend
def test_pinned_loss(backend):
    opn = model("opn", backend=backend)
    for weight in opn.network.head.parameters():
        weight.data *= 10  # As it starts, the head gives about ln 2 whatever the trunk does.
    losses = seeded_losses(opn, batch(2, 96, 112, BOXES))
    assert version("opn") == 1
    assert sum(losses.values()).item() == pytest.approx(0.64615, rel=1e-3)


@each_backend
def test_losses_of_a_hand_worked_cell(backend):
    # One cell has three anchors. Against this box they have IoU 0.56, 0.8 and 0.54: only the square counts.
    opn = fixed(backend, [0.0, 1.0, 0.0], anchor_sizes=[10], trunk_norm=False)
    losses = opn.losses(batch(1, 16, 16, [[[3, 3, 13, 11]]]))
    shift, squeeze = 0.1, -math.log(0.8)
    assert losses["objectness"].item() == pytest.approx(math.log1p(math.exp(-1)) / 256)
    assert losses["boxes"].item() == pytest.approx((4.5 * shift**2 + squeeze - 1 / 18) / 256)


@each_backend
def test_proposals_are_centred_anchors_in_the_images_own_pixels(backend):
    # Both logits saturate the sigmoid, yet the square must come first.
    opn = fixed(backend, [40.0, 50.0, -1.0], anchor_sizes=[10], shorter_side=16, longer_side=32).eval()
    (boxes,) = opn.propose(photos(1, 32, 64))
    torch.testing.assert_close(boxes[:2], torch.tensor([[6.0, 6, 26, 26], [38, 6, 58, 26]]))
    torch.testing.assert_close(boxes[2], 16 + 200**0.5 * torch.tensor([-1, -0.5, 1, 0.5]))


@each_backend
def test_a_side_equal_to_the_minimum_leaves_no_proposals(backend):
    opn = fixed(backend, [0.0] * 3, anchor_sizes=[10], min_proposal_side=10).eval()
    assert opn.propose(photos(1, 72, 96))[0].shape == (0, 4)


@each_backend
@pytest.mark.parametrize("size", [(1, 1), (9, 31), (3, 900), (75, 101)])
def test_any_image_gives_boxes_inside_it(backend, size):
    with Hardware.choose("cpu", "bfloat16").autocast():
        proposals = opinionated(backend).eval().propose(photos(2, *size))
    assert len(proposals) == 2
    for boxes in proposals:
        assert boxes.dtype == torch.float32 and boxes.shape[1] == 4 and len(boxes) <= 50
        assert (boxes >= 0).all() and (boxes <= torch.tensor(size[::-1] * 2)).all()
        assert (boxes[:, 2:] > boxes[:, :2]).all()


@each_backend
def test_the_head_stays_in_float32(backend):
    opn, seen = model("opn", backend=backend), []
    opn.network.head.cls_logits.register_forward_hook(lambda _, __, logits: seen.append(logits.dtype))
    with Hardware.choose("cpu", "bfloat16").autocast():
        losses = opn.losses(batch(2, 48, 80, BOXES))
        opn.propose(photos(1, 48, 80))
    assert seen + [loss.dtype for loss in losses.values()] == [torch.float32] * 4


@each_backend
def test_empty_and_outside_boxes_count_as_no_objects(backend):
    opn = model("opn", backend=backend)
    none = seeded_losses(opn, batch(1, 20, 40, [[]]))
    assert none["boxes"] == 0 and none["objectness"] > 0
    assert seeded_losses(opn, batch(1, 20, 40, [[[5, 5, 5, 9], [50, 0, 60, 9]]])) == none


@each_backend
def test_training_moves_the_best_proposal_onto_the_object(backend):
    opn, data = model("opn", backend=backend, shorter_side=48), batch(1, 48, 48, [[[2, 20, 40, 34]]])
    optimiser = torch.optim.AdamW(opn.network.head.parameters(), 3e-3)

    def overlap():
        return box_iou(opn.propose(data.images)[0][:1].numpy(), data.boxes[0].numpy()).item()

    assert overlap() < 0.5
    opn.network.trunk.requires_grad_(False)
    for _ in range(30):
        optimiser.zero_grad()
        sum(opn.losses(data).values()).backward()
        optimiser.step()
    assert overlap() > 0.8


@pytest.mark.detectron2
@pytest.mark.parametrize("spread", [0.05, 0.3])
@pytest.mark.parametrize("side", [72, 450])
def test_one_weights_file_gives_the_same_proposals(tmp_path, spread, side):
    # At 450 pixels there are more anchors than NMS takes; at a spread of 0.3, the sigmoid saturates.
    settings = {"shorter_side": side, "longer_side": 1000, "max_proposals": 300}
    first = opinionated("detectron2", spread, **settings).eval()
    second = model("opn", backend="torchvision", trunk_norm=False, **settings).eval()
    path = tmp_path / "weights.safetensors"
    save_weights(first, path, ModelSpec(name="opn", adapter=""), ["object"])
    load_weights(second, path)
    images = photos(2, 75, 101)
    expected = first.propose(images)
    assert all(len(boxes) for boxes in expected)
    torch.testing.assert_close(second.propose(images), expected, rtol=0, atol=0)


@pytest.mark.detectron2
@pytest.mark.parametrize("size", [(52, 75), (150, 200)], ids=["too few anchors to sample", "enough"])
def test_the_back_ends_have_the_same_losses_and_gradients(size):
    results = []
    for backend in ("detectron2", "torchvision"):
        opn = opinionated(backend)
        losses = seeded_losses(opn, batch(2, *size, BOXES))
        sum(losses.values()).backward()
        results.append((losses, {name: weight.grad for name, weight in opn.named_parameters()}))
    torch.testing.assert_close(*results)


@pytest.mark.cuda
def test_cuda_gives_the_cpus_losses_and_gradients_where_every_anchor_is_sampled():
    results = []
    for device in ("cpu", "cuda"):
        opn, data = opinionated("torchvision").to(device), batch(3, 52, 75, [*BOXES, []])
        with Hardware.choose(device, "float32").arithmetic():
            losses = opn.losses(Batch(data.images.to(device), data.labels, boxes=data.boxes))
            sum(losses.values()).backward()
        results.append((losses, {name: weight.grad for name, weight in opn.named_parameters()}))
    torch.testing.assert_close(*results, check_device=False, rtol=1e-3, atol=1e-4)


@pytest.mark.cuda
@pytest.mark.parametrize(("objects_a_side", "positives"), [(8, 64), (16, 128)])
def test_cuda_samples_256_anchors_of_which_half_at_most_are_positive(objects_a_side, positives):
    """With every logit at 0, a sampled anchor costs ln 2, and its gradient is −½ or ½ by its label."""
    corners = torch.cartesian_prod(*[16.0 * torch.arange(objects_a_side)] * 2)
    data = batch(1, 320, 320, [torch.cat([corners, corners + 16], 1).tolist()])
    opn = fixed("torchvision", [0.0] * 3, anchor_sizes=[16]).cuda()
    loss = opn.losses(Batch(data.images.cuda(), data.labels, boxes=data.boxes))["objectness"]
    loss.backward()
    assert loss.item() == pytest.approx(0.693147, abs=1e-5)
    assert opn.network.head.cls_logits.bias.grad.sum().item() == pytest.approx(
        0.5 - positives / 256, abs=1e-5
    )


@pytest.mark.cuda
@each_backend
def test_cuda_gives_the_cpus_proposals(backend):
    opn, images = (
        fixed(backend, [0.0, 1.0, -1.0], anchor_sizes=[10], shorter_side=16).eval(),
        photos(1, 32, 32),
    )
    expected = opn.propose(images)[0]
    torch.testing.assert_close(opn.cuda().propose(images.cuda())[0].cpu(), expected)
