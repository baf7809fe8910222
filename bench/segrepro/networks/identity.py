"""A starting point for a narrow VGG-16, which has no ImageNet weights to start from."""

import torch

from segrepro.networks.vgg import VGG16

_RANDOM_SHARE = 0.2


@torch.no_grad()
def start_near_identity(trunk: VGG16) -> None:
    """Make each layer after the first pass on its input, plus a little of its random filters.

    Thirteen random layers scramble an image so well that a short schedule is over before they recover.
    """
    for convolution in trunk.convolutions()[1:]:
        outputs = torch.arange(convolution.out_channels)
        convolution.weight.mul_(_RANDOM_SHARE)
        convolution.weight[outputs, outputs % convolution.in_channels, 1, 1] += 1
