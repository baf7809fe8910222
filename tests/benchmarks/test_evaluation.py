"""The evaluator, from files to metrics, against a stock loop; and its memory on a large image.

The stock loop counts with mmsegmentation's IoUMetric if that is installed, and otherwise with torchmetrics.
"""

import copy
import importlib.util

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F
from torchmetrics.classification import MulticlassJaccardIndex

from benchmarking import DEVICES, peer_autocast, scene, scenes, sized, write_pairs
from segrepro.adapters.support.build import build
from segrepro.catalog.catalog import Catalog
from segrepro.catalog.definitions import EvaluationOptions
from segrepro.catalog.models import specify
from segrepro.catalog.settings import Settings
from segrepro.evaluation.evaluator import evaluate_split
from segrepro.hardware import Hardware
from segrepro.profiling.flops import count_flops
from segrepro.protocols import Batch, Prediction
from segrepro.scoring.result import result
from user_folders import opened

CLASSES = 150
HAS_MMSEG = importlib.util.find_spec("mmseg") is not None


def briefly_trained(hardware):
    """So that its scores have regions, as real ones do. Zeros and noise would each mislead."""
    torch.manual_seed(0)
    catalog, generator = Catalog(), np.random.default_rng(2)
    spec = specify(
        catalog,
        catalog.model("fcn-plus"),
        sized("paper", "demo"),
        Settings.parse(sized({"trunk": "resnet18"}, {})),
    )
    model = hardware.place(build(spec, CLASSES, pretrained=False))
    optimiser = torch.optim.AdamW(model.parameters(), 5e-4)
    for _ in range(sized(40, 20)):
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
            with torch.inference_mode(), peer_autocast(hardware):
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


@pytest.mark.parametrize("device", DEVICES)
def test_files_to_metrics(versus, tmp_path, device):
    tuned, exact = Hardware.choose(device), Hardware.choose(device, "float32")
    images, size = sized({"cpu": 12, "cuda": 256}[device], 2), sized((512, 683), (128, 171))
    root, model = write_pairs(tmp_path, scenes(images, size), CLASSES), briefly_trained(tuned)
    stock = copy.deepcopy(model)
    blank = torch.zeros(1, 3, *size, dtype=torch.uint8, device=device)

    def ours():
        return result(evaluate_split(model, opened(root).split("val"), EvaluationOptions(), tuned)).miou

    assert ours() == pytest.approx(stock_miou(stock, root, exact), abs=0.1)
    peer = f"stock resize and argmax with {'IoUMetric' if HAS_MMSEG else 'torchmetrics'}"
    versus(
        "evaluate, files to metrics, 150 classes",
        ours,
        {
            f"{peer}, float32": lambda: stock_miou(stock, root, exact),
            f"{peer}, mixed precision": lambda: stock_miou(stock, root, tuned),
        },
        target=({"cpu": 2.5, "cuda": 4}[device] if tuned.precision != "float32" else 1, 1),
        rounds=3,
        note=f"FCN+ on ResNet-18, briefly trained; {images} generated {size[1]}×{size[0]} scenes",
        warmups=0,
        device=device,
        flops=images * count_flops(lambda: stock.predict(blank)).total,
    )


class Subsampler:
    """A model that needs no memory but that of its scores."""

    def __init__(self, stride):
        self.stride, self.weight = stride, torch.randn(CLASSES, 3, 1, 1)

    def predict(self, images):
        return Prediction(
            {"main": torch.conv2d(images[..., :: self.stride, :: self.stride] / 255, self.weight)}
        )


LARGE = sized((3000, 4000), (90, 120))
WARP, WINDOW = sized((576, 768), (48, 64)), sized(512, 64)
# Each has the model's stride, the pixels of its largest input, and the options.
WAYS = {
    "plain": (4, np.prod(LARGE), {"boundary": True}),
    "scales and flips": (
        4,
        np.prod(LARGE) * 1.25**2,
        {"test_scales": (0.75, 1.25), "test_flip": True, "boundary": True},
    ),
    "windows at full resolution": (
        1,
        WINDOW**2,
        {"window": WINDOW, "window_stride": WINDOW, "boundary": True},
    ),
    "the largest CRF": (8, np.prod(WARP), {"warp": WARP, "crf": True}),
}


@pytest.fixture(scope="module")
def large_image(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("large"), scenes(1, LARGE), CLASSES)


@pytest.mark.long
@pytest.mark.parametrize("way", WAYS)
def test_twelve_megapixels_take_under_2_gb_beyond_the_models_scores(lean, large_image, tmp_path, way):
    stride, pixels, options = WAYS[way]
    arguments = (
        opened(large_image).split("val"),
        EvaluationOptions(**options),
        Hardware.choose("cpu", "float32"),
    )
    scorers = ["truth-filter", "sweep", "gallery"]
    lean(
        f"Memory to evaluate 12 megapixels of 150 classes, {way}",
        lambda: evaluate_split(Subsampler(stride), *arguments, scorers=scorers, folder=tmp_path),
        2 * 10**9 // 2**20,
        allowed_mib=4 * CLASSES * pixels / stride**2 / 2**20,
        note="beyond the model's own scores",
    )
