"""The evaluator, from files to metrics, against a stock loop; and its memory on a large image.

The stock loop counts with mmsegmentation's IoUMetric if that is installed, and otherwise with torchmetrics.
"""

import importlib.util
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F
from torchmetrics.classification import MulticlassJaccardIndex

from benchmarking import on, on_cpu_and_gpu, peer_autocast, scene, scenes, sized, write_pairs
from peers import has_onnx_runtime, in_onnx_runtime, in_stock_layers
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


def scores_of(model, images):
    return next(iter(model.predict(images).scores.values()))


def stock_miou(network, root, hardware):
    def labelled():
        for path in sorted(root.glob("images/val/*.jpg")):
            files = path, root / f"masks/val/{path.stem}.png"
            image, truth = (
                torch.tensor(np.array(Image.open(file)), device=hardware.device) for file in files
            )
            with torch.inference_mode(), peer_autocast(hardware):
                # The resize and the argmax are several times slower with the classes outermost.
                scores = network(image.permute(2, 0, 1)[None]).contiguous(memory_format=torch.channels_last)
                yield F.interpolate(scores, truth.shape, mode="bilinear").argmax(1)[0], truth

    if not HAS_MMSEG:
        metric = MulticlassJaccardIndex(CLASSES, validate_args=False).to(hardware.device)
        for labels, truth in labelled():
            metric.update(labels[None], truth[None])
        return 100 * metric.compute().item()
    from mmseg.evaluation import IoUMetric

    areas = [IoUMetric.intersect_and_union(labels, truth, CLASSES, 255) for labels, truth in labelled()]
    return 100 * np.nanmean(IoUMetric.total_area_to_metrics(*map(sum, zip(*areas, strict=True)))["IoU"])


@on_cpu_and_gpu
def test_files_to_metrics(versus, tmp_path, hardware):
    images, size = sized(256 if hardware.is_gpu else 12, 2), sized((512, 683), (128, 171))
    root, model = write_pairs(tmp_path, scenes(images, size), CLASSES), briefly_trained(hardware)
    stock, blank = in_stock_layers(model), torch.zeros(1, 3, *size, dtype=torch.uint8, device=hardware.device)
    networks = {"a channels-last network": partial(scores_of, stock)}
    if has_onnx_runtime(hardware):
        graph = in_onnx_runtime(stock, scores_of, blank)
        networks["ONNX Runtime"] = lambda image: graph(image)[0]

    def ours():
        return result(evaluate_split(model, opened(root).split("val"), EvaluationOptions(), hardware)).miou

    float32 = Hardware.choose(hardware.device, "float32")
    assert ours() == pytest.approx(stock_miou([*networks.values()][-1], root, float32), abs=0.1)
    counter = "IoUMetric" if HAS_MMSEG else "torchmetrics"
    peers = {
        f"{name}, stock resize and {counter}": partial(stock_miou, network, root, hardware)
        for name, network in networks.items()
    }
    targets = (1, 4) if hardware.is_gpu else ({"float32": 2, "bfloat16": 3}[hardware.precision],) * len(peers)
    if hardware.is_gpu:
        peers["the same in float32"] = partial(stock_miou, partial(scores_of, stock), root, float32)
    versus(
        "evaluate, files to metrics, 150 classes",
        ours,
        peers,
        target=targets,
        rounds=3,
        note=f"FCN+ on ResNet-18, briefly trained; {images} generated {size[1]}×{size[0]} scenes",
        warmups=0,
        flops=images * count_flops(lambda: stock.predict(blank)).total,
        **on(hardware),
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
