"""Pillow's guard against decompression bombs starts below our limit, and is one setting for the process."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image

from segrepro.protocols import MAX_PIXELS

_lock = threading.Lock()
_found: list[int | None] = []
"""The setting that each read in progress found. The first is the caller's own."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@contextmanager
def raised_limit() -> Iterator[None]:
    """Move the guard up to our limit, and put it back when no thread is reading any more."""
    with _lock:
        _found.append(limit := Image.MAX_IMAGE_PIXELS)
        Image.MAX_IMAGE_PIXELS = None if limit is None else max(limit, MAX_PIXELS)
    try:
        yield
    finally:
        with _lock:
            Image.MAX_IMAGE_PIXELS = _found.pop()
