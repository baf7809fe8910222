"""Winograd's F(4×4, 3×3) convolution (Lavin and Gray, 2016): 36 multiplications for a tile, not 144.

A tile of the output is Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A, for a 3×3 filter g and a 6×6 patch d. Summed over
channels, that is a matrix product in each of 36 planes. The polynomials are evaluated at 0, ±√½, ±√2
and ∞, which rounds less than the usual ±1 and ±2.

Maps are (N, H, W, channels), weights (P, 3, 3, Q), and every channel count is a multiple of LANES.
A row of `tiles` is (image, top, left) in the output. A tile's cells are `dilation` apart.
"""

import numpy as np

from segrepro.kernels._lanes import (
    LANES,
    Lanes,
    kernel,
    load,
    multiply_add,
    splat,
    store,
    subroutine,
    total,
    transpose,
)
from segrepro.kernels._products import (
    CHUNK,
    CHUNK_LINES,
    SPARE_ROWS,
    multiply,
    multiply_transposed,
    prefetch,
)
from segrepro.kernels.convolution.finish import Packed, finished

TILE = 4
PLANES = 36
_NEAR, _FAR = 0.5**0.5, 2**0.5
_NEAR_SCALE, _FAR_SCALE = -2 / 3, 1 / 6
_WEIGHT_PLANE = CHUNK + 1
"""Planes are an odd number of lines apart, so that they fall in different sets of the cache."""


@subroutine
def _plus(a: Lanes, factor: float, b: Lanes) -> Lanes:
    return multiply_add(splat(factor), b, a)


@subroutine
def _patch_rule(
    d0: Lanes, d1: Lanes, d2: Lanes, d3: Lanes, d4: Lanes, d5: Lanes, lines: np.ndarray, at: int, step: int
) -> None:
    """Bᵀ d."""
    store(lines, (at, 0), _plus(d0 + d4, -2.5, d2))
    store(lines, (at + 5 * step, 0), _plus(d1 + d5, -2.5, d3))
    even, odd = _plus(d4, -2.0, d2), _plus(d3, -2.0, d1)
    store(lines, (at + step, 0), _plus(even, _NEAR, odd))
    store(lines, (at + 2 * step, 0), _plus(even, -_NEAR, odd))
    even, odd = _plus(d4, -0.5, d2), _plus(d3, -0.5, d1)
    store(lines, (at + 3 * step, 0), _plus(even, _FAR, odd))
    store(lines, (at + 4 * step, 0), _plus(even, -_FAR, odd))


@subroutine
def _filter_rule(g0: Lanes, g1: Lanes, g2: Lanes, lines: np.ndarray, at: int, step: int) -> None:
    """G g."""
    store(lines, (at, 0), g0)
    even = splat(_NEAR_SCALE) * _plus(g0, 0.5, g2)
    store(lines, (at + step, 0), _plus(even, _NEAR_SCALE * _NEAR, g1))
    store(lines, (at + 2 * step, 0), _plus(even, -_NEAR_SCALE * _NEAR, g1))
    even = splat(_FAR_SCALE) * _plus(g0, 2.0, g2)
    store(lines, (at + 3 * step, 0), _plus(even, _FAR_SCALE * _FAR, g1))
    store(lines, (at + 4 * step, 0), _plus(even, -_FAR_SCALE * _FAR, g1))
    store(lines, (at + 5 * step, 0), g2)


@subroutine
def _tile_gradient_rule(
    y0: Lanes, y1: Lanes, y2: Lanes, y3: Lanes, lines: np.ndarray, at: int, step: int
) -> None:
    """A y."""
    store(lines, (at, 0), y0)
    even, odd = _plus(y0, 0.5, y2), _plus(y1, 0.5, y3)
    store(lines, (at + step, 0), _plus(even, _NEAR, odd))
    store(lines, (at + 2 * step, 0), _plus(even, -_NEAR, odd))
    even, odd = _plus(y0, 2.0, y2), _plus(y1, 2.0, y3)
    store(lines, (at + 3 * step, 0), _plus(even, _FAR, odd))
    store(lines, (at + 4 * step, 0), _plus(even, -_FAR, odd))
    store(lines, (at + 5 * step, 0), y3)


@subroutine
def _paired(lines: np.ndarray, at: int, step: int) -> tuple[Lanes, Lanes]:
    """The sum and the difference of two lines: the values at a point and at its negative."""
    a, b = load(lines, (at, 0)), load(lines, (at + step, 0))
    return a + b, a - b


@subroutine
def _tile_rule(lines: np.ndarray, at: int, step: int, target: np.ndarray, to: int, stride: int) -> None:
    """Aᵀ m."""
    near_sum, near = _paired(lines, at + step, step)
    far_sum, far = _paired(lines, at + 3 * step, step)
    store(target, (to, 0), load(lines, (at, 0)) + near_sum + far_sum)
    store(target, (to + stride, 0), _plus(splat(_NEAR) * near, _FAR, far))
    store(target, (to + 2 * stride, 0), _plus(splat(0.5) * near_sum, 2.0, far_sum))
    last = _plus(load(lines, (at + 5 * step, 0)), _NEAR / 2, near)
    store(target, (to + 3 * stride, 0), _plus(last, 2 * _FAR, far))


