"""Chooses between the kernels' two forms for a GPU: Triton's, if a trial launch shows that it works."""

import importlib
import os
import shutil
import sysconfig
from functools import cache
from pathlib import Path
from types import ModuleType

import torch

from segrepro.errors import first_line
from segrepro.kernels import _tiled
from segrepro.out_of_memory import is_out_of_memory
from segrepro.progress import STDERR, say, silenced
from segrepro.protocols import VOID


def gpu_form(device: torch.device) -> ModuleType:
    """The module whose `best_classes` and `summed_loss` suit the device."""
    return importlib.import_module("segrepro.kernels._triton") if triton_works(device) else _tiled


def triton_works(device: torch.device) -> bool:
    """The first call for a GPU waits for it, so make that one before capturing a graph."""
    if device.type != "cuda":
        return False
    return _passes_trial(torch.cuda.current_device() if device.index is None else device.index)


@cache
def _passes_trial(index: int) -> bool:
    try:
        with silenced(STDERR):  # of the C compiler, with which Triton builds its launcher
            _check_against_torch(importlib.import_module("segrepro.kernels._triton"), index)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        say(f"Triton cannot run on cuda:{index}, so plain torch does its work more slowly: {_cause(error)}.")
        return False
    return True


def _check_against_torch(form: ModuleType, index: int) -> None:
    def answers(form: ModuleType, device: str) -> list[torch.Tensor]:
        scores = torch.arange(18.0, device="cpu").sin().view(1, 3, 2, 3).to(device)
        labels = (torch.arange(24, device="cpu").view(1, 4, 6) % 4 + VOID).to(device, torch.int16)
        gradient = scores.new_empty(1, 2, 3, 3)
        sums = form.summed_loss(scores, labels, scores.new_ones(3), gradient)
        return [each.cpu().float() for each in (sums, gradient, form.best_classes(scores, (4, 6), None))]

    pairs = zip(answers(form, f"cuda:{index}"), answers(_tiled, "cpu"), strict=True)
    if not all(torch.allclose(found, expected, atol=1e-4) for found, expected in pairs):
        raise ArithmeticError("a trial kernel gave a wrong answer")


def _cause(error: Exception) -> str:
    if isinstance(error, ImportError | ArithmeticError):
        return first_line(error)
    if not any(shutil.which(name) for name in (os.environ.get("CC", "gcc"), "clang")):
        return "it needs a C compiler, such as gcc"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "it needs Python's headers, such as Debian's python3-dev"
    return f"{type(error).__name__}: {first_line(error)}"
