"""The harness's own clock, which counts training and nothing else."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Clock:
    def __init__(self, synchronise: Callable[[], None], train_seconds: float = 0.0) -> None:
        self._synchronise = synchronise
        self._started = time.perf_counter()
        self.train_seconds = train_seconds
        """Up to the latest pause."""

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._synchronise()
        self.train_seconds += time.perf_counter() - self._started
        try:
            yield
        finally:
            self._synchronise()
            self._started = time.perf_counter()
