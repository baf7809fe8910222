"""Run kernels that release the GIL on as many threads as torch uses."""

import ctypes
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import TypeVar

import torch

Task = TypeVar("Task")
Result = TypeVar("Result")

# torch's OpenMP workers spin for milliseconds after each operation, so threads of our own would wait
# for the cores they hold. Where torch is built on GNU OpenMP, the work goes to those same workers.
_Worker = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_start_team = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
if _start_team is not None:
    _start_team.argtypes = [_Worker, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    _start_team.restype = None


def even_ranges(length: int, parts: int, unit: int = 1) -> list[tuple[int, int]]:
    """Split `range(length)` into at most `parts` ranges of whole units."""
    units = length // unit
    parts = min(parts, units)
    return list(pairwise(units * part // parts * unit for part in range(parts + 1)))


def parallel_map(work: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]:
    """`work` of each task, in order. Several threads may call this at once."""
    threads = torch.get_num_threads()
    if threads == 1 or len(tasks) <= 1:
        return [work(task) for task in tasks]
    if _start_team is None:
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(work, tasks))

    waiting = deque([*range(len(tasks)), *[None] * threads])
    results: dict[int, Result] = {}
    errors: list[BaseException] = []

    def drain(_: object) -> None:
        try:
            while not errors and (index := waiting.popleft()) is not None:
                results[index] = work(tasks[index])
        except BaseException as error:  # Nothing can be raised through C, not even Ctrl-C.
            errors.append(error)

    # Always the whole team: OpenMP ends the workers that a smaller one leaves out.
    _start_team(_Worker(drain), None, threads, 0)
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(tasks))]
