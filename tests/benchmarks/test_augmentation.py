"""What a recipe's augmentations add to a training step."""

import statistics
import time

import numpy as np
import pytest

from benchmarking import DEVICES, SMALL, scenes, sized, write_pairs
from segrepro.adapters.torchvision import Torchvision
from segrepro.catalog.definitions import Recipe
from segrepro.hardware import Hardware
from segrepro.training.batches import Batches
from segrepro.training.decoded import Decoded
from segrepro.training.sampling import Sampler
from segrepro.training.trainer import ENDLESS, Trainer
from small_training import open_split

CLASSES, IMAGES, MOST_ADDED = 21, 8, 0.1
EVERY = {"colour_jitter": 0.4, "hue_jitter": 0.1, "blur": 2, "rotation": 15}


@pytest.mark.parametrize("device", DEVICES)
def test_augmentation(benchmark, record, tmp_path, device):
    hardware, side = Hardware.choose(device), sized(512, 64)
    # Other processes do not disturb CPU time, but it leaves out what a GPU does.
    clock = time.perf_counter if hardware.is_gpu else time.process_time
    split = open_split(write_pairs(tmp_path / "data", scenes(IMAGES, (side, side)), CLASSES, "train"))
    decoded = Decoded(split, tmp_path / "cache", objects=False)
    plain = Recipe(lr=1e-4, steps=1, batch_size=16 if hardware.is_gpu else 2)

    def stream(recipe):
        sampler = Sampler(decoded, np.arange(len(split)), recipe, seed=0)
        return Batches(decoded, sampler, hardware.device, boxes=False).stream(range(100))

    def seconds(work, calls):
        start = clock()
        for _ in range(calls):
            work()
        hardware.synchronise()
        return (clock() - start) / calls

    trainer = Trainer(Torchvision(CLASSES, False, architecture="fcn"), plain, hardware, ENDLESS)
    without, augmented = stream(plain), stream(plain.model_copy(update=EVERY))

    def added_share():
        step = seconds(lambda: trainer.step(next(without), 0), 1)
        return (seconds(augmented.__next__, 8) - seconds(without.__next__, 8)) / step

    added_share()
    shares = []
    benchmark.pedantic(lambda: shares.append(added_share()), rounds=sized(3, 1))
    added = statistics.median(shares)
    note = f"FCN on ResNet-50, {side}² generated images, batch {plain.batch_size}; {', '.join(EVERY)}"
    record("Time that augmentation adds to a step", note, device, measured=f"{added:.1%}", limit="under 10%")
    assert SMALL or added < MOST_ADDED
