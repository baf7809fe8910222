"""The holistic paper's feature network: any timm classifier without its top.

A trunk has five stages, and each halves the map. It returns the ends of the last three, at strides 8,
16 and 32. A dilated trunk stops halving at stride 8, and returns only the last.
"""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from segrepro.errors import InputError
from segrepro.networks import narrow_resnet, vgg
from segrepro.networks.grids import cell_count
from segrepro.networks.layers import Freezable
from segrepro.networks.pretrained import (
    TIMM_REFUSALS,
    check_timm_name,
    refuse_weights_for_narrow,
    timm_features,
    timm_outline,
)

STAGES = 5
NARROW_VGG_WIDTH = 0.125

_ANY_SIZE_OPTIONS = ({"dynamic_img_size": True}, {"strict_img_size": False})
"""How timm's vision transformers and its Swins are told to take images of any size."""
_WHOLE_CELLS_ONLY = ("hrnet", "dla", "tresnet")
"""Convolutional families that fail unless each side is a multiple of their stride."""

Step = tuple[nn.Module, bool]
"""One of a chain of layers, and whether the trunk returns its output."""


class Trunk(Freezable):
    name: str
    """With the tag of its weights."""
    channels: Sequence[int]
    statistics: tuple[Sequence[float], ...] = ()
    """The mean and standard deviation of its input. Empty: ImageNet's."""

    def __init__(self, *, dilated: bool) -> None:
        super().__init__()
        self.strides = (8,) if dilated else (8, 16, 32)
        self.frozen_stages = 0

    def first_stages(self, count: int) -> list[nn.Module]:
        raise NotImplementedError

    def steps(self) -> list[Step]:
        raise NotImplementedError

    def freeze(self, stages: int) -> None:
        """Fix the weights and statistics of the first stages, which then need no backward pass."""
        self.frozen_stages = stages
        self.freeze_layers(self.children() if stages == STAGES else self.first_stages(stages))

    def frozen_maps(self, images: Tensor) -> list[Tensor]:
        """The outputs that the frozen stages give, ending with the map that the other stages go on from."""
        if self.frozen_stages == STAGES:
            return self(images)
        frozen = self._frozen_steps()
        return _run([*frozen[:-1], (frozen[-1][0], True)], images) if frozen else []

    def finish(self, maps: list[Tensor]) -> list[Tensor]:
        """The trunk's outputs, given its `frozen_maps`."""
        if self.frozen_stages == STAGES:
            return maps
        frozen = self._frozen_steps()
        return [*(maps if frozen[-1][1] else maps[:-1]), *_run(self.steps()[len(frozen) :], maps[-1])]

    def _frozen_steps(self) -> list[Step]:
        return list(takewhile(lambda step: step[0] in self._frozen, self.steps())) if self._frozen else []


def _run(steps: Sequence[Step], features: Tensor) -> list[Tensor]:
    outputs = []
    for layer, is_output in steps:
        features = layer(features)
        if is_output:
            outputs.append(features)
    return outputs


def build_trunk(name: str, *, dilated: bool, pretrained: bool, path: str = "") -> Trunk:
    """`name` is `narrow-resnet`, `narrow-vgg` or a timm model's."""
    if name == "narrow-resnet":
        refuse_weights_for_narrow(path)
        stages = narrow_resnet.narrow_resnet_stages(dilated=dilated)
        return _StagedTrunk(name, stages, narrow_resnet.CHANNELS, dilated=dilated)
    # timm's VGG cannot be dilated, and drops the pixels of an odd side.
    if name in ("narrow-vgg", "vgg16", vgg.WEIGHTS):
        narrow = name == "narrow-vgg"
        body = vgg.VGG16(NARROW_VGG_WIDTH if narrow else 1, norm=narrow, last_dilation=2 if dilated else 1)
        if narrow:
            vgg.start_near_identity(body)
        if pretrained:
            vgg.load_imagenet(body, path=path)
        stages = list(body.stages)
        for stage in stages[:3] if dilated else stages:
            stage.add_module("pool", nn.MaxPool2d(2, ceil_mode=True))
        return _StagedTrunk(name if narrow else vgg.WEIGHTS, stages, body.channels, dilated=dilated)
    check_timm_name(name)
    return _TimmTrunk(name, dilated=dilated, pretrained=pretrained, path=path)


class _StagedTrunk(Trunk):
    def __init__(self, name: str, stages: list[nn.Module], channels: Sequence[int], *, dilated: bool) -> None:
        super().__init__(dilated=dilated)
        self.name = name
        self.stages = nn.ModuleList(stages)
        self.channels = channels[-len(self.strides) :]

    def first_stages(self, count: int) -> list[nn.Module]:
        return list(self.stages)[:count]

    def steps(self) -> list[Step]:
        return [(stage, index >= STAGES - len(self.strides)) for index, stage in enumerate(self.stages)]

    def forward(self, images: Tensor) -> list[Tensor]:
        return _run(self.steps(), images)


