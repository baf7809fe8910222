"""What `--device` means."""

import torch

from segrepro.hardware import Hardware


def listed_devices(text: str) -> list[str]:
    """One name for each job that may run at a time. A device that is listed twice takes two."""
    if text.strip() == "auto":
        return [f"cuda:{index}" for index in range(torch.cuda.device_count())] or ["cpu"]
    names = [name.strip() for name in text.split(",")]
    for name in names:
        Hardware.choose(name, "float32")
    return names
