"""The permutohedral lattice of one kernel, on the CPU.

The image is cut into bands, and each band splats onto its own *copies* of the vertices that it touches.
Copies are summed in a fixed order, so threads share nothing and their number cannot change a result.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import njit

from segrepro.kernels._crf import lanes
from segrepro.kernels._crf.geometry import FRACTION_BITS, ONE, GaussianKernel

# Calls a function on every item, perhaps from several threads, and returns the results in order.
Each = Callable[[Callable[[Any], Any], Iterable[Any]], list[Any]]

compiled = njit(cache=True, nogil=True, error_model="numpy")


@dataclass(frozen=True)
class Lattice:
    """Vertices count from 1. Vertex 0 stands for every one that no pixel touches, and always holds 0."""

    # (pixels, d + 1), for each corner of a pixel's simplex. The weights include the symmetric normalisation
    # and the root of the kernel's weight, so they serve to splat and to slice alike.
    copies: np.ndarray
    vertices: np.ndarray
    weights: np.ndarray
    # (copies,): the vertex that each is a copy of.
    originals: np.ndarray
    # (d + 1, vertices + 1, 2): the next vertex each way along each axis.
    neighbours: np.ndarray

    @classmethod
    def build(cls, image: np.ndarray, kernel: GaussianKernel, bands: list[slice], each: Each) -> "Lattice":
        colours, corners = image.reshape(-1, 3), len(kernel.steps)
        copies, vertices = np.empty((2, len(colours), corners), np.uint32)
        weights = np.empty(copies.shape, np.float32)

        def locate(band: slice) -> np.ndarray:
            codes = np.empty(copies[band].shape, np.int64)
            fractions = np.empty(len(kernel.strides), np.int64)
            where = band.start, image.shape[1], kernel.projection, kernel.strides
            _enclose(colours[band], *where, fractions, codes, weights[band])
            return _Numbering(codes.ravel(), copies[band].ravel()).codes[1:].copy()

        band_codes = each(locate, bands)
        firsts = np.cumsum([0, *map(len, band_codes)])
        originals = np.empty(firsts[-1], np.uint32)
        numbering = _Numbering(np.concatenate(band_codes), originals)
        neighbours = np.zeros((corners, len(numbering.codes), 2), np.uint32)
        each(lambda axis: numbering.link(kernel.steps[axis], neighbours[axis]), range(corners))
        lattice = cls(copies, vertices, weights, originals, neighbours)

        mass, density = lanes.zeros(len(originals)), lanes.zeros(len(numbering.codes))

        def splat_ones(index: int) -> None:
            band = bands[index]
            joined = copies[band].ravel(), vertices[band].ravel(), weights[band].ravel()
            _join(firsts[index], originals, *joined, mass)

        each(splat_ones, range(len(bands)))
        lattice.blur(mass, density, lanes.zeros(len(density)))
        each(lambda band: _normalise(density, kernel.weight, vertices[band], weights[band]), bands)
        return lattice

    def blur(self, splatted: np.ndarray, blurred: np.ndarray, spare: np.ndarray) -> None:
        """Move the copies' values onto the vertices, leaving zeros, and blur along each axis in turn."""
        source, target = (spare, blurred) if len(self.neighbours) % 2 else (blurred, spare)
        source.fill(0)
        _gather(splatted, self.originals, source)
        for neighbours in self.neighbours:
            _blur_axis(source, neighbours, target)
            source, target = target, source


