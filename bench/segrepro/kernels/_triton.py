"""The kernels for CUDA. Nothing here waits for the device, so a CUDA graph can capture it.

Positions come from integer arithmetic in the kernels, since a table would be a copy from the host.
Pixel p of P lies at ((2p + 1) n − P) / 2P among n cells.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from segrepro import protocols
from segrepro.kernels import _bilinear

HUGE = tl.constexpr(_bilinear.HUGE)
IMPOSSIBLE = tl.constexpr(_bilinear.IMPOSSIBLE)
VOID = tl.constexpr(protocols.VOID)

ARGMAX_PIXELS = 256
TILE_SCORES = 1024

# Triton would otherwise compile anew whenever one of these became 1 or a multiple of 16.
_SIZES = ["height", "width", "full_height", "full_width", "image_step", "row_step"]


def best_classes(scores: Tensor, size: tuple[int, int], allowed: Tensor | None) -> Tensor:
    labels = scores.new_empty((len(scores), *size), dtype=torch.int16)
    parts = triton.cdiv(size[0] * size[1], ARGMAX_PIXELS)
    mask = None if allowed is None else allowed.to(torch.int8).contiguous()
    with torch.cuda.device_of(scores):
        _label[(len(scores) * parts,)](
            scores, mask, labels, *scores.shape[1:], *size, *scores.stride(), PIXELS=ARGMAX_PIXELS
        )
    return labels


def summed_loss(scores: Tensor, labels: Tensor, weights: Tensor, gradient: Tensor | None) -> Tensor:
    images, classes, height, width = scores.shape
    blocks = images * height * width
    sums = weights.new_empty((blocks, 2))
    room = triton.next_power_of_2(classes)
    block_pixels = triton.cdiv(labels.shape[1], height) * triton.cdiv(labels.shape[2], width)
    pixels = min(triton.next_power_of_2(block_pixels), max(1, TILE_SCORES // room))
    with torch.cuda.device_of(scores):
        _add_up[(blocks,)](
            scores,
            labels.contiguous(),
            weights,
            None if gradient is None else gradient.zero_(),
            sums,
            *scores.shape[1:],
            *labels.shape[1:],
            *scores.stride(),
            PIXELS=pixels,
            CLASSES=room,
            num_warps=min(16, max(1, pixels * room // 256)),
        )
    return sums.sum(0)


@triton.jit
def _position(pixel: tl.tensor, cells: tl.tensor, pixels: tl.tensor) -> tl.tensor:
    """A pixel's place among the cells, in units of 1 / (2 pixels)."""
    return tl.maximum((2 * pixel + 1) * cells - pixels, 0)


@triton.jit
def _share(pixel: tl.tensor, before: tl.tensor, cells: tl.tensor, pixels: tl.tensor) -> tl.tensor:
    share = (_position(pixel, cells, pixels) - 2 * before * pixels).to(tl.float32) / (2 * pixels)
    return tl.where(before == cells - 1, 0.0, share)


@triton.jit
def _after(before: tl.tensor, cells: tl.tensor, pixels: tl.tensor) -> tl.tensor:
    return tl.where(cells == pixels, before, tl.minimum(before + 1, cells - 1))


@triton.jit
def _first_pixel(block: tl.tensor, cells: tl.tensor, pixels: tl.tensor) -> tl.tensor:
    first = ((2 * block + 1) * pixels + cells - 1) // (2 * cells)
    return tl.where(block == 0, 0, tl.minimum(first, pixels))


@triton.jit
def _finite(address: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(address).to(tl.float32), -HUGE), HUGE)


@triton.jit
def _logits(address: tl.tensor, real: tl.tensor) -> tl.tensor:
    logits = tl.load(address, mask=real, other=0.0).to(tl.float32)
    return tl.where(logits < -HUGE, -HUGE, logits)[None, :]


@triton.jit(do_not_specialize=_SIZES)
def _label(
    scores: tl.tensor,
    allowed: tl.tensor,
    labels: tl.tensor,
    classes: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    full_height: tl.tensor,
    full_width: tl.tensor,
    image_step: tl.tensor,
    class_step: tl.tensor,
    row_step: tl.tensor,
    column_step: tl.tensor,
    PIXELS: tl.constexpr,
) -> None:
    """One program labels a run of pixels, class by class."""
    area = full_height * full_width
    parts = tl.cdiv(area, PIXELS)
    program = tl.program_id(0).to(tl.int64)
    image = program // parts
    wanted = program % parts * PIXELS + tl.arange(0, PIXELS)
    pixel = tl.minimum(wanted, area - 1)
    y, x = pixel // full_width, pixel % full_width
    top = _position(y, height, full_height) // (2 * full_height)
    left = _position(x, width, full_width) // (2 * full_width)
    south, east = _share(y, top, height, full_height), _share(x, left, width, full_width)
    to_bottom = (_after(top, height, full_height) - top) * row_step
    to_right = (_after(left, width, full_width) - left) * column_step
    corner = scores + image * image_step + top * row_step + left * column_step

    best = tl.full((PIXELS,), float("-inf"), tl.float32)
    chosen = tl.zeros((PIXELS,), tl.int32)
    for c in range(classes):
        upper = _finite(corner) * (1 - east) + _finite(corner + to_right) * east
        lower = _finite(corner + to_bottom) * (1 - east) + _finite(corner + to_bottom + to_right) * east
        values = upper * (1 - south) + lower * south
        better = values > best
        if allowed is not None:
            better = better & (tl.load(allowed + image * classes + c) != 0)
        chosen = tl.where(better, c, chosen)
        best = tl.where(better, values, best)
        corner += class_step
    tl.store(labels + image * area + wanted, chosen.to(tl.int16), mask=wanted < area)


