"""A light head on a frozen trunk, with or without the holistic filter."""

from typing import Annotated

from pydantic import Field, PositiveInt
from torch import Tensor, nn

from segrepro.adapters.base import TorchAdapter, pixel_loss
from segrepro.adapters.support.parameters import checked
from segrepro.adapters.support.resize import warp
from segrepro.networks.backbone import FrozenBackbone
from segrepro.networks.probe import ProbeHead
from segrepro.protocols import Batch, Prediction

Side = Annotated[int, Field(ge=32, le=4096)]


class Probe(TorchAdapter):
    """Every image is warped to `input_size`, a side or a [height, width], rounded to suit the trunk."""

    @checked
    def __init__(
        self,
        classes: int,
        pretrained: bool,
        *,
        trunk: str = "vit_small_patch14_dinov2.lvd142m",
        trunk_path: str = "",
        input_size: Side | tuple[Side, Side] = 336,
        layers: tuple[int, ...] = (),
        head_channels: PositiveInt = 128,
    ) -> None:
        size = (input_size, input_size) if isinstance(input_size, int) else input_size
        backbone = FrozenBackbone(trunk, size, layers, pretrained=pretrained, path=trunk_path)
        super().__init__(*backbone.statistics)
        self.trunk = backbone
        self.head = ProbeHead(backbone.channels, head_channels, classes)
        self.input_shape = backbone.input_shape
        self.settings = {"trunk": backbone.name, "input_size": "{}×{}".format(*self.input_shape)}

    def trunks(self) -> list[nn.Module]:
        return [self.trunk]

    def frozen_features(self, images: Tensor) -> list[Tensor]:
        return self.trunk(self.normalise(warp(images, self.input_shape)))

    def predict(self, images: Tensor, features: list[Tensor] | None = None) -> Prediction:
        return Prediction({"main": self.head(features or self.frozen_features(images))[0]})

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        return {"pixel": pixel_loss(self.predict(batch.images, batch.features).scores["main"], batch)}
