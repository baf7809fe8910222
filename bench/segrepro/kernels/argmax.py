"""Bilinear upsampling and argmax in one step, with no full-size score tensor."""

import torch
from torch import Tensor

from segrepro.errors import InputError
from segrepro.kernels import _argmax_cpu
from segrepro.kernels._bilinear import NAN_SCORES, check_scores
from segrepro.kernels.forms import gpu_form
from segrepro.protocols import VOID


def upsample_argmax(
    scores: Tensor, size: tuple[int, int], allowed: Tensor | None = None, *, dtype: torch.dtype = torch.int64
) -> Tensor:
    """The (N, H, W) labels of `F.interpolate(scores, size, mode="bilinear").argmax(1)`.

    scores: (N, C, h, w), of any float dtype and layout, mixed in float32. A tie goes to the lowest
    class. An infinity counts as a huge number, and NaN is refused.
    allowed: (N, C) booleans, the classes that may win. An image with none is all VOID.
    """
    check_scores(scores, tuple(size))
    size = int(size[0]), int(size[1])
    if dtype not in (torch.int16, torch.int32, torch.int64):
        raise InputError(f"Labels cannot be {dtype}. Use torch.int16, torch.int32 or torch.int64.")
    if allowed is not None and (allowed.shape != scores.shape[:2] or allowed.dtype != torch.bool):
        raise InputError(
            f"The allowed classes must be booleans of shape {tuple(scores.shape[:2])}, "
            f"not {allowed.dtype} of shape {tuple(allowed.shape)}."
        )
    if len(scores) == 0:
        return scores.new_empty((0, *size), dtype=dtype)
    if allowed is None:
        return _best_classes(scores.detach(), size, None).to(dtype).contiguous()
    allowed = allowed.to(scores.device)
    hopeless = ~allowed.any(1, keepdim=True)
    labels = _best_classes(scores.detach(), size, allowed | hopeless).to(dtype).contiguous()
    # On a CPU, looking is free and filling is a pass over the pixels. On a GPU it is the reverse.
    if not scores.is_cpu or hopeless.any():
        labels.masked_fill_(hopeless[:, :, None], VOID)
    return labels


def _best_classes(scores: Tensor, size: tuple[int, int], allowed: Tensor | None) -> Tensor:
    if scores.is_cpu:
        return _argmax_cpu.best_classes(scores, size, allowed)
    broken = scores.amax().isnan()
    if scores.is_cuda and torch.cuda.is_current_stream_capturing():
        torch._assert_async(~broken, NAN_SCORES)
    elif broken:
        raise InputError(NAN_SCORES)
    return gpu_form(scores.device).best_classes(scores, size, allowed)
