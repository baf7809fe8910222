"""Running out of memory: recognise it, make room and try again, or name the setting to change."""

import gc
import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch

from segrepro.cards import GIB
from segrepro.errors import SegreproError
from segrepro.hardware import Hardware

T = TypeVar("T")
Item = TypeVar("Item")
Remedy = Callable[[], bool]
"""Lowers the memory that the next attempt needs. False if it has nothing more to give."""

_SIGNS = ("allocate memory", "not enough memory", "out of memory", "bad_alloc", "alloc_failed")
_CONTEXT_BYTES = GIB  # at most, for this process's own CUDA context and libraries


class OutOfMemoryError(SegreproError):
    """The message names the setting to change."""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError | OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in _SIGNS)


def making_room(attempt: Callable[[], T], *remedies: Remedy) -> T:
    """Call `attempt`. Each time that it runs out of memory, apply the first remedy that helps, and repeat."""
    while True:
        try:
            return attempt()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            traceback.clear_frames(error.__traceback__)  # they hold the attempt's tensors
            gc.collect()
            if not any(remedy() for remedy in remedies):
                raise


class Halving:
    """Works on batches whole until one runs out of memory, then in halves, then in quarters."""

    def __init__(self) -> None:
        self._parts = 1

    def map(self, work: Callable[[Sequence[Item]], T], batch: Sequence[Item]) -> Iterator[T]:
        """The result of each part. `work` must change nothing when it fails."""
        left = batch

        def part() -> Sequence[Item]:
            return left[: math.ceil(len(batch) / self._parts)]

        def halve() -> bool:
            divisible = len(part()) > 1
            self._parts *= 1 + divisible
            return divisible

        while left:
            yield making_room(lambda: work(part()), halve)
            left = left[len(part()) :]


@contextmanager
def advising(hardware: Hardware, task: str, advice: str, *, overrule: bool = False) -> Iterator[None]:
    """Turn torch's error into one that says what did not fit, and what to change.

    Of several, the innermost speaks, unless an outer one is to `overrule` it.
    """
    try:
        yield
    except (RuntimeError, OutOfMemoryError) as error:
        if not is_out_of_memory(error) or (isinstance(error, OutOfMemoryError) and not overrule):
            raise
        if hardware.precision == "float32" != Hardware.choose(hardware.device).precision:
            advice += " --set precision=auto needs about half the memory of float32."
        raise OutOfMemoryError(f"Out of memory for {task} on {_described(hardware)}. {advice}") from error


def _described(hardware: Hardware) -> str:
    if hardware.device.type != "cuda":
        return "Apple's GPU" if hardware.is_gpu else "the CPU"
    try:
        free, total = torch.cuda.mem_get_info(hardware.device)
    except RuntimeError:  # there is not even room for a context
        return f"the {hardware.name}, which other programs fill (see nvidia-smi)"
    foreign = total - free - torch.cuda.memory_reserved(hardware.device) - _CONTEXT_BYTES
    shared = f", of which other programs hold about {foreign / GIB:.1f}" if foreign > GIB / 2 else ""
    return f"the {hardware.name} ({total / GIB:.1f} GiB{shared})"
