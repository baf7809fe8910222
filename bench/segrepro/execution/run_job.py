"""Runs one job in this process, under its lock, and records how it ended."""

import errno
import os
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from segrepro.catalog.identity import model_code
from segrepro.errors import InputError, SegreproError
from segrepro.execution import provenance
from segrepro.execution.damage import SET_ASIDE
from segrepro.execution.logs import copied_to_log, note
from segrepro.execution.resources import Resources
from segrepro.files import PARTIAL_SUFFIX, write_text
from segrepro.planning.estimate import learned_rate
from segrepro.planning.jobs import Job
from segrepro.store.locks import job_locked
from segrepro.store.results import JobRecord
from segrepro.store.store import CHECKPOINT, Store
from segrepro.training.interrupts import interrupts_deferred

if TYPE_CHECKING:
    from segrepro.execution.work import Work
    from segrepro.training.distributed import Ranks

_TRACEBACK = "traceback.txt"
_DRAFTS = (f".*{PARTIAL_SUFFIX}", ".tmp*")  # ours, and those of safetensors


class DiskFullError(SegreproError):
    """A full disk. It stops the whole command, since no other job could keep its work either."""


@contextmanager
def noticing_full_disk(place: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # safetensors gives the system's words, but not its number.
        for number in (errno.ENOSPC, errno.EDQUOT):
            if os.strerror(number) in str(error) and not isinstance(error, DiskFullError):
                raise DiskFullError(
                    f"Cannot write to {place}: {os.strerror(number)}. Finished jobs and checkpoints are "
                    "safe. Free some space, then run the same command to go on."
                ) from error
        raise


def run_job(
    job: Job,
    store: Store,
    resources: Resources,
    *,
    logging: Callable[[Path], AbstractContextManager[None]] = copied_to_log,
    wait: bool = False,
) -> None:
    """Finish the job. A failure is recorded, then raised.

    If another command is running it, wait for that one or raise BusyError.
    """
    folder = store.folder(job.key)
    with noticing_full_disk(store.root), job_locked(store, job.key, wait=wait):
        if store.state(job.key) == "done":
            return
        note(folder, f"started {job.kind} {job.label} on {resources.device}")
        try:
            with logging(folder), noticing_full_disk(store.root):
                _attempt(job, store, resources)
        except (KeyboardInterrupt, DiskFullError) as error:
            note(folder, str(error) or "interrupted")
            raise
        except SegreproError as error:
            note(folder, f"failed: {error}")
            store.fail(job.key, str(error))
            raise
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            note(folder, f"failed: {reason}")
            write_text(folder / _TRACEBACK, traceback.format_exc())
            store.fail(job.key, reason)
            raise SegreproError(f"{reason} (see {folder / _TRACEBACK})") from error
        note(folder, "finished")


def _attempt(job: Job, store: Store, resources: Resources) -> None:
    with interrupts_deferred():  # an import that is cut short fails in ways that look like the job's fault
        from segrepro.execution.work import Work
        from segrepro.hardware import Hardware

    folder = store.folder(job.key)
    for abandoned in [path for pattern in (*_DRAFTS, _TRACEBACK) for path in folder.rglob(pattern)]:
        abandoned.unlink()
    store.forget_failure(job.key)
    if model_code(job.model).sources_digest() != job.sources:
        raise InputError(f"The code of {job.model.name} changed after planning. Run the command again.")
    work = Work(job, store, Hardware.choose(resources.device, job.precision), resources.workers)
    started, cpu_started = time.perf_counter(), time.process_time()
    result = _with_other_ranks(work, resources.ranks) if resources.ranks and work.divisible else work.run()
    # A resumed job did part of its work in an earlier process.
    timed = result.get("seconds") or result.get("train_seconds", 0.0) - result.get("feature_seconds", 0.0)
    work_seconds = max(time.perf_counter() - started, timed)
    alone = work.ranks.world == 1
    record = JobRecord(
        key=job.key,
        kind=job.kind,
        label=job.label,
        identity=job.identity,
        requested=job.requested,
        needs=job.needs,
        device=work.hardware.name if alone else f"{work.ranks.world} × {work.hardware.name}",
        precision=work.hardware.precision,
        settings=work.settings,
        versions=provenance.versions(model_code(job.model).libraries),
        commit=provenance.commit(),
        finished=datetime.now(UTC).isoformat(timespec="seconds"),
        wall_seconds=work_seconds,
        cpu_seconds=max(time.process_time() - cpu_started, result.get("cpu_seconds", 0.0)),
        gflop_per_second=learned_rate(job, work.megapixels, work_seconds) if alone else None,
        result=result,
    )
    with interrupts_deferred():
        store.finish(record)
        for spent in (CHECKPOINT, SET_ASIDE):
            (folder / spent).unlink(missing_ok=True)


def _with_other_ranks(work: "Work", ranks: "Ranks") -> dict[str, Any]:
    work.ranks = ranks
    with interrupts_deferred() as interruptible:
        ranks.announce((work.job, work.store))
        with ranks.together(), interruptible():
            return work.run()
