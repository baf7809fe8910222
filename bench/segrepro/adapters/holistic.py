"""The holistic paper's four models: FCN+ and DilatedNet+, each with and without holistic filtering."""

import math
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from segrepro.adapters.base import TorchAdapter, pixel_loss
from segrepro.adapters.support.parameters import checked
from segrepro.adapters.support.resize import warp, warp_labels
from segrepro.errors import InputError
from segrepro.networks.grids import cell_count, zoomed
from segrepro.networks.holistic import (
    certain_logits,
    classes_in_cells,
    holistic_filter,
    patch_loss,
    patch_targets,
)
from segrepro.networks.plus import Classifier, PlusNetwork
from segrepro.networks.trunks import STAGES, build_trunk
from segrepro.protocols import Batch, Prediction

MOST_ZOOM = 4

Projection = tuple[()] | tuple[PositiveInt, PositiveInt, PositiveInt]
"""The channels kept of the maps at strides 8, 16 and 32. A dilated trunk's one map takes the last."""


class Plus(TorchAdapter):
    """FCN+, or with `dilated` DilatedNet+."""

    @checked
    def __init__(
        self,
        classes: int,
        pretrained: bool,
        *,
        dilated: bool = False,
        trunk: str = "resnet152",
        trunk_path: str = "",
        head_channels: NonNegativeInt = 512,
        head_norm: bool = False,
        frozen_stages: Annotated[int, Field(ge=0, le=STAGES)] = 0,
        zoom: Annotated[float, Field(gt=0, le=MOST_ZOOM)] = 1.0,
        projection: Projection = (),
    ) -> None:
        if projection and frozen_stages != STAGES:
            raise InputError(f"projection needs a wholly frozen trunk. Set frozen_stages={STAGES}.")
        features = build_trunk(trunk, dilated=dilated, pretrained=pretrained, path=trunk_path)
        features.freeze(frozen_stages)
        super().__init__(*features.statistics)
        self.network = PlusNetwork(
            features,
            classes,
            head_channels,
            head_norm=head_norm,
            projection=projection[-len(features.channels) :],
        )
        self.zoom = zoom
        self.settings = {"trunk": features.name}

    def trunks(self) -> list[nn.Module]:
        return [self.network.trunk]

    def frozen_features(self, images: Tensor) -> list[Tensor]:
        return self.network.frozen_maps(self._input(images))

    def predict(self, images: Tensor, features: list[Tensor] | None = None) -> Prediction:
        scores, _ = self._run(images, features)
        return Prediction({"main": scores})

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        scores, _ = self._run(batch.images, batch.features)
        return {"pixel": pixel_loss(scores, batch)}

    def _run(self, images: Tensor, features: list[Tensor] | None) -> tuple[Tensor, Tensor]:
        if features:  # The network then looks only at the size of its input.
            return self.network(images[..., :1, :1].expand(-1, -1, *self._zoomed_size(images)), features)
        return self.network(self._input(images))

    def _input(self, images: Tensor) -> Tensor:
        return self.normalise(images if self.zoom == 1 else warp(images, self._zoomed_size(images)))

    def _zoomed_size(self, images: Tensor) -> tuple[int, int]:
        height, width = (zoomed(side, self.zoom) for side in images.shape[-2:])
        return height, width


class Holistic(Plus):
    """The same network, filtered by a patch network's image labels, or with `oracle` by the true ones."""

    @checked
    def __init__(
        self,
        classes: int,
        pretrained: bool,
        *,
        dilated: bool = False,
        trunk: str = "resnet152",
        trunk_path: str = "",
        head_channels: int = 512,
        head_norm: bool = False,
        frozen_stages: int = 0,
        zoom: float = 1.0,
        projection: Projection = (),
        patch_size: PositiveInt = 224,
        patch_weight: NonNegativeFloat | Literal["balanced"] = "balanced",
        filter_after_upsampling: bool = False,
        oracle: bool = False,
    ) -> None:
        super().__init__(
            classes,
            pretrained,
            dilated=dilated,
            trunk=trunk,
            trunk_path=trunk_path,
            head_channels=head_channels,
            head_norm=head_norm,
            frozen_stages=frozen_stages,
            zoom=zoom,
            projection=projection,
        )
        self.classes = classes
        self.patch_size = patch_size
        self.patch_stride = self.network.trunk.strides[-1]
        # The pixel loss starts at ln C and the patch loss at ln 2, so log2 C makes them equal.
        self.patch_weight = math.log2(classes) if patch_weight == "balanced" else patch_weight
        self.filter_after_upsampling = filter_after_upsampling
        self.oracle = oracle
        if not oracle:
            # Built last, so that under one seed the other weights equal the baseline's.
            self.patch_network = Classifier(self.network.channels[-1], head_channels, classes, norm=head_norm)

    def predict(self, images: Tensor, features: list[Tensor] | None = None) -> Prediction:
        if self.oracle:
            raise InputError(
                "This model was built with oracle = true, so it needs each image's true classes. "
                "Evaluate it on labelled images with --set oracle=true."
            )
        scores, _, label_logits = self._both_branches(images, features)
        return Prediction({"main": scores}, label_logits)

    def predict_knowing(
        self, images: Tensor, present: Tensor, features: list[Tensor] | None = None
    ) -> Prediction:
        scores, _ = self._run(images, features)
        return Prediction({"main": self._filtered(scores, certain_logits(present), images)})

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        if self.oracle:
            present = classes_in_cells(batch.labels, self.classes, batch.labels.shape[1:])[:, 0, 0]
            prediction = self.predict_knowing(batch.images, present, batch.features)
            return {"pixel": pixel_loss(prediction.scores["main"], batch)}
        scores, patches, _ = self._both_branches(batch.images, batch.features)
        labels = warp_labels(batch.labels, self._zoomed_size(batch.labels))
        targets = patch_targets(labels, self.classes, self.patch_stride, self.patch_size)
        # Some trunks round their sizes down, and so have no cell for the last few pixels.
        targets = targets[..., : patches.shape[-2], : patches.shape[-1]]
        return {"pixel": pixel_loss(scores, batch), "patch": self.patch_weight * patch_loss(patches, targets)}

    def _both_branches(self, images: Tensor, features: list[Tensor] | None) -> tuple[Tensor, Tensor, Tensor]:
        """The filtered scores, the classification map and the label logits."""
        scores, last_map = self._run(images, features)
        height, width = (cell_count(side, self.patch_stride) for side in self._zoomed_size(images))
        patches = self.patch_network(last_map)[..., :height, :width]
        label_logits = patches.amax((2, 3))
        return self._filtered(scores, label_logits, images), patches, label_logits

    def _filtered(self, scores: Tensor, label_logits: Tensor, images: Tensor) -> Tensor:
        if self.filter_after_upsampling:
            scores = F.interpolate(scores, images.shape[-2:], mode="bilinear")
        return holistic_filter(scores, label_logits)
