"""`segrepro score`, as a whole command, against scripts that do the same work; and the intervals.

The masks are PASCAL VOC's if SEGREPRO_DATA holds them. mmsegmentation is a peer if it is installed.
"""

import importlib.util
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torchmetrics.classification import MulticlassJaccardIndex

import segrepro
from benchmarking import command, real_split, sized
from segrepro.metrics.intervals import interval
from segrepro.readers.io.palette import palette, write_mask
from user_folders import save

DISTINCT = 250

READ = """
import sys
from pathlib import Path
import numpy as np
from PIL import Image
names = sorted(path.name for path in Path(sys.argv[2]).iterdir())
pairs = ([np.array(Image.open(Path(folder, name))) for folder in sys.argv[1:]] for name in names)
"""
PEERS = {
    "a Pillow and NumPy loop": """
confusion = np.zeros((21, 21), np.int64)
for prediction, truth in pairs:
    kept = truth != 255
    confusion += np.bincount(21 * truth[kept].astype(int) + prediction[kept], minlength=441).reshape(21, 21)
print(100 * np.nanmean(confusion.diagonal() / (confusion.sum(0) + confusion.sum(1) - confusion.diagonal())))
""",
    "torchmetrics": """
import torch
from torchmetrics.classification import MulticlassJaccardIndex
metric = MulticlassJaccardIndex(21, ignore_index=255, validate_args=False)
for prediction, truth in pairs:
    metric.update(torch.from_numpy(prediction)[None], torch.from_numpy(truth)[None])
print(100 * metric.compute().item())
""",
}
if importlib.util.find_spec("mmseg"):
    PEERS["mmsegmentation's IoUMetric"] = """
import torch
from mmseg.evaluation import IoUMetric
metric = IoUMetric()
metric.dataset_meta = {"classes": list(range(21))}
for masks in pairs:
    prediction, truth = ({"data": torch.from_numpy(mask)} for mask in masks)
    metric.process({}, [{"pred_sem_seg": prediction, "gt_sem_seg": truth}])
print(metric.compute_metrics(metric.results)["mIoU"])
"""


def voc_like(generator):
    """A few irregular objects with void outlines, on a background."""
    field = Image.fromarray(generator.normal(size=(5, 7)).astype(np.float32))
    heights = np.array(field.resize((500, 375), Image.Resampling.BICUBIC))
    first, second = generator.integers(1, 21, 2)
    return np.array([first, 255, 0, 255, second], np.uint8)[np.digitize(heights, [-1.25, -1.2, 0.8, 0.85])]


def folders(root, count):
    real = real_split("voc2012", "val")
    generator, sides = np.random.default_rng(0), [root / "predictions", root / "truths"]
    for side in sides:
        side.mkdir()
    for index in range(count):
        if index >= DISTINCT:
            for side in sides:
                shutil.copy(side / f"{index % DISTINCT}.png", side / f"{index}.png")
            continue
        truth = real.labels(index % len(real)).astype(np.uint8) if real else voc_like(generator)
        prediction = np.roll(np.where(truth == 255, 0, truth), generator.integers(-9, 9, 2), (0, 1))
        for side, mask in zip(sides, (prediction, truth), strict=True):
            write_mask(side / f"{index}.png", mask, palette(21))
    return sides, "real VOC masks" if real else "generated 500×375 masks"


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], check=True, capture_output=True, text=True).stdout


def score(sides):
    return json.loads(python("-m", "segrepro", "score", *sides, "--classes", "21", "--json"))["miou"]


@pytest.mark.headline
def test_five_thousand_pairs(versus, tmp_path):
    sides, note = folders(tmp_path, sized(5000, 20))
    miou = score(sides)

    def peer(script):
        def run():
            assert float(python("-c", READ + script, *sides).split()[-1]) == pytest.approx(miou, abs=0.011)

        return run

    peers = {name: peer(script) for name, script in PEERS.items()}
    versus(
        "score, whole command, 5,000 pairs",
        lambda: score(sides),
        peers,
        target=(2,) * len(peers),
        once=list(peers)[1:],
        rounds=3,
        note=note,
        warmups=0,
    )


