"""Makes Ctrl-C and SIGTERM alike, and keeps them out of the middle of a weight update."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_ECHO_SECONDS = 5.0


def handling_signals(handler: Callable[[int, Any], None]) -> AbstractContextManager[Mapping[int, Any]]:
    return _with_handlers(dict.fromkeys(_SIGNALS, handler))


def stopping_on_signals() -> AbstractContextManager[Any]:
    """Either signal raises KeyboardInterrupt.

    One Ctrl-C often arrives twice, from the terminal and from a parent. The echo must not cut short
    the checkpoint that the first one began.
    """
    raised_at = -math.inf

    def stop(_number: int, _frame: Any) -> None:
        nonlocal raised_at
        if time.monotonic() - raised_at >= _ECHO_SECONDS:
            raised_at = time.monotonic()
            raise KeyboardInterrupt

    return handling_signals(stop)


@contextmanager
def interrupts_deferred() -> Iterator[Callable[[], AbstractContextManager[None]]]:
    """A signal that arrives within this is delivered when it ends. Yields a way to let them in again."""
    arrived: list[int] = []

    def deliver() -> None:
        if arrived:
            signal.raise_signal(arrived.pop())

    @contextmanager
    def allowed() -> Iterator[None]:
        with _with_handlers(outer):
            deliver()
            yield

    try:
        with handling_signals(lambda number, _: arrived.append(number)) as outer:
            yield allowed
    finally:
        deliver()


@contextmanager
def _with_handlers(handlers: Mapping[int, Any]) -> Iterator[Mapping[int, Any]]:
    """Yields the handlers that it replaced. Only the main thread is given signals."""
    if threading.current_thread() is not threading.main_thread():
        handlers = {}
    previous = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield previous
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
