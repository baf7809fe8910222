"""Runs the jobs of a plan that are not done: here, on several devices, or through Slurm."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from segrepro.errors import SegreproError
from segrepro.execution.damage import (
    SET_ASIDE,
    reopen,
    reopen_if_unusable,
    reopen_scores_of_lost_weights,
    set_aside_damaged_results,
)
from segrepro.execution.resources import Resources
from segrepro.execution.run_job import DiskFullError, noticing_full_disk, run_job
from segrepro.execution.schedule import Schedule
from segrepro.planning.jobs import Job
from segrepro.progress import say
from segrepro.store.features import FEATURES
from segrepro.store.locks import store_shared
from segrepro.store.store import Store
from segrepro.training.interrupts import stopping_on_signals

_RETRY_SECONDS = 0.2


def pending(
    jobs: dict[str, Job], store: Store, inspect: Callable[[Job, Store], None] = lambda job, store: None
) -> dict[str, Job]:
    """The unfinished jobs that the plan's last ones still wait for, in running order.

    `inspect` sees each job whose files will be used, before its state is read.
    """
    needed = jobs.keys() - {key for job in jobs.values() for key in job.needs}
    needed |= {key for key in jobs if (store.folder(key) / SET_ASIDE).exists()}
    for key in reversed(jobs):
        if key in needed:
            inspect(jobs[key], store)
            if _must_run(jobs[key], store):
                needed.update(jobs[key].needs)
    return {key: job for key, job in jobs.items() if key in needed and _must_run(job, store)}


def _must_run(job: Job, store: Store) -> bool:
    """Cleaning and exporting keep the record of a features job, but not its features."""
    emptied = job.kind == "features" and not (store.folder(job.key) / FEATURES).exists()
    return emptied or store.state(job.key) != "done"


@contextmanager
def prepared(jobs: dict[str, Job], store: Store, resources: Resources, fresh: bool = False) -> Iterator[bool]:
    """Refuse bad input before the store records anything about these jobs. Within this, none is cleaned.

    With `fresh`, every job will run again. Yields whether all of them are done already.
    """
    with stopping_on_signals(), noticing_full_disk(store.root), store_shared(store):
        store.create()
        set_aside_damaged_results(store)
        waiting = jobs if fresh else pending(jobs, store, reopen_if_unusable)
        if waiting:
            from segrepro.execution.devices import check_for_gpu
            from segrepro.execution.preflight import preflight

            check_for_gpu(waiting.values(), resources)
            preflight(waiting.values(), store, resources)
        if fresh:
            reopen(store, jobs)
        # A score that is reopened may need other weights that are lost too.
        while reopen_scores_of_lost_weights(store, waiting.values()):
            waiting = pending(jobs, store, reopen_if_unusable)
        if reused := sum(store.state(key) == "done" for key in jobs):
            say(f"Reused {reused} of {len(jobs)} jobs from {store.root}. --fresh would run them again.")
        yield not waiting


@contextmanager
def finish(jobs: dict[str, Job], store: Store, resources: Resources, fresh: bool) -> Iterator[bool]:
    """`prepared`, once the jobs have run. Raises the first failure."""
    with prepared(jobs, store, resources, fresh) as reused:
        for failure in execute(jobs, store, resources).values():
            raise failure
        yield reused


def execute(jobs: dict[str, Job], store: Store, resources: Resources) -> dict[str, SegreproError]:
    """Run what is pending, within `prepared`. Returns the failures by key, each before those it blocked."""
    schedule = Schedule(pending(jobs, store), store)
    if not schedule.unfinished:
        return {}
    for key in schedule.jobs:
        store.forget_failure(key)
    if resources.slurm:
        from segrepro.execution.backends.slurm import run_on_slurm

        run_on_slurm(schedule, resources, resources.slurm)
        return schedule.failures

    from segrepro.execution.cores import side_by_side
    from segrepro.execution.devices import listed_devices
    from segrepro.execution.preflight import holds_objects

    here_only = any(map(holds_objects, schedule.jobs.values()))
    devices = listed_devices(resources.device)[: 1 if here_only else schedule.width]
    if len(devices) == 1:
        shares_cores = devices == ["cpu"] and not here_only
        small, cores = side_by_side(schedule, resources) if shares_cores else (set(), 1)
        _run_here(schedule, replace(resources, device=devices[0]), small, cores)
    if schedule.unfinished:
        from segrepro.execution.backends.local import run_on_workers

        run_on_workers(schedule, resources, devices)
    return schedule.failures


def _run_here(schedule: Schedule, resources: Resources, small: set[str], cores: int) -> None:
    """Run each job here with every thread, but the `small` ones on `cores` workers once no other can start.

    Stops early if a job breaks the GPU for this process. A worker can still run the others.
    """
    from segrepro.execution.backends.local import run_on_workers
    from segrepro.execution.devices import is_broken

    large = schedule.jobs.keys() - small
    while schedule.unfinished:
        if (job := schedule.next(large)) is None:
            if small:
                run_on_workers(schedule, resources, ["cpu"] * cores, small)
            time.sleep(_RETRY_SECONDS if schedule.unfinished else 0)
            continue
        schedule.start(job)
        try:
            run_job(job, schedule.store, resources)
        except SegreproError as error:
            if isinstance(error, DiskFullError) or (resources.ranks and resources.ranks.lost):
                raise
            schedule.end(job, error)
            if not resources.ranks and is_broken(resources.device):
                return
        else:
            schedule.end(job, None)
