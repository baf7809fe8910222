"""Bilinear upsampling and softmax cross-entropy in one step."""

import torch
from torch import Tensor
from torch.nn import functional as F

from segrepro.protocols import VOID


def upsample_cross_entropy(
    scores: Tensor, labels: Tensor, class_weights: Tensor | None = None, divisor: Tensor | float | None = None
) -> Tensor:
    """The weighted mean loss of (N, C, h, w) logits against (N, H, W) labels."""
    labels = labels.long()
    full = F.interpolate(scores.float(), labels.shape[-2:], mode="bilinear", align_corners=False)
    total = F.cross_entropy(full, labels, class_weights, ignore_index=VOID, reduction="sum")
    if divisor is None:
        known = labels != VOID
        divisor = (known if class_weights is None else known * class_weights[labels]).sum()
    divisor = torch.as_tensor(divisor, dtype=torch.float32, device=scores.device)
    return total / torch.where(divisor == 0, 1, divisor)
