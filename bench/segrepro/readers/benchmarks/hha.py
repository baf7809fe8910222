"""The HHA encoding of depth, by Gupta et al. (ECCV 2014).

Camera axes: x right, y down, z forward. Normals point away from the camera, so a floor's is gravity.
"""

from typing import NamedTuple

import numpy as np

_ANGLE_RADIUS = 3
_GRAVITY_RADIUS = 10
_GRAVITY_TOLERANCES_DEGREES = (45,) * 5 + (15,) * 5
_GRAVITY_STRIDE = 4
"""Normals fitted to 21×21 windows barely change over four pixels, so the rest would add only time."""
_FLOOR_AT_LEAST_CM = 90
_UNSEEN_FLOOR_CM = 130
"""How far below the camera the floor is taken to be, when nothing in view is low enough to be it."""


class Camera(NamedTuple):
    """A pinhole camera, in pixels. The first pixel's centre is at (0, 0)."""

    focal_x: float
    focal_y: float
    centre_x: float
    centre_y: float


def encode_hha(metres: np.ndarray, camera: Camera, measured: np.ndarray | None = None) -> np.ndarray:
    """(H, W, 3) uint8: disparity, height above the floor in cm, and degrees from gravity plus 38.

    `measured` marks the pixels that the sensor saw. Depth filled in elsewhere is not used to fit normals.
    """
    centimetres = np.nan_to_num(metres.astype(np.float64) * 100, posinf=0).clip(0)
    rows, columns = centimetres.shape
    x = ((np.arange(columns) - camera.centre_x) / camera.focal_x)[None, :]
    y = ((np.arange(rows) - camera.centre_y) / camera.focal_y)[:, None]
    measured = centimetres > 0 if measured is None else measured & (centimetres > 0)

    moments = _moments(centimetres, measured)
    down = gravity(_normals(moments, camera, _GRAVITY_RADIUS, _GRAVITY_STRIDE).reshape(3, -1).T)
    cosine = np.tensordot(down, _normals(moments, camera, _ANGLE_RADIUS, 1), axes=1)
    # The original gives 180° to a pixel that has no normal.
    degrees = np.degrees(np.arccos(np.nan_to_num(cosine, nan=-1).clip(-1, 1)))

    below_camera = centimetres * (down[0] * x + down[1] * y + down[2])
    lowest = below_camera.max()
    floor = lowest if lowest >= _FLOOR_AT_LEAST_CM else _UNSEEN_FLOOR_CM

    encoded = np.empty((rows, columns, 3), np.uint8)
    for index, values in enumerate((31_000 / centimetres.clip(100), floor - below_camera, degrees + 38)):
        encoded[..., index] = np.rint(values).clip(0, 255)
    return encoded


def gravity(normals: np.ndarray) -> np.ndarray:
    """The unit vector most nearly along the floors' and across the walls' (n, 3) normals (CVPR 2013, 3)."""
    normals = normals[np.isfinite(normals).all(axis=1)]
    down = np.array([0.0, 1.0, 0.0])
    for tolerance in np.radians(_GRAVITY_TOLERANCES_DEGREES):
        alignment = np.abs(normals @ down)
        floors, walls = normals[alignment > np.cos(tolerance)], normals[alignment < np.sin(tolerance)]
        costs, directions = np.linalg.eigh(walls.T @ walls - floors.T @ floors)
        # A lone wall leaves a whole plane of best directions: stay with the one nearest the last guess.
        best = directions[:, costs <= costs[0] + 1e-6 * len(normals)]
        nearest = best @ (best.T @ down)
        if (length := np.linalg.norm(nearest)) > 0:
            down = nearest / length
    return down


def _moments(depth: np.ndarray, measured: np.ndarray) -> np.ndarray:
    """(9, H+1, W+1) summed-area tables of what a least-squares plane needs."""
    rows, columns = depth.shape
    # Pixel coordinates are whole numbers, so the first six tables, which decide solvability, are exact.
    u, v = np.arange(columns)[None, :], np.arange(rows)[:, None]
    disparity = np.divide(1, depth, out=np.zeros_like(depth), where=measured)
    terms = [(measured, factor) for factor in (1, u, v, u * u, u * v, v * v)]
    terms += [(disparity, factor) for factor in (1, u, v)]
    tables = np.zeros((len(terms), rows + 1, columns + 1))
    for table, (values, factor) in zip(tables, terms, strict=True):
        np.cumsum(values * factor, axis=1, out=table[1:, 1:])
    for row in range(1, rows):  # Several times faster than cumsum down the columns.
        tables[:, row + 1] += tables[:, row]
    return tables


def _normals(moments: np.ndarray, camera: Camera, radius: int, stride: int) -> np.ndarray:
    """(3, h, w) unit normals of planes fitted around every `stride`-th pixel; NaN where none fits.

    On a plane, 1/z is linear in the pixel's position. Fitting it so matches a depth camera's errors.
    """
    sums = moments
    for axis in (1, 2):
        size = sums.shape[axis] - 1
        centres = np.arange(0, size, stride)
        first, last = (centres - radius).clip(0), (centres + radius + 1).clip(max=size)
        sums = sums.take(last, axis) - sums.take(first, axis)
    n, u, v, uu, uv, vv, d, du, dv = sums
    uu, uv, vv = n * uu - u * u, n * uv - u * v, n * vv - v * v
    du, dv = n * du - d * u, n * dv - d * v
    determinant = uu * vv - uv * uv
    determinant[determinant <= 0] = np.nan
    slope_u, slope_v = (vv * du - uv * dv) / determinant, (uu * dv - uv * du) / determinant
    on_axis = (d + slope_u * (n * camera.centre_x - u) + slope_v * (n * camera.centre_y - v)) / n.clip(1)
    normals = np.stack([slope_u * camera.focal_x, slope_v * camera.focal_y, on_axis])
    return normals / np.sqrt(np.einsum("kij,kij->ij", normals, normals))
