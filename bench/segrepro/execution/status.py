"""One view of the jobs that run in other processes: a live table on a terminal, or lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from segrepro.execution.logs import latest
from segrepro.execution.schedule import Schedule
from segrepro.progress import duration, say

_LINES_EVERY_SECONDS = 30.0


@contextmanager
def showing(schedule: Schedule) -> Iterator[Callable[[], None]]:
    """Yields the function that brings the view up to date."""
    if not sys.stderr.isatty():
        yield _Lines(schedule).refresh
        return
    with Live(
        console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False
    ) as live:
        yield lambda: live.update(table(schedule), refresh=True)


def table(schedule: Schedule) -> Table:
    failed = len(schedule.failures)
    counts = {
        "done": len(schedule.jobs) - schedule.unfinished - failed,
        "running": len(schedule.running),
        "waiting": len(schedule.waiting),
        "failed": failed,
    }
    summary = ", ".join(f"{count} {state}" for state, count in counts.items() if count)
    view = Table(box=None, show_header=False, caption=summary, caption_justify="left", min_width=len(summary))
    for key, running in schedule.running.items():
        cells = (
            running.place,
            f"{running.job.kind} {running.job.label}",
            duration(time.monotonic() - running.since),
            latest(schedule.store.folder(key)),
        )
        view.add_row(*map(Text, cells))
    return view


class _Lines:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._shown: dict[str, str] = {}
        self._shown_at = time.monotonic()

    def refresh(self) -> None:
        if time.monotonic() - self._shown_at < _LINES_EVERY_SECONDS:
            return
        self._shown_at = time.monotonic()
        for key, running in self._schedule.running.items():
            line = latest(self._schedule.store.folder(key))
            if line and line != self._shown.get(key):
                self._shown[key] = line
                say(f"{self._schedule.title(running.job)}: {line}")
