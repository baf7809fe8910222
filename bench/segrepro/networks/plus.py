"""FCN+ and DilatedNet+ (Hu et al., Appendix A): a non-linear pixel classifier on each map of a trunk."""

from torch import Tensor, nn

from segrepro.networks.grids import fuse, pad_small, span_image
from segrepro.networks.layers import Convolution, Scorer
from segrepro.networks.trunks import Trunk


class Classifier(nn.Sequential):
    """The non-linear pixel classifier. The patch network has the same three layers.

    `norm` adds batch normalisation, without which AdamW's first steps switch off most units for good.
    With no hidden `channels`, it is FCN's linear classifier.
    """

    def __init__(self, in_channels: int, channels: int, classes: int, *, norm: bool) -> None:
        super().__init__()
        if channels:
            self.append(Convolution(in_channels, channels, 3, padding=2, dilation=2))
            self.extend([*([nn.BatchNorm2d(channels)] if norm else []), nn.ReLU(inplace=True)])
        self.append(Scorer(channels or in_channels, classes))


class PlusNetwork(nn.Module):
    """DilatedNet+ on a dilated trunk, and FCN+ on any other."""

    def __init__(self, trunk: Trunk, classes: int, head_channels: int, *, head_norm: bool) -> None:
        super().__init__()
        self.trunk = trunk
        self.heads = nn.ModuleList(
            Classifier(inputs, head_channels, classes, norm=head_norm) for inputs in trunk.channels
        )

    def frozen_maps(self, images: Tensor) -> list[Tensor]:
        return self.trunk.frozen_maps(pad_small(images))

    def forward(self, images: Tensor, frozen: list[Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """The scores at stride 8, and the trunk's last map. `frozen` are the images' `frozen_maps`."""
        maps = self.trunk.finish(frozen) if frozen else self.trunk(pad_small(images))
        scores = fuse([head(features) for head, features in zip(self.heads, maps, strict=True)])
        return span_image(scores, images.shape[-2:], self.trunk.strides[0]), maps[-1]