@subroutine
def _filter_gradient_rule(lines: np.ndarray, at: int, step: int) -> tuple[Lanes, Lanes, Lanes]:
    """Gᵀ m."""
    near_sum, near = _paired(lines, at + step, step)
    far_sum, far = _paired(lines, at + 3 * step, step)
    return (
        _plus(_plus(load(lines, (at, 0)), _NEAR_SCALE, near_sum), _FAR_SCALE, far_sum),
        _plus(splat(_NEAR_SCALE * _NEAR) * near, _FAR_SCALE * _FAR, far),
        _plus(_plus(load(lines, (at + 5 * step, 0)), _NEAR_SCALE / 2, near_sum), 2 * _FAR_SCALE, far_sum),
    )


@subroutine
def _cell(maps: np.ndarray, image: int, y: int, x: int, channel: int) -> Lanes:
    if np.uint64(y) < np.uint64(maps.shape[1]) and np.uint64(x) < np.uint64(maps.shape[2]):
        prefetch(maps, (image, y, x, channel + 2 * LANES))
        return load(maps, (image, y, x, channel))
    return splat(0.0)


@subroutine
def _transform_patch(
    maps: np.ndarray,
    image: int,
    top: int,
    left: int,
    dilation: int,
    channel: int,
    spare: np.ndarray,
    lines: np.ndarray,
    at: int,
    plane: int,
) -> None:
    for i in range(6):
        y = top + i * dilation
        _patch_rule(
            _cell(maps, image, y, left, channel),
            _cell(maps, image, y, left + dilation, channel),
            _cell(maps, image, y, left + 2 * dilation, channel),
            _cell(maps, image, y, left + 3 * dilation, channel),
            _cell(maps, image, y, left + 4 * dilation, channel),
            _cell(maps, image, y, left + 5 * dilation, channel),
            spare,
            i,
            6,
        )
    for j in range(6):
        k = 6 * j
        d0, d1, d2 = load(spare, (k, 0)), load(spare, (k + 1, 0)), load(spare, (k + 2, 0))
        d3, d4, d5 = load(spare, (k + 3, 0)), load(spare, (k + 4, 0)), load(spare, (k + 5, 0))
        _patch_rule(d0, d1, d2, d3, d4, d5, lines, at + j * plane, 6 * plane)


