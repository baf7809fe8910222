"""Where pixels lie on the permutohedral lattice (Adams, Baek and Davis, 2010).

The lattice fills the plane of (d + 1)-vectors that sum to zero, and has d + 1 axes: (d + 1) e_k - 1.
We take the first d of them as a basis. Vertices are then the integer points, the last axis is
(-1, ..., -1), and the simplex around a point u is found by sorting: start at floor(u), and step once along
each axis in order of falling fractional part. The gaps between the sorted parts are the barycentric weights.

A vertex is named by one integer, its *code*: the dot product of its coordinates with mixed-radix strides.
Moving along an axis adds a constant to the code.
"""

import math
from dataclasses import dataclass

import numpy as np

from segrepro.errors import InputError

# Coordinates are fixed-point, so that every device puts a pixel on a boundary in the same simplex.
FRACTION_BITS = 30
ONE = 1 << FRACTION_BITS


@dataclass(frozen=True)
class GaussianKernel:
    """One pairwise term, laid over an image of a given size."""

    weight: float
    # d rows, which take (x, y, red, green, blue) to fixed-point lattice coordinates.
    projection: tuple[tuple[int, ...], ...]
    strides: tuple[int, ...]

    @classmethod
    def over(
        cls, size: tuple[int, int], weight: float, sigma: float, colour_sigma: float | None = None
    ) -> "GaussianKernel":
        sigmas = np.array([sigma] * 2 + ([] if colour_sigma is None else [colour_sigma] * 3), np.float64)
        dimensions = len(sigmas)
        projection = np.zeros((dimensions, 5))
        with np.errstate(over="ignore"):
            projection[:, :dimensions] = _to_lattice(dimensions) / sigmas
            # The margin holds a simplex's far corners and their neighbours.
            spans = np.ceil(np.abs(projection) @ (size[1], size[0], 256, 256, 256)) + 4
            too_fine = spans.prod() >= 2.0**62
        if too_fine:
            colour = "" if colour_sigma is None else f" and {colour_sigma:g} colour levels"
            raise InputError(
                f"dense_crf: a kernel of {sigma:g} pixels{colour} is too narrow for a {size[0]} × {size[1]} "
                "image. Raise its sigma: sigmas are in pixels, and in colour levels from 0 to 255."
            )
        return cls(
            float(weight),
            tuple(tuple(round(value * ONE) for value in row) for row in projection.tolist()),
            tuple(math.prod(map(int, spans[:axis])) for axis in range(dimensions)),
        )

    @property
    def steps(self) -> tuple[int, ...]:
        """What a move along each of the d + 1 axes adds to a code, in the order of blurring."""
        return (*self.strides, -sum(self.strides))


# Spatial, then bilateral.
Kernels = tuple[GaussianKernel, GaussianKernel]


def _to_lattice(dimensions: int) -> np.ndarray:
    """The (d, d) map from features, in standard deviations, to lattice coordinates."""
    plane = np.triu(np.ones((dimensions + 1, dimensions)))
    columns = np.arange(dimensions)
    plane[columns + 1, columns] = -(columns + 1)
    plane /= np.linalg.norm(plane, axis=0)
    # Splatting, blurring and slicing together have a variance of 2/3 (d + 1)² in the plane. The factor
    # d + 1 cancels against the length of the axes.
    return math.sqrt(2 / 3) * (plane[:-1] - plane[-1])
