"""The evaluator, from files to metrics, against a stock loop; and its memory on a large image.

The stock loop counts with mmsegmentation's IoUMetric if that is installed, and otherwise with torchmetrics.
"""

import copy
import importlib.util
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F
from torchmetrics.classification import MulticlassJaccardIndex

from segrepro.adapters.build import build
from segrepro.catalog.catalog import Catalog
from segrepro.catalog.definitions import EvaluationOptions
from segrepro.catalog.models import specify
from segrepro.evaluation.evaluator import evaluate_split
from segrepro.evaluation.summary import result
from segrepro.hardware import Hardware
from segrepro.protocols import Batch
from user_folders import opened, save, write

CLASSES = 150
COLOURS = np.random.default_rng(0).integers(30, 226, (CLASSES, 3))
HAS_MMSEG = importlib.util.find_spec("mmseg") is not None


def scene(generator, size):
    """A noisy picture of a few irregular regions, and its labels."""
    fields = torch.tensor(generator.normal(size=(1, 6, 4, 4)), dtype=torch.float32)
    regions = F.interpolate(fields, size, mode="bicubic")[0].max(0).indices.numpy()
    labels = generator.integers(12, size=6).astype(np.uint8)[regions]
    return COLOURS.astype(np.uint8)[labels] - 30 + generator.integers(
        60, size=(*size, 3), dtype=np.uint8
    ), labels


def write_scenes(root, count, size):
    generator = np.random.default_rng(1)
    for index in range(count):
        image, labels = scene(generator, size)
        save(root / f"images/val/{index}.jpg", image)
        save(root / f"masks/val/{index}.png", labels)
    write(root / "classes.txt", "\n".join(f"class {index}" for index in range(CLASSES)))
    return root


def briefly_trained(hardware):
    """So that its scores have regions, as real ones do. Zeros and noise would each mislead."""
    torch.manual_seed(0)
    catalog, generator = Catalog(), np.random.default_rng(2)
    model = hardware.place(
        build(specify(catalog, catalog.model("fcn-plus"), "quick"), CLASSES, pretrained=False)
    )
    optimiser = torch.optim.AdamW(model.parameters(), 5e-4)
    for _ in range(40):
        drawn = zip(*(scene(generator, (96, 96)) for _ in range(4)), strict=True)
        images, labels = (torch.tensor(np.stack(part), device=hardware.device) for part in drawn)
        optimiser.zero_grad()
        with hardware.autocast():
            losses = model.losses(Batch(images.permute(0, 3, 1, 2), labels.short()))
        sum(losses.values()).backward()
        optimiser.step()
    return model.eval()


def stock_miou(model, root, hardware):
    def labelled():
        for path in sorted(root.glob("images/val/*.jpg")):
            files = path, root / f"masks/val/{path.stem}.png"
            image, truth = (
                torch.tensor(np.array(Image.open(file)), device=hardware.device) for file in files
            )
            with torch.inference_mode(), hardware.autocast():
                scores = next(iter(model.predict(image.permute(2, 0, 1)[None]).scores.values()))
                yield F.interpolate(scores, truth.shape, mode="bilinear").argmax(1)[0], truth

    if not HAS_MMSEG:
        metric = MulticlassJaccardIndex(CLASSES, validate_args=False).to(hardware.device)
        for labels, truth in labelled():
            metric.update(labels[None], truth[None])
        return 100 * metric.compute().item()
    from mmseg.evaluation import IoUMetric

    areas = [IoUMetric.intersect_and_union(labels, truth, CLASSES, 255) for labels, truth in labelled()]
    return 100 * np.nanmean(IoUMetric.total_area_to_metrics(*map(sum, zip(*areas, strict=True)))["IoU"])


@pytest.mark.parametrize(
    ("device", "images", "target"), [("cpu", 6, 2.5), pytest.param("cuda", 256, 4, marks=pytest.mark.cuda)]
)
def test_files_to_metrics(versus, benchmark, tmp_path, device, images, target):
    tuned, exact = Hardware.choose(device), Hardware.choose(device, "float32")
    root, model = write_scenes(tmp_path, images, (512, 683)), briefly_trained(tuned)
    stock = copy.deepcopy(model)

    def ours():
        return result(evaluate_split(model, opened(root).split("val"), EvaluationOptions(), tuned)).miou

    assert ours() == pytest.approx(stock_miou(stock, root, exact), abs=0.1)
    peer = f"stock resize and argmax with {'IoUMetric' if HAS_MMSEG else 'torchmetrics'}"
    versus(
        "evaluate, files to metrics, 150 classes",
        ours,
        {
            f"{peer}, float32": lambda: stock_miou(stock, root, exact),
            f"{peer}, {tuned.precision} and channels-last": lambda: stock_miou(stock, root, tuned),
        },
        target=target if tuned.precision != "float32" else 1,
        rounds=3,
        note="FCN+ on ResNet-18, briefly trained on generated 683×512 scenes",
        warmups=0,
    )
    assert benchmark.extra_info["peers"][1]["ratio"]["median"] >= 1


MEASURE = """
import sys, torch
from pathlib import Path
from segrepro.catalog.catalog import Catalog
from segrepro.catalog.definitions import EvaluationOptions
from segrepro.evaluation.evaluator import evaluate_split
from segrepro.hardware import Hardware
from segrepro.protocols import Prediction
from segrepro.readers.dataset import open_dataset

root, stride = Path(sys.argv[1]), int(sys.argv[2])
options = EvaluationOptions.model_validate_json(sys.argv[3])
weight, largest = torch.randn(150, 3, 1, 1), [0]

class Model:
    def predict(self, images):
        scores = torch.conv2d(images[..., ::stride, ::stride] / 255, weight)
        largest[0] = max(largest[0], scores.nbytes)
        return Prediction({"main": scores})

def peak():
    return int(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]) * 1024

split, before = open_dataset(Catalog().dataset(str(root)), None).split("val"), peak()
scorers = ["truth-filter", "sweep", "gallery"]
hardware = Hardware.choose("cpu", "float32")
evaluate_split(Model(), split, options, hardware, scorers=scorers, folder=root / "out")
print(peak() - before - largest[0])
"""


@pytest.fixture(scope="module")
def large_image(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("large"), 1, (3000, 4000))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("stride", "options"),
    [
        (4, {"boundary": True}),
        (4, {"test_scales": (0.75, 1.25), "test_flip": True, "boundary": True}),
        (1, {"window": 512, "window_stride": 512, "boundary": True}),
        (8, {"warp": (576, 768), "crf": True}),
    ],
    ids=["plain", "scales and flips", "windows at full resolution", "the largest CRF"],
)
def test_twelve_megapixels_take_under_2_gb_beyond_the_models_scores(benchmark, large_image, stride, options):
    command = [
        sys.executable,
        "-c",
        MEASURE,
        large_image,
        str(stride),
        EvaluationOptions(**options).model_dump_json(),
    ]
    extra_bytes = int(benchmark.pedantic(subprocess.check_output, (command,), rounds=1))
    benchmark.extra_info["extra_bytes"] = extra_bytes
    assert extra_bytes < 2e9
