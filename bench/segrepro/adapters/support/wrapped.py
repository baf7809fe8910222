"""What the adapters of other libraries' networks share: fitting any image to a network, and back."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn
from torch.compiler import is_exporting
from torch.nn import functional as F

from segrepro.adapters.base import IMAGENET_MEAN, IMAGENET_STD, TorchAdapter, pixel_loss
from segrepro.adapters.support.channels import luminance, takes_grey
from segrepro.adapters.support.outputs import refuse_margin
from segrepro.adapters.support.resize import warp
from segrepro.errors import InputError
from segrepro.networks.grids import at_least, cell_count, first_cells
from segrepro.protocols import Batch, Prediction

Means = Annotated[tuple[float, ...], Field(min_length=1)]
Deviations = Annotated[tuple[PositiveFloat, ...], Field(min_length=1)]
Size = tuple[int, int]

MAX_UPSAMPLED_SCORES = 2**26
"""In one image. Past this, padding is cut off at the network's own resolution."""


class Fitted(TorchAdapter):
    """Resizes, normalises and pads images for `network`, and returns scores that span the image alone."""

    upsamples_to_input = False
    """Whether `logits` stops short of the library's half-pixel bilinear upsampling to its input's size."""
    stride: int | None = None
    """Set where the library upsamples by this factor instead, so that the last cells overhang the input."""
    margin: int | None = 0
    """The pixels at each edge of its input that the network leaves unscored. None: not known."""
    trained_here = False
    """Whether segrepro trained the weights, which settles how their outputs are to be read."""

    def __init__(
        self,
        network: nn.Module,
        classes: int,
        *,
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
        input_size: Size | None = None,
        size_multiple: int = 1,
        min_side: int = 1,
        probabilities: bool | None = None,
    ) -> None:
        if max(map(abs, [*mean, *std])) > 1:
            raise InputError(
                f"mean {list(mean)} and std {list(std)} must be for pixels from 0 to 1. Divide them by 255."
            )
        super().__init__(mean, std)
        self.network = network
        self.grey = takes_grey(network)
        self.classes = classes
        self.input_size = input_size
        self.size_multiple, self.min_side = size_multiple, min_side
        self.probabilities = probabilities

    def logits(self, pixels: Tensor) -> Tensor:
        return self.network(pixels)

    def resized(self, images: Tensor) -> Tensor:
        if not self.input_size:
            return images
        height, width = (side - 2 * (self.margin or 0) for side in self.input_size)
        if min(height, width) < 1:
            raise InputError(f"margin = {self.margin} leaves nothing of input_size. Give a smaller one.")
        return warp(images, (height, width))

    def predict(self, images: Tensor) -> Prediction:
        return Prediction({"main": self.scores(images)})

    def scores(self, images: Tensor) -> Tensor:
        return self._fitted(images, lambda pixels: [self.logits(pixels)])[0]

    def _fitted(self, images: Tensor, heads: Callable[[Tensor], list[Tensor]]) -> list[Tensor]:
        """The scores of each of the network's `heads`, the main one first."""
        if {self.pixel_mean.numel(), self.pixel_std.numel()} - {1, images.shape[1]}:
            raise InputError(f"Give mean and std one value, or one for each of {images.shape[1]} channels.")
        pixels = self.normalise(self.resized(images))
        pixels = luminance(pixels) if self.grey and pixels.shape[1] == 3 else pixels
        size = height, width = pixels.shape[2], pixels.shape[3]
        padded = self._padded(height), self._padded(width)
        # An exported graph serves every size, so it cannot ask whether this one needs padding.
        may_pad = is_exporting() and not self.input_size and self.size_multiple * self.min_side > 1
        if may_pad or padded != size:
            pixels = F.pad(pixels, (0, padded[1] - width, 0, padded[0] - height))
        if margin := self.margin:  # Mirror the image into it, as U-Net does.
            pixels = F.pad(pixels, (margin,) * 4, "reflect" if margin < min(padded) else "replicate")
        found = [self._as_class_logits(_widened(each, padded) if margin else each) for each in heads(pixels)]
        if margin is None and not (self.trained_here or is_exporting()):
            refuse_margin(padded, found[0].shape[2:])
        if may_pad:
            return [first_cells(F.interpolate(scores, padded, mode="bilinear"), size) for scores in found]
        if self.stride:
            padded = self.stride * found[0].shape[2], self.stride * found[0].shape[3]
        # Two interpolations in a row differ from one, so the library's stays wherever another will follow.
        if padded != size or (self.upsamples_to_input and size != images.shape[2:]):
            return [_unpadded(scores, padded, size) for scores in found]
        return found

    def _padded(self, side: int) -> int:
        return cell_count(at_least(self.min_side, side), self.size_multiple) * self.size_multiple

    def _as_class_logits(self, scores: Tensor) -> Tensor:
        if scores.ndim != 4 or not scores.is_floating_point():
            raise InputError(
                f"The network gave {scores.dtype} values of shape {tuple(scores.shape)}. "
                "It must give floating-point (images, classes, height, width), before any argmax."
            )
        if scores.shape[1] == 1 and self.classes == 2:
            if self.probabilities is None:
                raise InputError(
                    "The network gives one channel for two classes. Say what it holds: "
                    "set probabilities to true if it ends in a sigmoid, or to false if it gives a logit."
                )
            scores = scores.float()
            scores = torch.cat([1 - scores if self.probabilities else torch.zeros_like(scores), scores], 1)
        if scores.shape[1] != self.classes:
            raise InputError(
                f"The network scores {scores.shape[1]} classes, and {self.classes} are asked for. "
                "Use the classes that it was built for, or build it for these."
            )
        return scores.float().clamp(min=torch.finfo().tiny).log() if self.probabilities else scores


