"""The weight gradient of a depthwise convolution, for which oneDNN has no quick kernel on AVX2."""

from functools import reduce

import numpy as np
import torch
from torch import Tensor

from segrepro.kernels._lanes import LANES, kernel, load, multiply_add, splat, store
from segrepro.kernels._threads import parallel_map
from segrepro.kernels.convolution.calls import Call, as_cells

_LEAST_PRODUCTS = 2**22


def gains(call: Call) -> bool:
    """oneDNN is quick enough up to 3×3."""
    is_depthwise = call.weight.shape[:2] == (call.groups, 1) and not call.groups % LANES
    return (
        is_depthwise
        and call.stride == 1
        and call.kernel > 3
        and call.weight.numel() * call.cells >= _LEAST_PRODUCTS
    )


def weight_gradient(call: Call, upstream: Tensor) -> Tensor:
    features, errors = as_cells(call.features), as_cells(upstream)

    def of_image(image: int) -> np.ndarray:
        taps = np.zeros((call.kernel, call.kernel, call.groups), np.float32)
        _add_taps(features[image], errors[image], *call.padding, call.dilation, taps)
        return taps

    total = reduce(np.add, parallel_map(of_image, range(len(features))))
    return torch.empty_like(call.weight).copy_(torch.from_numpy(total).permute(2, 0, 1)[:, None])


@kernel
def _add_taps(
    features: np.ndarray, errors: np.ndarray, top: int, left: int, dilation: int, taps: np.ndarray
) -> None:
    """One image. A few rows of it stay in the cache for all of their taps."""
    height, width, channels = features.shape
    for y in range(len(errors)):
        for row in range(len(taps)):
            source = y + row * dilation - top
            for c in range(0, channels if 0 <= source < height else 0, LANES):
                for column in range(len(taps)):
                    shift, sums = column * dilation - left, splat(0)
                    for x in range(max(0, -shift), min(errors.shape[1], width - shift)):
                        sums = multiply_add(
                            load(features, (source, x + shift, c)), load(errors, (y, x, c)), sums
                        )
                    store(taps, (row, column, c), load(taps, (row, column, c)) + sums)
