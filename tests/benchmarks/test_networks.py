"""Our convolutions against torch's, on the layers where oneDNN is slow, and the patch targets."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from segrepro.hardware import Hardware
from segrepro.networks.holistic import patch_targets
from segrepro.networks.layers import Convolution


@pytest.mark.parametrize(
    ("layer", "inputs", "outputs", "kernel", "dilation"),
    [("FCN+'s head on ResNet", 2048, 512, 3, 2), ("A quarter of FCN's fc6", 512, 1024, 7, 1)],
)
def test_a_large_layer_on_one_small_image(versus, layer, inputs, outputs, kernel, dilation):
    hardware = Hardware.choose("cpu")
    padding = dilation * (kernel // 2)
    convolution = hardware.place(Convolution(inputs, outputs, kernel, padding=padding, dilation=dilation))
    features = torch.randn(1, inputs, 8, 8).contiguous(memory_format=torch.channels_last).requires_grad_()

    def step(forward):
        with hardware.autocast():
            loss = forward(convolution, features).square().mean()
        torch.autograd.grad(loss, (features, convolution.weight))

    versus(
        f"{layer}, 8×8 cells, forward and backward",
        lambda: step(Convolution.forward),
        {"nn.Conv2d, channels-last": lambda: step(nn.Conv2d.forward)},
        target=1,
        note=hardware.precision,
    )


def test_patch_targets(versus):
    blocks = torch.randint(150, (1, 16, 16), dtype=torch.int16)
    labels = blocks.repeat_interleave(32, 1).repeat_interleave(32, 2)

    def by_one_hot():
        cells = F.max_pool2d(F.one_hot(labels.long(), 150).permute(0, 3, 1, 2).float(), 32)
        return F.max_pool2d(cells, 7, stride=1, padding=3)

    versus(
        "Patch targets, 150 classes, 512×512",
        lambda: patch_targets(labels, 150, 32, 224),
        {"one_hot then max_pool2d": by_one_hot},
        target=20,
    )
