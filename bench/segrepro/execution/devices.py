"""What `--device` means."""

import torch

from segrepro.hardware import Hardware, usable_gpus


def listed_devices(text: str) -> list[str]:
    """One name for each job that may run at a time. A device that is listed twice takes two."""
    if text.strip() == "auto":
        return [f"cuda:{index}" for index in range(usable_gpus())] or ["cpu"]
    names = [name.strip() for name in text.split(",")]
    for name in names:
        Hardware.choose(name, "float32")
    return names


def is_spoilt(device: str) -> bool:
    """After some CUDA errors, such as a failed assertion in a kernel, every later call in a process fails."""
    if device == "cpu":
        return False
    try:
        torch.cuda.synchronize(device)
    except RuntimeError:
        return True
    return False
