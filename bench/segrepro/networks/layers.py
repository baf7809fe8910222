"""Layers that several networks share."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Scorer(nn.Conv2d):
    """The 1×1 convolution to class scores. It starts at zero, and stays in float32 under autocast.

    bfloat16 keeps two or three digits, which would tie close classes.
    """

    def __init__(self, in_channels: int, classes: int) -> None:
        super().__init__(in_channels, classes, 1)

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor) -> Tensor:
        cells = features.permute(0, 2, 3, 1).to(self.weight.dtype)
        # The meta device, on which sizes and FLOPs are counted, has no autocast of its own.
        with torch.autocast("cpu" if features.is_meta else features.device.type, enabled=False):
            return F.linear(cells, self.weight.flatten(1), self.bias).permute(0, 3, 1, 2)
