"""Runs a command on simulated GPUs. docs/gpu.md says what they can show, and what they cannot."""

import argparse
import hashlib
import os
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

HERE = Path(__file__).resolve().parent
BUILT = HERE.parents[1] / ".simulator_cache"
CARDS = {"t4": ("T4", 75, 15), "ampere": ("Ampere card", 86, 24), "v100": ("V100", 70, 16)}
"""Each one's name, compute capability and GiB."""


def library():
    """The stand-in for CUDA, built against the headers that come with torch's CUDA 13 wheel."""
    source = HERE / "cuda.c"
    path = BUILT / hashlib.sha256(source.read_bytes()).hexdigest()[:16] / "libcuda.so.1"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        headers = {"nvidia-cuda-runtime": "nvidia/cu13/include", "triton": "triton/backends/nvidia/include"}
        includes = [f"-I{distribution(name).locate_file(folder)}" for name, folder in headers.items()]
        draft = path.with_name(str(os.getpid()))
        flags = ["-std=gnu11", "-O2", "-shared", "-fPIC", f"-Wl,-soname,{path.name}"]
        subprocess.run(["gcc", *flags, *includes, source, "-o", draft, "-ldl"], check=True)
        draft.replace(path)
    return path


def environment(card, *, devices=2, gib=None, driver=13.0):
    """The variables under which Python, and every process that it starts, finds the simulated GPUs."""
    name, capability, own_gib = CARDS[card]
    major, minor = map(int, str(driver).split("."))
    preloaded = library()
    return {
        "SIMULATED_NAME": f"Simulated {name}",
        "SIMULATED_DEVICES": str(devices),
        "SIMULATED_CAPABILITY": str(capability),
        "SIMULATED_MIB": str(round(1024 * (gib or own_gib))),
        "SIMULATED_DRIVER": str(1000 * major + 10 * minor),
        "SEGREPRO_BENCH_SMALL": "1",  # so that no benchmark publishes a figure
        "LD_PRELOAD": str(preloaded),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")])),
        "TRITON_LIBCUDA_PATH": str(preloaded.parent),
        # Kernels that were tuned here must never be reused on a real card.
        "TRITON_CACHE_DIR": str(BUILT / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(BUILT / "inductor"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=2, choices=range(1, 9))
    parser.add_argument("--gib", type=float, help="the memory of each, if not the card's own")
    parser.add_argument("--driver", default="13.0", help="the newest CUDA that the driver supports")
    parser.add_argument("card", choices=CARDS)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="looked for beside this Python first")
    options = vars(parser.parse_args())
    command = options.pop("command") or parser.error("give a command")
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    os.execvpe(command[0], command, os.environ | environment(**options) | {"PATH": search})
