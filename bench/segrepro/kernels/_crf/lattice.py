"""The permutohedral lattice of one kernel, on the CPU.

The image is cut into bands, and each band splats onto its own *copies* of the vertices that it touches.
Copies are summed in a fixed order, so threads share nothing and their number cannot change a result.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from segrepro.kernels._crf.geometry import FRACTION_BITS, ONE, GaussianKernel
from segrepro.kernels._crf.rows import LOOKAHEAD, prefetch, table
from segrepro.kernels._lanes import kernel, load, multiply_add, splat, store, subroutine

# Calls a function on every item, perhaps from several threads, and returns the results in order.
Each = Callable[[Callable[[Any], Any], Iterable[Any]], list[Any]]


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
    # For each axis, the vertices in unbroken lines along it, one line after another. Each is listed as twice
    # its number, plus 1 if it continues a line. Blurring leaves a lone vertex as it is, so it is left out.
    lines: list[np.ndarray]
    # (blocks, copies, LANES) and (blocks, vertices + 1, LANES). Both start at zero.
    splatted: np.ndarray
    blurred: np.ndarray

    @classmethod
    def build(
        cls, image: np.ndarray, gaussian: GaussianKernel, blocks: int, bands: list[slice], each: Each
    ) -> "Lattice":
        colours, corners = image.reshape(-1, 3), len(gaussian.steps)
        copies, vertices = np.empty((2, len(colours), corners), np.uint32)
        weights = np.empty(copies.shape, np.float32)

        def locate(band: slice) -> np.ndarray:
            codes = np.empty(copies[band].shape, np.int64)
            fractions = np.empty(len(gaussian.strides), np.int64)
            where = band.start, image.shape[1], gaussian.projection, gaussian.strides
            _enclose(colours[band], *where, fractions, codes, weights[band])
            return _Numbering(codes.ravel(), copies[band].ravel()).codes[1:].copy()

        band_codes = each(locate, bands)
        firsts = np.cumsum([0, *map(len, band_codes)])
        originals = np.empty(firsts[-1], np.uint32)
        numbering = _Numbering(np.concatenate(band_codes), originals)
        lines = each(numbering.lines, gaussian.steps)
        splatted, blurred = table(blocks, len(originals)), table(blocks, len(numbering.codes))
        lattice = cls(copies, vertices, weights, originals, lines, splatted, blurred)

        def splat_ones(index: int) -> None:
            band = bands[index]
            joined = copies[band].ravel(), vertices[band].ravel(), weights[band].ravel()
            _join(firsts[index], originals, *joined, splatted[0])

        splatted.fill(0)
        each(splat_ones, range(len(bands)))
        lattice.blur(block=0)
        each(lambda band: _normalise(blurred[0], gaussian.weight, vertices[band], weights[band]), bands)
        blurred.fill(0)
        return lattice

    def blur(self, block: int) -> None:
        """Sum what was splatted on each vertex, blur it along each axis in turn, and clear the copies."""
        _gather(self.splatted[block], self.originals, self.blurred[block])
        for lines in self.lines:
            _blur_lines(self.blurred[block], lines)


class _Numbering:
    """A hash table that numbers codes from 1 in order of first appearance, which keeps neighbours close."""

    def __init__(self, codes: np.ndarray, numbers: np.ndarray) -> None:
        self._slots = np.zeros(1 << (3 * len(codes) // 2).bit_length(), np.uint32)
        distinct = np.empty(len(codes) + 1, np.int64)
        self.codes = distinct[: _number(codes, self._slots, distinct, numbers) + 1]

    def lines(self, step: int) -> np.ndarray:
        ahead, lines = np.zeros((2, len(self.codes) + 1), np.uint32)
        followers = np.zeros(len(self.codes), np.bool_)
        # The last entry is vertex 0, which ends the last line.
        return lines[: _trace(self._slots, self.codes, step, ahead, followers, lines) + 1].copy()


@kernel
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
            # The axis rides in the three lowest bits through the sort, so that the earlier wins a tie.
            fractions[axis] = (position & (ONE - 1)) << 3 | (7 - axis)
        for last in range(1, dimensions):
            for axis in range(last, 0, -1):
                left, right = fractions[axis - 1], fractions[axis]
                fractions[axis - 1], fractions[axis] = max(left, right), min(left, right)
        above = ONE
        for corner in range(dimensions):
            fraction, axis = fractions[corner] >> 3, 7 - (fractions[corner] & 7)
            codes[pixel, corner], weights[pixel, corner] = code, (above - fraction) / ONE
            code, above = code + strides[axis], fraction
        codes[pixel, dimensions], weights[pixel, dimensions] = code, above / ONE
        x += 1
        if x == width:
            x, y = 0, y + 1


@subroutine
def _slot(slots: np.ndarray, distinct: np.ndarray, code: int) -> np.uint64:
    """Where a code is, or else where it belongs: Fibonacci hashing with linear probing."""
    mask = np.uint64(len(slots) - 1)
    slot = (np.uint64(code) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)) & mask
    while slots[slot] and distinct[slots[slot]] != code:
        slot = (slot + np.uint64(1)) & mask
    return slot


@kernel
def _number(codes: np.ndarray, slots: np.ndarray, distinct: np.ndarray, numbers: np.ndarray) -> int:
    count = 0
    for index in range(len(codes)):
        slot = _slot(slots, distinct, codes[index])
        if not slots[slot]:
            count += 1
            slots[slot], distinct[count] = count, codes[index]
        numbers[index] = slots[slot]
    return count


@kernel
def _trace(
    slots: np.ndarray,
    distinct: np.ndarray,
    step: int,
    ahead: np.ndarray,
    followers: np.ndarray,
    lines: np.ndarray,
) -> int:
    for vertex in range(1, len(distinct)):
        ahead[vertex] = slots[_slot(slots, distinct, distinct[vertex] + step)]
        followers[ahead[vertex]] = True
    count = 0
    for head in range(1, len(distinct)):
        if ahead[head] and not followers[head]:
            vertex = head
            while vertex:
                lines[count] = 2 * vertex + (vertex != head)
                vertex, count = ahead[vertex], count + 1
    return count


@kernel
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


@kernel
def _normalise(density: np.ndarray, kernel_weight: float, vertices: np.ndarray, weights: np.ndarray) -> None:
    for pixel in range(len(weights)):
        row_sum = 0.0
        for corner in range(weights.shape[1]):
            row_sum += weights[pixel, corner] * density[vertices[pixel, corner], 0]
        scale = (kernel_weight / row_sum) ** 0.5
        for corner in range(weights.shape[1]):
            weights[pixel, corner] *= scale


@kernel
def _gather(splatted: np.ndarray, originals: np.ndarray, values: np.ndarray) -> None:
    store(values, (0, 0), splat(0))
    newest = 0
    for copy in range(len(originals)):
        # Vertices are numbered as they first appear, so a higher number than any before is a first copy.
        prefetch(values, originals[min(copy + LOOKAHEAD, len(originals) - 1)])
        vertex, value = originals[copy], load(splatted, (copy, 0))
        if vertex <= newest:
            value = value + load(values, (vertex, 0))
        store(values, (vertex, 0), value)
        store(splatted, (copy, 0), splat(0))
        newest = max(newest, vertex)


@kernel
def _blur_lines(values: np.ndarray, lines: np.ndarray) -> None:
    """Add half of each neighbour. Memory traffic bounds the speed, so this works in place."""
    here = result = load(values, (lines[0] >> 1, 0))
    for index in range(1, len(lines)):
        prefetch(values, lines[min(index + LOOKAHEAD, len(lines) - 1)] >> 1)
        following = load(values, (lines[index] >> 1, 0))
        share = splat(np.float32(lines[index] & 1) * np.float32(0.5))
        store(values, (lines[index - 1] >> 1, 0), multiply_add(following, share, result))
        here, result = following, multiply_add(here, share, following)
