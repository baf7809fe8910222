"""Runs the jobs of a plan that are not done."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from segrepro.errors import SegreproError
from segrepro.progress import duration, say
from segrepro.runner.jobs import Job
from segrepro.runner.worker import Resources, run_job
from segrepro.store.store import Store


def pending(jobs: dict[str, Job], store: Store) -> dict[str, Job]:
    """The unfinished jobs that the plan's last ones still wait for, in running order."""
    needed = jobs.keys() - {key for job in jobs.values() for key in job.needs}
    for key in reversed(jobs):
        if key in needed and store.state(key) != "done":
            needed.update(jobs[key].needs)
    return {key: job for key, job in jobs.items() if key in needed and store.state(key) != "done"}


def prepare(jobs: dict[str, Job], store: Store, resources: Resources) -> None:
    """Refuse bad input before the store records anything about these jobs."""
    store.create()
    if waiting := pending(jobs, store):
        from segrepro.runner.preflight import preflight

        preflight(waiting.values(), store, resources.device)


def execute(jobs: dict[str, Job], store: Store, resources: Resources) -> dict[str, SegreproError]:
    """Run what is pending. A failure blocks only the jobs that need it. Returns the failures by key."""
    waiting = pending(jobs, store)
    failures: dict[str, SegreproError] = {}
    with _terminating_like_ctrl_c():
        for number, (key, job) in enumerate(waiting.items(), start=1):
            title = f"[{number}/{len(waiting)}] {job.kind} {job.label}"
            if blocker := next((need for need in job.needs if need in failures), None):
                failures[key] = SegreproError(
                    f"It needs {jobs[blocker].kind} {jobs[blocker].label}, which failed."
                )
                store.fail(key, str(failures[key]))
                continue
            say(title)
            started = time.monotonic()
            try:
                run_job(job, store, resources)
            except SegreproError as error:
                failures[key] = error
                say(f"  failed after {duration(time.monotonic() - started)}: {error}")
    return failures


@contextmanager
def _terminating_like_ctrl_c() -> Iterator[None]:
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
