"""A 3×3 convolution of stride 1 by Winograd's method, with both gradients, in float32 on a CPU.

Results are channels-last, and the same to the bit for any number of threads. The transforms would spread an
infinity or a NaN over its whole tile, so torch computes again any result that holds one.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import accumulate, pairwise, product
from math import isfinite

import numpy as np
import torch
from torch import Tensor

from segrepro.kernels._lanes import LANES, scratch
from segrepro.kernels._threads import even_ranges, parallel_map
from segrepro.kernels.convolution import _winograd_cpu
from segrepro.kernels.convolution._winograd_cpu import PLANES, TILE
from segrepro.kernels.convolution.calls import Call, Pair, as_cells, empty_maps
from segrepro.kernels.convolution.finish import NO_FINISH, Finish

_BLOCK_BYTES = 12 * 2**20
"""Of one thread's transformed tiles, which should stay in the last cache."""
_SMALLEST_BLOCK, _LARGEST_BLOCK = 48, 192
_MOST_PARTIAL_SUMS = 16
_TRANSFORM_CHANNELS, _FILTER_TILES = 14, 10
"""Transforming a tile costs as much as this many more channels, and the weights as this many more tiles."""

_idle_buffers: list[np.ndarray] = []


def expected_gain(call: Call) -> float:
    """How many times less time than a direct convolution at the processor's peak. 0 if it cannot be done."""
    (images, outputs, height, width), channels = call.output_shape, call.features.shape[1]
    if (call.kernel, call.stride, call.groups) != (3, 1, 1) or channels % LANES or outputs % LANES:
        return 0.0
    tiles = images * len(_origins(height, call.dilation)) * len(_origins(width, call.dilation))
    transforms = _TRANSFORM_CHANNELS * (1 / channels + 1 / outputs)
    blocks = -(-tiles // _block(tiles, channels))
    return 9 * images * height * width / (PLANES * (tiles * (1 + transforms) + _FILTER_TILES * blocks))


def convolve(call: Call, finish: Finish = NO_FINISH) -> Tensor:
    images, outputs, height, width = shape = call.output_shape
    result, packed = empty_maps(shape), finish.packed(outputs, call.bias)
    maps, weights, cells = as_cells(call.features), as_cells(call.weight), as_cells(result)
    tiles, threads = _tiles(images, height, width, call.dilation), torch.get_num_threads()
    # Threads that share tiles each transform those tiles, and threads that share outputs, those weights.
    by_outputs = len(tiles) * _TRANSFORM_CHANNELS < outputs * _FILTER_TILES
    output_ranges = even_ranges(outputs, threads if by_outputs else 1, LANES)
    tasks = list(product(even_ranges(len(tiles), threads // len(output_ranges)), output_ranges))
    layout = call.transposed, call.margins, call.dilation

    def work(task: tuple[Pair, Pair]) -> float:
        own, channels = tiles[slice(*task[0])], maps.shape[3]
        block = _block(len(own), channels)
        with _buffers(_winograd_cpu.convolve_lines(block, channels)) as buffers:
            return _winograd_cpu.convolve(maps, weights, *layout, own, task[1], block, packed, cells, buffers)

    return result if isfinite(sum(parallel_map(work, tasks))) else finish.apply(call.stock())


def input_gradient(call: Call, upstream: Tensor) -> Tensor:
    return convolve(call._replace(features=upstream, bias=None, transposed=not call.transposed))


def weight_gradient(call: Call, upstream: Tensor) -> Tensor:
    maps, gradients = map(
        as_cells, (upstream, call.features) if call.transposed else (call.features, upstream)
    )
    (images, height, width, outputs), channels = gradients.shape, maps.shape[3]
    tiles = _tiles(images, height, width, call.dilation)
    # The number of partial sums does not depend on the threads, and a power of two divides among them.
    affordable = min(_MOST_PARTIAL_SUMS, max(1, len(tiles) // (4 * max(channels, outputs))))
    tile_ranges = even_ranges(len(tiles), 2 ** (affordable.bit_length() - 1))
    channel_ranges = even_ranges(channels, -(-torch.get_num_threads() // len(tile_ranges)), LANES)
    sums = [empty_maps(call.weight.shape) for _ in tile_ranges]
    parts = [(tiles[slice(*own)], as_cells(total)) for own, total in zip(tile_ranges, sums, strict=True)]

    def work(task: tuple[tuple[np.ndarray, np.ndarray], Pair]) -> float:
        (own, total), own_channels = task
        block = _block(len(own), outputs)
        with _buffers(_winograd_cpu.weight_gradient_lines(block, outputs)) as buffers:
            return _winograd_cpu.weight_gradient(
                maps, gradients, call.padding, call.dilation, own, own_channels, block, total, buffers
            )

    if not isfinite(sum(parallel_map(work, list(product(parts, channel_ranges))))):
        return call.stock_weight_gradient(upstream)
    for part in sums[1:]:
        sums[0] += part
    return sums[0]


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
    most = min(max(_BLOCK_BYTES // (4 * PLANES * channels), _SMALLEST_BLOCK), _LARGEST_BLOCK)
    blocks = -(-tiles // most)
    return -(-tiles // (6 * blocks)) * 6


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
