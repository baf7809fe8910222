"""The holistic paper's feature network: any convolutional classifier without its top.

A trunk has five stages, and each halves the map. It returns the ends of the last three, at strides 8,
16 and 32. A dilated trunk stops halving at stride 8, and returns only the last.
"""

from collections.abc import Sequence
from typing import Self

from torch import Tensor, nn

from segrepro.errors import InputError
from segrepro.networks import narrow_resnet, vgg
from segrepro.networks.layers import steer_convolutions
from segrepro.networks.pretrained import check_timm_name, refuse_weights_for_narrow, timm_features

STAGES = 5
NARROW_VGG_WIDTH = 0.125


class Trunk(nn.Module):
    name: str
    """With the tag of its weights."""
    channels: Sequence[int]
    statistics: tuple[Sequence[float], ...] = ()
    """The mean and standard deviation of its input. Empty: ImageNet's."""

    def __init__(self, *, dilated: bool) -> None:
        super().__init__()
        self.strides = (8,) if dilated else (8, 16, 32)
        self._frozen: list[nn.Module] = []

    def first_stages(self, count: int) -> list[nn.Module]:
        raise NotImplementedError

    def freeze(self, stages: int) -> None:
        """Fix the weights and statistics of the first stages, which then need no backward pass."""
        self._frozen = self.first_stages(stages)
        for module in self._frozen:
            module.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self._frozen:
            module.eval()
        return self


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

    def forward(self, features: Tensor) -> list[Tensor]:
        ends = []
        for index, stage in enumerate(self.stages):
            features = stage(features)
            if index >= STAGES - len(self.strides):
                ends.append(features)
        return ends


class _TimmTrunk(Trunk):
    def __init__(self, name: str, *, dilated: bool, pretrained: bool, path: str) -> None:
        super().__init__(dilated=dilated)
        unsuitable = InputError(
            f'Trunk "{name}": timm gives no convolutional feature maps at stride '
            f'{", ".join(map(str, self.strides))} for it. Choose another, such as "resnet50".'
        )
        options = {"output_stride": 8} if dilated else {}
        ends = tuple(range(-len(self.strides), 0))
        try:
            self.body = timm_features(name, pretrained=pretrained, path=path, out_indices=ends, **options)
        except (AssertionError, TypeError, RuntimeError, KeyError, AttributeError) as error:
            raise unsuitable from error
        config, maps = self.body.pretrained_cfg, self.body.feature_info
        channels_last = getattr(self.body, "output_fmt", "NCHW") != "NCHW"
        if tuple(maps.reduction()) != self.strides or config.get("fixed_input_size") or channels_last:
            raise unsuitable
        self.name = ".".join(filter(None, (config["architecture"], config.get("tag"))))
        self.channels = maps.channels()
        steer_convolutions(self.body)
        self.statistics = config["mean"], config["std"]

    def first_stages(self, count: int) -> list[nn.Module]:
        # Stages count back from the last, because a stem of stride 4 is two stages with one end.
        ends = self.body.feature_info.info[::-1][STAGES - count :]
        if not ends:
            return []
        # timm flattens `stages.1` to `stages_1` in some feature extractors.
        end = ends[0]["module"].replace(".", "_") + "_"
        modules = [(name.replace(".", "_") + "_", module) for name, module in self.body.named_modules()]
        last = max(index for index, (name, _) in enumerate(modules) if name.startswith(end))
        later = {module for _, module in modules[last + 1 :]}
        return [module for _, module in modules if later.isdisjoint(module.modules())]

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.body(images)
