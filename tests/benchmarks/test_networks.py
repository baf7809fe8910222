"""Each network's forward pass, our convolutions where oneDNN is slow, and the patch targets."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from benchmarking import sized
from catalog_models import build_model, random_batch
from segrepro.evaluation.predictor import evaluating
from segrepro.hardware import Hardware
from segrepro.kernels.fast_path import forward_pass
from segrepro.networks.holistic import patch_targets
from segrepro.profiling.flops import count_flops

NETWORKS = [
    *("fcn-plus", "holistic-fcn-plus", "dilatednet-plus", "holistic-dilatednet-plus"),
    *("fcn-32s", "fcn-16s", "fcn-8s", "dilatednet", "deeplab-largefov", "deconvnet", "light-dcnn", "opn"),
]


@pytest.mark.parametrize("name", NETWORKS)
def test_forward_pass(timed, name):
    hardware, side = Hardware.choose("cpu"), sized(224, 64)
    model = build_model(name, sized("paper", "demo"), 21)
    images = random_batch(name, (side, side), 1).images
    forward = model.propose if name == "opn" else model.predict
    with evaluating(model, hardware), forward_pass(hardware):
        flops = count_flops(lambda: forward(images)).total
        timed(f"{name}, forward pass", lambda: forward(images), note=f"one {side}² image", flops=flops)


@pytest.mark.parametrize(
    ("layer", "inputs", "outputs", "kernel", "dilation"),
    [("FCN+'s head on ResNet", 2048, 512, 3, 2), ("A quarter of FCN's fc6", 512, 1024, 7, 1)],
)
def test_a_large_layer_on_one_small_image(versus, layer, inputs, outputs, kernel, dilation):
    hardware = Hardware.choose("cpu")
    inputs = sized(inputs, inputs // 4)
    padding = dilation * (kernel // 2)
    convolution = hardware.place(nn.Conv2d(inputs, outputs, kernel, padding=padding, dilation=dilation))
    features = torch.randn(1, inputs, 8, 8).contiguous(memory_format=torch.channels_last).requires_grad_()

    def step(context):
        with context:
            loss = convolution(features).square().mean()
        torch.autograd.grad(loss, (features, convolution.weight))

    versus(
        f"{layer}, 8×8 cells, forward and backward",
        lambda: step(forward_pass(hardware)),
        {"nn.Conv2d, channels-last": lambda: step(hardware.autocast())},
        target=1,
        note=hardware.precision,
    )


def test_patch_targets(versus):
    blocks = torch.randint(150, sized((1, 16, 16), (1, 2, 2)), dtype=torch.int16)
    labels = blocks.repeat_interleave(32, 1).repeat_interleave(32, 2)

    def by_one_hot():
        cells = F.max_pool2d(F.one_hot(labels.long(), 150).permute(0, 3, 1, 2).float(), 32)
        return F.max_pool2d(cells, 7, stride=1, padding=3)

    versus(
        "Patch targets, 150 classes, 512×512",
        lambda: patch_targets(labels, 150, 32, 224),
        {"one_hot then max_pool2d": by_one_hot},
        target=20,
        rounds=3,
    )
