"""Asks Slurm about its queue, for the submitting command and for a running job."""

import os
import subprocess


def squeue(*arguments: str) -> subprocess.CompletedProcess[str]:
    """Without the user's SQUEUE_* defaults, which can hide queued jobs or show finished ones."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    command = ["squeue", "--noheader", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=environment)
