"""Each job's log, in its folder. Every attempt appends to it."""

import faulthandler
import os
import re
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any, BinaryIO, cast

LOG = "log.txt"

_TAIL_BYTES = 1024
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def note(folder: Path, event: str) -> None:
    """A dated line. A log that cannot be written never stops a job."""
    now = datetime.now(UTC).isoformat(timespec="seconds")
    with suppress(OSError), (folder / LOG).open("a", encoding="utf-8") as log:
        log.write(f"== {now} {socket.gethostname()}, process {os.getpid()}: {event}\n")


def latest(folder: Path) -> str:
    """The last thing that the current attempt has said."""
    try:
        with (folder / LOG).open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - _TAIL_BYTES))
            line = _visible(log.read().decode(errors="replace").strip().rpartition("\n")[2]).strip()
    except OSError:
        return ""
    return "" if line.startswith("==") else line


@contextmanager
def copied_to_log(folder: Path) -> Iterator[None]:
    """Copy stderr to a job's log while still showing it, for a job in the user's own process."""
    with (
        (folder / LOG).open("ab", buffering=0) as log,
        redirect_stderr(cast(IO[str], _Tee(sys.stderr, log))),
    ):
        yield


@contextmanager
def sent_to_log(folder: Path) -> Iterator[None]:
    """Redirect all of a worker's output to a job's log, even as the process crashes."""
    faulthandler.enable()
    streams = {stream: os.dup(stream.fileno()) for stream in (sys.stdout, sys.stderr)}
    with (folder / LOG).open("ab") as log:
        for stream in streams:
            os.dup2(log.fileno(), stream.fileno())
    try:
        yield
    finally:
        for stream, original in streams.items():
            with suppress(OSError):
                stream.flush()
            os.dup2(original, stream.fileno())
            os.close(original)


class _Tee:
    """Logs whole lines as a terminal would leave them, so a progress bar's frames stay out."""

    def __init__(self, shown: IO[str], log: BinaryIO) -> None:
        self._shown, self._log, self._unfinished = shown, log, ""

    def write(self, text: str) -> int:
        *lines, rest = (self._unfinished + text).split("\n")
        self._unfinished = rest.rpartition("\r")[2]
        # A library's logger may keep this stream after the log is closed.
        with suppress(OSError, ValueError):
            self._log.write("".join(f"{_visible(line)}\n" for line in lines).encode(errors="replace"))
        return self._shown.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._shown, name)


def _visible(line: str) -> str:
    return _ESCAPES.sub("", line.rpartition("\r")[2])
