"""The device that a job runs on, and the fastest precision that it supports."""

import gc
import platform
import re
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from segrepro.errors import InputError, unknown_name

Model = TypeVar("Model")

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str

    @classmethod
    def choose(cls, device: str = "auto", precision: str = "auto") -> "Hardware":
        chosen = _device(device)
        if precision == "auto":
            precision = "bfloat16" if _has_bfloat16(chosen) else "float32"
        if precision not in PRECISIONS:
            raise unknown_name("precision", precision, ["auto", *PRECISIONS])
        return cls(chosen, precision)

    @property
    def name(self) -> str:
        """Tells apart machines whose timings cannot be compared."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return f"{_processor()}, {torch.get_num_threads()} threads"

    def autocast(self) -> AbstractContextManager[Any]:
        mixed = self.precision != "float32"
        return torch.autocast(self.device.type, PRECISIONS[self.precision] if mixed else None, enabled=mixed)

    def place(self, model: Model) -> Model:
        """Move a torch model here, channels last. Other models manage their own devices."""
        if isinstance(model, nn.Module):
            model.to(self.device)
            for weight in model.parameters():
                if weight.dim() == 4:
                    weight.data = weight.data.contiguous(memory_format=torch.channels_last)
        return model

    def synchronise(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def release_memory(self) -> None:
        """Free what earlier work left. A GPU counts torch's cache as memory in use."""
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()


def usable_gpus() -> int:
    """`device_count` alone also counts GPUs whose driver is too old for this build of torch."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if usable_gpus() else "cpu"
    if name == "cpu":
        return torch.device(name)
    if not (match := re.fullmatch(r"cuda(?::(0|[1-9][0-9]*))?", name)):
        raise unknown_name("device", name, ["auto", "cpu", "cuda", "cuda:0"])
    if int(match[1] or 0) >= usable_gpus():
        raise InputError(f"--device {name}: {_why_no_gpu()}, or use --device cpu.")
    return torch.device(name)


def _why_no_gpu() -> str:
    if count := usable_gpus():
        return f"torch sees {count} GPUs, numbered from 0. Name one of them"
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA. Install a build that has it"
    return (
        f"torch {torch.__version__} finds no GPU that it can use. Check CUDA_VISIBLE_DEVICES, and that "
        f"nvidia-smi shows a driver for CUDA {torch.version.cuda}"
    )


def _has_bfloat16(device: torch.device) -> bool:
    """Emulated bfloat16 is slower than float32, so only real instructions count."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if not cpuinfo.exists():
        return platform.processor()
    pairs = (line.partition(":") for line in cpuinfo.read_text().splitlines())
    facts = {key.strip(): value.strip() for key, _, value in pairs}
    if "model name" not in facts:
        return platform.machine()
    # Virtual machines hide the model behind a brand name, so the family tells generations apart.
    return f"{facts['model name']} (family {facts.get('cpu family')}, model {facts.get('model')})"
