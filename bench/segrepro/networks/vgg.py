"""VGG-16 (Simonyan and Zisserman) in parts, for the networks that are built on it."""

from collections.abc import Iterator
from typing import Final

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from segrepro.networks.layers import Freezable
from segrepro.networks.pretrained import read_weights, refuse_weights_for_narrow, unfit, weights_file

WEIGHTS = "vgg16.tv_in1k"
STAGE_CHANNELS = (64, 128, 256, 512, 512)
STAGE_DEPTHS = (2, 2, 3, 3, 3)
FC_CHANNELS = 4096
FC6_KERNEL: Final = 7

_CONVOLUTION_INDICES = (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28)
_TORCHVISION_NAMES = {"pre_logits.fc1": "classifier.0", "pre_logits.fc2": "classifier.3"}


def narrowed(channels: int, width: float) -> int:
    return max(1, round(channels * width))


def halve(features: Tensor) -> Tensor:
    """VGG's pooling. It rounds up, as Caffe does, so no pixel is dropped."""
    return F.max_pool2d(features, 2, ceil_mode=True)


class VGG16(Freezable):
    """conv1_1 to conv5_3, as five `stages` with no pooling: the caller pools between them.

    `width` scales every layer's channels; any width but 1 trains from scratch. `norm` puts batch
    normalisation after each convolution. `last_dilation` is conv5's.
    """

    def __init__(
        self, width: float = 1.0, *, norm: bool = False, in_channels: int = 3, last_dilation: int = 1
    ) -> None:
        super().__init__()
        self.width = width
        self.frozen_stages = 0
        self.channels = tuple(narrowed(channels, width) for channels in STAGE_CHANNELS)
        self.stages = nn.ModuleList()
        for channels, depth, dilation in zip(
            self.channels, STAGE_DEPTHS, (1, 1, 1, 1, last_dilation), strict=True
        ):
            stage = nn.Sequential()
            for _ in range(depth):
                stage.extend(_layer(in_channels, channels, 3, norm=norm, dilation=dilation))
                in_channels = channels
            self.stages.append(stage)

    def freeze(self, stages: int) -> None:
        self.frozen_stages = stages
        self.freeze_layers(self.stages[:stages])

    def convolutions(self) -> list[nn.Conv2d]:
        return list(_convolutions(self))


class FullyConnected(nn.Sequential):
    """fc6 and fc7 as convolutions. Unless `padded` is false, they keep the size of the map."""

    def __init__(
        self,
        in_channels: int,
        channels: int = FC_CHANNELS,
        *,
        kernel: int = FC6_KERNEL,
        dilation: int = 1,
        padded: bool = True,
        norm: bool = False,
        dropout: float = 0.5,
    ) -> None:
        super().__init__(
            *_layer(in_channels, channels, kernel, norm=norm, dilation=dilation, padded=padded),
            nn.Dropout(dropout),
            *_layer(channels, channels, 1, norm=norm),
            nn.Dropout(dropout),
        )
        self.channels = channels
        self.lost_cells = 0 if padded else dilation * (kernel // 2)
        """How many cells the map loses on each side."""


@torch.no_grad()
def load_imagenet(trunk: VGG16, fully_connected: nn.Module | None = None, path: str = "") -> None:
    """Copy in ImageNet's weights, from `path` or the Hub. A narrow trunk has none, and is left as it is.

    The first two convolutions of `fully_connected` take fc6 and fc7, evenly subsampled if they are
    smaller, as DeepLab does. An input channel beyond RGB starts at the mean of the RGB filters.
    """
    if trunk.width != 1:
        refuse_weights_for_narrow(path)
        return
    file = weights_file(WEIGHTS, path)
    stored = read_weights(file, WEIGHTS)

    def read(layer: str, *shape: int) -> tuple[Tensor, Tensor]:
        name = layer if f"{layer}.weight" in stored else _TORCHVISION_NAMES.get(layer, layer)
        try:
            return stored[f"{name}.weight"].reshape(shape), stored[f"{name}.bias"].reshape(shape[0])
        except (KeyError, RuntimeError) as error:
            raise unfit(file, WEIGHTS, f"it has no {layer} of shape {shape}") from error

    for index, convolution in zip(_CONVOLUTION_INDICES, trunk.convolutions(), strict=True):
        inputs = convolution.in_channels if index else 3
        weight, bias = read(f"features.{index}", convolution.out_channels, inputs, 3, 3)
        extra = weight.mean(1, keepdim=True).expand(-1, convolution.in_channels - inputs, -1, -1)
        _copy(convolution, torch.cat([weight, extra], 1), bias)
    if fully_connected is not None:
        fc6, fc7, *_ = _convolutions(fully_connected)
        _copy(fc6, *read("pre_logits.fc1", FC_CHANNELS, STAGE_CHANNELS[-1], FC6_KERNEL, FC6_KERNEL))
        _copy(fc7, *read("pre_logits.fc2", FC_CHANNELS, FC_CHANNELS, 1, 1))


@torch.no_grad()
def start_near_identity(*parts: nn.Module) -> None:
    """Let each layer but the first pass its input on, so that a narrow VGG learns in a hundred steps."""
    for layer in [layer for part in parts for layer in _convolutions(part)][1:]:
        outputs, middle = torch.arange(layer.out_channels), layer.kernel_size[0] // 2
        layer.weight.mul_(0.2)[outputs, outputs % layer.in_channels, middle, middle] += 1


class _Convolution(nn.Conv2d):
    def reset_parameters(self) -> None:
        # Under torch's own initialisation, a signal fades away over fifteen layers.
        nn.init.kaiming_uniform_(self.weight, nonlinearity="relu")
        if self.bias is not None:
            nn.init.zeros_(self.bias)


def _layer(
    inputs: int, outputs: int, kernel: int, *, norm: bool, dilation: int = 1, padded: bool = True
) -> list[nn.Module]:
    padding = dilation * (kernel // 2) if padded else 0
    convolution = _Convolution(inputs, outputs, kernel, padding=padding, dilation=dilation)
    return [convolution, *([nn.BatchNorm2d(outputs)] if norm else []), nn.ReLU(inplace=True)]


def _convolutions(module: nn.Module) -> Iterator[nn.Conv2d]:
    return (layer for layer in module.modules() if isinstance(layer, nn.Conv2d))


def _copy(convolution: nn.Conv2d, weight: Tensor, bias: Tensor) -> None:
    for parameter, values in zip(convolution.parameters(), (weight, bias), strict=True):
        for axis, (wanted, stored) in enumerate(zip(parameter.shape, values.shape, strict=True)):
            if wanted != stored:
                values = values.index_select(axis, torch.linspace(0, stored - 1, wanted).round().long())
        parameter.copy_(values)
