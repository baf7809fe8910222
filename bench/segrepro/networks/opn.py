"""The object proposal network (Wang et al., 2.1): VGG-16's convolutions under a library's RPN."""

from importlib.util import find_spec
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torchvision.models.detection.rpn import RPNHead

from segrepro.errors import InputError
from segrepro.networks.rpn import ASPECT_RATIOS, RpnSettings
from segrepro.networks.vgg import VGG16, halve

Backend = Literal["auto", "detectron2", "torchvision"]


class ObjectProposalNetwork(nn.Module):
    """Takes normalised images. Boxes are x0, y0, x1, y1 in their pixels."""

    def __init__(self, trunk: VGG16, settings: RpnSettings, backend: Backend) -> None:
        super().__init__()
        if backend == "auto":
            backend = "detectron2" if find_spec("detectron2") else "torchvision"
        self.backend = backend
        self.trunk = trunk
        self.head = RPNHead(trunk.channels[-1], len(settings.anchor_sizes) * len(ASPECT_RATIOS))
        # The back end borrows the head and owns no weights, so one weights file serves both.
        self.rpn = _backend_class(backend)(self.head.forward, settings)

    @torch.no_grad()
    def propose(self, images: Tensor, frozen: list[Tensor] | None = None) -> list[Tensor]:
        features = self._features(images, frozen)
        with _float32(features):
            return self.rpn.propose(features, tuple(images.shape[-2:]))

    def losses(
        self, images: Tensor, boxes: list[Tensor], frozen: list[Tensor] | None = None
    ) -> dict[str, Tensor]:
        features = self._features(images, frozen)
        with _float32(features):
            return self.rpn.losses(features, tuple(images.shape[-2:]), boxes)

    def frozen_maps(self, images: Tensor) -> list[Tensor]:
        count = self.trunk.frozen_stages
        return [self._stages(images, range(count))] if count else []

    def _features(self, images: Tensor, frozen: list[Tensor] | None) -> Tensor:
        start, first = (frozen[0], self.trunk.frozen_stages) if frozen else (images, 0)
        return self._stages(start, range(first, len(self.trunk.stages))).float()

    def _stages(self, features: Tensor, indices: range) -> Tensor:
        for index in indices:
            features = self.trunk.stages[index](halve(features) if index else features)
        return features


def _float32(features: Tensor) -> torch.autocast:
    """Run the RPN's head in float32: in bfloat16, most of the best proposals would tie."""
    return torch.autocast(features.device.type, enabled=False)


def _backend_class(backend: str) -> Any:
    if backend == "torchvision":
        from segrepro.networks.rpn_torchvision import TorchvisionRpn

        return TorchvisionRpn
    try:
        from segrepro.networks.rpn_detectron2 import Detectron2Rpn
    except ImportError as error:
        raise InputError(
            f"The OPN cannot import Detectron2 ({error}). Build the environment in environment.yml, "
            "or use --set backend=torchvision, which gives the same results."
        ) from error
    return Detectron2Rpn
