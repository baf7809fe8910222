"""The fastest that a device multiplies matrices, measured rather than read from a data sheet."""

from functools import cache, partial

import torch
from torch.nn import functional as F

from segrepro.hardware import PRECISIONS, Hardware
from segrepro.profiling.timing import stopwatch_for, time_once

_SIDES = (256, 512, 1024, 2048, 4096, 8192)
_LONG_ENOUGH_SECONDS = 0.015
_TRIES = 6


def matmul_peak(hardware: Hardware) -> float:
    """FLOPs a second at the hardware's precision: the best of square products of growing size."""
    with hardware.arithmetic():
        return _measured(hardware, torch.get_num_threads())


@cache
def _measured(hardware: Hardware, _threads: int) -> float:
    watch, best = stopwatch_for(hardware.device), 0.0
    generator = torch.Generator(hardware.device).manual_seed(0)
    for side in _SIDES:
        left, right = torch.randn(
            (2, side, side), generator=generator, dtype=PRECISIONS[hardware.precision], device=hardware.device
        )
        # The same product as a 1×1 convolution runs in the library that networks use, which may be the
        # faster one: cuDNN in place of cuBLAS on a GPU, and oneDNN in place of MKL on a CPU.
        cells = left.view(1, 16, side // 16, side).permute(0, 3, 1, 2)
        forms = partial(torch.mm, left, right), partial(F.conv2d, cells, right.view(side, side, 1, 1))
        fastest = [min(time_once(form, watch) for _ in range(_TRIES)) for form in forms]
        best = max(best, 2 * side**3 / min(fastest))
        if max(fastest) >= _LONG_ENOUGH_SECONDS:
            break
    return best
