"""Peak memory by torch's allocators, and running out of it as an exception."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path

import psutil
import torch
from torch import Tensor

from segrepro.progress import STDERR, silenced

_CGROUP = Path("/sys/fs/cgroup")
_SHARE_OF_AVAILABLE = 0.9


def bytes_held(tensors: Iterable[Tensor]) -> int:
    storages = (tensor.untyped_storage() for tensor in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def peak_bytes_added(work: Callable[[], object], device: torch.device) -> int:
    """Run `work` once. The most bytes of tensors alive on the device, beyond those alive before."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    if device.type == "mps":  # It keeps no peak, but its cache holds every block that the work needed.
        torch.mps.empty_cache()
        before = torch.mps.driver_allocated_memory()
        work()
        return torch.mps.driver_allocated_memory() - before
    # The process's resident size would depend on what ran earlier; the allocator's own log does not.
    # The profiler writes errors for an absent GPU.
    with silenced(STDERR), torch.autograd.profiler.profile(profile_memory=True) as profiler:
        work()
    assert profiler.kineto_results is not None
    changes = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in changes), initial=0))


@contextmanager
def within_available_memory(device: torch.device) -> Iterator[None]:
    """Linux grants more memory than it has, then kills the process. Within this, it refuses instead."""
    if sys.platform != "linux" or device.type != "cpu":
        yield
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = psutil.Process().memory_info().data + int(_SHARE_OF_AVAILABLE * available_bytes())
    resource.setrlimit(
        resource.RLIMIT_DATA, (limit if soft == resource.RLIM_INFINITY else min(limit, soft), hard)
    )
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def available_bytes() -> int:
    """On the machine, or in this container if it has a limit."""
    available = psutil.virtual_memory().available
    with suppress(OSError, ValueError):
        allowed = int((_CGROUP / "memory.max").read_text())
        available = min(available, max(0, allowed - psutil.Process().memory_info().rss))
    return available
