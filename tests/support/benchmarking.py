"""What the benchmarks share: their settings, generated scenes, and a measure of memory.

SEGREPRO_BENCH_SMALL=1 rehearses them: tiny sizes, one round, and no target asserted.
SEGREPRO_DATA may name a folder of real datasets.
"""

import ctypes
import gc
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch.nn import functional as F

from segrepro.catalog.catalog import Catalog
from segrepro.cli.main import main
from segrepro.errors import SegreproError
from segrepro.hardware import PRECISIONS, Hardware
from segrepro.readers.dataset import open_dataset
from user_folders import save, write

SMALL = os.environ.get("SEGREPRO_BENCH_SMALL") == "1"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
ON_CPU = [
    pytest.param(Hardware.choose("cpu", precision), id=precision, marks=pytest.mark.headline)
    for precision in dict.fromkeys(["float32", Hardware.choose("cpu").precision])
]
"""float32, and bfloat16 where the processor has it: the two columns of docs/speed.md."""
COLOURS = np.random.default_rng(0).integers(30, 226, (150, 3), np.uint8)


def sized(usual, small):
    return small if SMALL else usual


def on_cpu_and_gpu(test):
    """Give a test each `hardware` of ON_CPU, and then the GPU at its fastest precision."""
    gpu = pytest.param(
        torch.cuda.is_available() and Hardware.choose("cuda"), id="cuda", marks=pytest.mark.cuda
    )
    return pytest.mark.parametrize("hardware", [*ON_CPU, gpu])(test)


def on(hardware):
    """The keywords that tell `versus` where a row was measured."""
    return {"device": hardware.device.type, "precision": hardware.precision}


def peer_autocast(hardware):
    """As users write it. `hardware.autocast()` would also take TF32 from a peer in float32, and slow it."""
    mixed = hardware.precision != "float32"
    return torch.autocast(hardware.device.type, PRECISIONS[hardware.precision] if mixed else None, mixed)


def real_split(dataset, split):
    """None unless SEGREPRO_DATA holds some of it."""
    if not (data := os.environ.get("SEGREPRO_DATA")):
        return None
    try:
        return open_dataset(Catalog().dataset(dataset), Path(data), allow_partial=True).split(split)
    except SegreproError:
        return None


def scene(generator, size):
    """A noisy picture of a few irregular regions, and its labels."""
    fields = torch.tensor(generator.normal(size=(1, 6, 4, 4)), dtype=torch.float32)
    regions = F.interpolate(fields, size, mode="bicubic")[0].max(0).indices.numpy()
    labels = generator.integers(12, size=6).astype(np.uint8)[regions]
    return COLOURS[labels] - 30 + generator.integers(60, size=(*size, 3), dtype=np.uint8), labels


def scenes(count, size):
    generator = np.random.default_rng(1)
    return (scene(generator, size) for _ in range(count))


def write_pairs(root, pairs, classes, split="val"):
    """A dataset of JPEGs and PNGs, in which void is 255."""
    for index, (image, labels) in enumerate(pairs):
        save(root / f"images/{split}/{index:05}.jpg", image, quality=90)
        save(root / f"masks/{split}/{index:05}.png", labels.astype(np.uint8))
    write(root / "classes.txt", "\n".join(f"{index},class {index}" for index in range(classes)))
    return root


def command(*arguments):
    """Run a command in this process, and return what it printed."""
    ran = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert ran.exit_code == 0, ran.output
    return ran.stdout


def resident_mib(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def peak_mib(work, device="cpu"):
    """How far `work` raises the memory of this process, or of the GPU."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    if sys.platform != "linux":
        pytest.skip("reads the peak from Linux's /proc")
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or memory that earlier work freed would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_mib("VmRSS")
    work()
    return resident_mib("VmHWM") - before
