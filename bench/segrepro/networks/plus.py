"""FCN+ and DilatedNet+ (Hu et al., Appendix A): a non-linear pixel classifier on each map of a trunk."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from segrepro.networks.grids import fuse, pad_small, span_image
from segrepro.networks.layers import Scorer
from segrepro.networks.trunks import Trunk


class Classifier(nn.Sequential):
    """The non-linear pixel classifier. The patch network has the same three layers.

    `norm` adds batch normalisation, without which AdamW's first steps switch off most units for good.
    With no hidden `channels`, it is FCN's linear classifier.
    """

    def __init__(self, in_channels: int, channels: int, classes: int, *, norm: bool) -> None:
        super().__init__()
        if channels:
            self.append(nn.Conv2d(in_channels, channels, 3, padding=2, dilation=2))
            self.extend([*([nn.BatchNorm2d(channels)] if norm else []), nn.ReLU(inplace=True)])
        self.append(Scorer(channels or in_channels, classes))


class RandomProjection(nn.Module):
    """Shrinks a map's channels by fixed sums with random signs, and standardises each cell.

    The signs follow from the shape alone, so runs of every seed can share one cache of the result.
    """

    signs: Tensor

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        bits = torch.randint(2, (channels, in_channels), generator=generator, device="cpu")
        self.register_buffer("signs", (2.0 * bits - 1).to(torch.get_default_device()))

    def forward(self, features: Tensor) -> Tensor:
        cells = F.linear(features.permute(0, 2, 3, 1), self.signs)
        return F.layer_norm(cells, cells.shape[-1:]).permute(0, 3, 1, 2)


class PlusNetwork(nn.Module):
    """DilatedNet+ on a dilated trunk, and FCN+ on any other.

    `projection` gives the channels to which a wholly frozen trunk's maps are shrunk, one count for each.
    """

    def __init__(
        self,
        trunk: Trunk,
        classes: int,
        head_channels: int,
        *,
        head_norm: bool,
        projection: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.trunk = trunk
        self.channels = list(projection or trunk.channels)
        self.projections = nn.ModuleList(map(RandomProjection, trunk.channels, projection))
        self.heads = nn.ModuleList(
            Classifier(inputs, head_channels, classes, norm=head_norm) for inputs in self.channels
        )

    def frozen_maps(self, images: Tensor) -> list[Tensor]:
        return self._projected(self.trunk.frozen_maps(pad_small(images)))

    def forward(self, images: Tensor, frozen: list[Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """The scores at stride 8, and the trunk's last map. `frozen` are the images' `frozen_maps`."""
        maps = self.trunk.finish(frozen) if frozen else self._projected(self.trunk(pad_small(images)))
        scores = fuse([head(features) for head, features in zip(self.heads, maps, strict=True)])
        return span_image(scores, images.shape[-2:], self.trunk.strides[0]), maps[-1]

    def _projected(self, maps: list[Tensor]) -> list[Tensor]:
        if not self.projections:
            return maps
        return [project(features) for project, features in zip(self.projections, maps, strict=True)]
