"""Mean-field inference on the CPU.

Classes lie in *blocks* of one SIMD vector each. An iteration has two stages: each band of the image slices,
takes the softmax and splats in one sweep, then each block is blurred. The beliefs are stored only at the end.

The threads are Python's, started for each call, and run compiled code without the GIL. That needs no torch,
and unlike an OpenMP pool it is safe in a forked worker.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, product
from typing import Any

import numba
import numpy as np

from segrepro.kernels._crf.geometry import Kernels
from segrepro.kernels._crf.lattice import Each, Lattice
from segrepro.kernels._crf.rows import LOOKAHEAD, prefetch, table
from segrepro.kernels._lanes import (
    LANES,
    exp2,
    kernel,
    largest,
    load,
    maximum,
    multiply_add,
    padded,
    splat,
    store,
    subroutine,
    total,
)

MOST_BANDS = 8
BAND_PIXELS = 32_768
# Small enough that a tile's scores stay in cache between the steps of the softmax.
TILE_PIXELS = 200
SPATIAL_CORNERS, BILATERAL_CORNERS = 3, 6
LOG2_E = math.log2(math.e)

# A band's indices into a lattice, their weights, and the values that they index, for every block.
Links = tuple[np.ndarray, np.ndarray, np.ndarray]


def infer(
    image: np.ndarray,
    probabilities: np.ndarray,
    kernels: Kernels,
    iterations: int,
    threads: int | None,
) -> np.ndarray:
    pixels = probabilities[0].size
    # A power of two shares out evenly among the usual numbers of cores.
    count = min(MOST_BANDS, 1 << (pixels // (2 * BAND_PIXELS)).bit_length())
    bands = [slice(*ends) for ends in pairwise(pixels * index // count for index in range(count + 1))]
    # The copy is contiguous and writable, so the compiled code meets one kind of array.
    job = image.copy(), probabilities.reshape(-1, pixels), kernels, iterations, bands
    threads = min(threads or numba.config.NUMBA_NUM_THREADS, count)
    if threads == 1:
        beliefs = _mean_field(*job, lambda work, items: list(map(work, items)))
    else:
        with ThreadPoolExecutor(threads) as pool:
            beliefs = _mean_field(*job, lambda work, items: list(pool.map(work, items)))
    return beliefs.reshape(probabilities.shape)


def _mean_field(
    image: np.ndarray,
    probabilities: np.ndarray,
    kernels: Kernels,
    iterations: int,
    bands: list[slice],
    each: Each,
) -> np.ndarray:
    classes, pixels = probabilities.shape
    blocks = padded(classes) // LANES
    spatial, bilateral = lattices = [Lattice.build(image, one, blocks, bands, each) for one in kernels]
    prior, beliefs = table(blocks, pixels), np.empty((classes, pixels), np.float32)
    each(lambda band: _take_logarithms(probabilities[:, band], prior[:, band]), bands)

    def sweep(band: slice, last: bool = False) -> None:
        sources = [(one.vertices[band], one.weights[band], one.blurred) for one in lattices]
        targets = [(one.copies[band], one.weights[band], one.splatted) for one in lattices]
        tile, scale = table(blocks, TILE_PIXELS), table(TILE_PIXELS)
        _sweep(prior, band.start, band.stop - band.start, *sources, *targets, tile, scale, last, beliefs)

    for _ in range(iterations):
        each(sweep, bands)
        # The larger lattice starts first, so that the threads finish together.
        each(lambda task: Lattice.blur(*task), product((bilateral, spatial), range(blocks)))
    each(lambda band: sweep(band, last=True), bands)
    return beliefs


def _take_logarithms(probabilities: np.ndarray, prior: np.ndarray) -> None:
    """From (C, pixels) into (blocks, pixels, LANES). Lanes past the last class hold impossible classes."""
    prior[-1].fill(-np.inf)
    for block, rows in enumerate(prior):
        classes = probabilities[block * LANES : (block + 1) * LANES]
        with np.errstate(divide="ignore"):
            rows[:, : len(classes)] = np.log(classes).T


@kernel
def _sweep(
    prior: np.ndarray,
    first_pixel: int,
    pixels: int,
    spatial_source: Links,
    bilateral_source: Links,
    spatial_target: Links,
    bilateral_target: Links,
    tile: np.ndarray,
    scale: np.ndarray,
    last: bool,
    beliefs: np.ndarray,
) -> None:
    """Update a band's beliefs from the blurred values, then splat them or, the last time, write them out."""
    blocks = len(prior)
    for start in range(0, pixels, TILE_PIXELS):
        count = min(TILE_PIXELS, pixels - start)
        for block in range(blocks):
            for at in range(count):
                prefetch(prior, block * prior.shape[1] + first_pixel + start + at + LOOKAHEAD)
                score = load(prior, (block, first_pixel + start + at, 0))
                score = _slice(spatial_source, SPATIAL_CORNERS, block, start + at, score)
                score = _slice(bilateral_source, BILATERAL_CORNERS, block, start + at, score)
                store(tile, (block, at, 0), score)
        _softmax(tile, count, scale)
        if last:
            for label in range(len(beliefs)):
                block, lane = label // LANES, label % LANES
                for at in range(count):
                    beliefs[label, first_pixel + start + at] = tile[block, at, lane] * scale[at, 0]
            continue
        for block in range(blocks):
            for at in range(count):
                belief = load(tile, (block, at, 0)) * load(scale, (at, 0))
                _splat(spatial_target, SPATIAL_CORNERS, block, start + at, belief)
                _splat(bilateral_target, BILATERAL_CORNERS, block, start + at, belief)


@subroutine
def _slice(source: Links, corners: int, block: int, pixel: int, score: Any) -> Any:
    vertices, weights, values = source
    now, later = np.uint64(pixel), np.uint64(min(pixel + LOOKAHEAD, len(weights) - 1))
    for corner in range(corners):
        prefetch(values, block * values.shape[1] + vertices[later, corner])
        value = load(values, (block, vertices[now, corner], 0))
        score = multiply_add(value, splat(weights[now, corner]), score)
    return score


@subroutine
def _splat(target: Links, corners: int, block: int, pixel: int, belief: Any) -> None:
    copies, weights, values = target
    now, later = np.uint64(pixel), np.uint64(min(pixel + LOOKAHEAD, len(weights) - 1))
    for corner in range(corners):
        prefetch(values, block * values.shape[1] + copies[later, corner])
        row = block, copies[now, corner], 0
        store(values, row, multiply_add(belief, splat(weights[now, corner]), load(values, row)))


@subroutine
def _softmax(tile: np.ndarray, count: int, scale: np.ndarray) -> None:
    """Take the softmax in place, up to a factor that is left in `scale`."""
    for at in range(count):
        top = load(tile, (0, at, 0))
        for block in range(1, len(tile)):
            top = maximum(top, load(tile, (block, at, 0)))
        store(scale, (at, 0), splat(largest(top)))
    for at in range(count):
        powers = splat(0)
        for block in range(len(tile)):
            power = exp2((load(tile, (block, at, 0)) - load(scale, (at, 0))) * splat(LOG2_E))
            store(tile, (block, at, 0), power)
            powers = powers + power
        store(scale, (at, 0), splat(np.float32(1) / total(powers)))
