"""A worker process: it imports torch once, then runs the jobs that its parent sends."""

import os
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # The imports take seconds, in which a signal or the parent's death must already end this process.
    import segrepro.execution.work  # noqa: F401
    from segrepro.errors import SegreproError
    from segrepro.execution.logs import sent_to_log
    from segrepro.execution.run_job import run_job
    from segrepro.training.interrupts import stopping_on_signals

    parent = Connection(int(sys.argv[1]))
    with stopping_on_signals(), suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            job, store, resources = parent.recv()
            try:
                run_job(job, store, resources, logging=sent_to_log)
            except SegreproError as error:
                parent.send(error)
            else:
                parent.send(None)
    os._exit(0)  # everything is on disk, and unloading torch would only keep the parent waiting


def _exit_with_parent() -> None:
    """The parent never writes to stdin, and the system closes it however the parent ends."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    main()