class Wrapped(Fitted):
    """One that trains by the recipe's pixel loss."""

    aux_weight = 0.0

    def heads(self, pixels: Tensor) -> list[Tensor]:
        """`logits`, and then those of each auxiliary head."""
        return [self.logits(pixels)]

    def train_aux_heads(self, weight: float) -> None:
        self.aux_weight = weight

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        if not self.aux_weight:
            return {"pixel": pixel_loss(self.scores(batch.images), batch)}
        main, *others = (pixel_loss(scores, batch) for scores in self._fitted(batch.images, self.heads))
        if not others:
            raise InputError(
                "aux_weight is set, but the network gives one map of class scores. Leave it out, or have "
                "`forward` return the auxiliary logits too (for torchvision's models, set aux=true)."
            )
        return {"pixel": main, "aux": self.aux_weight * torch.stack(others).sum()}


def _widened(scores: Tensor, size: Size) -> Tensor:
    """Pooling rounds down, so at some sizes a network's margin is a few cells wider. This fills those."""
    stride = max(1, round(max(size) / max(scores.shape[2:])))
    down, across = (round(side / stride) - cells for side, cells in zip(size, scores.shape[2:], strict=True))
    return F.pad(scores, (across // 2, across - across // 2, down // 2, down - down // 2), "replicate")


def _unpadded(scores: Tensor, padded: Size, size: Size) -> Tensor:
    height, width = size
    if scores.shape[2:] == padded:
        return scores[..., :height, :width]
    if scores.shape[1] * math.prod(padded) <= MAX_UPSAMPLED_SCORES:
        return F.interpolate(scores, padded, mode="bilinear")[..., :height, :width]
    # The image seldom ends on a cell's edge, so the cells are sampled again on a grid that does.
    down, across = height / padded[0], width / padded[1]
    cells = [1, 1, math.ceil(down * scores.shape[2]), math.ceil(across * scores.shape[3])]
    with torch.autocast(scores.device.type, enabled=False):
        zoom = torch.tensor([[[across, 0, across - 1], [0, down, down - 1]]], device=scores.device)
        grid = F.affine_grid(zoom, cells, align_corners=False).expand(len(scores), -1, -1, -1)
        return F.grid_sample(scores.float(), grid, padding_mode="border", align_corners=False)
