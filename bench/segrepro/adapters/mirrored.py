"""Light-DCNN and DeconvNet, which warp every image to one size."""

from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from segrepro.adapters.base import TorchAdapter, pixel_loss
from segrepro.adapters.support.parameters import checked
from segrepro.adapters.support.resize import warp
from segrepro.errors import InputError
from segrepro.networks.mirrored import FC_STRIDE, MirroredVGG
from segrepro.networks.vgg import FC6_KERNEL, STAGE_DEPTHS, load_imagenet
from segrepro.protocols import Batch, Prediction

InputSize = Annotated[int, Field(ge=32, le=4096)]

_CPU_SLICE_VALUES = 10_000_000
"""Of the first feature map. Larger tensors get fresh pages from the system each time, which is slow."""


class LightDCNN(TorchAdapter):
    """The paper's four ideas are `inherit`, no `fully_connected`, decoder `batch_norm` and `hierarchical`.

    `heads` counts the decoder's stages: 3 end at stride 4, and 5 at the input's own size.
    """

    @checked
    def __init__(
        self,
        classes: int,
        pretrained: bool,
        *,
        inherit: bool = True,
        fully_connected: bool = False,
        batch_norm: Literal["decoder", "both", "none"] = "decoder",
        hierarchical: bool = True,
        heads: Literal[3, 5] = 3,
        input_size: InputSize = 224,
        width: PositiveFloat = 1.0,
        frozen_stages: Annotated[int, Field(ge=0, le=len(STAGE_DEPTHS))] = 0,
        trunk_path: str = "",
    ) -> None:
        super().__init__()
        self.input_size = input_size
        self.network = MirroredVGG(
            classes,
            width=width,
            input_size=input_size,
            stages=heads,
            hierarchical=hierarchical,
            fully_connected=fully_connected,
            encoder_norm=batch_norm == "both",
            decoder_norm=batch_norm != "none",
        )
        if pretrained:
            load_imagenet(self.network.encoder, self.network.fully_connected, trunk_path)
        if inherit:
            self.network.inherit()
        self.network.encoder.freeze(frozen_stages)

    def trunks(self) -> list[nn.Module]:
        return [part for part in (self.network.encoder, self.network.fully_connected) if part is not None]

    def frozen_features(self, images: Tensor) -> list[Tensor]:
        return self.network.frozen_maps(self._input(images))

    def predict(self, images: Tensor, features: list[Tensor] | None = None) -> Prediction:
        # Every slice reads all the weights again, which is too dear with fully connected layers.
        whole = self.training or not images.is_cpu or torch.compiler.is_exporting()
        if features or whole or self.network.fully_connected is not None:
            return Prediction(self._scores(images, features))
        per_slice = max(1, _CPU_SLICE_VALUES // (self.network.encoder.channels[0] * self.input_size**2))
        slices = [self._scores(part) for part in images.split(per_slice)]
        return Prediction({head: torch.cat([scores[head] for scores in slices]) for head in slices[0]})

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        heads = self._scores(batch.images, batch.features)
        return {head: pixel_loss(scores, batch) for head, scores in heads.items()}

    def _input(self, images: Tensor) -> Tensor:
        return self.normalise(warp(images, (self.input_size, self.input_size)))

    def _scores(self, images: Tensor, features: list[Tensor] | None = None) -> dict[str, Tensor]:
        if self._learns_statistics_of_one_cell() and len(images) == 1:
            raise InputError(
                "Batch normalisation after fc6 cannot train on one image at a time. "
                "Use --set batch_size=2 or more."
            )
        return self.network(self._input(images), features)

    def _learns_statistics_of_one_cell(self) -> bool:
        return self.input_size <= FC_STRIDE * FC6_KERNEL and any(
            isinstance(layer, nn.BatchNorm2d) and layer.training
            for layer in self.network.fully_connected or ()
        )


class DeconvNet(LightDCNN):
    """The full mirror, with none of Light-DCNN's four ideas."""

    @checked
    def __init__(
        self,
        classes: int,
        pretrained: bool,
        *,
        input_size: int = 224,
        width: float = 1.0,
        trunk_path: str = "",
    ) -> None:
        super().__init__(
            classes,
            pretrained,
            inherit=False,
            fully_connected=True,
            batch_norm="both",
            hierarchical=False,
            heads=5,
            input_size=input_size,
            width=width,
            trunk_path=trunk_path,
        )