@subroutine
def _transform_filters(
    weights: np.ndarray,
    transposed: bool,
    channel: int,
    output: int,
    spare: np.ndarray,
    filters: np.ndarray,
    at: int,
) -> None:
    """LANES input channels of LANES outputs. `spare` holds their taps, and after them half a transform."""
    half = 9 * LANES
    for tap in range(9):
        if transposed:
            for lane in range(LANES):
                index = channel + lane, 2 - tap // 3, 2 - tap % 3
                prefetch(weights, (*index, output + LANES))
                store(spare, (tap * LANES + lane, 0), load(weights, (*index, output)))
        else:
            for lane in range(LANES):
                prefetch(weights, (output + lane, tap // 3, tap % 3, channel + 2 * LANES))
            corner = output, tap // 3, tap % 3, channel
            transpose(weights, corner, 9 * weights.shape[3], LANES, spare, (tap * LANES, 0))
    for lane in range(LANES):
        for i in range(3):
            k = 3 * i * LANES + lane
            g0, g1, g2 = load(spare, (k, 0)), load(spare, (k + LANES, 0)), load(spare, (k + 2 * LANES, 0))
            _filter_rule(g0, g1, g2, spare, half + i, 3)
        for j in range(6):
            k = half + 3 * j
            g0, g1, g2 = load(spare, (k, 0)), load(spare, (k + 1, 0)), load(spare, (k + 2, 0))
            _filter_rule(g0, g1, g2, filters, at + lane + j * _WEIGHT_PLANE, 6 * _WEIGHT_PLANE)


def convolve_lines(block: int, channels: int) -> tuple[int, ...]:
    """The sizes of the buffers that `convolve` needs."""
    patches = -(-channels // CHUNK) * PLANES * (block * CHUNK_LINES + 1) + SPARE_ROWS * CHUNK_LINES
    return patches, PLANES * _WEIGHT_PLANE, PLANES * (block + SPARE_ROWS + 1), 11 * LANES


@kernel
def convolve(
    maps: np.ndarray,
    weights: np.ndarray,
    transposed: bool,
    padding: tuple[int, int],
    dilation: int,
    tiles: np.ndarray,
    outputs: tuple[int, int],
    block: int,
    finish: Packed,
    result: np.ndarray,
    buffers: tuple[np.ndarray, ...],
) -> float:
    """Fill the `tiles` of the range `outputs` of channels. Returns a number that is finite if all they are.

    The input channels are the weights' Q or, if `transposed`, their P, with the taps reversed.
    """
    patches, filters, sums, spare = buffers
    channels, check = maps.shape[3], splat(0.0)
    for start in range(0, len(tiles), block):
        count = min(block, len(tiles) - start)
        plane, sum_plane = count * CHUNK_LINES + 1, count + SPARE_ROWS | 1
        for t in range(count):
            image, top, left = tiles[start + t, 0], tiles[start + t, 1], tiles[start + t, 2]
            for channel in range(0, channels, LANES):
                at = channel // CHUNK * PLANES * plane + t * CHUNK_LINES + channel % CHUNK // LANES
                y, x = top - padding[0], left - padding[1]
                _transform_patch(maps, image, y, x, dilation, channel, spare, patches, at, plane)
        for output in range(outputs[0], outputs[1], LANES):
            for chunk in range(0, channels, CHUNK):
                terms = min(CHUNK, channels - chunk)
                for term in range(0, terms, LANES):
                    _transform_filters(weights, transposed, chunk + term, output, spare, filters, term)
                for p in range(PLANES):
                    at = (chunk // CHUNK * PLANES + p) * plane
                    multiply(
                        patches, at, filters, p * _WEIGHT_PLANE, sums, p * sum_plane, count, terms, chunk > 0
                    )
            for t in range(count):
                image, top, left = tiles[start + t, 0], tiles[start + t, 1], tiles[start + t, 2]
                for j in range(6):
                    _tile_rule(sums, t + j * sum_plane, 6 * sum_plane, spare, j, 6)
                for i in range(TILE):
                    _tile_rule(spare, 6 * i, 1, spare, 24, 1)
                    for j in range(TILE):
                        y, x = top + i * dilation, left + j * dilation
                        if y < result.shape[1] and x < result.shape[2]:
                            value = load(spare, (24 + j, 0))
                            check += value
                            prefetch(result, (image, y, x, output + LANES))
                            store(
                                result, (image, y, x, output), finished(value, finish, (image, y, x, output))
                            )
    return total(check)


def weight_gradient_lines(block: int, outputs: int) -> tuple[int, ...]:
    """The sizes of the buffers that `weight_gradient` needs."""
    return outputs // LANES * PLANES * (block + 1), PLANES * (block + 1), PLANES * (LANES + 1), PLANES


@kernel
def weight_gradient(
    maps: np.ndarray,
    upstream: np.ndarray,
    padding: tuple[int, int],
    dilation: int,
    tiles: np.ndarray,
    channels: tuple[int, int],
    block: int,
    result: np.ndarray,
    buffers: tuple[np.ndarray, ...],
) -> float:
    """Fill the range `channels` of the (outputs, 3, 3, channels) gradient, summed over the `tiles`.

    Returns a number that is finite if all of them are.
    """
    gradients, patches, sums, spare = buffers
    outputs, check = upstream.shape[3], splat(0.0)
    for start in range(0, len(tiles), block):
        count = min(block, len(tiles) - start)
        plane = count | 1
        for t in range(count):
            image, top, left = tiles[start + t, 0], tiles[start + t, 1], tiles[start + t, 2]
            for output in range(0, outputs, LANES):
                for i in range(TILE):
                    y = top + i * dilation
                    _tile_gradient_rule(
                        _cell(upstream, image, y, left, output),
                        _cell(upstream, image, y, left + dilation, output),
                        _cell(upstream, image, y, left + 2 * dilation, output),
                        _cell(upstream, image, y, left + 3 * dilation, output),
                        spare,
                        i,
                        TILE,
                    )
                for j in range(6):
                    k, at = TILE * j, (output // LANES * PLANES + j) * plane + t
                    y0, y1 = load(spare, (k, 0)), load(spare, (k + 1, 0))
                    y2, y3 = load(spare, (k + 2, 0)), load(spare, (k + 3, 0))
                    _tile_gradient_rule(y0, y1, y2, y3, gradients, at, 6 * plane)
        for channel in range(channels[0], channels[1], LANES):
            for t in range(count):
                image, y, x = (
                    tiles[start + t, 0],
                    tiles[start + t, 1] - padding[0],
                    tiles[start + t, 2] - padding[1],
                )
                _transform_patch(maps, image, y, x, dilation, channel, spare, patches, t, plane)
            for output in range(0, outputs, LANES):
                for p in range(PLANES):
                    for lane in range(4 * p, 4 * p + 4):
                        prefetch(result, (output, 0, lane, channel))
                    at = (output // LANES * PLANES + p) * plane
                    multiply_transposed(gradients, at, patches, p * plane, sums, p * (LANES + 1), count)
                for lane in range(LANES):
                    for j in range(6):
                        g0, g1, g2 = _filter_gradient_rule(sums, lane + j * (LANES + 1), 6 * (LANES + 1))
                        store(spare, (j, 0), g0)
                        store(spare, (j + 6, 0), g1)
                        store(spare, (j + 12, 0), g2)
                    for i in range(3):
                        taps = _filter_gradient_rule(spare, 6 * i, 1)
                        for j in range(3):
                            index, value = (output + lane, i, j, channel), taps[j]
                            check += value
                            store(result, index, value + load(result, index) if start else value)
    return total(check)
