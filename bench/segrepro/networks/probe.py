"""A light segmentation head for the maps of a frozen trunk, and a patch network for the holistic filter.

Shapes: N images; C classes; maps are (N, channels, h, w), and cells are the same with channels last.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from segrepro.networks.layers import Scorer

_CONTEXT_KERNEL = 5
_SAMPLED_STEP = 3
_LEAST_VARIANCE_SHARE = 0.01
"""Of the mean variance, added to each channel's, so that a channel that is rarely active is not blown up."""


class Projection(nn.Linear):
    """A linear layer on cells whose channels are first standardised, by running means over training.

    A few channels of a pretrained trunk are far larger than the rest, and would swamp a short schedule.
    The statistics are folded into the weights, which spares a pass over the cells.
    """

    batches: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__(in_channels, channels)
        self.register_buffer("batches", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(in_channels))
        self.register_buffer("variance", torch.ones(in_channels))

    def forward(self, cells: Tensor) -> Tensor:
        if self.training:
            sample = cells.detach()[:, ::_SAMPLED_STEP, ::_SAMPLED_STEP].flatten(0, 2).float()
            self.batches += 1
            self.mean.lerp_(sample.mean(0), 1 / self.batches)
            self.variance.lerp_((sample - self.mean).square().mean(0), 1 / self.batches)
        weight = self.weight * (self.variance + _LEAST_VARIANCE_SHARE * self.variance.mean() + 1e-4).rsqrt()
        return F.linear(cells, weight, self.bias - (weight * self.mean.clone()).sum(1))


class ProbeHead(nn.Module):
    """Sums a projection of each map on one grid, mixes in each cell's surroundings, and scores the cells.

    With no `channels` it is a linear classifier, the control that any other head has to beat.
    """

    def __init__(self, in_channels: Sequence[int], channels: int, classes: int) -> None:
        super().__init__()
        self.projections = nn.ModuleList(Projection(each, channels or classes) for each in in_channels)
        self.decoder = _Decoder(channels, classes) if channels else nn.Identity()
        if not channels:
            for weight in self.parameters():
                nn.init.zeros_(weight)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        """(N, C, h, w) scores, on the grid of the second coarsest map: stride 16 in a pyramid."""
        grid = maps[-2:][0].shape[-2:]
        projected = []
        for projection, features in zip(self.projections, maps, strict=True):
            if features.shape[-1] > grid[-1]:
                features = F.adaptive_avg_pool2d(features, (grid[0], grid[1]))
            features = _as_map(projection(_as_cells(features)))
            projected.append(
                features if features.shape[-2:] == grid else F.interpolate(features, grid, mode="bilinear")
            )
        return self.decoder(sum(projected[1:], projected[0]))


class _Decoder(nn.Module):
    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(channels)
        self.nearby = nn.Conv2d(channels, channels, _CONTEXT_KERNEL, padding="same", groups=channels)
        self.whole_image = nn.Linear(channels, channels)
        self.mix = nn.Sequential(nn.LayerNorm(channels), nn.GELU(), nn.Linear(channels, channels))
        self.scorer = Scorer(channels, classes)

    def forward(self, features: Tensor) -> Tensor:
        cells = F.gelu(self.norm(_as_cells(features)))
        context = _as_cells(self.nearby(_as_map(cells))) + self.whole_image(cells.mean((1, 2), keepdim=True))
        return self.scorer(_as_map(cells + self.mix(context)))


class PatchNetwork(nn.Module):
    """Says which classes are near each place of the trunk's last map. It shares no weight with the head."""

    def __init__(self, in_channels: int, channels: int, classes: int) -> None:
        super().__init__()
        self.projection = Projection(in_channels, channels)
        self.whole_image = nn.Linear(channels, channels)
        self.norm = nn.LayerNorm(channels)
        self.scorer = Scorer(channels, classes)

    def forward(self, features: Tensor, grid: tuple[int, int]) -> Tensor:
        """(N, C, *grid) logits."""
        cells = self.projection(_as_cells(F.adaptive_avg_pool2d(features, (grid[0], grid[1]))))
        return self.scorer(
            _as_map(F.gelu(self.norm(cells + self.whole_image(cells.mean((1, 2), keepdim=True)))))
        )


def _as_cells(features: Tensor) -> Tensor:
    return features.permute(0, 2, 3, 1)


def _as_map(cells: Tensor) -> Tensor:
    return cells.permute(0, 3, 1, 2)
