"""Resizes images and labels to what a network takes."""

import torch
from torch import Tensor
from torch.nn import functional as F


def warp(images: Tensor, size: tuple[int, int]) -> Tensor:
    """(N, K, H, W) uint8 images at `size`: bilinear, and antialiased as in Pillow."""
    if images.shape[-2:] == size:
        return images
    if images.device.type == "cpu":  # Only the CPU resizes uint8, which it does several times faster.
        images = images.contiguous(memory_format=torch.channels_last)
        return F.interpolate(images, size, mode="bilinear", antialias=True)
    return F.interpolate(images.float(), size, mode="bilinear", antialias=True).round_().to(torch.uint8)


def warp_labels(labels: Tensor, size: tuple[int, int]) -> Tensor:
    """(N, H, W) labels at `size`. Each pixel takes the label under its centre."""
    if labels.shape[-2:] == size:
        return labels
    return F.interpolate(labels[None].float(), size, mode="nearest-exact")[0].to(labels.dtype)
