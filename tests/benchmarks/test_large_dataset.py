"""Training on a dataset of ADE20K's size. It needs about 20 GB of disk while it runs."""

import shutil

import numpy as np
import pytest
import timm
from safetensors.torch import save_file

from benchmarking import SMALL, command, resident_mib, scene, sized
from training_race import process
from user_folders import save

LIMIT_MIB = 8e9 / 2**20
COUNTS = {"training": sized(20_210, 40), "validation": sized(2_000, 2)}
SIZES = [(512, 683)] * 12 + [(683, 512)] * 4 + [(256, 256)] * 10 + [(375, 500)] * 6 + [(480, 640)] * 4
LARGEST, LARGEST_EVERY = (2100, 2100), 500


def write_ade20k(root):
    """The official layout, as hard links to a few generated pairs."""
    generator, pairs = np.random.default_rng(0), []
    for number, size in enumerate([*SIZES, LARGEST]):
        image, labels = scene(generator, size)
        pairs.append((save(root / f"{number}.jpg", image), save(root / f"{number}.png", labels + 3 * number)))
    for split, count in COUNTS.items():
        for side, kind in enumerate(("images", "annotations")):
            folder = root / "ADEChallengeData2016" / kind / split
            folder.mkdir(parents=True)
            for number in range(count):
                source = pairs[number % len(SIZES) if number % LARGEST_EVERY else -1][side]
                (folder / f"ADE_{split}_{number:08}{source.suffix}").hardlink_to(source)


@pytest.mark.long
def test_ade20k_trains_within_8_gb(benchmark, record, tmp_path):
    write_ade20k(tmp_path)
    save_file(timm.create_model("resnet18").state_dict(), tmp_path / "trunk.safetensors")
    settings = [f"trunk_path={tmp_path / 'trunk.safetensors'}", f"max_steps={sized(40, 1)}", "validations=1"]
    settings += ["trunk=resnet18"]
    settings += sized([], ["holdout=1", "batch_size=2"])
    arguments = ["train", "holistic-fcn-plus", "--dataset", "ade20k", "--profile", "quick", "--device", "cpu"]
    arguments += ["--data", tmp_path, "--store", tmp_path / "runs", *sized([], ["--allow-partial"])]
    try:
        with process() as pool:
            training = pool.submit(command, *arguments, *(f"--set={setting}" for setting in settings))
            benchmark.pedantic(training.result, rounds=1)
            peak = pool.submit(resident_mib, "VmHWM").result()
        cached = sum(path.stat().st_size for path in tmp_path.glob("runs/**/*.pixels"))
    finally:
        shutil.rmtree(tmp_path)
    note = f"generated files, {cached / 1e9:.1f} GB decoded; the quick recipe, cut short, and one validation"
    work = f"Memory of the whole process, training on {COUNTS['training']:,} images of ADE20K's sizes"
    record(work, note, measured=f"{peak:,.0f} MiB", limit="under 8 GB")
    assert SMALL or cached > 2 * 8e9
    assert peak < LIMIT_MIB
