"""Keeps maps of cells aligned with their image.

At stride s, cell j covers pixels [origin + s·j, origin + s·(j + 1)). The evaluator instead takes the
cells to span the image exactly. The two agree only when the origin is 0 and s divides the image's side.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

SMALLEST_SIDE = 64
"""Leaves 2×2 cells at stride 32: batch normalisation cannot train on one value."""


def cell_count(pixels: int, stride: int) -> int:
    return -(-pixels // stride)


def pad_small(images: Tensor) -> Tensor:
    """Extend a tiny normalised image, below and to the right, with the mean colour."""
    below, right = (max(0, SMALLEST_SIDE - side) for side in images.shape[-2:])
    return F.pad(images, (0, right, 0, below)) if below or right else images


def fuse(maps: Sequence[Tensor]) -> Tensor:
    """Sum maps that share an origin, finest first, each at twice the stride of the one before."""
    fused = maps[-1]
    for finer in reversed(maps[:-1]):
        height, width = finer.shape[-2:]
        fused = F.interpolate(fused, scale_factor=2, mode="bilinear")[..., :height, :width]
        below, right = height - fused.shape[-2], width - fused.shape[-1]
        if below or right:  # Some trunks round their sizes down.
            fused = F.pad(fused, (0, right, 0, below), mode="replicate")
        fused = fused + finer
    return fused


def span_image(scores: Tensor, size: Sequence[int], stride: int, origin: float = 0.0) -> Tensor:
    """Move (N, C, h, w) scores onto ceil(size / stride) cells that span the image exactly."""
    cells = scores.permute(0, 2, 3, 1)
    for axis, pixels in enumerate(size, start=1):
        count = cell_count(pixels, stride)
        if origin == 0 and count * stride == pixels and count <= cells.shape[axis]:
            cells = cells.narrow(axis, 0, count)
        else:
            centres = (torch.arange(count, device=scores.device) + 0.5) * (pixels / count)
            cells = _sample(cells, axis, (centres - origin) / stride - 0.5)
    return cells.permute(0, 3, 1, 2)


def _sample(cells: Tensor, axis: int, positions: Tensor) -> Tensor:
    """Catmull-Rom interpolation. Linear would blur scores that are about to be interpolated again."""
    taps = positions.floor() + torch.arange(-1, 3, device=cells.device)[:, None]
    gaps = (taps - positions).abs()
    near = (1.5 * gaps - 2.5) * gaps**2 + 1
    far = ((2.5 - 0.5 * gaps) * gaps - 4) * gaps + 2
    weights = torch.where(gaps < 1, near, far).view(4, -1, *[1] * (cells.dim() - axis - 1))
    indices = taps.long().clamp(0, cells.shape[axis] - 1)
    sampled = cells.index_select(axis, indices[0]) * weights[0]
    for tap in range(1, 4):
        sampled = torch.addcmul(sampled, cells.index_select(axis, indices[tap]), weights[tap])
    return sampled
