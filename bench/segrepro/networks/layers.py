"""Layers that several networks share."""

from collections.abc import Iterable
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_MANY_WEIGHTS = 2**20
_FEW_CELLS = 512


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


class Convolution(nn.Conv2d):
    """A square nn.Conv2d of stride 1 that steers around two slow paths of oneDNN, the CPU's library."""

    def forward(self, features: Tensor) -> Tensor:
        if not features.is_cpu or torch.compiler.is_exporting():
            return super().forward(features)
        padding = int(self.padding[0])
        reach = self.dilation[0] * (self.kernel_size[0] - 1)
        height, width = (side + 2 * padding - reach for side in features.shape[-2:])
        if self.weight.numel() >= _MANY_WEIGHTS and len(features) * height * width <= _FEW_CELLS:
            # oneDNN reorders the weights on every call, which here costs more than the arithmetic.
            return self._as_matrix_product(F.pad(features, (padding,) * 4), height, width)
        if self.kernel_size[0] > 3 and reach > min(features.shape[-2:]):
            # Left to pad a map narrower than the kernel, its backward pass can be 500 times slower.
            return F.conv2d(F.pad(features, (padding,) * 4), self.weight, self.bias, dilation=self.dilation)
        return super().forward(features)

    def _as_matrix_product(self, padded: Tensor, height: int, width: int) -> Tensor:
        cells = padded.permute(0, 2, 3, 1)
        offsets = [tap * self.dilation[0] for tap in range(self.kernel_size[0])]
        windows = torch.cat([cells[:, y : y + height, x : x + width] for y in offsets for x in offsets], -1)
        return F.linear(windows, self.weight.permute(0, 2, 3, 1).flatten(1), self.bias).permute(0, 3, 1, 2)


def steer_convolutions(network: nn.Module) -> None:
    """Turn each plain, square convolution of another library's network into a `Convolution`."""
    for layer in network.modules():
        if (
            type(layer) is nn.Conv2d
            and (layer.stride, layer.groups, layer.padding_mode) == ((1, 1), 1, "zeros")
            and all(len(set(pair)) == 1 for pair in (layer.kernel_size, layer.padding, layer.dilation))
        ):
            layer.__class__ = Convolution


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
