"""Progress on stderr: a bar with the time left on a terminal, an occasional line in a log."""

import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

STDOUT, STDERR = 1, 2

_LOG_EVERY_SECONDS = 30.0
_drawing = False


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def silenced(descriptor: int) -> Iterator[None]:
    """Discard what native libraries and child processes write to STDOUT or STDERR."""
    (sys.stdout if descriptor == STDOUT else sys.stderr).flush()
    original = os.dup(descriptor)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), descriptor)
        yield
    finally:
        os.dup2(original, descriptor)
        os.close(original)


def duration(seconds: float) -> str:
    for unit, length in (("h", 3_600), ("min", 60)):
        if seconds >= 1.5 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.1f} s"


def track(items: Iterable[T], description: str, total: int) -> Iterator[T]:
    """Yield `items`, showing progress. Work nested inside another bar shows none of its own."""
    global _drawing
    if _drawing:
        yield from items
        return
    _drawing = True
    try:
        yield from (_bar if sys.stderr.isatty() else _lines)(items, description, total)
    finally:
        _drawing = False


def _bar(items: Iterable[T], description: str, total: int) -> Iterator[T]:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(
        *columns, console=Console(stderr=True), transient=True, refresh_per_second=2, redirect_stdout=False
    ) as bar:
        yield from bar.track(items, total=total, description=description)


def _lines(items: Iterable[T], description: str, total: int) -> Iterator[T]:
    started = shown = time.monotonic()
    for done, item in enumerate(items, start=1):
        yield item
        now = time.monotonic()
        if now - shown >= _LOG_EVERY_SECONDS:
            shown = now
            left = duration((now - started) / done * (total - done))
            say(f"{description}: {done}/{total}, {left} left")
