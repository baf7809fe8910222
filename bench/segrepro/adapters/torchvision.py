"""torchvision's DeepLabV3, FCN and LR-ASPP."""

from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveInt
from torch import Tensor, nn
from torchvision import models
from torchvision.models.segmentation import LRASPP, deeplabv3, fcn
from torchvision.transforms.functional import resize

from segrepro.adapters.support.parameters import checked
from segrepro.adapters.support.weights import load_trunk, read_tensors
from segrepro.adapters.support.wrapped import Wrapped
from segrepro.catalog.libraries import first_line
from segrepro.errors import InputError
from segrepro.networks.pretrained import weights_file
from segrepro.networks.trunks import Trunk, build_trunk

_TIMM_WEIGHTS = {"resnet50": "resnet50.a1_in1k", "resnet101": "resnet101.a1_in1k"}
"""timm names a ResNet's layers as torchvision does."""


class Torchvision(Wrapped):
    """torchvision's own model where it has one on `trunk`, and otherwise its head on any timm trunk.

    aux: build the auxiliary head, which trains only under a recipe's `aux_weight`.
    shorter_side: scale images to this before predicting. torchvision's published weights use 520.
    """

    upsamples_to_input = True
    network: Any

    @checked
    def __init__(
        self,
        classes: int,
        pretrained: bool,
        *,
        architecture: Literal["deeplabv3", "fcn", "lraspp"] = "deeplabv3",
        trunk: str = "resnet50",
        trunk_path: str = "",
        aux: bool = False,
        shorter_side: PositiveInt | None = None,
    ) -> None:
        name = f"{architecture}_{trunk}"
        is_own = name in models.list_models(models.segmentation)
        if aux and (architecture == "lraspp" or not is_own):
            raise InputError(f"torchvision has no {name} with an auxiliary head. Set aux to false.")
        if is_own:
            network = models.get_model(name, weights_backbone=None, num_classes=classes, aux_loss=aux)
            super().__init__(network, classes)
            if pretrained:
                load_trunk(network.backbone, _imagenet(trunk, trunk_path), trunk_path or trunk)
            if aux:
                network.aux_classifier.requires_grad_(False)
            self.settings = {"trunk": _TIMM_WEIGHTS.get(trunk, trunk)}
        else:
            body = build_trunk(
                trunk, dilated=architecture != "lraspp", pretrained=pretrained, path=trunk_path
            )
            statistics: dict[str, Any] = dict(zip(("mean", "std"), body.statistics, strict=False))
            super().__init__(_with_head(architecture, body, classes), classes, **statistics)
            self.settings = {"trunk": body.name}
        self.shorter_side = shorter_side

    def trunks(self) -> list[nn.Module]:
        return [self.network.backbone]

    def resized(self, images: Tensor) -> Tensor:
        if self.training or not self.shorter_side:
            return images
        return resize(images, [self.shorter_side])

    def logits(self, pixels: Tensor) -> Tensor:
        features = self.network.backbone(pixels)
        return self.network.classifier(features if isinstance(self.network, LRASPP) else features["out"])

    def heads(self, pixels: Tensor) -> list[Tensor]:
        features = self.network.backbone(pixels)
        return [self.network.classifier(features["out"]), self.network.aux_classifier(features["aux"])]

    def train_aux_heads(self, weight: float) -> None:
        if getattr(self.network, "aux_classifier", None) is None:
            raise InputError("aux_weight needs the auxiliary head. Add --set aux=true, or leave it out.")
        self.network.aux_classifier.requires_grad_(True)
        super().train_aux_heads(weight)


class _Backbone(nn.Module):
    """A trunk's features, under the names that torchvision's heads look for."""

    def __init__(self, trunk: Trunk) -> None:
        super().__init__()
        self.trunk = trunk

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        features = self.trunk(pixels)
        return {"low": features[0], "high": features[-1], "out": features[-1]}


def _with_head(architecture: str, trunk: Trunk, classes: int) -> nn.Module:
    low, high = trunk.channels[0], trunk.channels[-1]
    if architecture == "lraspp":
        return LRASPP(_Backbone(trunk), low, high, classes)
    if architecture == "fcn":
        return fcn.FCN(_Backbone(trunk), fcn.FCNHead(high, classes))
    return deeplabv3.DeepLabV3(_Backbone(trunk), deeplabv3.DeepLabHead(high, classes))


def _imagenet(trunk: str, path: str) -> dict[str, Tensor]:
    if path or trunk in _TIMM_WEIGHTS:
        tensors = read_tensors(Path(path) if path else weights_file(_TIMM_WEIGHTS[trunk]))
    else:
        weights = models.get_model_weights(trunk)["IMAGENET1K_V1"]
        try:
            tensors = weights.get_state_dict(check_hash=True, weights_only=True)
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"Cannot download the ImageNet weights of {trunk} ({first_line(error)}). "
                f"Fetch {weights.url} on another machine and pass it with --set trunk_path=FILE."
            ) from error
    return {name.removeprefix("features."): tensor for name, tensor in tensors.items()}
