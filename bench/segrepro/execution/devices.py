"""What `--device` means."""

from collections.abc import Iterable

import torch

from segrepro.errors import InputError
from segrepro.execution.resources import Resources
from segrepro.hardware import Hardware, automatic_devices, gpu_fault, usable_gpus
from segrepro.planning.jobs import Job
from segrepro.progress import say

_GPU_PROFILES = {"fast", "paper"}


def listed_devices(text: str) -> list[str]:
    """One name for each job that may run at a time. A device that is listed twice takes two."""
    if text.strip() == "auto":
        return automatic_devices()
    names = [name.strip() for name in text.split(",")]
    for name in names:
        Hardware.choose(name, "float32")
    return names


def check_for_gpu(jobs: Iterable[Job], resources: Resources) -> None:
    """A training that was meant for a GPU must not take to the CPU unnoticed."""
    profiles = _GPU_PROFILES & {
        job.requested.get("profile") for job in jobs if job.recipe and not job.recipe.cache_features
    }
    if not profiles or resources.slurm or resources.device != "auto" or usable_gpus():
        return
    meant = f"The {min(profiles)} profile is meant for a GPU"
    if fault := gpu_fault():
        raise InputError(f"{meant}, but {fault}. To train on the CPU all the same, use --device cpu.")
    say(f"{meant}, and this machine has none. `segrepro plan` says how long the CPU will take.")


def is_broken(device: str) -> bool:
    return Hardware(torch.device(device), "float32").is_broken
