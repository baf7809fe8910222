"""Any timm model as a frozen feature extractor, for inputs of one size."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from segrepro.errors import InputError
from segrepro.networks.layers import Freezable
from segrepro.networks.pretrained import TIMM_REFUSALS, check_timm_name, timm_features, timm_outline
from segrepro.networks.trunks import build_trunk

_PYRAMID_MAPS = 3


class FrozenBackbone(Freezable):
    """Gives (N, channels, h, w) maps, finest first, each normalised across its channels.

    `size` is rounded to whole cells of the coarsest map. `layers` are indices into the model's blocks or
    stages. By default they are a pyramid's last three stages, or two late blocks of a plain transformer.
    """

    statistics: tuple[Sequence[float], ...] = ()
    """The mean and standard deviation of its input. Empty: ImageNet's."""

    def __init__(
        self, name: str, size: tuple[int, int], layers: Sequence[int], *, pretrained: bool, path: str = ""
    ) -> None:
        super().__init__()
        self._blocks: list[int] | None = None
        if name.startswith("narrow-"):
            self.body: Any = build_trunk(name, dilated=False, pretrained=pretrained, path=path)
            self.name, self.input_shape, self.channels = name, size, list(self.body.channels)
        else:
            self._build_from_timm(name, size, layers, pretrained, path)
        self.freeze_layers([self.body])

    def _build_from_timm(
        self, name: str, size: tuple[int, int], layers: Sequence[int], pretrained: bool, path: str
    ) -> None:
        check_timm_name(name)
        try:
            outline = timm_outline(name)
            strides = [each["reduction"] for each in outline.feature_info.info]
            if any(not -len(strides) <= layer < len(strides) for layer in layers):
                raise InputError(f'layers: "{name}" has layers 0 to {len(strides) - 1}, not {list(layers)}.')
            plain = len(set(strides)) == 1 and hasattr(outline, "model")
            usual = (len(strides) * 3 // 4 - 1, -1) if plain else range(len(strides))[-_PYRAMID_MAPS:]
            indices = sorted({layer % len(strides) for layer in layers or usual})
            height, width = (max(1, round(side / strides[-1])) * strides[-1] for side in size)
            options: dict[str, Any] = {"out_indices": indices}
            if plain:  # timm's feature extractor would drop the final normalisation
                options = {"features_only": False, "num_classes": 0}
            if outline.pretrained_cfg.get("fixed_input_size"):
                options["img_size"] = height, width
            self.body = timm_features(name, pretrained=pretrained, path=path, **options)
        except TIMM_REFUSALS as error:
            raise InputError(
                f'Trunk "{name}": timm gives no feature maps for it at {size[0]}×{size[1]} ({error}). '
                "Choose another trunk, or the input_size that it was trained at."
            ) from error
        config = self.body.pretrained_cfg
        self.name = ".".join(filter(None, (config["architecture"], config.get("tag"))))
        self.statistics = config["mean"], config["std"]
        self.input_shape = height, width
        self.channels = [outline.feature_info.info[index]["num_chs"] for index in indices]
        self._blocks = indices if plain else None

    def forward(self, images: Tensor) -> list[Tensor]:
        if self._blocks:
            return self.body.forward_intermediates(
                images, indices=self._blocks, norm=True, stop_early=True, intermediates_only=True
            )
        cells = self.body(images)
        if getattr(self.body, "output_fmt", "NCHW") == "NCHW":
            cells = [each.permute(0, 2, 3, 1) for each in cells]
        return [F.layer_norm(each, each.shape[-1:]).permute(0, 3, 1, 2) for each in cells]
