"""Hands a schedule to Slurm through submitit, and watches the store until it is done.

Slurm's queue is the only record of what was submitted: a job's name there holds its key and its store.
"""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from segrepro.errors import InputError, SegreproError
from segrepro.execution.backends.squeue import squeue
from segrepro.execution.resources import Resources, SlurmOptions
from segrepro.execution.run_job import run_job
from segrepro.execution.schedule import Detached, Schedule
from segrepro.execution.status import showing
from segrepro.files import digest
from segrepro.planning.jobs import Job
from segrepro.progress import say
from segrepro.store.locks import locked
from segrepro.store.store import Store
from segrepro.training.interrupts import interrupts_deferred

_STORE_EVERY_SECONDS = 1.0
_QUEUE_EVERY_SECONDS = 10.0
_FILES_LAG_SECONDS = 60.0  # how long NFS may hide another node's files
_CHECKPOINT_SECONDS = 120
_REQUEUES_WITH_CHECKPOINTS, _REQUEUES_FROM_THE_START = 100, 2
_OURS = {"job-name", "dependency", "signal", "array", "output", "error", "no-requeue", "time"}
_CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SBATCH_")
"""Prefixes of the variables that say which cluster to use and how. The rest describe an allocation."""
_OUR_VARIABLES = ("JOB_NAME", "SIGNAL", "ARRAY_INX", "OUTPUT", "ERROR", "NO_REQUEUE", "WAIT")
_VARIABLE_OF = {"mem": "MEM_PER_NODE"}
"""Where an sbatch option's variable is not named after it."""


@dataclass(frozen=True)
class Queued:
    id: str
    running: bool


def check_slurm(store: Store, options: SlurmOptions) -> None:
    try:
        import submitit  # noqa: F401
    except ImportError as error:
        raise InputError("--executor slurm needs submitit: pip install 'segrepro[slurm]'.") from error
    if not all(map(shutil.which, ("sbatch", "squeue", "srun"))):
        raise InputError("--executor slurm cannot find sbatch, squeue and srun. Run it on a login node.")
    if "%" in str(store.root.absolute()):
        raise InputError(
            f"Slurm gives % a meaning in paths, and {store.root} has one. Choose another --store."
        )
    if taken := sorted(_OURS & options.parameters.keys()):
        raise InputError(f"--slurm-option {taken[0]}: segrepro sets this one itself. Leave it out.")
    cpus = str(options.parameters.get("cpus-per-task", 1))
    if not (cpus.isdecimal() and int(cpus)):
        raise InputError("--slurm-option cpus-per-task needs a number of CPUs, as in cpus-per-task=16.")


def run_on_slurm(schedule: Schedule, resources: Resources, options: SlurmOptions) -> None:
    store = schedule.store
    if "cpus-per-task" in options.parameters:  # srun and the job's thread count must agree with sbatch
        options = replace(options, cpus=int(options.parameters["cpus-per-task"]))
        resources = replace(resources, slurm=options)
    if resources.device == "auto" and _gpus(resources, options):
        # On a node whose GPU is broken, `auto` would spend the whole allocation on its CPUs.
        resources = replace(resources, device="cuda")
    for job in [job for job in schedule.jobs.values() if job.kind == "size"]:
        _count_here(job, schedule)
    try:
        with locked(store.root / "submit.lock", notice="Waiting for another command to finish submitting."):
            ids = _submit_missing(schedule, resources, options)
        if options.detach and ids:
            raise Detached(ids)
        _watch(schedule)
    except KeyboardInterrupt:
        if queue := queued(store, list(schedule.jobs)):
            say(f"The jobs go on in Slurm. To end them: scancel {' '.join(job.id for job in queue.values())}")
        raise


def queued(store: Store, keys: list[str]) -> dict[str, Queued]:
    """The jobs among `keys` that Slurm has not finished with."""
    names = {_name(store, key): key for key in keys}
    if not names:
        return {}
    listing = squeue("--all", "--format=%j %i %T", f"--name={','.join(names)}")
    if listing.returncode:
        raise SegreproError(f"Cannot read Slurm's queue: {listing.stderr.strip()}")
    # With SLURM_CLUSTERS set, a line that names the cluster comes first.
    rows = (line.split() for line in listing.stdout.splitlines() if line.startswith("segrepro-"))
    return {names[name]: Queued(job_id, state == "RUNNING") for name, job_id, state in rows}


@contextmanager
def _submission_environment(options: SlurmOptions) -> Iterator[None]:
    """Hide the allocation that this command runs in, whose CPU binding and memory a new job would inherit.

    sbatch ranks SBATCH_* above a script's options, so one that contradicts the command line is hidden too.
    """
    from submitit.helpers import clean_env

    given = {"partition": options.partition, "gres": options.gpus, "mem": options.memory} | options.parameters
    typed = [_VARIABLE_OF.get(name, name.upper().replace("-", "_")) for name in given if given[name]]
    hidden = {f"SBATCH_{name}" for name in (*_OUR_VARIABLES, *typed)}
    kept = {
        name: os.environ[name] for name in os.environ.keys() - hidden if name.startswith(_CLUSTER_VARIABLES)
    }
    with clean_env():
        os.environ.update(kept)
        yield