def test_ten_pairs_take_under_a_second(timed, tmp_path):
    sides, note = folders(tmp_path, 10)
    score(sides)
    timed("score, whole command, 10 pairs", lambda: score(sides), 1, note=note)


@pytest.mark.parametrize(("images", "classes", "cells"), [(5105, 150, 1), (200, 33, 300)])
def test_intervals_take_under_a_second(timed, images, classes, cells):
    counts = np.random.default_rng(0).integers(1000, size=(images, 3, classes))
    counts[:, 1:] += counts[:, :1]
    work = f"Bootstrap intervals: {cells} of {images:,} images and {classes} classes"
    timed(work, lambda: [interval(counts, "miou", "truth") for _ in range(sized(cells, 1))], 1)


def test_many_classes_take_little_memory(lean, tmp_path):
    for index in range(sized(10_000, 20)):
        save(tmp_path / f"masks/{index}.png", np.full((8, 8), index, np.uint16))
    masks, out = tmp_path / "masks", tmp_path / "out"

    def score_and_compare():
        command("score", masks, masks, "--classes", sized(16_384, 300), "--out", out, "--json")
        command("compare", out, out)

    lean("score --out and compare, 10,000 small masks of 16,384 classes", score_and_compare, 900)


def shifted_masks(count):
    """int64 predictions and truths of 21 classes, and what they are."""
    real, generator = real_split("voc2012", "val"), np.random.default_rng(0)
    truths = [real.labels(n).astype(np.uint8) if real else voc_like(generator) for n in range(count)]
    moved = (np.roll(truth, generator.integers(-9, 9, 2), (0, 1)) for truth in truths)
    pairs = [(np.where(mask == 255, 0, mask), truth) for mask, truth in zip(moved, truths, strict=True)]
    tensors = [[torch.tensor(mask[None], dtype=torch.int64) for mask in pair] for pair in pairs]
    return tensors, "real VOC masks" if real else "generated 500×375 masks"


def test_metric_update(versus):
    pairs, note = shifted_masks(sized(100, 2))
    ours = segrepro.Metric(21)
    peers = {
        "torchmetrics' MulticlassJaccardIndex": MulticlassJaccardIndex(21, ignore_index=255),
        "the same, without its checks": MulticlassJaccardIndex(21, ignore_index=255, validate_args=False),
    }

    def updates(metric):
        return lambda: (metric.reset(), [metric.update(*pair) for pair in pairs])

    theirs = {name: updates(peer) for name, peer in peers.items()}
    versus("Metric.update, 100 masks", updates(ours), theirs, target=3, note=note)
    for peer in peers.values():
        assert ours.compute().miou == pytest.approx(100 * peer.compute().item(), abs=1e-3)


@pytest.mark.filterwarnings("ignore:.*always_return_as_numpy")
def test_hd95(versus):
    peer = pytest.importorskip("monai.metrics").compute_hausdorff_distance
    pairs, note = shifted_masks(sized(30, 2))
    pairs = [(prediction, truth.where(truth != 255, 0)) for prediction, truth in pairs]  # MONAI has no void.
    # MONAI is given only the classes that each image holds, already one-hot.
    planes = [
        [mask[:, None] == truth.unique()[:, None, None] for mask in (own, truth)] for own, truth in pairs
    ]

    def ours():
        return segrepro.score(*zip(*pairs, strict=True), hd95=True).evaluation.arrays["hd95"][:, 2]

    def theirs():
        return torch.cat([peer(*pair, include_background=True, percentile=95)[0] for pair in planes])

    assert ours() == pytest.approx(theirs().numpy(), rel=1e-3)
    versus("HD95 by class, 30 masks", ours, {"MONAI": theirs}, target=2, note=note)
