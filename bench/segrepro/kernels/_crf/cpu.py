"""Mean-field inference on the CPU.

Classes lie in *blocks* of one SIMD vector each. An iteration has two stages: each band of the image slices,
takes the softmax and splats in one sweep, then each block is blurred. The beliefs are stored only at the end.

The threads are Python's, running compiled code without the GIL. Numba's own pool is unsafe to enter from
several threads unless TBB or OpenMP is installed, and its OpenMP can clash with torch's.
"""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, product

import numba
import numpy as np

from segrepro.kernels._crf import lanes
from segrepro.kernels._crf.geometry import GaussianKernel
from segrepro.kernels._crf.lattice import Each, Lattice, compiled

MOST_BANDS = 8
BAND_PIXELS = 32_768
# Small enough that a tile's scores stay in cache between the steps of the softmax.
TILE_PIXELS = 64
SPATIAL_CORNERS, BILATERAL_CORNERS = 3, 6

# A lattice's (copies or vertices, weights) for a band, and its values for every block.
Links = tuple[np.ndarray, np.ndarray, np.ndarray]


def infer(
    image: np.ndarray,
    probabilities: np.ndarray,
    kernels: tuple[GaussianKernel, GaussianKernel],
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
    kernels: tuple[GaussianKernel, GaussianKernel],
    iterations: int,
    bands: list[slice],
    each: Each,
) -> np.ndarray:
    lattices = [Lattice.build(image, kernel, bands, each) for kernel in kernels]
    blocks = -(-len(probabilities) // lanes.WIDTH)
    splatted = [lanes.zeros(blocks, len(lattice.originals)) for lattice in lattices]
    blurred = [lanes.zeros(blocks, lattice.neighbours.shape[1]) for lattice in lattices]
    spare = [lanes.zeros(blocks, lattice.neighbours.shape[1]) for lattice in lattices]
    priors = each(lambda band: _logarithms(probabilities[:, band], blocks), bands)
    beliefs = np.empty(probabilities.shape, np.float32)

    def sweep(index: int, last: bool) -> None:
        band = bands[index]
        sources = [(one.vertices[band], one.weights[band], blurred[at]) for at, one in enumerate(lattices)]
        targets = [(one.copies[band], one.weights[band], splatted[at]) for at, one in enumerate(lattices)]
        tile, scale = lanes.zeros(blocks, TILE_PIXELS), lanes.zeros(TILE_PIXELS)
        _sweep(priors[index], *sources, *targets, tile, scale, last, beliefs, band.start)

    def blur(task: tuple[int, int]) -> None:
        at, block = task
        lattices[at].blur(splatted[at][block], blurred[at][block], spare[at][block])

    for _ in range(iterations):
        each(lambda index: sweep(index, last=False), range(len(bands)))
        # The bilateral lattice is the larger, so it starts first.
        each(blur, product((1, 0), range(blocks)))
    each(lambda index: sweep(index, last=True), range(len(bands)))
    return beliefs


def _logarithms(probabilities: np.ndarray, blocks: int) -> np.ndarray:
    """(C, pixels) to (blocks, pixels, WIDTH). Lanes past the last class are impossible classes."""
    logarithms = lanes.zeros(blocks, probabilities.shape[1])
    for block, out in enumerate(logarithms):
        classes = probabilities[block * lanes.WIDTH : (block + 1) * lanes.WIDTH]
        out[:, : len(classes)] = classes.T
    with np.errstate(divide="ignore"):
        return np.log(logarithms, out=logarithms)


@compiled
def _sweep(
    prior: np.ndarray,
    spatial_source: Links,
    bilateral_source: Links,
    spatial_target: Links,
    bilateral_target: Links,
    tile: np.ndarray,
    scale: np.ndarray,
    last: bool,
    beliefs: np.ndarray,
    first_pixel: int,
) -> None:
    """Update a band's beliefs from the blurred values, then splat them or, the last time, write them out."""
    blocks, pixels = prior.shape[0], prior.shape[1]
    for start in range(0, pixels, TILE_PIXELS):
        count = min(TILE_PIXELS, pixels - start)
        for block in range(blocks):
            for at in range(count):
                score = lanes.load(prior, block * pixels + start + at)
                score = score + _slice(spatial_source, SPATIAL_CORNERS, block, start + at)
                score = score + _slice(bilateral_source, BILATERAL_CORNERS, block, start + at)
                lanes.store(tile, block * TILE_PIXELS + at, score)
        _exponentiate(tile, count, scale)
        if last:
            for label in range(len(beliefs)):
                block, lane = label // lanes.WIDTH, label % lanes.WIDTH
                for at in range(count):
                    beliefs[label, first_pixel + start + at] = tile[block, at, lane] * scale[at, 0]
            continue
        for block in range(blocks):
            for at in range(count):
                belief = lanes.load(tile, block * TILE_PIXELS + at) * lanes.load(scale, at)
                _splat(spatial_target, SPATIAL_CORNERS, block, start + at, belief)
                _splat(bilateral_target, BILATERAL_CORNERS, block, start + at, belief)


@numba.njit(error_model="numpy", forceinline=True)
def _slice(source: Links, corners: int, block: int, pixel: int) -> lanes.Lanes:
    vertices, weights, values = source
    message = lanes.spread(0)
    for corner in range(corners):
        value = lanes.load(values, block * values.shape[1] + vertices[np.uint64(pixel), corner])
        message = message + value * lanes.spread(weights[np.uint64(pixel), corner])
    return message


@numba.njit(error_model="numpy", forceinline=True)
def _splat(target: Links, corners: int, block: int, pixel: int, belief: lanes.Lanes) -> None:
    copies, weights, values = target
    for corner in range(corners):
        row = block * values.shape[1] + copies[np.uint64(pixel), corner]
        share = belief * lanes.spread(weights[np.uint64(pixel), corner])
        lanes.store(values, row, lanes.load(values, row) + share)


@numba.njit(error_model="numpy", forceinline=True)
def _exponentiate(tile: np.ndarray, count: int, scale: np.ndarray) -> None:
    """A softmax in place, but for the factor left in `scale`."""
    for at in range(count):
        top = lanes.load(tile, at)
        for block in range(1, len(tile)):
            top = lanes.maximum(top, lanes.load(tile, block * TILE_PIXELS + at))
        lanes.store(scale, at, lanes.spread(lanes.largest(top)))
    for at in range(count):
        total = lanes.spread(0)
        for block in range(len(tile)):
            power = lanes.exp(lanes.load(tile, block * TILE_PIXELS + at) - lanes.load(scale, at))
            lanes.store(tile, block * TILE_PIXELS + at, power)
            total = total + power
        lanes.store(scale, at, lanes.spread(np.float32(1) / lanes.total(total)))
