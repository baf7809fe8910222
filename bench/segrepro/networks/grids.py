"""Keeps maps of cells aligned with their image.

At stride s, cell j covers pixels [origin + s·j, origin + s·(j + 1)). The evaluator instead takes the
cells to span the image exactly. The two agree only when the origin is 0 and s divides the image's side.

An exported graph must serve every size, so there each function takes its general path and no shortcut.
"""

from collections.abc import Sequence
from fractions import Fraction
from typing import cast

import torch
from torch import Tensor
from torch.compiler import is_exporting
from torch.nn import functional as F

SMALLEST_SIDE = 64
"""Leaves 2×2 cells at stride 32: batch normalisation cannot train on one value."""


def at_least(least: int, side: int) -> int:
    """`max`, which an exported graph works out for each input."""
    return cast(int, torch.sym_max(least, side))


def cell_count(pixels: int, stride: int) -> int:
    return (pixels + stride - 1) // stride


def zoomed(side: int, zoom: float) -> int:
    if zoom == 1:
        return side
    if not is_exporting():
        return max(1, round(side * zoom))
    # A saved graph has no `round`, so this rounds halves to even in integers.
    top, bottom = Fraction(zoom).limit_denominator(1000).as_integer_ratio()
    doubled = 2 * side * top + bottom
    return at_least(1, (doubled - doubled // (2 * bottom) % 2) // (2 * bottom))


def pad_small(images: Tensor) -> Tensor:
    """Extend a tiny normalised image, below and to the right, with the mean colour."""
    below, right = (at_least(SMALLEST_SIDE, side) - side for side in images.shape[-2:])
    return F.pad(images, (0, right, 0, below)) if is_exporting() or below or right else images


def fuse(maps: Sequence[Tensor]) -> Tensor:
    """Sum maps that share an origin, finest first, each at twice the stride of the one before."""
    fused = maps[-1]
    for finer in reversed(maps[:-1]):
        # Some trunks round their sizes down, so the coarser map may fall short.
        fused = first_cells(F.interpolate(fused, scale_factor=2, mode="bilinear"), finer.shape[-2:]) + finer
    return fused


def first_cells(cells: Tensor, size: Sequence[int]) -> Tensor:
    """The top left of a map, whose last row and column repeat if it is smaller than `size`."""
    if is_exporting():
        for axis, count in enumerate(size, start=2):
            cells = cells.index_select(axis, torch.arange(count).clamp(max=cells.shape[axis] - 1))
        return cells
    cells = cells[..., : size[0], : size[1]]
    below, right = size[0] - cells.shape[-2], size[1] - cells.shape[-1]
    return F.pad(cells, (0, right, 0, below), mode="replicate") if below or right else cells


def span_image(scores: Tensor, size: Sequence[int], stride: int, origin: float = 0.0) -> Tensor:
    """Move (N, C, h, w) scores onto ceil(size / stride) cells that span the image exactly."""
    cells = scores.permute(0, 2, 3, 1)
    for axis, pixels in enumerate(size, start=1):
        count = cell_count(pixels, stride)
        if not is_exporting() and origin == 0 and count * stride == pixels and count <= cells.shape[axis]:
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
