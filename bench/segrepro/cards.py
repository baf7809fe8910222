"""What NVIDIA's driver says of this machine's GPUs. It needs no torch, and opens no CUDA context."""

import ctypes
import runpy
import sys
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

GIB = 2**30

_NO_GPU = (34, 100)  # the driver is a stub, or it finds no device
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


@dataclass(frozen=True)
class Card:
    index: int
    """As in `cuda:N`, so among those that CUDA_VISIBLE_DEVICES leaves."""

    @property
    def name(self) -> str:
        name = ctypes.create_string_buffer(256)
        _driver().cuDeviceGetName(name, len(name), self.index)
        return name.value.decode()

    @property
    def memory_bytes(self) -> int:
        total = ctypes.c_size_t()
        _driver().cuDeviceTotalMem_v2(ctypes.byref(total), self.index)
        return total.value

    @property
    def capability(self) -> tuple[int, int]:
        major, minor = (
            _ask("cuDeviceGetAttribute", part, self.index) for part in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR)
        )
        return major, minor


def mixed_precision(capability: tuple[int, int]) -> str:
    """The fastest precision of a card: tensor cores came with Volta, and their bfloat16 with Ampere."""
    return "bfloat16" if capability >= (8, 0) else "float16" if capability >= (7, 0) else "float32"


def cards() -> list[Card]:
    return [Card(index) for index in range(_ask("cuDeviceGetCount"))] if _start() == 0 else []


def driver_fault() -> str | None:
    """Why the installed torch cannot use this machine's NVIDIA GPUs. None if it can, or there is none."""
    if _start() in _NO_GPU:
        return None
    if _start():
        return f"NVIDIA's driver fails to start (CUDA error {_start()}). Check that nvidia-smi works"
    spec = find_spec("torch")
    assert spec and spec.origin
    build = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    major, minor = divmod(_ask("cuDriverGetVersion") // 10, 100)
    install = f"a build of torch for CUDA {major} (https://pytorch.org/get-started/locally)"
    if not build["cuda"]:
        return f"torch {build['__version__']} was built without CUDA. Install {install}"
    if int(build["cuda"].partition(".")[0]) > major:
        return (
            f"NVIDIA's driver supports CUDA {major}.{minor}, which is too old for torch "
            f"{build['__version__']}. Update the driver, or install {install}"
        )
    return None


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


@cache
def _start() -> int:
    """CUDA's error code, or 0."""
    try:
        return _driver().cuInit(0)
    except OSError:
        return _NO_GPU[-1]


def _ask(function: str, *arguments: int) -> int:
    answer = ctypes.c_int()
    getattr(_driver(), function)(ctypes.byref(answer), *arguments)
    return answer.value
