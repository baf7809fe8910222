"""Faults that a test puts into a forked command before it starts. The product knows nothing of them."""

import errno
import fcntl
import json
import os
import signal
import sys
from pathlib import Path

from safetensors import SafetensorError

from segrepro.adapters.support import weights
from segrepro.training import loop
from segrepro.training.decoded import Decoded
from toy_paper import Toy


def checkpoint_every_step():
    loop.CHECKPOINT_SECONDS = 0


def kill_at(number, share=0.5):
    """SIGKILL at the `number`th event, or with None list them all in events.txt.

    An event is a step or a prediction, or a moment in the life of a file: just opened for writing, written
    up to `share` of its length, about to be renamed, just renamed, or about to be deleted.
    """
    checkpoint_every_step()
    here, seen = os.getcwd(), []  # noqa: PTH109
    listing = os.open("events.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)

    def reach(event, path, damage=lambda: None):
        if not isinstance(path, str | Path) or not (path := Path(here, path)).is_relative_to(here):
            return
        seen.append(event)
        os.write(listing, (json.dumps([event, str(path.relative_to(here))]) + "\n").encode())
        if len(seen) - 1 == number:
            damage()
            os.kill(os.getpid(), signal.SIGKILL)

    def audit(event, arguments):
        if event == "open" and arguments[2] & os.O_TRUNC:
            reach("opened", arguments[0], lambda: os.close(os.open(arguments[0], arguments[2], 0o666)))
        elif event == "os.remove" and os.path.lexists(arguments[0]):
            reach("deleting", arguments[0])

    def replace(draft, path, whole=os.replace):
        reach("writing", path, lambda: os.truncate(draft, int(share * Path(draft).stat().st_size)))
        reach("renaming", path)
        whole(draft, path)
        reach("renamed", path)

    sys.addaudithook(audit)
    os.replace = replace
    Toy.reach = lambda model, phase: reach(phase, model.run)


def fill_disk(name, after):
    """Once `after` files with this name are written, there is no room for another of any name."""
    checkpoint_every_step()
    written, save_file, fsync = [], weights.save_file, os.fsync

    def full():
        return written.count(name) >= after

    def replace(draft, path, whole=os.replace):
        whole(draft, path)
        written.append(Path(path).name)

    def flush(descriptor):
        if full():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    def save(*arguments):
        if full():
            raise SafetensorError("Error while serializing: I/O error: No space left on device (os error 28)")
        save_file(*arguments)

    os.replace, os.fsync, weights.save_file = replace, flush, save


def break_loader(after):
    """The threads that read ahead find the decoded images gone, after so many."""
    rows, calls = Decoded.rows, []

    def read(decoded, *where):
        calls.append(where)
        if len(calls) > after:
            decoded.path.write_bytes(b"")
        return rows(decoded, *where)

    Decoded.rows = read


def without_locks():
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    fcntl.flock = refuse
