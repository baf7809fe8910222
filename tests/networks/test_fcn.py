"""Our geometry against that of the released Caffe networks."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from catalog_models import with_random_scorers
from segrepro.networks.dilated import DilatedNet, LargeFOV
from segrepro.networks.fcn import FCN
from segrepro.networks.layers import Scorer
from segrepro.networks.vgg import VGG16, FullyConnected

WIDTH = 1 / 32


def deconvolve(scores, factor):
    ramp = 1 - (torch.arange(2 * factor) - (factor - 0.5)).abs() / factor
    kernel = torch.outer(ramp, ramp).expand(scores.shape[1], 1, -1, -1)
    return F.conv_transpose2d(scores, kernel, stride=factor, groups=scores.shape[1])


def crop(scores, offset, like):
    return scores[..., offset : offset + like.shape[-2], offset : offset + like.shape[-1]]


def released_fcn(network, images):
    """Padding of 100, bilinear deconvolutions and the released crop offsets."""
    first, *rest = network.trunk.stages[0]
    stages = [nn.Sequential(*rest), *network.trunk.stages[1:]]
    features, pools = F.conv2d(images, first.weight, first.bias, padding=100), []
    for stage in stages:
        features = F.max_pool2d(stage(features), 2, ceil_mode=True)
        pools.append(features)
    scores = network.scorers["32"](network.fully_connected(features))
    for stride, pool, offset in ((16, pools[3], 5), (8, pools[2], 9)):
        if network.stride <= stride:
            scores = deconvolve(scores, 2)
            scores = scores + crop(network.scorers[str(stride)](pool), offset, scores)
    return crop(deconvolve(scores, network.stride), {32: 19, 16: 27, 8: 31}[network.stride], images)


def locating(network):
    """Weights under which only the pooling changes the image's first channel."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.zeros_(layer.weight)
            middle = layer.kernel_size[0] // 2
            layer.weight.data[0, 0, middle, middle] = 1
    return network.eval()


def fcn(stride, padded):
    trunk = VGG16(WIDTH)
    return FCN(trunk, FullyConnected(trunk.channels[-1], 8, padded=padded), 3, stride)


@pytest.mark.parametrize("stride", [32, 16, 8])
@torch.no_grad()
def test_scores_equal_the_released_form_where_they_are_a_plane(stride):
    network = locating(fcn(stride, padded=False))
    size = (235, 250)
    images = (torch.arange(size[0])[:, None] + 2.0 * torch.arange(size[1])).expand(1, 3, *size)
    scores = network(images)
    assert scores.shape[-2:] == tuple(-(-side // stride) for side in size)
    inner = (..., slice(64, -80), slice(64, -80))
    full = F.interpolate(scores, size, mode="bilinear")
    # A shift of one pixel would change the scores by 1 or more.
    torch.testing.assert_close(full[inner], released_fcn(network, images)[inner], atol=0.01, rtol=0)


@pytest.mark.parametrize("stride", [32, 16, 8])
@torch.no_grad()
def test_scores_stay_close_to_the_released_form_under_random_weights(stride):
    torch.manual_seed(0)
    network = with_random_scorers(fcn(stride, padded=False)).eval()
    images = F.interpolate(torch.randn(1, 3, 4, 4), (203, 250), mode="bicubic")
    inner = (..., slice(16, -16), slice(16, -16))
    ours = F.interpolate(network(images), images.shape[-2:], mode="bilinear")[inner]
    released = released_fcn(network, images)[inner]
    spread = (released - released.mean((2, 3), keepdim=True)).norm()
    assert (ours - released).norm() < 0.15 * spread


def dilated(kind):
    trunk = VGG16(WIDTH, last_dilation=2)
    return kind(trunk, FullyConnected(trunk.channels[-1], 8, kernel=3, dilation=4), 3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: fcn(32, True),
        lambda: fcn(8, True),
        lambda: fcn(8, False),
        lambda: dilated(DilatedNet),
        lambda: dilated(LargeFOV),
    ],
    ids=["fcn-32s", "fcn-8s", "fcn-8s-pad-100", "dilatednet", "deeplab"],
)
@torch.no_grad()
def test_each_score_lies_over_the_pixels_it_came_from(make):
    network = locating(make())
    columns = torch.arange(299.0).expand(1, 3, 64, 299)
    # Max-pooling finds a window's last column in a rising image, and its first in a falling one.
    both_ends = network(1000 + columns) - network(1000 - columns)
    heads = sum(isinstance(layer, Scorer) for layer in network.modules())
    found = F.interpolate(both_ends / (2 * heads), (64, 299), mode="bilinear")[0, 0, 32]
    torch.testing.assert_close(found[80:-80], columns[0, 0, 0, 80:-80], atol=0.01, rtol=0)