class _Numbering:
    """A hash table that numbers codes from 1 in order of first appearance, which keeps neighbours close."""

    def __init__(self, codes: np.ndarray, numbers: np.ndarray) -> None:
        self._table = np.zeros(1 << (3 * len(codes) // 2).bit_length(), np.uint32)
        distinct = np.empty(len(codes) + 1, np.int64)
        self.codes = distinct[: _number(codes, self._table, distinct, numbers) + 1]

    def link(self, step: int, neighbours: np.ndarray) -> None:
        _link(self._table, self.codes, step, neighbours)


@compiled
def _enclose(
    colours: np.ndarray,
    first_pixel: int,
    width: int,
    projection: tuple[tuple[int, ...], ...],
    strides: tuple[int, ...],
    fractions: np.ndarray,
    codes: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Each pixel's simplex. The tuples make the dimension a constant, so the short loops unroll."""
    dimensions = len(strides)
    y, x = first_pixel // width, first_pixel % width
    for pixel in range(len(colours)):
        red, green, blue = colours[pixel, 0], colours[pixel, 1], colours[pixel, 2]
        code = 0
        for axis in range(dimensions):
            row = projection[axis]
            position = row[0] * x + row[1] * y + row[2] * red + row[3] * green + row[4] * blue
            code += (position >> FRACTION_BITS) * strides[axis]
            # The axis rides in the three lowest bits through the sort.
            fractions[axis] = (position & (ONE - 1)) << 3 | axis
        for last in range(1, dimensions):
            for axis in range(last, 0, -1):
                left, right = fractions[axis - 1], fractions[axis]
                fractions[axis - 1], fractions[axis] = max(left, right), min(left, right)
        above = ONE
        for corner in range(dimensions):
            fraction, axis = fractions[corner] >> 3, fractions[corner] & 7
            codes[pixel, corner], weights[pixel, corner] = code, (above - fraction) / ONE
            code, above = code + strides[axis], fraction
        codes[pixel, dimensions], weights[pixel, dimensions] = code, above / ONE
        x += 1
        if x == width:
            x, y = 0, y + 1


@njit(inline="always")
def _slot(table: np.ndarray, distinct: np.ndarray, code: int) -> np.uint64:
    """Where a code is, or else where it belongs: Fibonacci hashing with linear probing."""
    mask = np.uint64(len(table) - 1)
    slot = (np.uint64(code) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)) & mask
    while table[slot] and distinct[table[slot]] != code:
        slot = (slot + np.uint64(1)) & mask
    return slot


@compiled
def _number(codes: np.ndarray, table: np.ndarray, distinct: np.ndarray, numbers: np.ndarray) -> int:
    count = 0
    for index in range(len(codes)):
        slot = _slot(table, distinct, codes[index])
        if not table[slot]:
            count += 1
            table[slot], distinct[count] = count, codes[index]
        numbers[index] = table[slot]
    return count


@compiled
def _link(table: np.ndarray, distinct: np.ndarray, step: int, neighbours: np.ndarray) -> None:
    for vertex in range(1, len(distinct)):
        ahead = table[_slot(table, distinct, distinct[vertex] + step)]
        neighbours[vertex, 0], neighbours[ahead, 1] = ahead, vertex
    neighbours[0, 1] = 0


@compiled
def _join(
    first_copy: int,
    originals: np.ndarray,
    copies: np.ndarray,
    vertices: np.ndarray,
    weights: np.ndarray,
    mass: np.ndarray,
) -> None:
    """Turn a band's own numbers into the image's, and splat a 1 from each of its pixels."""
    for index in range(len(copies)):
        copy = np.uint32(first_copy + copies[index] - 1)
        copies[index], vertices[index] = copy, originals[copy]
        mass[copy, 0] += weights[index]


@compiled
def _normalise(density: np.ndarray, kernel_weight: float, vertices: np.ndarray, weights: np.ndarray) -> None:
    for pixel in range(len(weights)):
        row_sum = 0.0
        for corner in range(weights.shape[1]):
            row_sum += weights[pixel, corner] * density[vertices[pixel, corner], 0]
        scale = (kernel_weight / row_sum) ** 0.5
        for corner in range(weights.shape[1]):
            weights[pixel, corner] *= scale


@compiled
def _gather(splatted: np.ndarray, originals: np.ndarray, values: np.ndarray) -> None:
    for copy in range(len(originals)):
        vertex = originals[copy]
        lanes.store(values, vertex, lanes.load(values, vertex) + lanes.load(splatted, copy))
        lanes.store(splatted, copy, lanes.spread(0))


@compiled
def _blur_axis(source: np.ndarray, neighbours: np.ndarray, target: np.ndarray) -> None:
    for vertex in range(len(neighbours)):
        sides = lanes.load(source, neighbours[vertex, 0]) + lanes.load(source, neighbours[vertex, 1])
        lanes.store(target, vertex, lanes.load(source, vertex) + sides * lanes.spread(0.5))
