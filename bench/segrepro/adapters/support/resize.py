"""Resizes images and labels to what a network takes."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional as F

from segrepro.hardware import upload
from segrepro.networks.grids import at_least

_FRACTION_BITS = 22


def warp(images: Tensor, size: tuple[int, int]) -> Tensor:
    """(N, K, H, W) uint8 images at `size`: bilinear, antialiased as in Pillow, and alike on every device."""
    if torch.compiler.is_exporting():
        return warp_in_integers(images.round().int(), size).float()
    if images.shape[-2:] == size:
        return images
    if images.device.type == "cpu":
        images = images.contiguous(memory_format=torch.channels_last)
        return F.interpolate(images, size, mode="bilinear", antialias=True)
    return warp_in_integers(images, size)


def warp_labels(labels: Tensor, size: tuple[int, int]) -> Tensor:
    """(N, H, W) labels at `size`. Each pixel takes the label under its centre."""
    if labels.shape[-2:] == size:
        return labels
    return F.interpolate(labels[None].float(), size, mode="nearest-exact")[0].to(labels.dtype)


def warp_in_integers(images: Tensor, size: tuple[int, int]) -> Tensor:
    """The fixed-point arithmetic in which torch resizes uint8 on a CPU, for the devices on which it cannot.

    Resizing floats there would round a fifth of the pixels the other way, which moves pooling indices. And
    CUDA's kernel cannot shrink by more than about 100.
    """
    pixels = images.permute(0, 2, 3, 1)
    for axis, length in ((2, size[1]), (1, size[0])):
        if not torch.compiler.is_exporting() and pixels.shape[axis] == length:
            continue
        if torch.compiler.is_compiling():  # a CUDA graph cannot hold a copy from the host
            sources, weights = _filter(pixels.shape[axis], length, images.device)
        else:
            sources, weights = upload(_cached_filter(pixels.shape[axis], length), images.device)
        taps = pixels.index_select(axis, sources.flatten()).unflatten(axis, sources.shape)
        sums = (taps * weights.view(*weights.shape, *[1] * (3 - axis))).sum(axis, dtype=torch.int32)
        pixels = ((sums + 2 ** (_FRACTION_BITS - 1)) >> _FRACTION_BITS).clamp_(max=255).to(torch.uint8)
    return pixels.permute(0, 3, 1, 2)


def _filter(before: int, after: int, device: torch.device | str = "cpu") -> Tensor:
    """(2, taps, after) int32: the source pixel and the fixed-point weight of each tap of each new pixel."""
    longer = at_least(before, after)
    reach = longer / after
    centres = before / after * (torch.arange(after, dtype=torch.float64, device=device) + 0.5)
    first, end = ((centres + side * reach + 0.5).clamp(0, before).floor() for side in (-1, 1))
    taps = (2 * longer + after - 1) // after
    sources = first + torch.arange(taps, device=device)[:, None]
    weights = (1 - ((sources - centres + 0.5) * (1 / reach)).abs()).clamp(min=0) * (sources < end)
    weights = weights / weights.cumsum(0)[-1]  # added in order, as the CPU does
    # It rounds them to as many bits as leave the largest an int16.
    bits = (((2**15 - 0.5) / weights.max()).log2().ceil() - 1).clamp(max=_FRACTION_BITS)
    weights = (weights * 2**bits + 0.5).floor() * 2 ** (_FRACTION_BITS - bits)
    return torch.stack([sources.clamp(max=before - 1), weights]).round().int()


_cached_filter = lru_cache(maxsize=1024)(_filter)
