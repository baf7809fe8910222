"""What `--device` means."""

import torch

from segrepro.hardware import Hardware, automatic_devices


def listed_devices(text: str) -> list[str]:
    """One name for each job that may run at a time. A device that is listed twice takes two."""
    if text.strip() == "auto":
        return automatic_devices()
    names = [name.strip() for name in text.split(",")]
    for name in names:
        Hardware.choose(name, "float32")
    return names


def is_spoilt(device: str) -> bool:
    return Hardware(torch.device(device), "float32").is_broken
