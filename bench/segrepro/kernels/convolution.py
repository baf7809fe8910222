"""A 3×3 convolution of stride 1 by Winograd's method, with both gradients, in float32 on a CPU."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise, product
from math import isfinite
from typing import Any

import numpy as np
import torch
from torch import Tensor

from segrepro.kernels import _winograd
from segrepro.kernels._lanes import LANES, scratch
from segrepro.kernels._threads import parallel_map
from segrepro.kernels._winograd import PLANES, TILE

_BLOCK_BYTES = 12 * 2**20
"""Of one thread's transformed tiles, which should stay in the last cache."""
_BLOCK_STEP, _LARGEST_BLOCK = 48, 192
_MOST_PARTIAL_SUMS = 16
_TRANSFORM_CHANNELS, _FILTER_TILES = 14, 10
"""Transforming a tile costs as much as this many more channels, and the weights as this many more tiles."""

_NO_RESIDUAL = np.empty((0, 0, 0, 0), np.float32)
_idle_buffers: list[np.ndarray] = []


@dataclass(frozen=True)
class Geometry:
    """As `torch.conv2d` takes it or, if `transposed`, `torch.conv_transpose2d`."""

    padding: tuple[int, int]
    dilation: int = 1
    transposed: bool = False

    @property
    def margins(self) -> tuple[int, int]:
        """The zeros around the input. A transposed convolution is a plain one with the taps reversed."""
        down, across = self.padding
        return (2 * self.dilation - down, 2 * self.dilation - across) if self.transposed else self.padding

    @property
    def adjoint(self) -> "Geometry":
        return Geometry(self.padding, self.dilation, not self.transposed)

    def output_shape(self, features: Tensor, weight: Tensor) -> tuple[int, int, int, int]:
        (images, _, height, width), (down, across) = features.shape, self.margins
        outputs = weight.shape[self.transposed]
        return images, outputs, height + 2 * (down - self.dilation), width + 2 * (across - self.dilation)

    def stock(self, features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return torch.convolution(features, weight, bias, *self._arguments)

    def stock_gradients(self, upstream: Tensor, features: Tensor, weight: Tensor, wanted: Any) -> Any:
        return torch.ops.aten.convolution_backward(
            upstream, features, weight, upstream.shape[1:2], *self._arguments, wanted
        )

    @property
    def _arguments(self) -> tuple[Any, ...]:
        return (1, 1), self.padding, (self.dilation,) * 2, self.transposed, (0, 0), 1


def expected_gain(features: Tensor, weight: Tensor, geometry: Geometry) -> float:
    """How many times less time than a direct convolution at the processor's peak. 0 if it cannot be done."""
    images, outputs, height, width = geometry.output_shape(features, weight)
    channels = features.shape[1]
    if channels % LANES or outputs % LANES or min(images, outputs, height, width, channels) < 1:
        return 0.0
    tiles = images * len(_origins(height, geometry.dilation)) * len(_origins(width, geometry.dilation))
    transforms = _TRANSFORM_CHANNELS * (1 / channels + 1 / outputs)
    blocks = -(-tiles // _block(tiles, channels))
    return 9 * images * height * width / (PLANES * (tiles * (1 + transforms) + _FILTER_TILES * blocks))


def winograd_convolution(features: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    """Channel counts must be multiples of 16. The result is channels-last.

    Results and gradients are the same to the bit for any number of threads.
    """
    return _Differentiable.apply(features, weight, bias, geometry)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry
    ) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.geometry = geometry
        return convolve(features, weight, bias, geometry)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (features, weight), geometry, wanted = ctx.saved_tensors, ctx.geometry, ctx.needs_input_grad[:3]
        if torch.is_grad_enabled():  # for a second derivative
            return *geometry.stock_gradients(upstream, features, weight, wanted), None
        upstream = upstream.contiguous(memory_format=torch.channels_last)
        return (
            convolve(upstream, weight, None, geometry.adjoint) if wanted[0] else None,
            _weight_gradient(upstream, features, weight, geometry) if wanted[1] else None,
            upstream.sum((0, 2, 3)) if wanted[2] else None,
            None,
        )


def convolve(features: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    images, outputs, height, width = shape = geometry.output_shape(features, weight)
    result = torch.empty(shape, dtype=torch.float32, device="cpu", memory_format=torch.channels_last)
    maps, weights, cells = _cells(features), _cells(weight), _cells(result)
    terms = np.zeros((3, outputs), np.float32)
    terms[1] = 1
    if bias is not None:
        terms[0] = bias.detach().numpy()
    tiles, threads = _tiles(images, height, width, geometry.dilation), torch.get_num_threads()
    # Threads that share tiles each transform those tiles, and threads that share outputs, those weights.
    by_outputs = len(tiles) * _TRANSFORM_CHANNELS < outputs * _FILTER_TILES
    output_ranges = _ranges(outputs, threads if by_outputs else 1, LANES)
    tasks = list(product(_ranges(len(tiles), threads // len(output_ranges)), output_ranges))
    layout = geometry.transposed, geometry.margins, geometry.dilation

    def work(task: tuple[tuple[int, int], tuple[int, int]]) -> float:
        own, channels = tiles[slice(*task[0])], maps.shape[3]
        block = _block(len(own), channels)
        with _buffers(_winograd.convolve_lines(block, channels)) as buffers:
            return _winograd.convolve(
                maps, weights, *layout, own, task[1], block, terms, _NO_RESIDUAL, -np.inf, cells, buffers
            )

    # The transforms would spread an infinity or a NaN over its whole tile.
    return result if isfinite(sum(parallel_map(work, tasks))) else geometry.stock(features, weight, bias)


def _weight_gradient(upstream: Tensor, features: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    maps, gradients = map(_cells, (upstream, features) if geometry.transposed else (features, upstream))
    (images, height, width, outputs), channels = gradients.shape, maps.shape[3]
    tiles = _tiles(images, height, width, geometry.dilation)
    # The number of partial sums does not depend on the threads, and a power of two divides among them.
    affordable = min(_MOST_PARTIAL_SUMS, max(1, len(tiles) // (4 * max(channels, outputs))))
    tile_ranges = _ranges(len(tiles), 2 ** (affordable.bit_length() - 1))
    channel_ranges = _ranges(channels, -(-torch.get_num_threads() // len(tile_ranges)), LANES)
    sums = [torch.empty_like(weight, memory_format=torch.channels_last) for _ in tile_ranges]
    parts = [(tiles[slice(*own)], _cells(total)) for own, total in zip(tile_ranges, sums, strict=True)]

    def work(task: tuple[tuple[np.ndarray, np.ndarray], tuple[int, int]]) -> float:
        (own, total), own_channels = task
        block = _block(len(own), outputs)
        with _buffers(_winograd.weight_gradient_lines(block, outputs)) as buffers:
            return _winograd.weight_gradient(
                maps, gradients, geometry.padding, geometry.dilation, own, own_channels, block, total, buffers
            )

    if not isfinite(sum(parallel_map(work, list(product(parts, channel_ranges))))):
        return geometry.stock_gradients(upstream, features, weight, (False, True, False))[1]
    for part in sums[1:]:
        sums[0] += part
    return sums[0]


def _cells(tensor: Tensor) -> np.ndarray:
    """(N, H, W, C), in the tensor's own memory if that is channels-last."""
    return tensor.detach().permute(0, 2, 3, 1).contiguous().numpy()


@lru_cache(256)
def _origins(length: int, dilation: int) -> np.ndarray:
    """Where tiles start along one axis. A dilated convolution is a plain one on each interleaved grid."""
    return np.flatnonzero(np.arange(length) // dilation % TILE == 0)


@lru_cache(32)
def _tiles(images: int, height: int, width: int, dilation: int) -> np.ndarray:
    tops, lefts = _origins(height, dilation), _origins(width, dilation)
    corners = np.meshgrid(np.arange(images), tops, lefts, indexing="ij", copy=False)
    return np.stack(corners, axis=-1, dtype=np.int32).reshape(-1, 3)


def _block(tiles: int, channels: int) -> int:
    """How many tiles to take at a time, so that the last block is about as full as the others."""
    most = min(max(_BLOCK_BYTES // (4 * PLANES * channels), _BLOCK_STEP), _LARGEST_BLOCK)
    blocks = -(-tiles // most)
    return -(-tiles // (6 * blocks)) * 6


def _ranges(length: int, parts: int, unit: int = 1) -> list[tuple[int, int]]:
    """At most `parts` even ranges of whole units."""
    units = length // unit
    parts = min(parts, units)
    return list(pairwise(units * part // parts * unit for part in range(parts + 1)))


@contextmanager
def _buffers(lines: Sequence[int]) -> Iterator[tuple[np.ndarray, ...]]:
    """Scratch arrays for one thread. Their memory is kept, since fresh pages are slow."""
    memory = None
    with suppress(IndexError):
        memory = _idle_buffers.pop()
    if memory is None or len(memory) < sum(lines):
        memory = scratch(sum(lines), LANES)
        memory[:] = 0  # Spare rows are multiplied too, and stray bits could be slow subnormal numbers.
    yield tuple(memory[start:end] for start, end in pairwise(accumulate(lines, initial=0)))
    _idle_buffers.append(memory)
