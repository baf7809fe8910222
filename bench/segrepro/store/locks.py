"""Locks that the system releases when a process dies, so none is ever stale."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from segrepro.errors import InputError, SegreproError
from segrepro.progress import say
from segrepro.store.store import Store

_UNSUPPORTED = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP}


class BusyError(SegreproError):
    """Another command holds the lock."""


@contextmanager
def locked(path: Path, *, shared: bool = False, wait: bool = True, notice: str = "") -> Iterator[None]:
    """Hold `path`'s lock. If it is taken, say `notice` and wait, or else raise BusyError."""
    mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            try:
                fcntl.flock(file, mode | fcntl.LOCK_NB)
            except BlockingIOError:
                if not wait:
                    raise BusyError(f"Another command holds {path}.") from None
                if notice:
                    say(notice)
                fcntl.flock(file, mode)
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise
                raise InputError(
                    f"The file system of {path.parent} has no file locks (flock: {error.strerror}), so "
                    "commands could overwrite each other's work. Choose a --store on another, or have "
                    "this one mounted with locks (Lustre: flock; NFS: without nolock)."
                ) from error
            # The holder may have deleted the file, and a lock on a deleted file keeps nobody out.
            if path.exists() and os.path.samestat(path.stat(), os.fstat(file.fileno())):
                yield
                return


@contextmanager
def job_locked(store: Store, key: str, *, wait: bool = False) -> Iterator[None]:
    with locked(store.folder(key) / "lock", wait=wait, notice="Waiting for another command to end this job."):
        yield


def is_busy(store: Store, key: str) -> bool:
    try:
        with job_locked(store, key):
            return False
    except BusyError:
        return True


@contextmanager
def store_shared(store: Store) -> Iterator[None]:
    """Hold the store's shared lock, which keeps out only `runs clean`."""
    with locked(store.root / "lock", shared=True, notice=f"Waiting for {store.root} to be cleaned."):
        yield
