"""What the torch adapters share."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from segrepro.kernels.loss import upsample_cross_entropy
from segrepro.protocols import Batch

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class TorchAdapter(nn.Module):
    """Normalises its own input. The statistics are buffers, so they travel with the checkpoint."""

    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(self, mean: Sequence[float] = IMAGENET_MEAN, std: Sequence[float] = IMAGENET_STD) -> None:
        super().__init__()
        self.register_buffer("pixel_mean", 255 * torch.tensor(mean, dtype=torch.float32).view(1, -1, 1, 1))
        self.register_buffer("pixel_std", 255 * torch.tensor(std, dtype=torch.float32).view(1, -1, 1, 1))

    def normalise(self, images: Tensor) -> Tensor:
        return ((images - self.pixel_mean) / self.pixel_std).contiguous(memory_format=torch.channels_last)

    def trunks(self) -> list[nn.Module]:
        """The pretrained parts. A recipe may freeze their normalisation, and speed up all the rest."""
        return []


def pixel_loss(scores: Tensor, batch: Batch) -> Tensor:
    """The recipe's loss, by default cross-entropy, of (N, C, h, w) scores upsampled to the batch's labels."""
    if batch.criterion:
        return batch.criterion(scores, batch)
    return upsample_cross_entropy(scores, batch.labels, batch.class_weights, batch.pixel_divisor)
