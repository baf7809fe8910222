"""Bilinear upsampling and argmax in one step."""

import torch
from torch import Tensor
from torch.nn import functional as F

from segrepro.protocols import VOID


def upsample_argmax(
    scores: Tensor, size: tuple[int, int], allowed: Tensor | None = None, *, dtype: torch.dtype = torch.int64
) -> Tensor:
    """The (N, H, W) best classes of (N, C, h, w) scores, among the (N, C) `allowed` ones."""
    full = F.interpolate(scores.float(), tuple(size), mode="bilinear", align_corners=False)
    if allowed is None:
        return full.argmax(1).to(dtype)
    labels = full.masked_fill(~allowed[:, :, None, None], -torch.inf).argmax(1)
    return labels.masked_fill(~allowed.any(1)[:, None, None], VOID).to(dtype)
