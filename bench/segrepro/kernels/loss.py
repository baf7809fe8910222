"""Bilinear upsampling and softmax cross-entropy in one step, with no full-size score tensor."""

from typing import Any

import torch
from torch import Tensor

from segrepro.errors import InputError
from segrepro.kernels import _loss_cpu
from segrepro.kernels._bilinear import check_scores
from segrepro.kernels.forms import gpu_form
from segrepro.protocols import VOID


def upsample_cross_entropy(
    scores: Tensor, labels: Tensor, class_weights: Tensor | None = None, divisor: Tensor | float | None = None
) -> Tensor:
    """`F.cross_entropy` of scores resized bilinearly to the labels, as a float32 scalar.

    scores: (N, C, h, w) logits of any float dtype and layout. Only they get a gradient.
    labels: (N, H, W) class indices, or VOID. Any other value is refused on a CPU, and makes the loss
    NaN on a GPU, where checking would wait for the device.
    class_weights: (C,) the weight of each class's pixels.
    divisor: what divides the weighted sum, by default the pixels' total weight. With no labelled
    pixel the loss is 0.

    On a CPU the result is the same to the bit for any number of threads.
    """
    if labels.dim() != 3 or labels.shape[:1] != scores.shape[:1] or labels.is_floating_point():
        raise InputError(
            f"Labels must be integers of shape (images, height, width) to suit scores of shape "
            f"{tuple(scores.shape)}, not {labels.dtype} of shape {tuple(labels.shape)}."
        )
    check_scores(scores, tuple(labels.shape[1:]))
    if class_weights is None:
        class_weights = torch.ones(scores.shape[1], dtype=torch.float32, device=scores.device)
    elif class_weights.shape != scores.shape[1:2]:
        raise InputError(
            f"Give one weight for each of {scores.shape[1]} classes, not shape {tuple(class_weights.shape)}."
        )
    weights = class_weights.detach().to(scores.device, torch.float32).contiguous()
    wanted = scores.requires_grad and torch.is_grad_enabled()
    (loss, weight), _ = _summed_loss(scores, labels.to(scores.device), weights, wanted)
    if divisor is None:
        divisor = weight.detach()
    if isinstance(divisor, Tensor):
        return loss / torch.where(divisor == 0, 1, divisor).float().reshape(())
    return loss / (divisor or 1)


# An operator, unlike an autograd.Function, is one opaque node to torch.compile.
@torch.library.custom_op("segrepro::summed_loss", mutates_args=())
def _summed_loss(scores: Tensor, labels: Tensor, weights: Tensor, wanted: bool) -> tuple[Tensor, Tensor]:
    """The summed loss and weight and, if `wanted`, that loss's (N, h, w, C) gradient."""
    sums, gradient = _outputs(scores, labels, weights, wanted)
    if len(scores) == 0:
        return sums.zero_(), gradient
    arguments = scores.detach(), labels, weights, gradient if wanted else None
    if scores.is_cpu:
        _check_range(labels, len(weights))
        return _loss_cpu.summed_loss(*arguments), gradient
    return gpu_form(scores.device).summed_loss(*arguments), gradient


def _outputs(scores: Tensor, labels: Tensor, weights: Tensor, wanted: bool) -> tuple[Tensor, Tensor]:
    images, classes, height, width = scores.shape
    return weights.new_empty(2), weights.new_empty((images, height, width, classes if wanted else 0))


def _check_range(labels: Tensor, classes: int) -> None:
    values = labels.numpy()
    for label in (int(values.min()), int(values.max())):
        if not VOID <= label < classes:
            raise InputError(
                f"The labels hold {label}, but the scores are for classes 0 to {classes - 1}. "
                f"Mark unlabelled pixels with {VOID}."
            )


def _keep_gradient(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1])


def _backward(ctx: Any, sums_gradient: Tensor, _: None) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise NotImplementedError("upsample_cross_entropy has no second derivative.")
    (gradient,) = ctx.saved_tensors
    return (gradient * sums_gradient[0]).permute(0, 3, 1, 2), None, None, None


_summed_loss.register_fake(_outputs)
_summed_loss.register_autograd(_backward, setup_context=_keep_gradient)
