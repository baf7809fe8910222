"""The device that a job runs on, and the precision of its arithmetic."""

import gc
import os
import platform
import re
import subprocess
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn

from segrepro.cards import Card, cards, driver_fault, mixed_precision
from segrepro.errors import InputError, SegreproError, unknown_name
from segrepro.progress import say

Model = TypeVar("Model")

PRECISIONS = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "int8": torch.float32,
}
"""The type of each precision's maps. `kernels.int8` says what is int8 under that name."""


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str
    fast_path: bool = field(default_factory=lambda: os.environ.get("SEGREPRO_FAST_PATH") != "0")
    """Whether a CPU may use the kernels of `kernels.fast_path` in place of torch's."""

    @classmethod
    def choose(cls, device: str | torch.device = "auto", precision: str = "auto") -> "Hardware":
        chosen = _device(str(device))
        hardware = cls(chosen, _fastest_precision(chosen) if precision == "auto" else precision)
        if hardware.precision not in PRECISIONS:
            raise unknown_name("precision", precision, ["auto", *PRECISIONS])
        if precision == "int8" and hardware.is_gpu:
            raise InputError("precision=int8 is for a CPU. Use --device cpu, or leave the precision at auto.")
        if chosen.type == "cuda" and precision == "bfloat16" != (fastest := _fastest_precision(chosen)):
            raise InputError(
                f"The {hardware.name} has no bfloat16 instructions, so that precision would be slower than "
                f"float32. Leave the precision at auto, which is {fastest} on it."
            )
        return hardware

    @property
    def is_gpu(self) -> bool:
        return self.device.type != "cpu"

    @property
    def name(self) -> str:
        """Tells apart machines whose timings cannot be compared."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return f"{_processor()} GPU" if self.is_gpu else f"{_processor()}, {torch.get_num_threads()} threads"

    @contextmanager
    def arithmetic(self) -> Iterator[None]:
        """Within this, float32 is float32. By default cuDNN convolves it as TF32, with 10 bits of 23."""
        with ExitStack() as restore:
            if self.device.type == "cuda" and self.precision == "float32":
                cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
                # torch refuses to read the older flag once the newer is set, and the older sets both.
                for flags, current in ((cudnn, cudnn.conv), (matmul, matmul)):  # type: ignore[attr-defined]
                    if current.fp32_precision == "tf32":
                        flags.allow_tf32 = False  # type: ignore[union-attr]
                        restore.callback(setattr, flags, "allow_tf32", True)
            yield

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Around a forward pass. A backward pass takes `arithmetic` alone."""
        mixed = PRECISIONS[self.precision] != torch.float32
        dtype = PRECISIONS[self.precision] if mixed else None
        with self.arithmetic(), torch.autocast(self.device.type, dtype, enabled=mixed):
            yield

    def place(self, model: Model) -> Model:
        """Move a torch model here, channels last. Other models manage their own devices.

        16-bit weights become float32, which loses nothing: the precision decides the arithmetic.
        """
        if self.precision == "int8" and not _has_frozen_linear_layer(model):
            raise InputError(
                "precision=int8 is for the linear layers of a frozen trunk, such as a probe's transformer, "
                "and this model has none. Leave the precision at auto."
            )
        if isinstance(model, nn.Module):
            model.to(self.device)
            if any(weight.dtype in (torch.float16, torch.bfloat16) for weight in model.parameters()):
                model.float()
            for weight in model.parameters():
                if weight.dim() == 4:
                    weight.data = weight.data.contiguous(memory_format=torch.channels_last)
        return model

    def seed(self, seed: int) -> None:
        """Seed the CPU's generator and this device's, in less time than `torch.manual_seed`."""
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed_all(seed)
        elif self.device.type == "mps":
            torch.mps.manual_seed(seed)

    def synchronise(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        elif self.device.type == "mps":
            torch.mps.synchronize()

    @property
    def is_broken(self) -> bool:
        """After some CUDA errors, such as a kernel's failed assertion, each later call in a process fails."""
        try:
            self.synchronise()
        except RuntimeError:
            return True
        return False

    def release_memory(self) -> None:
        """Free what earlier work left. A GPU counts torch's cache as memory in use."""
        gc.collect()
        if self.is_gpu:
            torch.get_device_module(self.device).empty_cache()

    @contextmanager
    def occupied(self) -> Iterator[None]:
        """Around a job on a GPU: make it the current device, and free its memory however the job ends."""
        if not self.is_gpu:
            yield
            return
        # An adapter's own `.cuda()` means the current device.
        numbered = self.device.type == "cuda" and self.device.index is not None
        with torch.cuda.device(self.device) if numbered else nullcontext():
            self.release_memory()
            try:
                yield
            except BaseException as error:
                _drop_frames(error)
                raise
            finally:
                with suppress(RuntimeError):  # a broken context has already raised the error to report
                    self.release_memory()


def _has_frozen_linear_layer(model: object) -> bool:
    layers = model.modules() if isinstance(model, nn.Module) else ()
    return any(isinstance(layer, nn.Linear) and not layer.weight.requires_grad for layer in layers)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on `device`. A copy to CUDA waits for the GPU unless it comes from pinned memory."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _drop_frames(error: BaseException) -> None:
    """An error is kept for the summary, and its frames would keep the job's tensors. Leave it their text."""
    if not isinstance(error, SegreproError):
        error.add_note("".join(traceback.format_exception(error)))
    links, earlier = [], error.__context__
    link = error.__traceback__
    while link:
        links.append(link)
        link = link.tb_next
    for link in links:  # Replacing the traceback would not do: the `with` statement holds its first link.
        link.tb_next = None
    while earlier:
        earlier.__traceback__ = None
        earlier = earlier.__context__


def usable_gpus() -> list[str]:
    """The name of each GPU that this torch can compute on, as `--device` takes it."""
    unfit = {card.index for card in cards() if not _has_kernels(card)} if _cuda_count() else set()
    names = [f"cuda:{index}" for index in range(_cuda_count()) if index not in unfit]
    return names or (["mps"] if torch.backends.mps.is_available() else [])


def gpu_fault() -> str | None:
    """Why this machine's GPU cannot be used, and the fix. None if it can, or there is none."""
    if usable_gpus():
        return None
    return _lacks_kernels(cards()[0]) if _cuda_count() else driver_fault()


def automatic_devices() -> list[str]:
    """What `auto` means: every usable GPU, or else the CPU."""
    names = usable_gpus()
    if fault := gpu_fault():
        _say_once(f"Running on the CPU, because {fault}.")
    elif names == ["mps"]:
        _say_once("Using Apple's GPU, on which segrepro is untested. If a job fails, use --device cpu.")
    return names or ["cpu"]


_say_once = cache(say)


def _cuda_count() -> int:
    """`device_count` alone also counts GPUs whose driver is too old for this build of torch."""
    with warnings.catch_warnings(action="ignore"):  # `driver_fault` says it more plainly
        return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _has_kernels(card: Card) -> bool:
    """Machine code (sm) runs on later cards of its generation, and PTX (compute) on every later card."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    own = card.capability
    return not built or any(
        (int(major), int(minor)) <= own and (form == "compute" or int(major) == own[0])
        for form, major, minor in built
    )


def _lacks_kernels(card: Card) -> str:
    major, minor = card.capability
    return (
        f"torch {torch.__version__} has no kernels for the {card.name}, of compute capability "
        f"{major}.{minor}. Install a build for {'an older' if card.capability < (7, 5) else 'a newer'} "
        "CUDA (https://pytorch.org/get-started/locally)"
    )


def _device(name: str) -> torch.device:
    if name == "auto":
        name = automatic_devices()[0].removesuffix(":0")
    if not (match := re.fullmatch(r"cpu|mps(?::0)?|cuda(?::(0|[1-9][0-9]*))?", name)):
        raise unknown_name("device", name, ["auto", "cpu", "cuda", "cuda:0", "mps"])
    if name.startswith("mps") and not torch.backends.mps.is_available():
        raise InputError(f"--device {name}: it needs an Apple chip and a recent macOS. Use --device auto.")
    if name.startswith("cuda") and f"cuda:{match[1] or 0}" not in usable_gpus():
        raise InputError(f"--device {name}: {_why_unusable(int(match[1] or 0))}, or use --device cpu.")
    return torch.device(name)


def _why_unusable(index: int) -> str:
    if index < _cuda_count():
        return _lacks_kernels(Card(index))
    if count := _cuda_count():
        return f"torch sees {count} GPUs, numbered from 0. Name one of them"
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA. Install a build that has it"
    return driver_fault() or (
        f"torch {torch.__version__} finds no GPU that it can use. Check CUDA_VISIBLE_DEVICES, and that "
        f"nvidia-smi shows a driver for CUDA {torch.version.cuda}"
    )


def _fastest_precision(device: torch.device) -> str:
    """Emulated bfloat16 is slower than float32, so only real instructions count."""
    if device.type == "cuda":
        return mixed_precision(torch.cuda.get_device_capability(device))
    if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return "bfloat16" if torch.ops.mkldnn._is_mkldnn_bf16_supported() else "float32"
    return "float32"


def _processor() -> str:
    if platform.system() == "Darwin":  # `platform.processor` calls every Apple chip "arm"
        return subprocess.check_output(
            ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True
        ).strip()
    cpuinfo = Path("/proc/cpuinfo")
    if not cpuinfo.exists():
        return platform.processor()
    pairs = (line.partition(":") for line in cpuinfo.read_text().splitlines())
    facts = {key.strip(): value.strip() for key, _, value in pairs}
    if "model name" not in facts:
        return platform.machine()
    # Virtual machines hide the model behind a brand name, so the family tells generations apart.
    return f"{facts['model name']} (family {facts.get('cpu family')}, model {facts.get('model')})"
