"""Decoding beside the main thread: in threads while a model runs, in processes for many small masks."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from segrepro.errors import SegreproError

T = TypeVar("T")
R = TypeVar("R")

_MOST_WORKERS = 8
_FEWEST_FOR_PROCESSES = 200
_ITEMS_PER_TASK = 32

_inherited_work: Callable[[int], Any]


def worker_count() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(cores, _MOST_WORKERS)


def in_threads(work: Callable[[T], R], items: Iterable[T], threads: int | None = None) -> Iterator[R]:
    """`map`, in order, holding only one result a thread that has not been asked for yet."""
    threads = threads or worker_count()
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def one_ahead(items: Iterator[T]) -> Iterator[T]:
    """Make the next item in a thread while the caller uses this one. No item may be None."""
    with ThreadPoolExecutor(1) as pool:
        upcoming = pool.submit(lambda: next(items, None))
        while (item := upcoming.result()) is not None:
            upcoming = pool.submit(lambda: next(items, None))
            yield item


@contextmanager
def across_cores(work: Callable[[int], R], count: int) -> Iterator[Iterator[R]]:
    """`map(work, range(count))`, for small results.

    Decoding a small mask is largely Python, which threads would take turns at. Forked workers inherit
    `work` and every import, so they start at once; forking is safe only on Linux.
    """
    if sys.platform != "linux" or count < _FEWEST_FOR_PROCESSES or worker_count() == 1:
        yield in_threads(work, range(count))
        return
    pool = ProcessPoolExecutor(worker_count(), multiprocessing.get_context("fork"), _adopt, (work,))
    try:
        yield pool.map(_do, range(count), chunksize=_ITEMS_PER_TASK)
    except BrokenExecutor as error:
        raise SegreproError("A worker was killed, perhaps for lack of memory. Run it again.") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _adopt(work: Callable[[int], Any]) -> None:
    global _inherited_work
    _inherited_work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _do(index: int) -> Any:
    return _inherited_work(index)
