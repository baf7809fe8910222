"""The fully connected CRF of Krähenbühl and Koltun (2011), with DeepLab's settings."""

from __future__ import annotations

import math
import sys
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import numpy as np

from segrepro.errors import InputError
from segrepro.kernels._crf.geometry import GaussianKernel, Kernels

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from torch import Tensor

# A pixel touches nine lattice vertices, and their numbers must fit 32 bits.
MOST_PIXELS = 2**27
MOST_VALUES = 2**32
# Far past the point where the probabilities stop mattering, and far short of overflowing float32.
MOST_WEIGHT = 1e6
# Leaves room for a softmax that was rounded to bfloat16.
SUM_TOLERANCE = 0.02


def dense_crf(
    image: ArrayLike | Tensor,
    probabilities: ArrayLike | Tensor,
    *,
    iterations: int = 10,
    spatial_weight: float = 3.0,
    spatial_sigma: float = 3.0,
    bilateral_weight: float = 4.0,
    bilateral_sigma: float = 49.0,
    colour_sigma: float = 5.0,
    threads: int | None = None,
) -> Any:
    """Refine class probabilities so that nearby pixels of like colour share a label.

    image: (H, W, 3) uint8 RGB. probabilities: (C, H, W), summing to one at each pixel.
    Returns (C, H, W) float32: an array, or a tensor on the device of `probabilities` if that is one.

    The spatial kernel smooths over `spatial_sigma` pixels. The bilateral kernel reaches `bilateral_sigma`
    pixels, among colours within `colour_sigma` levels. `threads` defaults to numba's count for an array and
    to torch's for a tensor, and never changes the result.
    """
    _check_count("iterations", iterations, least=0)
    if threads is not None:
        _check_count("threads", threads, least=1)
    _check_weights(spatial_weight=spatial_weight, bilateral_weight=bilateral_weight)
    _check_sigmas(spatial_sigma=spatial_sigma, bilateral_sigma=bilateral_sigma, colour_sigma=colour_sigma)
    colours: Any = image if _is_tensor(image) else np.asarray(image)
    prior: Any = probabilities if _is_tensor(probabilities) else np.asarray(probabilities)
    _check_layout(colours, prior)
    size = prior.shape[1:]
    kernels = (
        GaussianKernel.over(size, spatial_weight, spatial_sigma),
        GaussianKernel.over(size, bilateral_weight, bilateral_sigma, colour_sigma),
    )

    if not _is_tensor(prior):
        return _on_cpu(colours, prior, kernels, iterations, threads)

    import torch

    prior = prior.detach().float()
    if not prior.is_cuda:
        threads = threads or torch.get_num_threads()
        refined = _on_cpu(colours, prior.numpy(force=True), kernels, iterations, threads)
        return torch.from_numpy(refined).to(prior.device)

    from segrepro.kernels._crf import device

    _check_values(prior)
    return device.infer(colours, prior, kernels, iterations)


def _on_cpu(
    image: Any, probabilities: np.ndarray, kernels: Kernels, iterations: int, threads: int | None
) -> np.ndarray:
    from segrepro.kernels._crf import cpu

    # Infinities and overflows end in an InputError, which says more than NumPy's warning.
    with np.errstate(over="ignore", invalid="ignore"):
        probabilities = probabilities.astype(np.float32, copy=False)
        _check_values(probabilities)
    colours = image.numpy(force=True) if _is_tensor(image) else image
    return cpu.infer(colours, probabilities, kernels, iterations, threads)


def _is_tensor(value: object) -> bool:
    # Whoever holds a tensor has imported torch already, and nobody else should pay for it.
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _check_count(name: str, count: object, least: int) -> None:
    if not isinstance(count, Integral) or int(count) < least:
        raise InputError(f"dense_crf: {name} is {count!r}. Give a whole number, {least} or more.")


def _check_weights(**weights: object) -> None:
    for name, weight in weights.items():
        if not isinstance(weight, Real) or not 0 <= float(weight) <= MOST_WEIGHT:
            raise InputError(
                f"dense_crf: {name} is {weight!r}. Give a number from 0 (off) to {MOST_WEIGHT:,.0f}."
            )


def _check_sigmas(**sigmas: object) -> None:
    for name, sigma in sigmas.items():
        if not isinstance(sigma, Real) or not 0 < float(sigma) < math.inf:
            raise InputError(f"dense_crf: {name} is {sigma!r}. Give a finite number above 0.")


def _check_layout(image: Any, probabilities: Any) -> None:
    image_shape, shape = tuple(image.shape), tuple(probabilities.shape)
    if len(image_shape) != 3 or image_shape[2] != 3:
        raise InputError(
            f"dense_crf: the image has shape {image_shape}. Give one RGB image as (height, width, 3)."
        )
    if str(image.dtype).removeprefix("torch.") != "uint8":
        raise InputError(
            f"dense_crf: the image is {image.dtype}. Give uint8 colours from 0 to 255, before normalisation."
        )
    height, width = image_shape[:2]
    if shape[1:] != (height, width):
        if len(shape) != 3:
            fix = "Give one image at a time, with one plane for each class."
        elif shape[:2] == (height, width):
            fix = "Move the class axis first."
        else:
            fix = "Resize them to the image."
        raise InputError(
            f"dense_crf: the probabilities have shape {shape}, not (classes, {height}, {width}). {fix}"
        )
    if probabilities.is_complex() if _is_tensor(probabilities) else probabilities.dtype.kind not in "biuf":
        raise InputError(f"dense_crf: the probabilities are {probabilities.dtype}. Give real numbers.")
    if 0 in shape:
        raise InputError(
            f"dense_crf: the probabilities have shape {shape}. Give a class and a pixel at least."
        )
    if height * width > MOST_PIXELS or math.prod(shape) > MOST_VALUES:
        raise InputError(
            f"dense_crf: {height} × {width} pixels with {shape[0]} classes is past the limit of "
            f"{MOST_PIXELS:,} pixels and {MOST_VALUES:,} pixels × classes. Shrink the image or cut it up."
        )


def _check_values(probabilities: Any) -> None:
    least, totals = float(probabilities.min()), probabilities.sum(0)
    if math.isnan(least):
        raise InputError("dense_crf: the probabilities hold NaN. Check the model that made them.")
    if least < 0:
        raise InputError(
            f"dense_crf: the probabilities go down to {least:.3g}. "
            "If they are logits or log-probabilities, apply softmax over the classes first."
        )
    row, column = divmod(int(abs(totals - 1).argmax()), totals.shape[1])
    total = float(totals[row, column])
    if abs(total - 1) > SUM_TOLERANCE:
        raise InputError(
            f"dense_crf: the probabilities at row {row}, column {column} sum to {total:.3g}, not 1. "
            "Apply softmax to logits, or divide scores by their sum over the classes."
        )
