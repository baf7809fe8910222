"""The baselines on VGG-16 with its fully connected layers: the FCNs, DilatedNet and DeepLab-LargeFOV."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from segrepro.adapters.base import IMAGENET_MEAN, IMAGENET_STD, TorchAdapter, pixel_loss
from segrepro.adapters.support.parameters import checked
from segrepro.networks import dilated, fcn
from segrepro.networks.vgg import (
    FC6_KERNEL,
    FC_CHANNELS,
    VGG16,
    FullyConnected,
    load_imagenet,
    start_near_identity,
)
from segrepro.protocols import DEPTH_RANGE_MM, Batch, Prediction

Dropout = Annotated[float, Field(ge=0, lt=1)]
Kernel = Literal[1, 3, 5, 7]

_MEAN_LOG_DEPTH = 7.844
"""Of NYUDv2, in millimetres. The released FCN subtracts it."""


class _OneHead(TorchAdapter):
    def losses(self, batch: Batch) -> dict[str, Tensor]:
        return {"pixel": pixel_loss(self.scores(batch.images), batch)}

    def predict(self, images: Tensor) -> Prediction:
        return Prediction({"main": self.scores(images)})

    def scores(self, images: Tensor) -> Tensor:
        raise NotImplementedError


class _OnVGG(_OneHead):
    network: fcn.FCN | dilated.DilatedNet

    def trunks(self) -> list[nn.Module]:
        return [self.network.trunk, self.network.fully_connected]

    def scores(self, images: Tensor) -> Tensor:
        return self.network(self.normalise(images))


class FCN(_OnVGG):
    @checked
    def __init__(
        self,
        classes: int,
        pretrained: bool,
        *,
        stride: Literal[8, 16, 32] = 8,
        depth_channel: bool = False,
        pad_input: bool = True,
        trunk_path: str = "",
        width: PositiveFloat = 1.0,
        fc_channels: PositiveInt = FC_CHANNELS,
        fc_kernel: Kernel = FC6_KERNEL,
        dropout: Dropout = 0.5,
    ) -> None:
        super().__init__(*(_rgbd_statistics() if depth_channel else ()))
        trunk = VGG16(width, norm=width != 1, in_channels=4 if depth_channel else 3)
        top = _top(
            trunk,
            pretrained,
            trunk_path,
            fc_channels,
            kernel=fc_kernel,
            padded=not pad_input,
            dropout=dropout,
        )
        self.network = fcn.FCN(trunk, top, classes, stride)


class Dilated(_OnVGG):
    """DilatedNet, or with `large_fov` DeepLab's pooling."""

    @checked
    def __init__(
        self,
        classes: int,
        pretrained: bool,
        *,
        large_fov: bool = False,
        trunk_path: str = "",
        width: PositiveFloat = 1.0,
        fc_channels: PositiveInt = FC_CHANNELS,
        fc_kernel: Kernel = FC6_KERNEL,
        fc_dilation: PositiveInt = 4,
        dropout: Dropout = 0.5,
    ) -> None:
        super().__init__()
        trunk = VGG16(width, norm=width != 1, last_dilation=2)
        top = _top(
            trunk,
            pretrained,
            trunk_path,
            fc_channels,
            kernel=fc_kernel,
            dilation=fc_dilation,
            dropout=dropout,
        )
        self.network = (dilated.LargeFOV if large_fov else dilated.DilatedNet)(trunk, top, classes)


class Fusion(_OneHead):
    """The mean of two networks' scores. One reads the RGB channels and the other the HHA channels."""

    def __init__(self, classes: int, pretrained: bool, *, rgb: Any, hha: Any) -> None:
        super().__init__()
        self.rgb, self.hha = rgb, hha

    def trunks(self) -> list[nn.Module]:
        return [*self.rgb.trunks(), *self.hha.trunks()]

    def scores(self, images: Tensor) -> Tensor:
        rgb, hha = (
            next(iter(part.predict(channels).scores.values()))
            for part, channels in zip((self.rgb, self.hha), images.split(3, 1), strict=True)
        )
        if hha.shape != rgb.shape:
            hha = F.interpolate(hha, rgb.shape[-2:], mode="bilinear")
        return (rgb + hha) / 2


def _top(trunk: VGG16, pretrained: bool, path: str, channels: int, **options: Any) -> FullyConnected:
    """fc6 and fc7 for `trunk`, with the starting weights of both in place."""
    top = FullyConnected(trunk.channels[-1], channels, norm=trunk.width != 1, **options)
    if trunk.width != 1:
        start_near_identity(trunk, top)
    if pretrained:
        load_imagenet(trunk, top, path)
    return top


def _rgbd_statistics() -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and deviation that turn the fourth channel's 0..255 back into centred log depth."""
    nearest, farthest = map(math.log, DEPTH_RANGE_MM)
    span = farthest - nearest
    return (*IMAGENET_MEAN, (_MEAN_LOG_DEPTH - nearest) / span), (*IMAGENET_STD, 1 / span)