@triton.jit(do_not_specialize=_SIZES)
def _add_up(
    scores: tl.tensor,
    labels: tl.tensor,
    weights: tl.tensor,
    gradient: tl.tensor,
    sums: tl.tensor,
    classes: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    full_height: tl.tensor,
    full_width: tl.tensor,
    image_step: tl.tensor,
    class_step: tl.tensor,
    row_step: tl.tensor,
    column_step: tl.tensor,
    PIXELS: tl.constexpr,
    CLASSES: tl.constexpr,
) -> None:
    """One program takes a block, and adds its gradient to the four corners once."""
    block = tl.program_id(0).to(tl.int64)
    image, top, left = block // width // height, block // width % height, block % width
    bottom, right = _after(top, height, full_height), _after(left, width, full_width)
    y_start, x_start = _first_pixel(top, height, full_height), _first_pixel(left, width, full_width)
    columns = (_first_pixel(left + 1, width, full_width) - x_start).to(tl.int32)
    count = (_first_pixel(top + 1, height, full_height) - y_start).to(tl.int32) * columns

    c = tl.arange(0, CLASSES)
    real = c < classes
    planes = scores + image * image_step + c.to(tl.int64) * class_step
    top_left = _logits(planes + top * row_step + left * column_step, real)
    top_right = _logits(planes + top * row_step + right * column_step, real)
    bottom_left = _logits(planes + bottom * row_step + left * column_step, real)
    bottom_right = _logits(planes + bottom * row_step + right * column_step, real)

    # Sums over pixels cross warps, so they wait until after the loop.
    to_top_left = tl.zeros((PIXELS, CLASSES), tl.float32)
    to_top_right = tl.zeros((PIXELS, CLASSES), tl.float32)
    to_bottom_left = tl.zeros((PIXELS, CLASSES), tl.float32)
    to_bottom_right = tl.zeros((PIXELS, CLASSES), tl.float32)
    loss_sum = tl.zeros((PIXELS,), tl.float32)
    weight_sum = tl.zeros((PIXELS,), tl.float32)
    for start in range(0, count, PIXELS):
        pixel = start + tl.arange(0, PIXELS)
        y, x = y_start + pixel // columns, x_start + pixel % columns
        address = labels + (image * full_height + y) * full_width + x
        label = tl.load(address, mask=pixel < count, other=0).to(tl.int64)
        known = (pixel < count) & (label != VOID)
        weight = tl.load(weights + label, mask=(label >= 0) & (label < classes), other=float("nan"))
        weight = tl.where(known, weight, 0.0)
        south = _share(y, top, height, full_height)[:, None]
        east = _share(x, left, width, full_width)[:, None]
        upper = top_left * (1 - east) + top_right * east
        lower = bottom_left * (1 - east) + bottom_right * east
        logits = tl.where(real[None, :], upper * (1 - south) + lower * south, float("-inf"))
        logits -= tl.max(logits, 1)[:, None]
        powers = tl.exp(logits)
        denominator = tl.sum(powers, 1)
        hit = c[None, :] == label.to(tl.int32)[:, None]
        logit = tl.sum(tl.where(hit, logits, 0.0), 1)
        loss = tl.where(logit < IMPOSSIBLE, float("inf"), tl.log(denominator) - logit)
        loss_sum += tl.where(known, weight * loss, 0.0)
        weight_sum += weight
        if gradient is not None:
            errors = powers * (weight / denominator)[:, None] - tl.where(hit, weight[:, None], 0.0)
            errors = tl.where(known[:, None], errors, 0.0)
            to_top_left += errors * ((1 - south) * (1 - east))
            to_top_right += errors * ((1 - south) * east)
            to_bottom_left += errors * (south * (1 - east))
            to_bottom_right += errors * (south * east)

    tl.store(sums + 2 * block, tl.sum(loss_sum, 0))
    tl.store(sums + 2 * block + 1, tl.sum(weight_sum, 0))
    if gradient is not None:
        upper_row = gradient + (image * height + top) * width * classes + c
        lower_row = gradient + (image * height + bottom) * width * classes + c
        wide, tall = right != left, bottom != top
        tl.atomic_add(upper_row + left * classes, tl.sum(to_top_left, 0), real, "relaxed")
        tl.atomic_add(upper_row + right * classes, tl.sum(to_top_right, 0), real & wide, "relaxed")
        tl.atomic_add(lower_row + left * classes, tl.sum(to_bottom_left, 0), real & tall, "relaxed")
        tl.atomic_add(lower_row + right * classes, tl.sum(to_bottom_right, 0), real & wide & tall, "relaxed")
