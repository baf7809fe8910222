"""Stands submitit's local back end in for Slurm. Its jobs are real processes, and queue.json is its queue."""

import json
import shutil
import sys
from pathlib import Path

import psutil
import submitit

from forked import is_gone
from segrepro.execution.backends import slurm

QUEUE = "queue.json"

# The local back end has no dependencies, so a job's set-up waits, and ends it if one of them failed.
_AFTER_OK = """
import pathlib, sys, time
for pid, folder in zip(sys.argv[1::2], sys.argv[2::2]):
    stat = pathlib.Path(f"/proc/{pid}/stat")
    while stat.exists() and stat.read_text().rpartition(")")[2].split()[0] != "Z":
        time.sleep(0.1)
    if not pathlib.Path(folder, "done.json").exists():
        sys.exit(1)
"""


def submissions(folder=Path()):
    return json.loads((folder / QUEUE).read_text()) if (folder / QUEUE).exists() else []


def is_queued(submission):
    pid = int(submission["id"])
    return psutil.pid_exists(pid) and not is_gone(psutil.Process(pid))


class _Executor(submitit.LocalExecutor):
    def update_parameters(self, **parameters):
        self.asked = parameters
        setup = []
        if parameters["dependency"]:
            kind, *ids = parameters["dependency"].split(":")
            assert kind == "afterok"
            folders = {each["id"]: each["folder"] for each in submissions()}
            Path("after_ok.py").write_text(_AFTER_OK)
            setup = [" ".join([sys.executable, "after_ok.py", *(f"{pid} {folders[pid]}" for pid in ids)])]
        super().update_parameters(timeout_min=parameters["time"], stderr_to_stdout=True, setup=setup)

    def submit(self, *arguments):
        job = super().submit(*arguments)
        entry = {"id": job.job_id, "folder": str(self.folder.parent), "parameters": self.asked}
        Path(QUEUE).write_text(json.dumps([*submissions(), entry]))
        return job


def install():
    def queued(_store, keys):
        alive = {Path(each["folder"]).name: each["id"] for each in submissions() if is_queued(each)}
        return {key: slurm.Queued(alive[key], True) for key in keys if key in alive}

    which = shutil.which
    shutil.which = lambda name: name if name in ("sbatch", "squeue", "srun") else which(name)
    submitit.SlurmExecutor, slurm.queued = _Executor, queued
    slurm._STORE_EVERY_SECONDS = slurm._QUEUE_EVERY_SECONDS = 0.1
    slurm._FILES_LAG_SECONDS = 0.5
