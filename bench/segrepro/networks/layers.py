"""Layers that several networks share."""

from collections.abc import Iterable
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Freezable(nn.Module):
    """A network whose frozen layers keep their weights and their normalisation statistics."""

    _frozen: tuple[nn.Module, ...] = ()

    def freeze_layers(self, layers: Iterable[nn.Module]) -> None:
        self._frozen = tuple(layers)
        for layer in self._frozen:
            layer.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self._frozen:
            layer.eval()
        return self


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