def _name(store: Store, key: str) -> str:
    return f"segrepro-{key}-{digest(str(store.root.resolve()))[:6]}"


def _count_here(job: Job, schedule: Schedule) -> None:
    """Counting parameters takes less than queueing for a node."""
    schedule.start(job)
    try:
        run_job(job, schedule.store, Resources("cpu"), wait=True)
    except SegreproError as error:
        schedule.end(job, error)
    else:
        schedule.end(job, None)


def _submit_missing(schedule: Schedule, resources: Resources, options: SlurmOptions) -> dict[str, str]:
    """Returns each unfinished job's id in Slurm, by key."""
    store = schedule.store
    found = queued(store, list(schedule.waiting))
    ids = {key: job.id for key, job in found.items()}
    for key, job in schedule.waiting.items():
        if key not in ids and store.state(key) != "done":
            after = [ids[need] for need in job.needs if need in ids and store.state(need) != "done"]
            with interrupts_deferred(), _submission_environment(options):
                ids[key] = _submit(job, store, resources, _parameters(job, store, resources, options, after))
    say(f"Submitted {len(ids) - len(found)} jobs to Slurm; {len(found)} were there already.")
    return ids


def _gpus(resources: Resources, options: SlurmOptions) -> str | None:
    gpus = options.gpus or ("0" if resources.device == "cpu" else "1")
    return None if gpus.rpartition(":")[2] == "0" else gpus


def _parameters(
    job: Job, store: Store, resources: Resources, options: SlurmOptions, after: list[str]
) -> dict[str, Any]:
    flags: dict[str, str | bool] = {"requeue": True, "kill-on-invalid-dep": "yes"}
    if gpus := _gpus(resources, options):
        flags["gres"] = f"gpu:{gpus}"
    if options.memory:
        flags["mem"] = options.memory
    return {
        "job_name": _name(store, job.key),
        "partition": options.partition,
        "time": options.minutes,
        "cpus_per_task": options.cpus,
        # Since Slurm 22.05, srun no longer takes this over from sbatch.
        "srun_args": [f"--cpus-per-task={options.cpus}"],
        "dependency": f"afterok:{':'.join(after)}" if after else None,
        "signal_delay_s": min(_CHECKPOINT_SECONDS, options.minutes * 60 // 4),
        "stderr_to_stdout": True,
        "wckey": None,
        # Spelled as submitit spells its own, so that the user's replace them.
        "additional_parameters": {
            name.replace("-", "_"): value for name, value in (flags | options.parameters).items()
        },
    }


def _submit(job: Job, store: Store, resources: Resources, parameters: dict[str, Any]) -> str:
    import submitit
    from submitit.core.utils import FailedJobError, FailedSubmissionError

    from segrepro.execution.backends.slurm_task import Task

    requeues = _REQUEUES_WITH_CHECKPOINTS if job.recipe else _REQUEUES_FROM_THE_START
    executor = submitit.SlurmExecutor(store.folder(job.key) / "slurm", max_num_timeout=requeues)
    executor.update_parameters(**parameters)
    try:
        return executor.submit(Task(), job, store.root.absolute(), resources).job_id
    except (FailedJobError, FailedSubmissionError) as error:
        raise InputError(
            f"Slurm refused {job.kind} {job.label}: {error}\nChange the --slurm-* options, and run the "
            "command again. Jobs that were accepted stay in the queue, and are not submitted twice."
        ) from error


def _watch(schedule: Schedule) -> None:
    store, queue = schedule.store, None
    asked_at = -_QUEUE_EVERY_SECONDS
    seen_at = dict.fromkeys(schedule.jobs, time.monotonic())
    with showing(schedule) as refresh:
        while schedule.unfinished:
            if time.monotonic() - asked_at >= _QUEUE_EVERY_SECONDS:
                with suppress(SegreproError):  # a busy controller is no reason to stop watching
                    queue = None
                    queue = queued(store, [*schedule.running, *schedule.waiting])
                asked_at = time.monotonic()
                seen_at |= dict.fromkeys(schedule.jobs if queue is None else queue, asked_at)
            for key, job in schedule.jobs.items():
                if key in schedule.running or key in schedule.waiting:
                    vanished = asked_at - seen_at[key] > _FILES_LAG_SECONDS
                    _follow(job, schedule, (queue or {}).get(key), vanished)
            refresh()
            time.sleep(_STORE_EVERY_SECONDS if schedule.unfinished else 0)


def _follow(job: Job, schedule: Schedule, entry: Queued | None, vanished: bool) -> None:
    store = schedule.store
    state = store.state(job.key)
    if state == "done":
        schedule.end(job, None)
    elif state == "failed" and not entry:
        schedule.end(job, SegreproError(store.failure(job.key)))
    elif vanished:
        reason = (
            "Slurm ended it without a result: it was cancelled, ran out of memory, or lost its node. "
            f"See {store.folder(job.key) / 'slurm'}."
        )
        store.fail(job.key, reason)
        schedule.end(job, SegreproError(reason))
    elif entry and entry.running and job.key in schedule.waiting:
        schedule.start(job, f"Slurm {entry.id}")
    elif entry and not entry.running and job.key in schedule.running:
        schedule.put_back(job)
