"""Which tensors a kernel that has no backward pass may take in torch's place."""

import torch
from torch import Tensor

from segrepro.kernels.convolution.calls import are_float32, need_gradients


def suit_forward_kernel(*operands: Tensor | None) -> bool:
    """Whether all are plain float32 on a CPU, outside autocast, and need no gradient."""
    plain = are_float32(*operands) and not any(each.is_nested for each in operands if each is not None)
    return plain and not need_gradients(*operands) and not torch.is_autocast_enabled("cpu")
