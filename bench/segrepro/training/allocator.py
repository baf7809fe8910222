"""Stops glibc from handing a step's memory back to the kernel, which would clear it for the next step."""

import ctypes
import platform
import weakref

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
# glibc cannot go back to adapting its thresholds. These are the values that it adapts to under torch.
_USUAL = {_MMAP_MAX: 65_536, _MMAP_THRESHOLD: 2**25, _TRIM_THRESHOLD: 2**26}

_releases: list[weakref.finalize] = []


def keep_freed_memory(owner: object) -> None:
    """Make the process reuse the memory that it frees, for as long as `owner` lives."""
    if platform.libc_ver()[0] == "glibc":
        while _releases:  # An earlier owner may be collected while this one works.
            _releases.pop().detach()
        _configure(_KEEPING)
        _releases.append(weakref.finalize(owner, _release))


def _release() -> None:
    _configure(_USUAL)
    ctypes.CDLL(None).malloc_trim(0)


def _configure(settings: dict[int, int]) -> None:
    for parameter, value in settings.items():
        ctypes.CDLL(None).mallopt(parameter, value)
