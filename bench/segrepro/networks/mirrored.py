"""VGG-16 followed by its mirror image: Light-DCNN (Wang et al., 2.2) and DeconvNet (Noh et al.)."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from segrepro.networks.grids import cell_count, span_image
from segrepro.networks.identity import start_near_identity
from segrepro.networks.layers import Scorer
from segrepro.networks.vgg import FC6_KERNEL, FC_CHANNELS, VGG16, FullyConnected, narrowed

STRIDES = (16, 8, 4, 2, 1)
"""Of the decoder's stages, in the order they run."""

FC_STRIDE = 32

Pooling = tuple[Tensor, Sequence[int]]
"""Where each maximum came from, as flat indices, and the size of the map before pooling."""


class MirroredVGG(nn.Module):
    """The decoder undoes the last `stages` of the encoder, layer by layer, unpooling with its indices.

    With `hierarchical`, every stage has a head, and without it only the last. `fully_connected` puts
    pool5, fc6, fc7 and their way back between the halves; fc6 shrinks to fit an `input_size` under 224.
    """

    def __init__(
        self,
        classes: int,
        *,
        width: float,
        input_size: int,
        stages: int,
        hierarchical: bool,
        fully_connected: bool,
        encoder_norm: bool,
        decoder_norm: bool,
    ) -> None:
        super().__init__()
        self.encoder = VGG16(width, norm=encoder_norm)
        if width != 1:
            start_near_identity(self.encoder)
        self.fully_connected: FullyConnected | None = None
        if fully_connected:
            self.fully_connected = FullyConnected(
                self.encoder.channels[-1],
                narrowed(FC_CHANNELS, width),
                kernel=min(FC6_KERNEL, cell_count(input_size, FC_STRIDE)),
                padded=False,
                norm=encoder_norm,
                dropout=0.0,
            )
            self.fc_decoder = _mirror(_convolutions(self.fully_connected)[:1], decoder_norm)

        self.decoder = nn.ModuleDict()
        self.heads = nn.ModuleDict()
        for stride, stage in islice(zip(STRIDES, reversed(self.encoder.stages), strict=True), stages):
            # A strict mirror would end in the image's three channels, too few to classify from.
            mirror = _mirror(_convolutions(stage), decoder_norm, keep_channels=stride == 1)
            self.decoder[f"stride{stride}"] = mirror
            if hierarchical or len(self.decoder) == stages:
                self.heads[f"stride{stride}"] = _Head(_convolutions(mirror)[-1].out_channels, classes)

    @torch.no_grad()
    def inherit(self) -> None:
        """Start each deconvolution from a copy of the weights it mirrors, which makes it their adjoint."""
        pairs = list(zip(reversed(self.encoder.stages), self.decoder.values(), strict=False))
        if self.fully_connected is not None:
            pairs.append((self.fully_connected[0], self.fc_decoder))
        for stage, mirror in pairs:
            for source, target in zip(reversed(_convolutions(stage)), _convolutions(mirror), strict=True):
                if source.weight.shape == target.weight.shape:
                    target.weight.copy_(source.weight)

    def frozen_maps(self, images: Tensor) -> list[Tensor]:
        """The last frozen stage's output. Then, for each earlier pooling that the decoder undoes, which
        corner of its window each maximum came from: 0 to 3, which float16 holds exactly."""
        if not self.encoder.frozen_stages:
            return []
        features, poolings = self._encode(images, range(self.encoder.frozen_stages))
        undone = poolings[len(STRIDES) - len(self.decoder) :]
        return [features, *(indices // width % 2 * 2 + indices % width % 2 for indices, (_, width) in undone)]

    def _encode(self, features: Tensor, stages: range) -> tuple[Tensor, list[Pooling]]:
        poolings = []
        for index in stages:
            if index:
                features, pooling = _pool(features)
                poolings.append(pooling)
            features = self.encoder.stages[index](features)
        return features, poolings

    def forward(self, images: Tensor, frozen: list[Tensor] | None = None) -> dict[str, Tensor]:
        """Each head's scores, finest first. `frozen` are the images' `frozen_maps`."""
        (features, *corners), first = (frozen, self.encoder.frozen_stages) if frozen else ([images], 0)
        features, later = self._encode(features, range(first, len(STRIDES)))
        poolings = [
            _pooling_from(each, [cell_count(side, 2**stage) for side in images.shape[-2:]])
            for stage, each in enumerate(corners, start=len(STRIDES) - len(self.decoder))
        ] + later
        if self.fully_connected is not None:
            features, pooling = _pool(features)
            features = _unpool(self.fc_decoder(self.fully_connected(features)), *pooling)

        scores = {}
        for stride, (name, mirror) in zip(STRIDES, self.decoder.items(), strict=False):
            if stride != STRIDES[0]:
                features = _unpool(features, *poolings.pop())
            features = mirror(features)
            if name in self.heads:
                scores[name] = span_image(self.heads[name](features), images.shape[-2:], stride)
        return dict(reversed(scores.items()))


class _Head(Scorer):
    def reset_parameters(self) -> None:
        # From zero, every feature learns to mean "background", and objects are left with none to tell
        # them apart. Centring favours no class at the start, as features are all positive.
        super().reset_parameters()
        with torch.no_grad():
            nn.init.kaiming_normal_(self.weight)
            self.weight.sub_(self.weight.mean(dim=1, keepdim=True))


class _Deconvolution(nn.ConvTranspose2d):
    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.01)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, features: Tensor, output_size: list[int] | None = None) -> Tensor:
        if torch.compiler.is_exporting() or features.shape[-2:] != (1, 1) or any(self.padding):
            return super().forward(features, output_size)
        # fc6's mirror spreads one cell over its kernel: a matrix product, much faster than the general form.
        cells = features.flatten(1) @ self.weight.permute(0, 2, 3, 1).flatten(1)
        cells = cells.view(len(features), *self.kernel_size, self.out_channels)
        return (cells + cast(Tensor, self.bias).to(cells.dtype)).permute(0, 3, 1, 2)


def _mirror(convolutions: list[Any], norm: bool, keep_channels: bool = False) -> nn.Sequential:
    layers = nn.Sequential()
    for layer in reversed(convolutions):
        channels = layer.out_channels if keep_channels else layer.in_channels
        layers.append(_Deconvolution(layer.out_channels, channels, layer.kernel_size, padding=layer.padding))
        if norm:
            layers.append(nn.BatchNorm2d(channels))
        layers.append(nn.ReLU(inplace=True))
    return layers


def _convolutions(layers: nn.Module) -> list[Any]:
    return [layer for layer in layers.modules() if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d)]


def _pool(features: Tensor) -> tuple[Tensor, Pooling]:
    pooled, indices = F.max_pool2d(features, 2, ceil_mode=True, return_indices=True)
    return pooled, (indices, features.shape[-2:])


def _pooling_from(corners: Tensor, size: Sequence[int]) -> Pooling:
    rows, columns = (2 * torch.arange(count, device=corners.device) for count in corners.shape[-2:])
    corners = corners.long()
    return (rows[:, None] + corners // 2) * size[1] + columns + corners % 2, size


def _unpool(features: Tensor, indices: Tensor, size: Sequence[int]) -> Tensor:
    # The CPU's autocast would copy to float32 and back, for an operation that only moves values.
    with torch.autocast("cpu", enabled=False):
        unpooled = F.max_unpool2d(features, indices, [2, 2], output_size=list(size))
    return unpooled.contiguous(memory_format=torch.channels_last)
