"""Which of a plan's jobs share a CPU, one on each core. A small job gains little from a second thread."""

import psutil
import torch

from segrepro.execution.resources import Resources
from segrepro.execution.schedule import Schedule
from segrepro.planning.estimate import Estimator

WORTH_WORKERS_SECONDS = 30.0
"""Of estimated work. Each worker first spends a few seconds on importing torch."""
_WORKER_BYTES = 2 * 2**30


def side_by_side(schedule: Schedule, resources: Resources) -> tuple[set[str], int]:
    """The keys of the jobs to give to workers of one thread, and how many workers. Empty if none should."""
    cores = min(torch.get_num_threads(), schedule.width, psutil.virtual_memory().available // _WORKER_BYTES)
    if resources.device != "auto" or resources.ranks or cores < 2:
        return set(), 1
    estimator = Estimator(schedule.store, "cpu")
    # A worker cannot import what a script or a notebook defines.
    portable = (job for job in schedule.jobs.values() if "__main__" not in job.model_dump_json())
    small = [job for job in portable if estimator.is_small(job)]
    if sum(map(estimator.seconds, small)) < WORTH_WORKERS_SECONDS:
        return set(), 1
    return {job.key for job in small}, cores
