"""Which tensors a kernel that has no backward pass may take in torch's place."""

import torch
from torch import Tensor, nn


def suit_forward_kernel(*operands: Tensor | None) -> bool:
    """Whether all are plain float32 on a CPU, outside autocast, and need no gradient."""
    return not torch.is_autocast_enabled("cpu") and all(
        type(each) in (Tensor, nn.Parameter)
        and (
            each.is_cpu and not each.is_nested and (each.dtype, each.layout) == (torch.float32, torch.strided)
        )
        and not (each.requires_grad and torch.is_grad_enabled())
        for each in operands
        if each is not None
    )
