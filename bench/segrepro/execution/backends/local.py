"""Runs a schedule on several devices, with one long-lived worker process for each."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Container
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Pipe, wait

import torch

from segrepro.errors import SegreproError
from segrepro.execution.logs import LOG, note
from segrepro.execution.resources import Resources
from segrepro.execution.run_job import DiskFullError
from segrepro.execution.schedule import Schedule
from segrepro.execution.status import showing
from segrepro.planning.jobs import Job
from segrepro.store.locks import BusyError
from segrepro.store.store import Store

_REFRESH_SECONDS = 0.5
_CHECKPOINT_SECONDS = 60.0


def run_on_workers(
    schedule: Schedule, resources: Resources, devices: list[str], among: Container[str] | None = None
) -> None:
    """With `among`, it runs those keys' jobs alone, and returns once none of them is running or can start."""
    threads = max(1, torch.get_num_threads() // len(devices))
    workers = [_Worker(schedule.store, replace(resources, device=device), threads) for device in devices]
    try:
        with showing(schedule) as refresh:
            while schedule.unfinished:
                for worker in workers:
                    if worker.job is None and (job := schedule.next(among)):
                        schedule.start(job, worker.resources.device)
                        worker.begin(job)
                if among is not None and not schedule.running:
                    return
                refresh()
                busy = {worker.connection: (worker, worker.job) for worker in workers if worker.job}
                answered = wait(busy, _REFRESH_SECONDS if schedule.unfinished else 0)
                for connection, (worker, job) in busy.items():
                    if connection in answered:
                        schedule.end(job, worker.outcome(job))
    finally:
        _stop(workers)


class _Worker:
    """A worker process, started for its first job and again after it has died."""

    def __init__(self, store: Store, resources: Resources, threads: int) -> None:
        self.resources = resources
        self.job: Job | None = None
        self.process: subprocess.Popen[bytes] | None = None
        self._store = store
        self._threads = threads

    def begin(self, job: Job) -> None:
        if self.process is None or self.process.poll() is not None:
            self.close()
            self._start()
        self.job = job
        with suppress(ConnectionError):  # `outcome` reports a death
            self.connection.send((job, self._store, self.resources))

    def outcome(self, job: Job) -> SegreproError | None:
        self.job = None
        try:
            error = self.connection.recv()
        except (EOFError, ConnectionError):
            return self._death(job)
        if isinstance(error, DiskFullError):
            raise error
        if error and not isinstance(error, BusyError) and self.resources.device != "cpu":
            self.close()  # after some CUDA errors, every later call in the process fails
        return error

    def close(self) -> None:
        if self.process:
            with self.process, self.connection:
                self.process.kill()
            self.process = None

    def _start(self) -> None:
        self.connection, theirs = Pipe()
        # The same import path, so that the user's adapters are found.
        environment = {"OMP_NUM_THREADS": str(self._threads), "PYTHONPATH": os.pathsep.join(sys.path)}
        with theirs:
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-u",
                    "-m",
                    "segrepro.execution.backends.local_worker",
                    str(theirs.fileno()),
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | environment,
            )

    def _death(self, job: Job) -> SegreproError | None:
        assert self.process is not None
        code = self.process.wait()
        self.close()
        if self._store.state(job.key) == "done":
            return None
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"stopped with exit code {code}"
        hint = ", perhaps for lack of memory" if code == -signal.SIGKILL else ""
        folder = self._store.folder(job.key)
        reason = f"The worker on {self.resources.device} {how}{hint}. See {folder / LOG}."
        note(folder, reason)
        self._store.fail(job.key, reason)
        return SegreproError(reason)


def _stop(workers: list[_Worker]) -> None:
    """Stop the workers, giving those in the middle of a job time to write a checkpoint."""
    deadline = time.monotonic() + _CHECKPOINT_SECONDS
    working = [worker.process for worker in workers if worker.job and worker.process]
    try:
        for process in working:
            process.terminate()
        for process in working:
            with suppress(subprocess.TimeoutExpired):
                process.wait(deadline - time.monotonic())
    finally:
        for worker in workers:
            worker.close()