class _TimmTrunk(Trunk):
    """A model whose maps have other strides, such as a plain vision transformer, has them resampled."""

    def __init__(self, name: str, *, dilated: bool, pretrained: bool, path: str) -> None:
        super().__init__(dilated=dilated)
        ends = tuple(range(-len(self.strides), 0))
        try:
            outline = timm_outline(name)
            plain = len({each["reduction"] for each in outline.feature_info.info}) == 1
            fixed = outline.pretrained_cfg.get("fixed_input_size")
            options = next((each for each in _ANY_SIZE_OPTIONS if fixed and _accepts(name, each)), {})
            self._only_size = outline.pretrained_cfg["input_size"][1:] if fixed and not options else None
            # A plain transformer never halves its map, so it has no stride to turn into a dilation.
            dilation = {"output_stride": 8} if dilated and not plain else {}
            self.body = timm_features(
                name, pretrained=pretrained, path=path, out_indices=ends, **options, **dilation
            )
            if dilation and self.body.feature_info.reduction() != [8]:
                raise AssertionError("it ignores output_stride")
        except TIMM_REFUSALS as error:
            raise InputError(
                f'Trunk "{name}": timm gives no feature maps at stride '
                f'{", ".join(map(str, self.strides))} for it. Choose another, such as "resnet50".'
            ) from error
        config, maps = self.body.pretrained_cfg, self.body.feature_info
        self._channels_last = getattr(self.body, "output_fmt", "NCHW") == "NHWC"
        picky = fixed or self._channels_last or name.startswith(_WHOLE_CELLS_ONLY)
        self._resampled = picky or tuple(maps.reduction()) != self.strides
        self.name = ".".join(filter(None, (config["architecture"], config.get("tag"))))
        self.channels = maps.channels()
        self.statistics = config["mean"], config["std"]

    def first_stages(self, count: int) -> list[nn.Module]:
        # Stages count back from the last, because a stem of stride 4 is two stages with one end.
        ends = self.body.feature_info.info[::-1][STAGES - count :]
        if not (count and ends):
            return []
        # timm flattens `stages.1` to `stages_1` in some feature extractors, and wraps the model in others.
        end = ends[0]["module"].replace(".", "_") + "_"
        root = getattr(self.body, "model", self.body)
        modules = [(name.replace(".", "_") + "_", module) for name, module in root.named_modules()]
        named = [index for index, (name, _) in enumerate(modules) if end != "_" and name.startswith(end)]
        if not named:
            raise InputError(
                f'Trunk "{self.name}" is not a chain of stages. Set frozen_stages to 0 or {STAGES}.'
            )
        later = {module for _, module in modules[named[-1] + 1 :]}
        for embedding in root.parameters(recurse=False):  # a transformer's positions and class token
            embedding.requires_grad_(False)
        return [module for _, module in modules if later.isdisjoint(module.modules())]

    def steps(self) -> list[Step]:
        if self._resampled or not hasattr(self.body, "return_layers"):
            raise InputError(
                f'The features of "{self.name}" can be cached only when all of it is frozen. '
                f"Set frozen_stages={STAGES}, or cache_features=false."
            )
        return [(layer, name in self.body.return_layers) for name, layer in self.body.items()]

    def forward(self, images: Tensor) -> list[Tensor]:
        if not self._resampled:
            return self.body(images)
        # Padded to whole cells, the image is spanned exactly by the model's maps and by ours.
        size, coarsest, cell = images.shape[-2:], self.strides[-1], self.body.feature_info.reduction()[-1]
        height, width = (cell_count(side, coarsest) * coarsest for side in size)
        images = F.pad(images, (0, width - size[1], 0, height - size[0]))
        shown = self._only_size or [max(1, round(side / cell)) * cell for side in (height, width)]
        outputs = []
        for cells, stride in zip(
            self.body(F.interpolate(images, shown, mode="bilinear")), self.strides, strict=True
        ):
            cells = cells.permute(0, 3, 1, 2) if self._channels_last else cells
            cells = F.interpolate(cells, (height // stride, width // stride), mode="bilinear")
            outputs.append(cells[..., : cell_count(size[0], stride), : cell_count(size[1], stride)])
        return outputs


def _accepts(name: str, options: dict[str, Any]) -> bool:
    try:
        return bool(timm_outline(name, **options))
    except TypeError:
        return False
