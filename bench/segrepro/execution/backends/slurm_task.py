"""What runs inside a Slurm job."""

import os
import signal
from pathlib import Path
from typing import Any

from submitit import JobEnvironment
from submitit.core.utils import UncompletedJobError
from submitit.helpers import Checkpointable

from segrepro.execution.backends.squeue import squeue
from segrepro.execution.logs import sent_to_log
from segrepro.execution.resources import Resources
from segrepro.execution.run_job import DiskFullError, run_job
from segrepro.planning.jobs import Job
from segrepro.store.locks import store_shared
from segrepro.store.store import Store
from segrepro.training.interrupts import stopping_on_signals


class Task(Checkpointable):
    """submitit requeues from inside its signal handler, which may be in the middle of a weight update.

    So its warning first stops the job as Ctrl-C would, and is passed on once the checkpoint is written.
    """

    def __call__(self, job: Job, store_folder: Path, resources: Resources) -> None:
        assert resources.slurm is not None
        os.environ.setdefault("OMP_NUM_THREADS", str(resources.slurm.cpus))
        store, warning = Store(store_folder), signal.Signals[f"SIG{JobEnvironment.USR_SIG}"]
        warnings: list[int] = []

        def stop(number: int, _frame: Any) -> None:
            warnings.append(number)
            signal.raise_signal(signal.SIGTERM)

        requeue = signal.getsignal(warning)
        try:
            with stopping_on_signals(), store_shared(store):
                signal.signal(warning, stop)
                run_job(job, store, resources, logging=sent_to_log, wait=True)
        except DiskFullError as error:
            store.fail(job.key, str(error))
            raise
        except KeyboardInterrupt:
            if not (warnings or _still_allocated()):
                raise SystemExit("Stopped by Slurm.") from None
            signal.signal(warning, requeue)
            try:
                signal.raise_signal(warning)
            except UncompletedJobError:
                store.fail(job.key, "It reached Slurm's time limit too many times. Raise --slurm-time.")
                raise


def _still_allocated() -> bool:
    """SIGTERM to a job that still runs begins a pre-emption's grace time, so it must requeue itself.

    Any other job has been cancelled or requeued already.
    """
    if "SLURM_JOB_ID" not in os.environ:
        return False
    return squeue("--format=%T", f"--jobs={os.environ['SLURM_JOB_ID']}").stdout.split()[-1:] == ["RUNNING"]
