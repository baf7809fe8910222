"""A light segmentation head for the maps of a frozen trunk."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from segrepro.networks.layers import Scorer


class ProbeHead(nn.Module):
    def __init__(self, in_channels: Sequence[int], channels: int, classes: int) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(each, channels) for each in in_channels)
        self.norm = nn.LayerNorm(channels)
        self.scorer = Scorer(channels, 4 * classes)

    def forward(self, maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        grid = maps[len(maps) // 2].shape[-2:]
        projected = (
            p(m.permute(0, 2, 3, 1)).permute(0, 3, 1, 2) for p, m in zip(self.projections, maps, strict=True)
        )
        cells = sum(F.interpolate(each, grid, mode="bilinear") for each in projected)
        cells = F.gelu(self.norm(cells.permute(0, 2, 3, 1))).permute(0, 3, 1, 2)
        return F.pixel_shuffle(self.scorer(cells), 2), cells
