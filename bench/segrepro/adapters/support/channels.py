"""Fits a network that was written for RGB photos to images with another number of bands."""

from typing import Any

import torch
from torch import Tensor, nn

from segrepro.adapters.base import TorchAdapter
from segrepro.errors import InputError

CHANNEL_KEYWORDS = ("in_channels", "in_chans", "n_channels", "num_channels", "input_channels")
"""Under any of these names, a user's factory is given the number of bands."""


def take_channels(adapter: Any, channels: int) -> None:
    """Give the input statistics and the first convolution of each trunk this many channels, if they have 3.

    The first three bands keep the RGB filters, and each further one starts with their response to grey.
    """
    if channels == 3 or not isinstance(adapter, nn.Module):
        return
    for part in (module for module in adapter.modules() if isinstance(module, TorchAdapter)):
        if part.pixel_mean.shape[1] == 3:
            part.pixel_mean = _resized(part.pixel_mean, part.pixel_mean.mean(1, keepdim=True), channels)
        if part.pixel_std.shape[1] == 3:
            part.pixel_std = _resized(part.pixel_std, part.pixel_std.mean(1, keepdim=True), channels)
        for stem in (own[0] for each in (part, *part.trunks()) if (own := _convolutions(each))):
            if stem.in_channels == 3 and stem.groups == 1:
                weight = _resized(stem.weight.detach(), stem.weight.detach().sum(1, keepdim=True), channels)
                stem.weight, stem.in_channels = nn.Parameter(weight, stem.weight.requires_grad), channels
    for module in adapter.modules():
        if getattr(module, "num_channels", None) == 3 and _convolutions(module):  # transformers checks it
            vars(module)["num_channels"] = channels
    if (found := _convolutions(adapter)) and all(layer.in_channels != channels for layer in found):
        raise InputError(
            f"The images have {channels} bands, and the network's first convolution takes "
            f"{found[0].in_channels}. Build it for {channels}, or let its factory take in_channels."
        )


def takes_grey(network: nn.Module) -> bool:
    """Whether it was written for one channel."""
    widths = [layer.in_channels for layer in _convolutions(network)]
    return getattr(network, "in_channels", None) == 1 or (widths[:1] == [1] and 3 not in widths)


def luminance(pixels: Tensor) -> Tensor:
    """(N, 1, H, W) from RGB, by Pillow's weights, which leave a grey image as it is."""
    red, green, blue = pixels.split(1, dim=1)
    return green + 0.299 * (red - green) + 0.114 * (blue - green)


def _convolutions(module: nn.Module) -> list[nn.Conv2d]:
    return [layer for layer in module.modules() if isinstance(layer, nn.Conv2d)]


def _resized(rgb: Tensor, further: Tensor, channels: int) -> Tensor:
    return torch.cat([rgb, *[further] * (channels - 3)], dim=1)[:, :channels].clone()
