"""Runs one job in this process, under its lock, and records how it ended."""

import time
import traceback
from dataclasses import dataclass
from datetime import UTC, datetime

from filelock import FileLock, Timeout

from segrepro.errors import SegreproError
from segrepro.files import PARTIAL_SUFFIX, write_text
from segrepro.progress import say
from segrepro.runner import provenance
from segrepro.runner.estimate import learned_rate
from segrepro.runner.jobs import Job
from segrepro.store.results import JobRecord
from segrepro.store.store import CHECKPOINT, Store


@dataclass(frozen=True)
class Resources:
    """Where and how jobs run. None of it changes a key."""

    device: str = "auto"
    workers: int | None = None


def run_job(job: Job, store: Store, resources: Resources) -> None:
    """Finish the job, or wait for the command that is doing so. A failure is recorded, then raised."""
    folder = store.folder(job.key)
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / "lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        say(f"Waiting for another command, which is running {job.label}.")
        lock.acquire()
    try:
        if store.state(job.key) != "done":
            _attempt(job, store, resources)
    finally:
        lock.release()


def _attempt(job: Job, store: Store, resources: Resources) -> None:
    from segrepro.hardware import Hardware
    from segrepro.runner.work import Work

    folder = store.folder(job.key)
    for abandoned in folder.rglob(f".*{PARTIAL_SUFFIX}"):
        abandoned.unlink()
    store.forget_failure(job.key)
    work = Work(job, store, Hardware.choose(resources.device, job.precision), resources.workers)
    started = time.perf_counter()
    try:
        result = work.run()
    except SegreproError as error:
        store.fail(job.key, str(error))
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        write_text(folder / "traceback.txt", traceback.format_exc())
        store.fail(job.key, reason)
        raise SegreproError(f"{reason} (see {folder / 'traceback.txt'})") from error
    # A resumed training did part of its work in an earlier process.
    work_seconds = max(time.perf_counter() - started, result.get("train_seconds", 0.0))
    record = JobRecord(
        key=job.key,
        kind=job.kind,
        label=job.label,
        identity=job.identity,
        needs=job.needs,
        device=work.hardware.name,
        precision=work.hardware.precision,
        settings=getattr(work.model, "settings", {}),
        versions=provenance.versions(),
        commit=provenance.commit(),
        finished=datetime.now(UTC).isoformat(timespec="seconds"),
        wall_seconds=work_seconds,
        gflop_per_second=learned_rate(job, store, work_seconds),
        result=result,
    )
    store.finish(record)
    (folder / CHECKPOINT).unlink(missing_ok=True)
